import dataclasses
import io

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from flax import nnx
from PIL import ExifTags, Image

from autoassign_jax import (
    AutoAssign,
    BackboneConfig,
    DecodeConfig,
    Detector,
    Grid,
    InputError,
    OutOfMemoryWarning,
    Prediction,
    ResizeConfig,
    ViTConfig,
    decode,
    load_config,
)
from autoassign_jax.data.resize import batch_shape, padded_shape, resized_size
from autoassign_jax.inference.predictor import Predictor
from tests.inference.finder import COLOURS, GRIDS, Finder, assert_same, make_detector, paint, rectangles

BOX = (30, 12, 150, 81)
IMAGE = paint(150, 200, BOX, label=2)


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_a_prediction_is_numpy_in_the_original_pixels(grid):
    detector = make_detector(grid=grid)
    prediction = detector.predict(IMAGE)
    assert_same(detector.predict(IMAGE, classes=["blue"]), prediction)
    assert isinstance(prediction, Prediction) and all(type(field) is np.ndarray for field in prediction)
    np.testing.assert_allclose(prediction.boxes, [BOX], atol=1)
    np.testing.assert_allclose(prediction.scores, [1 / (1 + np.exp(-5))], rtol=1e-6)
    assert prediction.labels.tolist() == [2]


@pytest.mark.slow
def test_the_default_architecture_predicts_what_its_network_and_decode_give():
    """That of `finetune_auto`, with a narrow backbone. The points are put where its strides say."""
    backbone = BackboneConfig(depth=18, width=2, style="pytorch", vit=ViTConfig(blocks=1, width=64))
    narrow = {"backbone": backbone, "channels": 16, "tower_depth": 1, "convolution": "xla"}
    shipped = load_config("finetune_auto").model
    config = dataclasses.replace(shipped, num_classes=3, strides=(4, 8, 16, 32), **narrow)
    model, rules = AutoAssign(config, rngs=nnx.Rngs(0)), DecodeConfig(score_threshold=0, max_detections=300)
    detector = Detector(model, COLOURS, resize=ResizeConfig(short_side=32, long_side=32), decode=rules)
    image, sizes = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8), np.array([[32, 32]])
    outputs = jax.jit(lambda model: model(image[None], sizes))(model)
    outputs = dataclasses.replace(outputs, grid=Grid(config.strides, shipped.point_offset))
    *wanted, valid = (np.asarray(field[0]) for field in decode(outputs, sizes, rules))
    for classes, rows in ((None, valid), (["green"], valid & (wanted[2] == 1))):
        found = detector.predict(image, min_score=0, classes=classes)
        assert rows.any()
        for got, field in zip(found, wanted, strict=True):
            np.testing.assert_allclose(got, field[rows], rtol=1e-5, atol=1e-5)


def test_nothing_found_and_nothing_given_are_empty():
    boxes, scores, labels = make_detector().predict(np.zeros_like(IMAGE))
    assert (boxes.shape, scores.shape, labels.shape) == ((0, 4), (0,), (0,))
    assert make_detector().predict([]) == []


def test_every_kind_of_image_gives_the_same_result(tmp_path):
    Image.fromarray(IMAGE).save(path := tmp_path / "猫.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(IMAGE)).save(turned := tmp_path / "turned.png", exif=exif)
    opaque = np.dstack([IMAGE, np.full(IMAGE.shape[:2], 255, np.uint8)])
    detector = make_detector()
    with Image.open(turned) as opened:
        kinds = path, str(path), turned, opened, opaque, IMAGE.astype(np.uint16) * 257, jax.device_put(IMAGE)
        assert_same(detector.predict(kinds), [detector.predict(IMAGE)] * len(kinds))


def cut_short():
    Image.fromarray(IMAGE).save(file := io.BytesIO(), "JPEG")
    return Image.open(io.BytesIO(file.getvalue()[:-300]))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (IMAGE / 255, "ambiguous"),
        (IMAGE.transpose(2, 0, 1), "Move channels"),
        (IMAGE[None], "as a list"),
        (IMAGE[:0], "shape"),
        (None, "not NoneType"),
        (b"bytes", "given as bytes: it is empty, damaged"),
        ("missing.jpg", "no such file"),
        (["."], "is a folder"),
        (cut_short(), "PIL image"),
    ],
    ids=range(9),
)
def test_what_is_no_image_is_refused_with_the_cause(image, message):
    with pytest.raises(InputError, match=message):
        make_detector().predict(image)


def test_sections_of_a_shipped_config_can_be_given_or_assigned_as_they_are():
    config = load_config("finetune_auto")
    detector = Detector(Finder(), COLOURS, resize=config.data.resize)
    detector.decode = config.decode
    decode = DecodeConfig(score_threshold=0.01, threshold_on="score", iou_threshold=0.5, voting_iou=0.7)
    assert (detector.resize, detector.decode) == (ResizeConfig(), decode)
    assert_same(make_detector().predict(IMAGE, tile=config.decode.tile), make_detector().predict(IMAGE))


def test_names_and_ids_must_number_as_many_as_the_classes():
    with pytest.raises(InputError, match="3 classes, but 2 class_names"):
        Detector(Finder(), ["a", "b"])
    with pytest.raises(InputError, match="3 classes, but 1 category_ids"):
        Detector(Finder(), ["a", "b", "c"], category_ids=[1])


def in_batches(detector, images, *, devices=1, batch_size):
    """A CPU takes one image at a time, unless it is told to do as an accelerator does."""
    predictor = Predictor(detector, devices=jax.devices()[:devices], batch_size=batch_size)
    return [found.prediction for _, found in predictor.each(images, np.asarray)]


def test_batches_keep_the_order_and_each_image_its_own_result():
    dataset = rectangles([(150, 200), (200, 150), (75, 100), (300, 400), (100, 75), (151, 199)])
    predictions = in_batches(make_detector(), [sample.image for sample in dataset], batch_size=3)
    assert_same(predictions[5], make_detector().predict(dataset[5].image))
    for sample, prediction in zip(dataset, predictions, strict=True):
        np.testing.assert_allclose(prediction.boxes, sample.boxes, atol=sample.height / 96)


class Cramped(Finder):
    """Runs out of memory with more images on a device, or on more devices, than it is given."""

    def __init__(self, images, devices):
        super().__init__()
        self.most_images, self.most_devices = images, devices

    def __call__(self, images, image_sizes):
        if len(images) > self.most_images or jax.sharding.get_abstract_mesh().size > self.most_devices:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 1024 bytes.")
        return super().__call__(images, image_sizes)


@pytest.mark.parametrize(
    ("devices", "batch_size", "room", "remedy"),
    [(1, 2, (1, 1), "in pieces of 1"), (2, 4, (1, 2), "in pieces of 2"), (2, 2, (2, 1), "on the CPU")],
)
def test_a_shortage_of_memory_changes_no_result(devices, batch_size, room, remedy):
    images, detector = [sample.image for sample in rectangles([(150, 200)] * 8)], make_detector()
    wanted = detector.predict(images)
    detector.model = Cramped(*room)
    with pytest.warns(OutOfMemoryWarning) as warnings:
        assert_same(in_batches(detector, images, devices=devices, batch_size=batch_size), wanted)
    assert [remedy in str(warning.message) for warning in warnings].count(True) == 1


class Traced(Finder):
    """Notes each time that it is traced for a compilation."""

    traces = []  # noqa: RUF012

    def __call__(self, images, image_sizes):
        self.traces.append(images.shape)
        return super().__call__(images, image_sizes)


def test_detectors_share_their_compilations_but_not_their_weights():
    first, other = make_detector(), make_detector()
    first.model, other.model = Traced(), Traced()
    other.model.gain.set_value(np.float32(2))
    first.predict(IMAGE)
    Traced.traces.clear()
    scores = other.predict(IMAGE[:, :190], classes=["blue"], min_score=0.1).scores
    np.testing.assert_allclose(scores[0], 1 / (1 + np.exp(-1)), rtol=1e-6)
    assert not Traced.traces


@hypothesis.given(st.integers(1, 9000), st.integers(1, 9000), st.integers(1, 900), st.integers(0, 900))
def test_every_image_fits_its_shape(height, width, short_side, more):
    config = ResizeConfig(short_side=short_side, long_side=short_side + more)
    size = resized_size(height, width, config)
    assert all(
        side >= least and side % 32 == 0 for side, least in zip(batch_shape(size, config), size, strict=True)
    )


def test_there_are_few_shapes_and_those_of_common_photos_are_tight():
    config = ResizeConfig()
    sizes = [resized_size(500, width, config) for width in range(1, 4000)]
    assert len({batch_shape(size, config) for size in sizes}) == 11
    for photo in ((480, 640), (640, 427), (1080, 1920), (512, 512)):
        size = resized_size(*photo, config)
        assert batch_shape(size, config) == padded_shape(size, config)


@pytest.mark.slow
def test_a_checkpoint_predicts_as_mmdetection_also_after_saving(shared, tmp_path):
    case = np.load(shared("golden/model_small.npz"))
    detector = Detector.load(shared("golden/model_small.pth"))
    detector.resize = ResizeConfig(short_side=181, long_side=203)
    detector.class_names, detector.category_ids = ("猫", "b", "c"), (5, "x", 9)
    detector.save(tmp_path / "model")
    loaded = Detector.load(tmp_path / "model")
    assert (loaded.class_names, loaded.category_ids) == (detector.class_names, detector.category_ids)
    boxes, scores, labels = loaded.predict(case["image"], min_score=0)
    valid = case["det_valid"]
    np.testing.assert_array_equal(labels, case["det_labels"][valid])
    np.testing.assert_allclose(scores, case["det_scores"][valid], atol=1e-5, rtol=0)
    np.testing.assert_allclose(boxes / np.tile(case["scale_factor"], 2), case["det_boxes"][valid], atol=1e-2)


def test_assign_scales_the_boxes_and_leaves_out_crowds():
    sample = dataclasses.replace(
        rectangles([(48, 64)])[0],
        boxes=np.array([[0.0, 0, 9, 9], [4, 6, 54, 45]]),
        labels=np.array([1, 0]),
        crowd=np.array([True, False]),
        areas=np.ones(2),
    )
    image, assignment = make_detector().assign(sample)
    assert image.shape == (96, 128, 3)
    np.testing.assert_array_equal(assignment.boxes, [[8, 12, 108, 90]])
    assert sum(level.sum() for level in assignment.positive_weights) == pytest.approx(1)
    assert assignment.confidence[0].max() > 0.9
    with pytest.raises(InputError, match="class beyond"):
        make_detector().assign(dataclasses.replace(sample, labels=np.array([0, 3])))
