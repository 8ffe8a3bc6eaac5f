import numpy as np
import pytest

from autoassign_jax import Config, ModelConfig
from autoassign_jax.config.data import DataConfig, ResizeConfig
from autoassign_jax.data import checks
from autoassign_jax.data.checks import check_boxes, readable_images
from autoassign_jax.data.problems import Problems
from autoassign_jax.errors import InputError
from autoassign_jax.formats.open import open_dataset
from autoassign_jax.training.datasets import load_splits, report_on, select_images
from tests.data.exports import coco, kinds, write, write_coco, write_image

DOUBLING = DataConfig(resize=ResizeConfig(short_side=100, long_side=200))


def problems_of(root, boxes):
    document = coco()
    document["annotations"] += [
        {"id": i, "image_id": 0, "category_id": 1, "bbox": b} for i, b in enumerate(boxes)
    ]
    problems = Problems()
    dataset = open_dataset(write_coco(root / "x.json", document, root))
    check_boxes(
        readable_images(dataset, problems, name="x"),
        Config(data=DOUBLING),
        problems,
        name="x",
        is_training=True,
    )
    return problems


def twenty_images(root):
    write_coco(root / "train.json", coco([f"{i}.jpg" for i in range(20)]), root)
    write_coco(root / "val.json", coco(["v.jpg"]), root)
    return DataConfig(path=str(root))


def check(config):
    data = select_images(load_splits(config, None, None), Config(data=config), {})
    report_on(data, Config(data=config))
    return data.train, data.val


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
    [problem] = problems_of(tmp_path, [box])
    assert (problem.kind, problem.file, problem.entry) == (
        kind,
        str(tmp_path / "x.json"),
        "annotation 0 (a.jpg)",
    )


def test_too_small_means_that_no_point_lies_strictly_inside(tmp_path):
    rng = np.random.default_rng(0)
    boxes = np.hstack([rng.integers(0, 80, (300, 2)), rng.integers(1, 12, (300, 2))]) / 2
    points = np.arange(0, 200, 8)
    expected = {
        f"annotation {i} (a.jpg)"
        for i, (x, y, width, height) in enumerate(2 * boxes)
        if not (any(x < p < x + width for p in points) and any(y < p < y + height for p in points))
    }
    found = [problem for problem in problems_of(tmp_path, boxes.tolist()) if problem.kind == "box too small"]
    assert {problem.entry for problem in found} == expected and 0 < len(expected) < 300
    assert "--data.resize.short-side" in found[0].message and "--loss.force-topk" in found[0].message


def test_the_models_finest_stride_decides_what_is_too_small(tmp_path):
    dataset = open_dataset(write_coco(tmp_path / "x.json", coco(bbox=[4, 4, 4, 30]), tmp_path))
    problems = Problems()
    for strides in ((4, 8), (16, 32)):
        config = Config(data=DOUBLING, model=ModelConfig(strides=strides))
        check_boxes(dataset, config, problems, name="x", is_training=True)
    assert len(problems) == 1 and "16 pixels apart" in problems[0].message


def test_a_few_unreadable_images_are_left_out_by_name(tmp_path, caplog):
    config = twenty_images(tmp_path)
    (tmp_path / "3.jpg").unlink()
    write(tmp_path / "7.jpg", (tmp_path / "7.jpg").read_bytes()[:-40])
    train, val = check(config)
    assert (len(train), len(val)) == (18, 1)
    assert "unreadable image (2)" in caplog.text and "3.jpg" in caplog.text and "7.jpg" in caplog.text


def test_a_name_that_no_file_can_have_is_an_unreadable_image(tmp_path):
    write_coco(tmp_path / "x.json", coco(["a\0.jpg"]))
    with pytest.raises(InputError, match="1 of the 1 images"):
        check(DataConfig(path=str(tmp_path)))


def test_many_unreadable_images_stop_the_run(tmp_path):
    config = twenty_images(tmp_path)
    for i in range(3):
        write_image(tmp_path / f"{i}.jpg", size=(60, 60))
    with pytest.raises(InputError, match=r"3 of the 20 images.*annotated as 100x50"):
        check(config)


def test_a_good_image_is_decoded_once_until_it_changes(tmp_path, monkeypatch):
    config, judged, judge = twenty_images(tmp_path), [], checks._judge
    check(config)
    monkeypatch.setattr(checks, "_judge", lambda file: judged.append(file.path) or judge(file))
    write(tmp_path / "5.jpg", "ruined")
    assert len(check(config)[0]) == 19 and judged == [str(tmp_path / "5.jpg")]


def test_an_image_of_another_size_is_kept_with_a_warning(tmp_path):
    dataset, problems = open_dataset(write_coco(tmp_path / "x.json", coco(), tmp_path)), Problems()
    write_image(tmp_path / "a.jpg", size=(200, 100))
    assert len(readable_images(dataset, problems, name="x")) == 1
    assert kinds(problems) == ["image of another size"]


@pytest.mark.parametrize(
    ("box", "message"), [([0.1, 0.1, 0.5, 0.5], "as fractions"), ([9, 9, 0, 0], "no boxes")]
)
def test_nothing_to_learn_from_stops_the_run(tmp_path, box, message):
    write_coco(tmp_path / "x.json", coco(bbox=box), tmp_path)
    with pytest.raises(InputError, match=message):
        check(DataConfig(path=str(tmp_path)))


def test_a_misleading_validation_set_is_reported(tmp_path, caplog):
    write_coco(tmp_path / "train.json", coco(), tmp_path)
    write_coco(tmp_path / "val.json", coco(categories=[(1, "dog")]))
    check(DataConfig(path=str(tmp_path)))
    assert "says nothing about new images" in caplog.text and "class without training boxes" in caplog.text
