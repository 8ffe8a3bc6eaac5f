"""Harmless changes to a file still read. Any other input gives well-formed samples or an `InputError`."""

import contextlib
import copy
import csv
import functools
import io
import json
import operator
import os
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autoassign_jax import load_config
from autoassign_jax.data.survey import survey
from autoassign_jax.errors import InputError
from autoassign_jax.formats.detect import detect
from autoassign_jax.formats.open import open_dataset
from tests.formats.exports import BOX, YOLO_ROW, coco, described, voc, write, write_tree
from tests.formats.writers import WRITERS, Photo

EXAMPLES = int(os.environ.get("AUTOASSIGN_FUZZ_EXAMPLES", 50))
COCO = coco(area=3, iscrowd=0, segmentation=[[1, 2, 3, 4]])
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
JSON_TOOLS = [tool for tool in WRITERS if next(iter(TREES[tool])).endswith((".json", ".jsonl"))]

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
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
NOISE = st.sampled_from(WORDS).map(str.encode) | st.binary(max_size=3)


def read_and_check(root):
    with contextlib.suppress(InputError):
        found = survey(detect(root), None, load_config("finetune_auto"))
        json.dumps(found.figures, allow_nan=False)
        for dataset in found.usable.values():
            for sample in dataset:
                assert sample.boxes.shape == (len(sample.labels), 4) and np.isfinite(sample.boxes).all()
                assert len(sample.crowd) == len(sample.areas) == len(sample.labels)
                assert all(0 <= label < len(dataset.class_names) for label in sample.labels)
                assert sample.image.shape == (sample.height, sample.width, 3)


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
def test_damaged_bytes(tmp_path, tree):
    files = TREES[tree]
    root = write_tree(tmp_path / "export", files | {"images/a.jpg": None})

    @settings(max_examples=EXAMPLES)
    @given(st.sampled_from(list(files)), st.data())
    def check(name, data):
        content = files[name].encode()
        for _ in range(data.draw(st.integers(1, 3))):
            at = data.draw(st.integers(0, len(content)))
            content = content[:at] + data.draw(NOISE) + content[at + data.draw(st.integers(0, 6)) :]
        write(root / name, content)
        read_and_check(root)
        write(root / name, files[name])

    check()


def places_in(value, path=()):
    """The path to every value of a JSON document."""
    children = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    return [path, *(own for key, child in children for own in places_in(child, (*path, key)))]


@pytest.mark.parametrize("tool", JSON_TOOLS)
def test_json_values_of_any_type(tmp_path, tool):
    root = write_tree(tmp_path / "export", {"images/a.jpg": None})
    [(name, text)] = TREES[tool].items()

    @settings(max_examples=EXAMPLES)
    @given(st.sampled_from(places_in(json.loads(text))[1:]), VALUES)
    def check(place, value):
        document = json.loads(text)
        functools.reduce(operator.getitem, place[:-1], document)[place[-1]] = value
        write(root / name, json.dumps(document))
        read_and_check(root)

    check()


def test_coco_fields_of_any_type(tmp_path):
    root = write_tree(tmp_path / "export", {"images/a.jpg": None})
    fields = [(part, field) for part in COCO for field in (*COCO[part][0], "supercategory", "coco_url")]

    @settings(max_examples=2 * EXAMPLES)
    @given(st.dictionaries(st.sampled_from(fields), VALUES, min_size=1, max_size=3))
    def check(changes):
        document = copy.deepcopy(COCO)
        for (part, field), value in changes.items():
            document[part][0][field] = value
        write(root / "x.json", json.dumps(document))
        read_and_check(root)

    check()
