"""Any input gives well-formed samples or an `InputError`."""

import contextlib
import copy
import json
import os

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autoassign_jax.config.data import DataConfig
from autoassign_jax.data.formats import coco_boxes
from autoassign_jax.data.formats.coco_json import Annotation
from autoassign_jax.data.formats.detect import detect
from autoassign_jax.data.problems import Problems
from autoassign_jax.data.survey import survey
from autoassign_jax.errors import InputError
from tests.data.exports import YOLO_ROW, coco, voc, write, write_tree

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
ANNOTATION = COCO["annotations"][0]
NEAR_MISSES = st.sampled_from(
    [0, 1, 1.0, True, None, "a", "1234", [1, 2, 3, 4.5], [1, 2, 3, True], [1, 2, 3, 1e10]]
)
NOISE = st.sampled_from(WORDS).map(str.encode) | st.binary(max_size=3)


def read_and_check(root):
    with contextlib.suppress(InputError):
        found = survey(detect(root), None, DataConfig())
        json.dumps(found.figures, allow_nan=False)
        for dataset in found.usable.values():
            for sample in dataset:
                assert sample.boxes.shape == (len(sample.labels), 4) and np.isfinite(sample.boxes).all()
                assert len(sample.crowd) == len(sample.areas) == len(sample.labels)
                assert all(0 <= label < len(dataset.class_names) for label in sample.labels)
                assert sample.image.shape == (sample.height, sample.width, 3)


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


@settings(max_examples=3 * EXAMPLES)
@given(st.dictionaries(st.sampled_from(list(ANNOTATION)), NEAR_MISSES | VALUES, max_size=2))
def test_annotations_read_in_bulk_as_they_do_one_by_one(changes):
    text = json.dumps([ANNOTATION, ANNOTATION | changes]).replace("NaN", "null").replace("Infinity", "1e12")
    chunk = msgspec.json.decode(text, type=list[Annotation])
    positions, labels, problems = {0: 0, 1: 1, "a": 2}, {1: 0, "a": 1}, Problems()
    bulk = coco_boxes._plain_rows(chunk, positions, labels)
    rows = [row for _, row in coco_boxes._rows(chunk, [1, 2], positions, labels, "x.json", problems)]
    if bulk is not None or not changes:
        assert not problems
        np.testing.assert_array_equal(bulk, rows)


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
