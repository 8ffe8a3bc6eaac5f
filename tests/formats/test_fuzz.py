"""Harmless changes to a file still read. Any other is refused or named, or changes only what it says."""

import contextlib
import csv
import functools
import io
import itertools
import json
import operator
import os
import re
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autoassign_jax import InputError, open_dataset
from tests.commands import run_command
from tests.formats.exports import BOX, YOLO_ROW, coco, described, voc, write, write_tree
from tests.formats.writers import WRITERS, Photo

EXAMPLES = int(os.environ.get("AUTOASSIGN_FUZZ_EXAMPLES", 50))
COCO = coco(area=3, iscrowd=0, segmentation=[[10, 5, 50, 45]])
COCO["categories"][0]["supercategory"] = "pet"
COCO["images"][0]["coco_url"] = "images/a.jpg"
VOC = {"Annotations/a.xml": voc(), "ImageSets/Main/train.txt": "a\n", "labelmap.txt": "cat:0,0,0::\n"}
YAML = {"data.yaml": "path: .\ntrain: train.txt\nval: [images]\nnc: 1\nnames:\n  0: cat\n"}
LABELS = {"labels/a.txt": f"0 {YOLO_ROW}\n0 .1 .1 .2 .5 .6 .3\n", "train.txt": "./images/a.jpg\n"}
TREES = {
    "coco": {"x.json": json.dumps(COCO)},
    "voc": VOC,
    "yaml": YAML | LABELS,
    "names": {"x.names": "cat"} | LABELS,
}
PHOTO = Photo("a.jpg", 100, 50, [("car", BOX), ("bicycle", [60, 0, 100, 20])])
TREES |= {tool: write_files([PHOTO]) for tool, write_files in WRITERS.items()}
JSON_TREES = [tree for tree in TREES if next(iter(TREES[tree])).endswith((".json", ".jsonl"))]

WORDS = [
    "",
    "0",
    "-1",
    "1e400",
    "NaN",
    "9" * 5000,
    "a" * 300,
    "²",
    "\0",
    "\n",
    ".",
    "%00",
    "%ff",
    "a/",
    "\\",
    "\\ud800",
]
WORDS += [
    *"[]{}<>\"':,&*!#~",
    "null",
    "&#0;",
    "<a>",
    "<?xml version='1.0' encoding='idna'?>",
    "\ufeff",
    "---\n",
]
SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(WORDS) | st.text(max_size=3)
)
VALUES = (
    SCALARS
    | st.lists(SCALARS, max_size=5)
    | st.lists(st.lists(SCALARS, max_size=4), max_size=2)
    | st.just({})
)
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]
NUMBER = re.compile(rb"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
NOISE = st.sampled_from(WORDS).map(str.encode) | st.binary(max_size=3)


def verdict(root):
    """The kinds of problem that a user is told of, and the boxes. None if `check-data` refuses the set."""
    output = run_command("check-data", root, "--json", status=mock.ANY).stdout
    report = output and json.loads(output, parse_constant=pytest.fail)
    if not report or any(problem["severity"] == "error" for problem in report["problems"]):
        return None
    dataset = open_dataset(root)
    # Only the reader's own problems count: a misread box may happen to be empty, or to pass the edge.
    kinds = {problem.kind for problem in dataset.problems}
    if report["images_without_boxes"]:
        kinds.add("image without boxes")
    for sample in dataset:
        assert sample.boxes.shape == (len(sample.labels), 4) and np.isfinite(sample.boxes).all()
        assert len(sample.crowd) == len(sample.areas) == len(sample.labels)
        assert all(0 <= label < len(dataset.class_names) for label in sample.labels)
        assert sample.image.shape == (sample.height, sample.width, 3)
    return kinds, [box for boxes in described(dataset) for box in boxes]


def silent_reading(root, before):
    """The boxes of a changed set, unless it is refused or has a problem that it did not have `before`."""
    found = verdict(root)
    return found[1] if found and found[0] <= before[0] else None


def corners_of(boxes):
    return [corners for _, corners in boxes]


def is_like(value, original):
    """Whether `value` can stand for the same thing as `original`, and so may rightly change what is read."""
    if isinstance(original, list | dict) or isinstance(value, list | dict):
        return isinstance(value, type(original))
    if isinstance(original, str):
        return value is not None
    return type(value) in (int, float, str) and bool(NUMBER.fullmatch(str(value).strip().encode()))


@st.composite
def saved_by_a_spreadsheet(draw, text):
    header, *rows = csv.reader(text.splitlines())
    header = list(map(draw(st.sampled_from([str, str.upper, str.title])), header))
    order = draw(st.permutations(range(len(header))))
    above = draw(st.lists(st.sampled_from([[], ["Boxes, March"], ["", ""]]), max_size=3))
    saved = io.StringIO()
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    writer = csv.writer(saved, delimiter=draw(st.sampled_from(",;\t|")), quoting=quoting)
    writer.writerows([*above, *([row[place] for place in order] for row in (header, *rows))])
    return saved.getvalue()


@st.composite
def saved_again(draw, name, text):
    """The bytes of `text` after an editor or another tool has saved it."""
    if name.endswith(".json"):
        document = json.loads(text)
        text = json.dumps(
            document, indent=draw(st.sampled_from([None, 2, "\t"])), sort_keys=draw(st.booleans())
        )
    if name.endswith(".jsonl"):
        text = "\n" * draw(st.integers(0, 2)) + json.dumps(json.loads(text), sort_keys=draw(st.booleans()))
    if name.endswith((".json", ".jsonl")):
        change_case = draw(st.sampled_from([str, str.upper, str.title]))
        text = re.sub(r'"\w+":', lambda key: change_case(key[0]), text)
        text = draw(st.sampled_from(["", "// checked\n"])) + text
    if name.endswith(".csv"):
        text = draw(saved_by_a_spreadsheet(text))
    if name.endswith(".xml"):
        change_case = draw(st.sampled_from([str, str.upper, str.title]))
        text = re.sub(r"</?\w+| \w+=", lambda tag: change_case(tag[0]), text)
        text = text.replace("><", draw(st.sampled_from(["><", ">\n  <", "><!-- checked --><"])))
    lines = [line + draw(st.sampled_from(["", " "])) for line in text.splitlines()]
    lines += [""] * draw(st.integers(0, 3))
    return draw(st.sampled_from(["\n", "\r\n", "\r"])).join(lines).encode(draw(st.sampled_from(ENCODINGS)))


@pytest.mark.parametrize("tree", TREES)
def test_harmless_changes_read_the_same(tmp_path, tree):
    files = TREES[tree]
    root = write_tree(tmp_path / "export", files | {"images/a.jpg": None})
    expected = described(open_dataset(root))
    assert expected[0][0] in (("cat", BOX), ("car", BOX))

    @settings(max_examples=EXAMPLES // 2)
    @given(st.data())
    def check(data):
        write_tree(root, {name: data.draw(saved_again(name, text)) for name, text in files.items()})
        dataset = open_dataset(root)
        assert described(dataset) == expected and not dataset.problems

    check()


@pytest.mark.parametrize("tree", TREES)
def test_damage_that_spares_the_numbers_moves_no_box_in_silence(tmp_path, tree):
    files = TREES[tree]
    root = write_tree(tmp_path / "export", files | {"images/a.jpg": None})
    before = verdict(root)

    @settings(max_examples=EXAMPLES)
    @given(st.sampled_from(list(files)), st.data())
    def check(name, data):
        content = original = files[name].encode()
        for _ in range(data.draw(st.integers(1, 3))):
            at = data.draw(st.integers(0, len(content)))
            content = content[:at] + data.draw(NOISE) + content[at + data.draw(st.integers(0, 6)) :]
        write_tree(root, files | {name: content})
        boxes = silent_reading(root, before)
        is_commented = content.count(b"#") > original.count(b"#")
        if boxes is not None and NUMBER.findall(content) == NUMBER.findall(original) and not is_commented:
            assert corners_of(boxes) == corners_of(before[1])

    check()


@pytest.mark.parametrize("tree", TREES)
def test_a_typo_in_any_number_moves_no_box_in_silence(tmp_path, tree):
    files = TREES[tree]
    root = write_tree(tmp_path / "export", files | {"images/a.jpg": None})
    expected = described(open_dataset(root))
    for name, text in files.items():
        content = text.encode()
        for number, typo in itertools.product(NUMBER.finditer(content), [b"1O", b'"1O"', b"#N/A", b"1.2.3"]):
            write(root / name, content[: number.start()] + typo + content[number.end() :])
            with contextlib.suppress(InputError):
                dataset = open_dataset(root)
                assert dataset.problems or described(dataset) == expected, (number, typo)
        write(root / name, content)


def places_in(value, path=()):
    """The path to every value of a JSON document."""
    children = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    return [path, *(own for key, child in children for own in places_in(child, (*path, key)))]


@pytest.mark.parametrize("tree", JSON_TREES)
def test_json_values_of_the_wrong_type_change_no_box_in_silence(tmp_path, tree):
    root = write_tree(tmp_path / "export", TREES[tree] | {"images/a.jpg": None})
    before = verdict(root)
    [(name, text)] = TREES[tree].items()
    places = st.sampled_from(places_in(json.loads(text))[1:])

    @settings(max_examples=EXAMPLES * (3 if tree == "coco" else 1))
    @given(st.dictionaries(places, VALUES, min_size=1, max_size=2))
    def check(changes):
        document, may_change = json.loads(text), False
        for *path, key in sorted(changes, key=len, reverse=True):  # a value before what holds it
            holder, value = functools.reduce(operator.getitem, path, document), changes[*path, key]
            may_change |= is_like(value, holder[key])
            holder[key] = value
        write(root / name, json.dumps(document))
        boxes = silent_reading(root, before)
        assert may_change or boxes in (None, before[1])

    check()
