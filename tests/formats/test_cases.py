"""Small inputs in the shape of public bug reports, and the exports of labelling tools."""

import collections
import json

import numpy as np
import pytest

from autoassign_jax import load_config
from autoassign_jax.data.survey import survey
from autoassign_jax.formats.detect import detect


def surveyed(path):
    found = survey(detect(path), None, load_config("finetune_auto"))
    assert not [p for p in found.problems if p.severity == "error" or p.kind == "unreadable image"], path
    return found


def test_every_case_gives_its_counts_and_first_boxes(shared):
    root = shared("data/cases")
    for name, expected in json.loads((root / "expected.json").read_text()).items():
        found = surveyed(root / expected["path"])
        for key in ("images", "boxes", "boxes_per_class"):
            assert found.figures[key] == expected[key], name
        samples = {sample.name: sample for dataset in found.usable.values() for sample in dataset}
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
    assert kind in {problem.kind for problem in surveyed(shared(f"data/cases/{case}/data")).problems}


@pytest.mark.parametrize("folder", ["exports", "more_exports"])
def test_every_export_gives_its_counts_from_its_folder(shared, folder):
    root = shared(f"data/{folder}")
    for name, expected in json.loads((root / "expected.json").read_text()).items():
        splits = [expected, *expected.get("other_splits", {}).values()]
        figures = surveyed(root / name).figures
        for key in ("images", "boxes"):
            assert figures[key] == sum(split[key] for split in splits), name
        per_class = [collections.Counter(split["boxes_per_class"]) for split in splits]
        assert figures["boxes_per_class"] == sum(per_class, collections.Counter()), name
