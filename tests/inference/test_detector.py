import dataclasses
import io

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from PIL import ExifTags, Image

from autoassign_jax import Detector, InputError, Prediction, ResizeConfig
from autoassign_jax.data.resize import padded_shape, resized_size
from autoassign_jax.data.shapes import batch_shape
from autoassign_jax.guard import OutOfMemoryWarning
from autoassign_jax.inference import runner
from tests.guard.shortage import exhaust
from tests.inference.finder import Finder, assert_same, make_detector, paint, rectangles

BOX = (30, 12, 150, 81)
IMAGE = paint(150, 200, BOX, label=2)


def test_a_prediction_is_numpy_in_the_original_pixels():
    prediction = make_detector().predict(IMAGE)
    assert isinstance(prediction, Prediction) and all(type(field) is np.ndarray for field in prediction)
    np.testing.assert_allclose(prediction.boxes, [BOX], atol=1)
    np.testing.assert_allclose(prediction.scores, [1 / (1 + np.exp(-5))], rtol=1e-6)
    assert prediction.labels.tolist() == [2]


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


def test_names_and_ids_must_number_as_many_as_the_classes():
    with pytest.raises(InputError, match="3 classes, but 2 class_names"):
        Detector(Finder(), ["a", "b"])
    with pytest.raises(InputError, match="3 classes, but 1 category_ids"):
        Detector(Finder(), ["a", "b", "c"], category_ids=[1])


def test_batches_keep_the_order_and_each_image_its_own_result(monkeypatch):
    dataset = rectangles([(150, 200), (200, 150), (75, 100), (300, 400), (100, 75), (151, 199)])
    detector = make_detector()
    monkeypatch.setattr(runner, "images_per_device", lambda: 3)
    predictions = detector.predict([sample.image for sample in dataset])
    assert_same(predictions[5], detector.predict(dataset[5].image))
    for sample, prediction in zip(dataset, predictions, strict=True):
        np.testing.assert_allclose(prediction.boxes, sample.boxes, atol=sample.height / 96)


def test_a_batch_that_does_not_fit_is_split(monkeypatch):
    images = [sample.image for sample in rectangles([(150, 200)] * 2)]
    wanted, detect = make_detector().predict(images), runner._detect
    monkeypatch.setattr(runner, "images_per_device", lambda: 2)
    monkeypatch.setattr(runner, "_detect", lambda *given: exhaust() if len(given[1]) > 1 else detect(*given))
    with pytest.warns(OutOfMemoryWarning) as warnings:
        assert_same(make_detector().predict(images), wanted)
    assert "in pieces of 1" in str(warnings[-1].message)


def test_detectors_share_their_compilations_but_not_their_weights():
    make_detector().predict(IMAGE)
    compilations = runner._detect.__wrapped__._cache_size()
    other = make_detector()
    other.model.gain.set_value(np.float32(2))
    np.testing.assert_allclose(other.predict(IMAGE[:, :190]).scores[0], 1 / (1 + np.exp(-1)), rtol=1e-6)
    assert runner._detect.__wrapped__._cache_size() == compilations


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
