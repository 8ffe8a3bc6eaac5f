"""What COCO's and LVIS's entries mean, and what is refused."""

import cv2
import numpy as np
import pytest

from autoassign_jax import InputError, open_dataset
from autoassign_jax.formats.open import share_classes
from tests.formats.exports import BOX, coco, described, kinds, read, write_coco, write_tree

CATEGORIES = ((10, "cat"), (20, "dog"), (30, "fox"))


@pytest.mark.parametrize(
    "fields",
    [
        {"bbox": ["10", "5.0", " 40", "40,0"], "image_id": "0", "category_id": 1.0, "iscrowd": "false"},
        {"bbox": [], "segmentation": [[10, 5, 30, 20, 20, 9], [50, 45, 40, 40, 45, 30]], "id": None},
        {"area": float("nan"), "segmentation": {"counts": "x", "size": [1, 1]}},
    ],
)
def test_coco_boxes_in_other_spellings(tmp_path, fields):
    dataset = open_dataset(write_coco(tmp_path / "x.json", coco(**fields)))
    assert described(dataset) == [[("cat", BOX)]]
    assert dataset[0].areas.tolist() == [1600] and dataset[0].crowd.tolist() == [False]


def test_coco_keeps_ids_areas_crowds_and_unused_classes(tmp_path):
    document = coco(categories=[(90, "cat"), ("x7", "dog")], area=12.5, iscrowd=1, image_id="frame-1")
    document["images"][0]["id"] = "frame-1"
    document["categories"].insert(0, {"id": 0, "name": "_background_"})
    dataset = open_dataset(write_coco(tmp_path / "x.json", document))
    assert (dataset.class_names, dataset.category_ids) == (("cat", "dog"), (90, "x7"))
    assert (dataset[0].image_id, dataset[0].areas.tolist(), dataset[0].crowd.tolist()) == (
        "frame-1",
        [12.5],
        [True],
    )


def test_an_odd_annotation_among_thousands_leaves_the_others_in_place(tmp_path):
    boxes = [{"image_id": n % 2, "category_id": 1, "bbox": [n, 0, 1, 1]} for n in range(2500)]
    boxes[1200]["bbox"] = None
    dataset = open_dataset(write_coco(tmp_path / "x.json", coco("ab") | {"annotations": boxes}))
    kept = [n for n in range(0, 2500, 2) if n != 1200]
    assert dataset[0].boxes[:, 0].tolist() == kept
    assert list(dataset[0].origin.entries) == [f"number {n + 1}" for n in kept]
    assert [problem.entry for problem in dataset.problems] == ["annotation number 1201"]


@pytest.mark.parametrize(
    ("fields", "kind"),
    [({"image_id": 9}, "box without an image"), ({"bbox": None}, "annotation without a box")],
)
def test_a_coco_annotation_that_is_left_out_is_named(tmp_path, caplog, fields, kind):
    assert described(open_dataset(write_coco(tmp_path / "x.json", coco(**fields)))) == [[]]
    assert kind in caplog.text and "annotation 70" in caplog.text


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (coco(bbox=[1, 2, 3]), r"(?s)must be \[x, y, width, height\].*annotation 70"),
        (coco(bbox=[1, 2, 3, float("inf")]), "not a plain number"),
        (coco(bbox=[1, 2, 3, "1,234"]), "not a plain number"),
        (coco(category_id=5), 'Category 5 is not in "categories"'),
        (coco(categories=[(1, "cat"), (1, "dog")]), "also called 'cat'"),
        (coco() | {"images": [{"id": 0, "file_name": name} for name in "ab"]}, "also belongs to a"),
        (coco() | {"images": [{"id": 0, "file_name": "a", "width": 1e6, "height": 1e6}]}, "over the limit"),
        (coco() | {"annotations": coco()["annotations"] * 10_001}, "over the limit of 10,000"),
        ('{"images": [],\n "annotations": [}', "line 2, column"),
        ('{"images": [], "x": ' + "[" * 100_000, "nested too deeply"),
    ],
    ids=range(10),
)
def test_bad_coco_is_refused_with_the_place(tmp_path, document, message):
    with pytest.raises(InputError, match=message):
        open_dataset(write_tree(tmp_path, {"x.json": document}))


def test_lvis_names_its_images_by_url(tmp_path):
    document = coco()
    document["images"][0] |= {"file_name": None, "coco_url": "http://images.example/train2017/a.jpg"}
    root = write_tree(
        tmp_path, {"lvis_v1_val.json": document, "train2017/a.jpg": None, "val2017/b.jpg": None}
    )
    assert open_dataset(root)[0].image.shape == (50, 100, 3)


@pytest.mark.parametrize("degrees", [17, 135, 300.5])
def test_a_rotated_box_has_the_extent_that_opencv_gives(tmp_path, degrees):
    [[(_, box)]], _ = read(
        tmp_path, {"x.json": coco(bbox=[10, 20, 40, 10], attributes={"rotation": degrees})}
    )
    points = cv2.boxPoints(((30, 25), (40, 10), degrees))
    np.testing.assert_allclose(box, [*points.min(axis=0), *points.max(axis=0)], atol=1e-4)


def test_an_ignored_coco_box_is_no_target(tmp_path):
    dataset = open_dataset(write_tree(tmp_path, {"x.json": coco(ignore=1, iscrowd=0)}))
    assert dataset[0].crowd.tolist() == [True] and kinds(dataset.problems) == ["ignored boxes"]


def federated(tmp_path):
    document = coco(names=("a.jpg", "b.jpg"), categories=CATEGORIES)
    document["images"][0] |= {"neg_category_ids": [30, 99, 20], "not_exhaustive_category_ids": [10]}
    return open_dataset(write_coco(tmp_path / "lvis.json", document))


def test_lvis_lists_become_labels(tmp_path):
    assert [(s.absent_labels, s.partial_labels) for s in federated(tmp_path)] == [((1, 2), (0,)), ((), ())]


def test_an_ordinary_set_is_not_federated(tmp_path):
    [sample] = open_dataset(write_coco(tmp_path / "x.json", coco()))
    assert (sample.absent_labels, sample.partial_labels) == (None, ())


def test_lvis_lists_follow_the_classes_of_the_training_set(tmp_path):
    train = open_dataset(write_coco(tmp_path / "x.json", coco(categories=CATEGORIES[::-1])))
    _, val = share_classes(train, federated(tmp_path))
    assert [(s.absent_labels, s.partial_labels) for s in val] == [((0, 1), (2,)), ((), ())]
