"""Small inputs in the shape of public bug reports, and the exports of labelling tools."""

import collections
import json

import numpy as np
import pytest

from autoassign_jax import open_dataset
from tests.formats.exports import checked


def surveyed(path):
    report = checked(path)
    assert "unreadable image" not in kinds_in(report), path
    return report


def kinds_in(report):
    return {problem["kind"] for problem in report["problems"]}


def test_every_case_gives_its_counts_and_first_boxes(shared):
    root = shared("data/cases")
    for name, expected in json.loads((root / "expected.json").read_text()).items():
        path = root / expected["path"]
        report = surveyed(path)
        for key in ("images", "boxes", "boxes_per_class"):
            assert report[key] == expected[key], name
        samples = {
            sample.name: sample for split in report["splits"] for sample in open_dataset(path, split=split)
        }
        for image, box in expected["first_box_xyxy"].items():
            np.testing.assert_allclose(samples[image].boxes[0], box, atol=1e-3, err_msg=name)


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        ("fourth_band_as_alpha", "further band"),
        ("narrow_16_bit", "narrow 16-bit range"),
        ("multipage_tiff", "several pages"),
        ("coco_ignore_flag", "ignored boxes"),
    ],
)
def test_what_a_case_changes_or_leaves_out_is_named(shared, case, kind):
    assert kind in kinds_in(surveyed(shared(f"data/cases/{case}/data")))


@pytest.mark.parametrize("folder", ["exports", "more_exports"])
def test_every_export_gives_its_counts_from_its_folder(shared, folder):
    root = shared(f"data/{folder}")
    for name, expected in json.loads((root / "expected.json").read_text()).items():
        splits = [expected, *expected.get("other_splits", {}).values()]
        figures = surveyed(root / name)
        for key in ("images", "boxes"):
            assert figures[key] == sum(split[key] for split in splits), name
        per_class = [collections.Counter(split["boxes_per_class"]) for split in splits]
        assert figures["boxes_per_class"] == sum(per_class, collections.Counter()), name
