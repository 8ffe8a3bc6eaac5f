"""Each tool's folder layout opens with no flag, and gives the same box."""

from pathlib import Path

import pytest

from autoassign_jax import InputError, open_dataset
from tests.formats.exports import BOX, YOLO_ROW, checked, coco, described, voc, write_tree

ROW = f"0 {YOLO_ROW}\n"
# The split's name, and the files: None is the image that the box belongs to, "other" one that it does not.
LAYOUTS = {
    "COCO": (
        "train",
        {
            "annotations/instances_train2017.json": coco(),
            "annotations/captions_train2017.json": {"images": [], "annotations": []},
            "annotations/person_keypoints_train2017.json": coco(),
            "train2017/a.jpg": None,
            "val2017/a.jpg": "other",
        },
    ),
    "CVAT COCO": ("all", {"annotations/instances_default.json": coco(), "images/default/a.jpg": None}),
    "CVAT COCO subset": (
        "val",
        {
            "annotations/instances_Validation.json": coco(),
            "images/Validation/a.jpg": None,
            "images/Test/a.jpg": "other",
        },
    ),
    "Roboflow COCO": (
        "val",
        {"valid/_annotations.coco.json": coco(), "valid/a.jpg": None, "test/a.jpg": "other"},
    ),
    "FiftyOne COCO": ("train", {"train/labels.json": coco(), "train/data/a.jpg": None}),
    "Label Studio COCO": ("all", {"result.json": coco(["/data/upload/3/a%20b.jpg"]), "images/a b.jpg": None}),
    "Windows COCO": (
        "all",
        {"x.json": coco(["C:\\me\\cats\\A.JPG"]), "cats/a.jpg": None, "dogs/a.jpg": "other"},
    ),
    "macOS zip": (
        "all",
        {
            "set/x.json": coco(["é.jpg"]),
            "set/e\u0301.jpg": None,
            "__MACOSX/x.json": coco(),
            "set/._x.json": "\0",
        },
    ),
    "CVAT VOC": (
        "train",
        {
            "Annotations/day/a.xml": voc("day/a.jpg"),
            "ImageSets/Main/Train.txt": "day/a\n",
            "ImageSets/Main/cat_train.txt": "day/a  1\n",
            "JPEGImages/day/a.jpg": None,
            "JPEGImages/night/a.jpg": "other",
        },
    ),
    "labelImg VOC, renamed": (
        "all",
        {"b.xml": voc("a.jpg"), "b.png": None, "a.jpg": "other", "classes.txt": "x"},
    ),
    "FiftyOne VOC": ("val", {"val/labels/a.xml": voc(), "val/data/a.jpg": None, "train/data/a.jpg": "other"}),
    "VOC by split folders": (
        "val",
        {"annotations/val/a.xml": voc(), "images/val/a.jpg": None, "images/train/a.jpg": "other"},
    ),
    "Roboflow YOLO": (
        "train",
        {
            "data.yaml": "train: ../train/images\ntest: ../test/images\nnames: ['cat']",
            "train/images/a.jpg": None,
            "train/labels/a.txt": ROW,
            "../train/images/a.jpg": "other",
        },
    ),
    "FiftyOne YOLO": (
        "val",
        {
            "dataset.yaml": "path: C:\\gone\nval: .\\images\\val\\\nnames:\n  0: cat",
            "images/val/a.jpg": None,
            "labels/val/a.txt": ROW,
        },
    ),
    "YOLO with path": (
        "train",
        {
            "pets.yaml": "path: ../datasets/pets\ntrain: images/train\nnames: [cat]",
            "pets/images/train/a.jpg": None,
            "pets/labels/train/a.txt": ROW,
        },
    ),
    "CVAT YOLO 1.1": (
        "train",
        {
            "obj.names": "cat\n",
            "train.txt": "data/obj_train_data/a.jpg",
            "obj_train_data/a.jpg": None,
            "obj_train_data/a.txt": ROW,
        },
    ),
    "Darknet with lists": (
        "val",
        {"obj.names": "cat\n", "valid.txt": "data/obj/a.jpg\n", "obj/a.jpg": None, "obj/a.txt": ROW},
    ),
    "Label Studio YOLO": (
        "all",
        {"classes.txt": "cat\n", "notes.json": {"categories": []}, "images/a.jpg": None, "labels/a.txt": ROW},
    ),
    "labelImg YOLO": ("all", {"classes.txt": "cat\n", "a.JPG": None, "a.txt": ROW}),
    "labelImg YOLO, saved apart": ("all", {"txt/classes.txt": "cat", "txt/a.txt": ROW, "photos/a.jpg": None}),
}


@pytest.mark.parametrize("tool", LAYOUTS)
def test_a_layout_gives_its_split_box_and_image(tmp_path, tool):
    split, files = LAYOUTS[tool]
    root = write_tree(tmp_path / "export", files)
    assert list(checked(root)["splits"]) == [split]
    dataset = open_dataset(root)
    assert described(dataset) == [[("cat", BOX)]]
    assert Path(dataset[0].read_image.path) == root / next(name for name in files if files[name] is None)
    assert dataset[0].image.shape == (50, 100, 3)


@pytest.mark.parametrize(
    "files",
    [
        {"x.json": coco()},
        {"a.xml": voc()},
        {"classes.txt": "cat", "labels/a.txt": ROW},
        {"data.yaml": "train: images/train\nnames: [cat]", "labels/train/a.txt": ROW},
    ],
)
def test_images_can_be_named_apart(tmp_path, files):
    write_tree(tmp_path / "far" / "away", {"a.jpg": None})
    dataset = open_dataset(write_tree(tmp_path / "export", files), images=tmp_path / "far" / "away")
    assert described(dataset) == [[("cat", BOX)]] and dataset[0].image.shape == (50, 100, 3)


@pytest.mark.parametrize(
    "files",
    [
        {"train.json": coco(["a.jpg", "b.jpg"]), "train/b.jpg": None, "val/a.jpg": None},
        {"x.json": coco(["cats/a.jpg", "cats/b.jpg"]), "cats/b.jpg": None, "dogs/a.jpg": None},
        {"x.json": coco(["a.jpg"]), "day/a.jpg": None, "night/a.jpg": None},
    ],
)
def test_a_lost_or_ambiguous_image_is_not_replaced_by_its_namesake(tmp_path, files):
    with pytest.raises(InputError, match=r"a\.jpg.*--images"):
        open_dataset(write_tree(tmp_path, files))[0].read_image()


def test_a_split_cut_from_another_ones_folder_opens_with_a_warning(tmp_path):
    root = write_tree(tmp_path, {"val.json": coco(["a.jpg"]), "val/b.jpg": None, "train/a.jpg": None})
    [problem] = open_dataset(root).problems
    assert problem.kind == "images in another split's folder" and str(root / "train") in problem.message


def test_darknet_lists_make_the_splits_and_an_unlisted_image_is_named(tmp_path):
    files = {f"obj/{stem}.jpg": None for stem in ("a", "b", "train1")}
    files |= {name.replace(".jpg", ".txt"): ROW for name in files}
    lists = {"obj.names": "cat", "train.txt": "data/obj/a.jpg", "valid.txt": "C:\\darknet\\obj\\b.jpg"}
    root = write_tree(tmp_path, files | lists)
    train, val = open_dataset(root), open_dataset(root, split="val")
    assert [[sample.name for sample in split] for split in (train, val)] == [["a.jpg"], ["b.jpg"]]
    assert [(p.kind, Path(p.file).name) for p in train.problems] == [("image in no split", "train1.jpg")]
    (root / "train.txt").unlink()
    assert [sample.name for sample in open_dataset(root)] == ["a.jpg", "train1.jpg"]


def test_links_that_lead_in_circles_are_not_followed(tmp_path):
    root = write_tree(tmp_path / "export", {"x.json": coco(), "a.jpg": None})
    (root / "again").symlink_to(root)
    (root / "self").symlink_to(root / "self")
    assert list(checked(root)["splits"]) == ["all"]


@pytest.mark.parametrize(
    ("files", "opened", "message"),
    [
        ({}, "gone", "does not exist"),
        ({"a.jpg": None, "a.txt": ROW}, "", "No annotations.*classes.txt"),
        ({"annotations.xml": "<annotations><image/></annotations>"}, "", "It needs a name"),
        ({"x.zip": "PK"}, "x.zip", "Unpack it"),
        ({"x.json": "[]"}, "x.json", "not a COCO annotation file"),
        ({"one.json": coco(), "two.json": coco()}, "", "Cannot tell which split.*'one', 'two'"),
        ({"train.json": ""}, "", "empty or cut short"),
        ({"data.yaml": "train: gone\nnames: [cat]"}, "", "'gone' was not found"),
    ],
)
def test_what_cannot_be_opened_is_refused_with_the_cause(tmp_path, files, opened, message):
    with pytest.raises(InputError, match=message):
        open_dataset(write_tree(tmp_path, files) / opened)
