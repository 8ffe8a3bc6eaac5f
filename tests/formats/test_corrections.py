"""Ordinary exports that version 0.1.0 read wrongly. Each correction is named, so that its runs can resume."""

import pytest

from autoassign_jax import open_dataset
from autoassign_jax.migrations import as_first_read, misreadings
from tests.formats.exports import BOX, YAML, YOLO_ROW, coco, described, voc, write_heic, write_tree

ROW = f"0 {YOLO_ROW}\n"
YOLO = {"classes.txt": "cat", "images/a.jpg": None}
ROTATION = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"


def corrected(root, files):
    dataset = open_dataset(write_tree(root, files))
    return described(dataset), misreadings(dataset)


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        ({"x.json": coco(bbox=[50, 45, -40, -40], area=-1)}, "reversed corners"),
        (
            {"a.xml": voc().replace("<xmin>10", "<xmin>50").replace("<xmax>50", "<xmax>10")},
            "reversed corners",
        ),
        (YOLO | {"labels/a.txt": "0 0.3 0.5 -0.4 0.8"}, "reversed corners"),
        ({"x.json": coco(attributes={"rotation": 270.0}, segmentation=[])}, "rotated boxes"),
        (
            {"x.json": coco(attributes={"rotation": 45}, segmentation=[[30, 5, 50, 25, 30, 45, 10, 25]])},
            "rotated boxes",
        ),
        ({"a.xml": voc(extra=ROTATION)}, "rotated boxes"),
        (YOLO | {"labels/245e1e70-a.txt": ROW}, "Label Studio's upload prefix"),
        (YOLO | {"labels/245e1e70__a.txt": ROW}, "Label Studio's upload prefix"),
        ({"x.json": coco(["images/245e1e70-a_b.jpg"]), "a b.jpg": None}, "Label Studio's upload prefix"),
        ({"245e1e70-a.xml": voc("245e1e70-a.jpg"), "a.jpg": None}, "Label Studio's upload prefix"),
        (
            {"data.yaml": YAML + "train_labels: labels", "images/a.jpg": None, "labels/a.txt": ROW},
            "ignored key",
        ),
    ],
)
def test_the_box_is_right_and_the_correction_is_named(tmp_path, files, kind):
    assert corrected(tmp_path, files) == ([[("cat", BOX)]], [kind])


@pytest.mark.parametrize(
    "files",
    [
        {"x.json": coco(ignore=0, attributes={"rotation": 0.0, "occluded": False})},
        {"x.json": coco(ignore="0", attributes={"rotation": "left"})},
        {"x.json": coco(attributes={"rotation": 30}, segmentation={"counts": [1], "size": [50, 100]})},
        {"a.xml": voc()},
        YOLO | {"labels/a.txt": ROW},
    ],
)
def test_an_ordinary_set_has_no_correction(tmp_path, files):
    assert corrected(tmp_path, files) == ([[("cat", BOX)]], [])


@pytest.mark.parametrize("name", ["a.HEIC", "a.jpg"])
def test_a_heic_photo_is_read_whatever_its_suffix(tmp_path, name):
    write_heic(tmp_path / "images" / name)
    assert corrected(tmp_path, {"classes.txt": "cat", "labels/a.txt": ROW}) == (
        [[("cat", BOX)]],
        ["HEIC photos"],
    )


def test_a_heic_photo_beside_its_converted_copy_is_not_read_twice(tmp_path):
    write_heic(tmp_path / "images/a.heic")
    assert corrected(tmp_path, YOLO | {"labels/a.txt": ROW}) == ([[("cat", BOX)]], [])


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        ({"x.json": coco(ignore=1)}, "ignored boxes"),
        (YOLO | {"labels/a.txt": "0 0.7 0.5 0.4 0.8 0.6 0.2 2"}, "keypoints"),
        (YOLO | {"labels/a.txt": ROW, "negatives/a.jpg": None}, "label file of a namesake"),
        (
            YOLO | {"labels/a.txt": ROW, "b/classes.txt": "dog", "b/b.jpg": None, "b/b.txt": ROW},
            "several class lists",
        ),
    ],
)
def test_the_other_corrections_are_named(tmp_path, files, kind):
    assert corrected(tmp_path, files)[1] == [kind]


@pytest.mark.parametrize(
    ("files", "box"),
    [
        ({"x.json": coco(ignore=1)}, BOX),
        ({"x.json": coco(bbox=[50, 5, -40, 40], id=None)}, [50, 5, 10, 45]),
        ({"x.json": coco(bbox=[10, 20, 40, 10], attributes={"rotation": 30})}, [10, 20, 50, 30]),
        ({"a.xml": voc().replace("<ymin>5", "<ymin>45").replace("<ymax>45", "<ymax>5")}, [10, 45, 50, 5]),
        ({"a.xml": voc(extra=ROTATION.replace("90", "30"))}, BOX),
        (YOLO | {"labels/a.txt": "\n0 0.3 0.5 0.4 -0.8"}, [10, 45, 50, 5]),
    ],
)
def test_a_box_can_be_had_as_the_first_release_read_it(tmp_path, files, box):
    dataset = open_dataset(write_tree(tmp_path, files))
    first = as_first_read(dataset)
    assert described(first) == [[("cat", box)]] and first[0].crowd.tolist() == [False]
    assert described(dataset) != described(first) or dataset[0].crowd.tolist() == [True]
