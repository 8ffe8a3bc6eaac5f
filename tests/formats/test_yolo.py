"""What YOLO's files mean, and what is refused."""

import cv2
import numpy as np
import pytest

from autoassign_jax import InputError, open_dataset
from tests.formats.exports import BOX, YAML, YOLO_ROW, described, kinds, open_yolo, read, write, write_tree

ROW = f"0 {YOLO_ROW}\n"
YOLO = {"classes.txt": "cat", "images/a.jpg": None}


@pytest.mark.parametrize(
    "row",
    [
        f"\n# checked\n 1.0\t{YOLO_ROW} 0.97\n\n",
        "1 0,3 0,5 0,4 0,8",
        "1,0.3,0.5,0.4,0.8",
        "1 0.1 0.1 0.5 0.2 0.3 0.9",
    ],
)
def test_yolo_rows_in_other_spellings(tmp_path, row):
    assert described(open_yolo(tmp_path, row)) == [[("dog", BOX)]]


def test_yolo_keypoints_are_not_taken_for_a_polygon(tmp_path):
    dataset = open_yolo(tmp_path, f"0 {YOLO_ROW} 0.2 0.2 0.3 0.3", YAML + "kpt_shape: [2, 2]")
    assert described(dataset) == [[("cat", BOX)]]


def test_yolo_names_stay_text_and_keep_their_numbers(tmp_path):
    dataset = open_yolo(tmp_path, f"5 {YOLO_ROW}", "train: images\nnames: {5: no, 0: 007, 1: 1e3}")
    assert (dataset.class_names, dataset.category_ids) == (("007", "1e3", "no"), (0, 1, 5))
    assert described(dataset) == [[("no", BOX)]]


def test_yolo_names_every_unpaired_or_broken_file(tmp_path):
    write_tree(tmp_path, {"images/b.jpg": None, "labels/c.txt": "", "images/d.jpg": "no", "labels/d.txt": ""})
    found = {problem.kind: problem.file[-5:] for problem in open_yolo(tmp_path).problems}
    assert found == {
        "image without a label file": "b.jpg",
        "label file without an image": "c.txt",
        "unreadable image": "d.jpg",
    }


@pytest.mark.parametrize("names", ["names:\n\t0: a cat", "names:\xa0[a\xa0cat]", "names:\n\xa0 - a cat"])
def test_yaml_typed_with_tabs_or_pasted_from_a_page(tmp_path, names):
    assert open_yolo(tmp_path, description=f"train: images\n{names}").class_names == ("a cat",)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": f"0 {YOLO_ROW}\n2 {YOLO_ROW}"}, r"(?s)Class 2 has no name.*a\.txt, line 2"),
        ({"labels": "0 30 25 40 40"}, "must be fractions"),
        ({"labels": "0 0.3 0.5"}, "A line must be"),
        ({"labels": "0 nan 0.5 0.1 0.1"}, "not a plain number"),
        ({"description": YAML + "x: !!python/object/apply:print [1]"}, "Tags are never run"),
        ({"description": YAML + "x: " + "[" * 101 + "]" * 101}, "nested deeper"),
        ({"description": YAML + "x: " + "[" * 100_000}, "nested deeper|nesting depth"),
        ({"description": "train: images\nnames: &a [*a]"}, "must be plain text"),
        ({"description": "train: images\nnames: {0: cat, 0: dog}"}, "repeats the key"),
        ({"description": "train: images\nnames: [cat"}, "not valid YAML"),
        ({"description": YAML + "x: !%ED%A0%80 y"}, "not valid YAML"),
        ({"description": "train: images\nnames:\n - cat\n\t- dog"}, "line 4.*not tabs"),
    ],
)
def test_bad_yolo_is_refused_with_the_place(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        open_yolo(tmp_path, **arguments)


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
    assert (boxes, found) == (
        [[("cat", BOX)], []],
        ["image without a label file", "label file of a namesake"],
    )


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
