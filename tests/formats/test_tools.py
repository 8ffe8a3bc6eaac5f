"""The formats of LabelMe, CVAT, Label Studio, Create ML, Hugging Face and VisDrone."""

import json
import math

import numpy as np
import pytest

from autoassign_jax import InputError, open_dataset
from tests.formats.exports import BOX, checked, described, kinds, write_tree
from tests.formats.writers import (
    VISDRONE_CLASSES,
    WRITERS,
    Photo,
    label_studio_result,
    label_studio_task,
)

PHOTOS = [Photo("a.jpg", 100, 50, [("car", BOX), ("bicycle", [60, 0, 100, 20])]), Photo("b.jpg", 100, 50, [])]
IMAGES = {"images/a.jpg": None, "images/b.jpg": None}
RECTANGLE = {"x": 10, "y": 10, "width": 40, "height": 80}
"""`BOX` in per cent."""


def opened(root, name, content, **options):
    text = content if isinstance(content, str) else json.dumps(content)
    return open_dataset(write_tree(root, {name: text, "images/a.jpg": None}), **options)


@pytest.mark.parametrize("tool", WRITERS)
def test_bccd_gives_the_samples_of_its_coco_file(shared, tmp_path, tool):
    root = shared("data/bccd")
    document = json.loads((root / "val.json").read_text())
    names = dict(zip((category["id"] for category in document["categories"]), VISDRONE_CLASSES, strict=True))
    photos = {i["id"]: Photo(i["file_name"], i["width"], i["height"], []) for i in document["images"]}
    for annotation in document["annotations"]:
        x, y, width, height = annotation["bbox"]
        box = names[annotation["category_id"]], [x, y, x + width, y + height]
        photos[annotation["image_id"]].boxes.append(box)
    (tmp_path / "images").symlink_to(root / "images")
    dataset = open_dataset(write_tree(tmp_path, WRITERS[tool](photos.values())))
    expected = open_dataset(root / "val.json")
    assert len(dataset) == len(expected) == 87 and not dataset.problems
    by_name = {sample.name: sample for sample in dataset}
    for truth in expected:
        sample = by_name[truth.name]
        assert (sample.height, sample.width) == (truth.height, truth.width)
        assert [dataset.class_names[label] for label in sample.labels] == [
            names[expected.category_ids[label]] for label in truth.labels
        ]
        np.testing.assert_allclose(sample.boxes, truth.boxes, rtol=0, atol=1e-9)
        np.testing.assert_allclose(sample.areas, truth.areas, rtol=0, atol=1e-6)
        np.testing.assert_array_equal(sample.crowd, truth.crowd)
    np.testing.assert_array_equal(sample.image, truth.image)


@pytest.mark.parametrize("tool", WRITERS)
def test_a_format_is_told_from_its_folder_or_its_file(tmp_path, tool):
    files = WRITERS[tool](PHOTOS)
    root = write_tree(tmp_path, files | IMAGES)
    assert checked(root)["format"] == checked(root / next(iter(files)))["format"] == tool
    dataset = open_dataset(root)
    assert described(dataset) == [photo.boxes for photo in PHOTOS] and not dataset.problems
    assert [sample.read_image.path for sample in dataset] == [str(root / name) for name in IMAGES]


@pytest.mark.parametrize("tool", WRITERS)
def test_splits_in_folders_keep_their_own_images_and_share_their_classes(tmp_path, tool):
    for split, name in (("train", "car"), ("valid", "bicycle")):
        write_tree(tmp_path / split, WRITERS[tool]([Photo("a.jpg", 100, 50, [(name, BOX)])]) | IMAGES)
    train, val = open_dataset(tmp_path), open_dataset(tmp_path, split="val")
    assert (described(train), described(val)) == ([[("car", BOX)]], [[("bicycle", BOX)]])
    assert train.class_names == val.class_names
    assert val[0].read_image.path == str(tmp_path / "valid/images/a.jpg")


@pytest.mark.parametrize("tool", [tool for tool in WRITERS if tool not in ("LabelMe JSON", "VisDrone")])
def test_a_ruined_validation_file_is_not_taken_for_no_split(tmp_path, tool):
    [(name, text)] = WRITERS[tool](PHOTOS).items()
    suffix = name.rpartition(".")[2]
    write_tree(tmp_path, {f"train.{suffix}": text, f"val.{suffix}": text[:5]} | IMAGES)
    assert len(open_dataset(tmp_path)) == 2
    with pytest.raises(InputError, match=rf"val\.{suffix}"):
        open_dataset(tmp_path, split="val")


def shape(kind, *points, label="cat", group=None):
    return {"label": label, "shape_type": kind, "points": points, "group_id": group}


@pytest.mark.parametrize(
    "shapes",
    [
        [shape("rectangle", [50, 45], [10, 5])],
        [shape("polygon", [10, 20], [30, 5], [50, 45])],
        [shape("circle", [30, 25], [42, 41])],
        [shape("polygon", [10, 5], [20, 9], [12, 30], group=0), shape("polygon", [40, 9], [50, 45], group=0)],
    ],
)
def test_labelme_shapes_become_their_boxes(tmp_path, shapes):
    assert described(opened(tmp_path, "a.json", {"shapes": shapes})) == [[("cat", BOX)]]


def test_labelme_names_the_shapes_that_are_no_objects(tmp_path):
    shapes = [shape("point", [1, 1]), shape("polygon", [1, 1], [5, 5], [1, 9], label="__ignore__")]
    dataset = opened(tmp_path, "a.json", {"shapes": shapes})
    assert described(dataset) == [[]] and kinds(dataset.problems) == ["annotation without a box"] * 2


@pytest.mark.parametrize(
    ("element", "box"),
    [
        ('box xtl="10" ytl="20" xbr="50" ybr="30" rotation="90"', [25, 5, 35, 45]),
        ('polygon points="10,20;30,5;50,45"', BOX),
        ('ellipse cx="30" cy="25" rx="20" ry="5" rotation="90"', [25, 5, 35, 45]),
        ('mask rle="0, 1600" left="10" top="5" width="40" height="40"', BOX),
    ],
)
def test_cvat_shapes_become_their_boxes(tmp_path, element, box):
    text = (
        f'<annotations><image name="a.jpg"><{element} label="cat"/><tag label="day"/></image></annotations>'
    )
    assert described(opened(tmp_path, "annotations.xml", text)) == [[("cat", box)]]


def test_a_cvat_project_has_its_subsets_and_its_order_of_classes(tmp_path):
    labels = "".join(f"<label><name>{name}</name></label>" for name in ("dog", "cat"))
    images = "".join(f'<image name="a.jpg" subset="{subset}"/>' for subset in ("Train", "Validation"))
    text = f"<annotations><meta><project><labels>{labels}</labels></project></meta>{images}</annotations>"
    write_tree(
        tmp_path, {"annotations.xml": text, "images/Train/a.jpg": None, "images/Validation/a.jpg": None}
    )
    val = open_dataset(tmp_path, split="val")
    assert val.class_names == ("dog", "cat")
    assert [sample.read_image.path for sample in val] == [str(tmp_path / "images/Validation/a.jpg")]


def test_cvat_video_tracks_are_refused_with_the_way_out(tmp_path):
    with pytest.raises(InputError, match="CVAT for images"):
        opened(tmp_path, "annotations.xml", '<annotations><track label="cat"/></annotations>')


@pytest.mark.parametrize(
    ("results", "box"),
    [
        ([label_studio_result(points=[[10, 10], [50, 30], [20, 90]], polygonlabels=["cat"])], BOX),
        ([label_studio_result(x=30, y=50, radiusX=20, radiusY=40, ellipselabels=["cat"])], BOX),
        ([label_studio_result(1, 1, **RECTANGLE, rectanglelabels=["cat"])], BOX),
        # 20 wide and 10 high, turned clockwise about its top left corner at (50, 5)
        (
            [label_studio_result(x=50, y=10, width=20, height=20, rotation=30, rectanglelabels=["cat"])],
            [45, 5, round(50 + 10 * math.sqrt(3), 6), round(15 + 5 * math.sqrt(3), 6)],
        ),
        (
            [
                label_studio_result(**RECTANGLE) | {"id": "r"},
                label_studio_result(**RECTANGLE, labels=["cat"]) | {"id": "r"},
                {"from_name": "weather", "value": {"choices": ["rain"]}},
            ],
            BOX,
        ),
    ],
)
def test_label_studio_regions_become_their_boxes(tmp_path, results, box):
    assert described(opened(tmp_path, "x.json", [label_studio_task(results)])) == [[("cat", box)]]


@pytest.mark.parametrize(
    "address", ["/data/local-files/?d=photos%2Fa.jpg", "s3://bucket/a.jpg", "https://host.test/a.jpg?key=1"]
)
def test_label_studio_json_min_finds_its_image_by_any_address(tmp_path, address):
    task = {"image": address, "label": [RECTANGLE | {"rectanglelabels": ["cat"]}], "annotation_id": 1}
    dataset = opened(tmp_path, "x.json", [task])
    assert described(dataset) == [[("cat", BOX)]] and dataset[0].image.shape == (50, 100, 3)


def test_label_studio_uses_one_submitted_annotation_of_a_task(tmp_path):
    def annotation(name, **fields):
        return {"result": [label_studio_result(**RECTANGLE, rectanglelabels=[name])], **fields}

    twice = [annotation("cat", updated_at="2024-02"), annotation("dog", updated_at="2024-01")]
    tasks = [
        {"data": {"image": "a.jpg"}, "annotations": twice},
        {"data": {"image": "b.jpg"}, "annotations": [annotation("dog", was_cancelled=True)]},
        {"data": {"image": "c.jpg"}, "annotations": [], "predictions": [annotation("dog")]},
    ]
    dataset = opened(tmp_path, "x.json", tasks)
    assert described(dataset) == [[("cat", BOX)]]
    assert kinds(dataset.problems) == ["image annotated twice", *["image not annotated"] * 2]


def test_label_studio_shapes_of_a_second_image_are_not_put_on_the_first(tmp_path):
    result = label_studio_result(**RECTANGLE, rectanglelabels=["cat"])
    with pytest.raises(InputError, match="several images"):
        opened(tmp_path, "x.json", [label_studio_task([result, result | {"to_name": "thermal"}])])


def test_createml_files_of_one_image_each_make_one_split(tmp_path):
    files = {f"{p.stem}.json": next(iter(WRITERS["Create ML JSON"]([p]).values())) for p in PHOTOS}
    assert described(open_dataset(write_tree(tmp_path, files | IMAGES))) == [photo.boxes for photo in PHOTOS]


@pytest.mark.parametrize(
    "objects",
    [
        {"bbox": [[10, 5, 40, 40]], "category": [7], "id": [0], "area": [1600]},
        {"bbox": [[0.1, 0.1, 0.4, 0.8]], "categories": [7.0]},
        [{"bbox": [10, 5, 40, 40], "label": 7}],
    ],
)
def test_hugging_face_class_numbers_serve_as_names_and_ids(tmp_path, objects):
    dataset = opened(tmp_path, "metadata.jsonl", {"file_name": "images/a.jpg", "objects": objects})
    assert described(dataset) == [[("7", BOX)]] and dataset.category_ids == (7,)


def test_a_json_list_in_place_of_json_lines_is_refused_with_the_way_out(tmp_path):
    with pytest.raises(InputError, match="on a line of its own"):
        opened(tmp_path, "metadata.jsonl", [{"file_name": "images/a.jpg", "objects": []}])


def test_corners_where_sizes_belong_are_refused_until_the_format_is_given(tmp_path):
    line = {"file_name": "images/a.jpg", "objects": {"bbox": [[60, 25, 90, 45]], "category": ["cat"]}}
    with pytest.raises(InputError, match=r"look like xyxy.*--box-format"):
        opened(tmp_path, "metadata.jsonl", line)
    assert described(open_dataset(tmp_path, box_format="xyxy")) == [[("cat", [60, 25, 90, 45])]]
    assert described(open_dataset(tmp_path, box_format="cxcywh")) == [[("cat", [15, 2.5, 105, 47.5])]]


def test_boxes_that_fit_in_two_formats_are_named(tmp_path):
    line = {"file_name": "images/a.jpg", "objects": {"bbox": [[1, 1, 20, 20]], "category": ["cat"]}}
    [problem] = opened(tmp_path, "metadata.jsonl", line).problems
    assert "read as xywh, but could be xyxy" in problem.message
    assert not open_dataset(tmp_path, box_format="xywh").problems


def test_visdrone_saved_by_a_spreadsheet_reads_but_an_error_cell_is_no_comment(tmp_path):
    lines = ',,,,,,,\n"10","5","40","40","1","4","0","0"\n# checked\n'
    assert described(opened(tmp_path, "annotations/a.txt", lines)) == [[("car", BOX)]]
    with pytest.raises(InputError, match="#DIV"):
        opened(tmp_path, "annotations/a.txt", lines + "#DIV/0!,5,40,40,1,4,0,0")


def test_visdrone_regions_and_unscored_boxes_are_no_targets(tmp_path):
    lines = "0,0,9,9,0,0,0,0\n10,5,40,40,1,10,0,1,\n10,5,40,40,0,1,0,0\n0,0,9,9,0,11,0,0\n"
    files = {"annotations/a.txt": lines, "images/a.jpg": None}
    write_tree(tmp_path / "VisDrone2019-DET-val", files)
    dataset = open_dataset(tmp_path, split="val")
    assert described(dataset) == [[("motor", BOX), ("pedestrian", BOX)]]
    assert dataset[0].crowd.tolist() == [False, True] and dataset.category_ids == tuple(range(1, 11))
    assert dataset[0].ignored_regions == ((0, 0, 9, 9),) and not dataset.problems
