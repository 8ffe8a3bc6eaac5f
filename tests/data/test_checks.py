"""What `check-data` and `train` find wrong with images and boxes."""

import json
from unittest import mock

import cv2
import numpy as np
import pytest

from tests.commands import run_command
from tests.defaults.sets import planned
from tests.formats.exports import coco, write, write_coco, write_image

CONFIG = """
import autoassign_jax as aa
def get_config():
    doubling = aa.ResizeConfig(short_side=100, long_side=200)
    data = aa.DataConfig(resize=doubling, augment=aa.AugmentConfig(flip_probability=0.5))
    return aa.Config(data=data, model=aa.ModelConfig(strides={strides}))
"""


def problems_in(root, strides=(8, 16, 32)):
    """With a config that doubles the images of 100 x 50 pixels, and leaves nothing to the data."""
    config = root / f"config_{strides[0]}.py"
    config.write_text(CONFIG.format(strides=strides))
    printed = run_command("check-data", root, "--config", config, "--json").stdout
    return json.loads(printed)["problems"]


def with_boxes(root, boxes):
    document = coco()
    document["annotations"] += [
        {"id": i, "image_id": 0, "category_id": 1, "bbox": box} for i, box in enumerate(boxes)
    ]
    write_coco(root / "x.json", document, root)
    return root


def twenty_images(root):
    write_coco(root / "train.json", coco([f"{i}.jpg" for i in range(20)]), root)
    write_coco(root / "val.json", coco(["v.jpg"]), root)
    return root


def refusal(root):
    return run_command(
        "train", "--config", "quickstart", "--data", root, "--out", root / "run", status=2
    ).stderr


@pytest.mark.parametrize(
    ("box", "kind"),
    [
        ([20, 20, 0, 9], "empty box"),
        ([40, 40, -19, -19], "reversed corners"),
        ([100, 0, 30, 30], "box outside its image"),
        ([90, -1, 30, 30], "box past the edge"),
        ([10, 5, 40, 40], "repeated box"),
        ([4, 4, 4, 30], "box too small"),  # from the point at 8 to the one at 16
    ],
)
def test_a_bad_box_is_named_by_file_and_entry(tmp_path, box, kind):
    [problem] = problems_in(with_boxes(tmp_path, [box]))
    assert problem["kind"] == kind
    assert (problem["file"], problem["entry"]) == (str(tmp_path / "x.json"), "annotation 0 (a.jpg)")


def test_too_small_means_that_no_point_lies_strictly_inside(tmp_path):
    rng = np.random.default_rng(0)
    boxes = np.hstack([rng.integers(0, 80, (300, 2)), rng.integers(1, 12, (300, 2))]) / 2
    points = np.arange(0, 200, 8)
    expected = {
        f"annotation {i} (a.jpg)"
        for i, (x, y, width, height) in enumerate(2 * boxes)
        if not (any(x < p < x + width for p in points) and any(y < p < y + height for p in points))
    }
    found = [x for x in problems_in(with_boxes(tmp_path, boxes.tolist())) if x["kind"] == "box too small"]
    assert {problem["entry"] for problem in found} == expected and 0 < len(expected) < 300
    assert "--data.resize.short-side" in found[0]["message"] and "--loss.force-topk" in found[0]["message"]


def test_the_models_finest_stride_decides_what_is_too_small(tmp_path):
    write_coco(tmp_path / "x.json", coco(bbox=[4, 4, 4, 30]), tmp_path)
    assert not problems_in(tmp_path, strides=(4, 8))
    [problem] = problems_in(tmp_path, strides=(16, 32))
    assert problem["kind"] == "box too small" and "16 pixels apart" in problem["message"]


def test_a_few_unreadable_images_are_left_out_by_name(tmp_path):
    twenty_images(tmp_path)
    (tmp_path / "3.jpg").unlink()
    write(tmp_path / "7.jpg", (tmp_path / "7.jpg").read_bytes()[:-40])
    plan = planned("--data", tmp_path)
    assert (len(plan.train), len(plan.val)) == (18, 1)
    assert "unreadable image (2)" in plan.log and "3.jpg" in plan.log and "7.jpg" in plan.log


def test_a_name_that_no_file_can_have_is_an_unreadable_image(tmp_path):
    write_coco(tmp_path / "x.json", coco(["a\0.jpg"]))
    assert "1 of the 1 images" in refusal(tmp_path)


def test_many_unreadable_images_stop_the_run(tmp_path):
    twenty_images(tmp_path)
    for i in range(3):
        write_image(tmp_path / f"{i}.jpg", size=(60, 60))
    message = refusal(tmp_path)
    assert "3 of the 20 images" in message and "annotated as 100x50" in message


def test_a_good_image_is_decoded_once_until_it_changes(tmp_path):
    write_coco(tmp_path / "x.json", coco([f"{i}.jpg" for i in range(20)]), tmp_path)
    assert not problems_in(tmp_path)
    write_image(tmp_path / "5.jpg", size=(200, 100))
    with (
        mock.patch.object(cv2, "imdecode", wraps=cv2.imdecode) as decode,
        mock.patch("autoassign_jax.cli.check_data._draw_sheet", return_value=None),  # which reads its own
    ):
        [problem] = problems_in(tmp_path)
    assert (problem["kind"], problem["file"]) == ("image of another size", str(tmp_path / "5.jpg"))
    assert decode.call_count == 1


@pytest.mark.parametrize(
    ("box", "message"), [([0.1, 0.1, 0.5, 0.5], "as fractions"), ([9, 9, 0, 0], "no boxes")]
)
def test_nothing_to_learn_from_stops_the_run(tmp_path, box, message):
    write_coco(tmp_path / "x.json", coco(bbox=box), tmp_path)
    assert message in refusal(tmp_path)


def test_a_misleading_validation_set_is_reported(tmp_path):
    write_coco(tmp_path / "train.json", coco(), tmp_path)
    write_coco(tmp_path / "val.json", coco(categories=[(1, "dog")]))
    log = planned("--data", tmp_path).log
    assert "says nothing about new images" in log and "class without training boxes" in log
