"""All the data is used, or named."""

import json
from pathlib import Path

import numpy as np
import pytest

import autoassign_jax as aa
from tests.commands import run_command
from tests.defaults.sets import (
    TINY,
    names,
    planned,
    problems,
    scenes,
    write_coco,
    write_images,
    write_voc,
    write_yolo,
)

LABELLED, HELD = scenes(8, 1), scenes(8, 2, "held")
EMPTY = [item.emptied() for item in scenes(2, 3, "empty")]


@pytest.mark.parametrize(
    "name", ["quickstart", "finetune_auto", "finetune", "finetune_coco", "autoassign_1x", "dw_1x"]
)
def test_images_without_boxes_are_background_except_in_the_coco_recipes(name):
    images = [np.full((64, 64, 3), colour, np.uint8) for colour in ((90, 90, 90), (0, 250, 0))]
    dataset = aa.Dataset.from_arrays(images, [[[8, 8, 50, 50]], []], [[0], []], ["part"])
    batch = next(aa.batches(dataset, aa.load_config(name))).images[:, ::8, ::8].astype(int)
    assert (batch[..., 1] - batch[..., 0] > 100).any() == (not name.endswith("_1x"))


def test_a_run_on_clean_data_with_backgrounds_uses_all_of_it_and_warns_of_nothing():
    write_coco("data/train.json", LABELLED + EMPTY)
    write_coco("data/val.json", HELD)
    plan = planned("--data", "data")
    assert (plan.train, plan.val) == (names(LABELLED + EMPTY), names(HELD))
    assert "Warning" not in plan.log


@pytest.mark.slow
def test_the_quickstart_warns_of_nothing():
    assert "Warning" not in planned(config="quickstart").log


@pytest.mark.parametrize(
    ("entry", "annotation"),
    [
        ({"annotated": False}, None),
        ({}, {"bbox": [5, 5, 0, 9]}),
        ({}, {"bbox": [100, 100, 9, 9]}),
        ({}, {"bbox": []}),
        ({}, {"bbox": [5, 5, 30, 30], "iscrowd": 1}),
        ({"neg_category_ids": [0]}, None),
    ],
)
def test_an_image_that_may_show_objects_without_a_box_is_no_background(entry, annotation):
    write_coco("data/train.json", [EMPTY[0], *LABELLED])
    write_coco("data/val.json", HELD)
    document = json.loads(Path("data/train.json").read_text())
    document["images"][0] |= entry
    document["annotations"] += (
        [{"id": 999, "image_id": 0, "category_id": 0} | annotation] if annotation else []
    )
    Path("data/train.json").write_text(json.dumps(document))
    plan = planned("--data", "data")
    assert plan.train == names(LABELLED) and EMPTY[0].name in plan.log


@pytest.mark.parametrize(
    ("classes", "has_empty_file", "is_background"),
    [("data.yaml", False, True), ("data.yaml", True, False), ("classes.txt", False, False)],
)
def test_a_missing_label_file_means_background_only_where_that_is_the_convention(
    classes, has_empty_file, is_background
):
    write_yolo("data/train", LABELLED + EMPTY[1:] * has_empty_file)
    write_yolo("data/val", HELD)
    write_images("data/train/images", EMPTY[:1])
    yaml = "train: train/images\nval: val/images\nnames: [circle, square, triangle]"
    Path("data", classes).write_text(yaml if classes == "data.yaml" else "circle\nsquare\ntriangle")
    assert (EMPTY[0].name in planned("--data", "data").train) == is_background
    assert EMPTY[0].name in problems("data")["image without a label file"]


@pytest.mark.parametrize(
    "write", [write_voc, lambda to, items: write_coco(f"{to}/_annotations.coco.json", items, to)]
)
def test_labelled_folders_beside_the_splits_are_trained_on_unless_they_may_be_for_testing(write):
    folders = ["train", "valid", "batch2", "night", "test", "holdout_may"]
    items = {folder: scenes(4, seed, f"photo{seed}_") for seed, folder in enumerate(folders)}
    for folder in folders:
        write(f"data/{folder}", items[folder])
    plan = planned("--data", "data")
    assert plan.train == names(items["train"] + items["batch2"] + items["night"])
    assert plan.train == {sample.name for sample in aa.open_dataset("data")}
    unused = problems("data")["unused labelled images"]
    assert "holdout_may" in unused and "holdout_may" in plan.log and "night" not in unused


def test_a_labelled_folder_that_data_yaml_leaves_out_is_named():
    for folder, items in (("train", LABELLED), ("val", HELD), ("batch2", scenes(3, 5, "late"))):
        write_yolo(f"data/{folder}", items)
    Path("data/data.yaml").write_text("train: train/images\nval: val/images\nnames: [a, b, c]")
    assert "batch2" in problems("data")["images that no split lists"]


@pytest.mark.parametrize("folder", ["images", "backgrounds"])
def test_photos_that_the_labels_do_not_list_are_named(folder):
    write_coco("data/train.json", LABELLED)
    write_images(f"data/{folder}", EMPTY)
    assert "2 images (empty0.png, empty1.png)" in problems("data")["images that no split lists"]
    assert "empty0.png" in planned("--data", "data").log


def test_a_test_split_is_never_trained_on():
    write_coco("data/test.json", HELD)
    assert (
        "--data.train-split test" in run_command("train", "--config", TINY, "--data", "data", status=2).stderr
    )
    write_coco("data/train.json", [*LABELLED, HELD[0]._replace(name="again.png")])
    plan = planned("--data", "data")
    assert plan.train | plan.val == names(LABELLED)
