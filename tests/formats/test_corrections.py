"""Ordinary exports that a plain reading gets wrong. Each correction is named, so that a run can resume."""

import cv2
import numpy as np
import pytest

from autoassign_jax.data.corrections import corrections
from autoassign_jax.formats.open import open_dataset
from tests.formats.exports import BOX, YOLO_ROW, coco, described, kinds, voc, write, write_heic, write_tree

ROW = f"0 {YOLO_ROW}\n"
YOLO = {"classes.txt": "cat", "images/a.jpg": None}
YAML = "train: images\nnames: [cat]\n"
CORNERS = "<bndbox><xmin>10</xmin><ymin>5</ymin><xmax>50</xmax><ymax>45</ymax></bndbox>"
ROTATION = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"


def read(root, files):
    dataset = open_dataset(write_tree(root, files))
    return described(dataset), corrections(dataset)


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
    assert read(tmp_path, files) == ([[("cat", BOX)]], [kind])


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
    assert read(tmp_path, files) == ([[("cat", BOX)]], [])


@pytest.mark.parametrize("degrees", [17, 135, 300.5])
def test_a_rotated_box_has_the_extent_that_opencv_gives(tmp_path, degrees):
    [[(_, box)]], _ = read(
        tmp_path, {"x.json": coco(bbox=[10, 20, 40, 10], attributes={"rotation": degrees})}
    )
    points = cv2.boxPoints(((30, 25), (40, 10), degrees))
    np.testing.assert_allclose(box, [*points.min(axis=0), *points.max(axis=0)], atol=1e-4)


def test_an_ignored_coco_box_is_no_target(tmp_path):
    dataset = open_dataset(write_tree(tmp_path, {"x.json": coco(ignore=1, iscrowd=0)}))
    assert dataset[0].crowd.tolist() == [True] and corrections(dataset) == ["ignored boxes"]


@pytest.mark.parametrize(
    "outline",
    [
        "<polygon><x1>10</x1><y1>20</y1><x2>30</x2><y2>5</y2><x3>50</x3><y3>45</y3></polygon>",
        "<polygon><pt><x>10</x><y>5</y></pt><pt><x>50</x><y>9</y></pt><pt><x>20</x><y>45</y></pt></polygon>",
        "<robndbox><cx>30</cx><cy>25</cy><w>40</w><h>40</h><angle>0</angle></robndbox>",
    ],
)
def test_a_voc_outline_becomes_its_box(tmp_path, outline):
    deleted = f"<object><name>dog</name><deleted>1</deleted>{outline}</object></annotation>"
    text = voc().replace(CORNERS, outline).replace("</annotation>", deleted)
    assert read(tmp_path, {"a.xml": text})[0] == [[("cat", BOX)]]


def test_a_date_is_no_upload_prefix(tmp_path):
    assert read(tmp_path, YOLO | {"labels/20240131-a.txt": ROW})[0] == [[]]


def test_each_export_in_a_folder_keeps_its_own_class_list(tmp_path):
    for name, classes in (("one", "cat\ndog"), ("two", "fox\ncat")):
        write_tree(tmp_path / name, YOLO | {"classes.txt": classes, "labels/a.txt": f"{ROW}1 {YOLO_ROW}"})
    boxes, found = read(tmp_path, {})
    assert [[name for name, _ in own] for own in boxes] == [["cat", "dog"], ["fox", "cat"]]
    assert found == ["several class lists"]


def test_a_class_list_that_contradicts_the_yaml_file_is_named(tmp_path):
    write_tree(tmp_path / "one", YOLO | {"classes.txt": "dog", "labels/a.txt": ROW})
    dataset = open_dataset(write_tree(tmp_path, {"data.yaml": "train: one/images\nnames: [cat]"}))
    assert kinds(dataset.problems) == ["unused class list"]


@pytest.mark.parametrize("background", ["images/empty/a.jpg", "negatives/a.jpg"])
def test_a_background_does_not_borrow_the_boxes_of_its_namesake(tmp_path, background):
    boxes, found = read(tmp_path, YOLO | {"labels/a.txt": ROW, background: None})
    assert (boxes, found) == ([[("cat", BOX)], []], ["label file of a namesake"])


@pytest.mark.parametrize(
    "points",
    [
        "0.6 0.2 2 0.8 0.6 1",
        "0.6 0.2 1 0 0 0",
        "0.6 0.2 1",
        "0.6 0.2 0.8 0.6",
        "0.6 0.2 0.93 0.8 0.6 0.71 0.7 0.3 0.5",
    ],
)
def test_keypoints_are_told_from_a_polygon_without_kpt_shape(tmp_path, points):
    boxes, found = read(tmp_path, YOLO | {"labels/a.txt": f"0 0.7 0.5 0.4 0.8 {points}\n" * 2})
    assert (boxes, found) == ([[("cat", [50, 5, 90, 45])] * 2], ["keypoints"])


def test_random_poses_and_polygons_are_told_apart(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(40):
        sizes = rng.uniform(0.05, 0.4, (20, 2))
        centres = rng.uniform(0.3, 0.7, (20, 2))
        poses = np.hstack([centres, sizes, *(centres + sizes * rng.uniform(-0.5, 0.5, (3, 20, 2)))])
        turned = [cv2.boxPoints((c, s, rng.uniform(0, 180))) for c, s in zip(centres, sizes, strict=True)]
        extents = [[*points.min(axis=0), *points.max(axis=0)] for points in turned]
        for rows, expected in (
            (poses, np.hstack([centres - sizes / 2, centres + sizes / 2])),
            (turned, extents),
        ):
            text = "\n".join("0 " + " ".join(map(str, row.ravel().tolist())) for row in rows)
            dataset = open_dataset(write_tree(tmp_path, YOLO | {"labels/a.txt": text}))
            np.testing.assert_allclose(dataset[0].boxes / [100, 50, 100, 50], expected, atol=1e-9)


def test_lines_that_could_be_either_are_named_until_the_yaml_file_says(tmp_path):
    files = {"data.yaml": YAML, "images/a.jpg": None, "labels/a.txt": "0 .4 .4 .6 .4 .6 .6 .4 .6"}
    assert kinds(open_dataset(write_tree(tmp_path, files)).problems) == ["polygons or keypoints"]
    for line, box in (("task: segment", [40, 20, 60, 30]), ("kpt_shape: [2, 2]", [10, 10, 70, 30])):
        write(tmp_path / "data.yaml", YAML + line)
        dataset = open_dataset(tmp_path)
        assert described(dataset) == [[("cat", box)]] and not dataset.problems


@pytest.mark.parametrize("name", ["a.HEIC", "a.jpg"])
def test_a_heic_photo_is_read_whatever_its_suffix(tmp_path, name):
    write_heic(tmp_path / "images" / name)
    assert read(tmp_path, {"classes.txt": "cat", "labels/a.txt": ROW}) == ([[("cat", BOX)]], ["HEIC photos"])


def test_a_heic_photo_beside_its_converted_copy_is_not_read_twice(tmp_path):
    write_heic(tmp_path / "images/a.heic")
    assert read(tmp_path, YOLO | {"labels/a.txt": ROW}) == ([[("cat", BOX)]], [])


def test_class_names_that_differ_only_in_case_are_named(tmp_path):
    dataset = open_dataset(write_tree(tmp_path, {"a.xml": voc(name="Cat"), "b.xml": voc()}))
    assert kinds(dataset.problems) == ["class names that differ only in case"]
