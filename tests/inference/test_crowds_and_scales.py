"""Prediction gives what is there: every object of a crowd, and those that shrinking would wipe out."""

import json
from pathlib import Path

import cv2
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from autoassign_jax import (
    Dataset,
    DecodeConfig,
    Detector,
    Grid,
    HeadOutputs,
    InputError,
    ResizeConfig,
    evaluate,
)
from autoassign_jax.cli.predict import main
from autoassign_jax.inference.predictor import Predictor
from tests.inference.finder import COLOURS, Finder, assert_same, trained_at

SIDE, STRIDE = 128, 4
SEEN_SIDES = (10, 100)


class Spotter(Finder):
    """Finds any number of bright rectangles that do not touch, if their sides are within `SEEN_SIDES`."""

    def __call__(self, images, image_sizes):
        is_dark, distances = (images <= 127).all(axis=-1), {}
        for axis in (1, 2):
            places = jax.lax.broadcasted_iota(jnp.int32, is_dark.shape, axis)
            last = jax.lax.cummax(jnp.where(is_dark, places, -1), axis)
            following = jax.lax.cummin(jnp.where(is_dark, places, is_dark.shape[axis]), axis, reverse=True)
            distances[axis] = places - last - 1, following - places
        (top, bottom), (left, right) = distances[1], distances[2]
        sides = jnp.stack([left + right, top + bottom], axis=-1)
        is_seen = ((sides >= SEEN_SIDES[0]) & (sides <= SEEN_SIDES[1])).all(axis=-1, keepdims=True)
        logits = jnp.where(is_seen & (images > 127), self.gain[...] * (images / 255 - 0.75), -20)
        maps = logits, jnp.stack([left, top, right, bottom], axis=-1), jnp.full(is_seen.shape, 30)
        return HeadOutputs(*((jnp.float32(x[:, ::STRIDE, ::STRIDE]),) for x in maps), grid=Grid((STRIDE,)))


def spotter(side=SIDE, **decode):
    resize = ResizeConfig(short_side=side, long_side=side)
    detector = Detector(Spotter(), COLOURS, resize=resize, decode=DecodeConfig(**decode), min_score=0.6)
    detector.training = trained_at(1.0).training
    return detector


def painted(height, width, boxes, brightness=255):
    """Each box has the colour of its place in the list."""
    image = np.zeros((height, width, 3), np.uint8)
    for place, (left, top, right, bottom) in enumerate(boxes):
        image[top:bottom, left:right] = brightness * np.eye(3)[place % 3]
    return image


def lattice(height, width, step, side):
    return [
        (x, y, x + side, y + side)
        for y in range(3, height - side, step)
        for x in range(3, width - side, step)
    ]


def assert_finds(prediction, boxes, *, atol=0):
    """Each box once and with its colour, and nothing else."""
    assert len(prediction.boxes) == len(boxes)
    errors = np.abs(prediction.boxes[None] - np.array(boxes)[:, None]).max(axis=2)
    assert errors.min(axis=1).max() <= atol
    assert prediction.labels[errors.argmin(axis=1)].tolist() == [place % 3 for place in range(len(boxes))]


CROWD = lattice(256, 256, 16, 12)
CROWD_IMAGE = painted(256, 256, CROWD)


@pytest.mark.parametrize("decode", [{}, {"max_detections": 400}], ids=["detections", "candidates"])
def test_no_cap_cuts_off_objects_that_reach_the_threshold(decode):
    detector = spotter(256, **decode)
    assert_finds(detector.predict(CROWD_IMAGE), CROWD)
    assert_finds(next(detector.stream([CROWD_IMAGE], min_score=0)), CROWD)


def test_the_cap_holds_for_weak_detections_unless_they_are_asked_for():
    detector, faint = spotter(256), painted(256, 256, CROWD, brightness=155)  # they score 0.19
    assert len(detector.predict(faint).boxes) == 0
    assert len(detector.predict(faint, min_score=0).boxes) == 100
    assert_finds(detector.predict(faint, min_score=0.1), CROWD)


def test_tiles_and_voting_keep_a_whole_crowd():
    boxes = lattice(256, 400, 16, 12)
    detector = spotter(256, voting_iou=0.5, max_detections=70, tile=256)
    assert_finds(detector.predict(painted(256, 400, boxes)), boxes, atol=1e-3)


def test_a_cap_that_is_asked_for_is_obeyed():
    assert len(spotter(256).predict(CROWD_IMAGE, max_detections=7).boxes) == 7
    assert len(next(spotter().stream([CROWD_IMAGE], max_detections=70)).boxes) == 70  # of all its tiles
    with pytest.raises(InputError, match="max_detections must be a whole number above 0"):
        spotter().predict(CROWD_IMAGE, max_detections=0)


@pytest.mark.parametrize(
    ("side", "flags", "count"),
    [(256, "", 256), (SIDE, "", 256), (256, "--max-detections 7", 7), (256, "--size 128 128", 0)],
)
def test_the_command_finds_a_crowd_unless_a_flag_says_otherwise(
    monkeypatch, tmp_path, caplog, side, flags, count
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Detector, "load", lambda *_, config: spotter(side))
    Image.fromarray(CROWD_IMAGE).save("crowd.png")
    assert main(["model", "crowd.png", "--out", "out", "--no-pictures", *flags.split()]) == 0
    assert len(json.loads(Path("out/predictions.json").read_text())) == count
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("side", [256, SIDE], ids=["whole", "tiled"])
def test_evaluation_counts_a_whole_crowd(side, caplog):
    dataset = Dataset.from_arrays([CROWD_IMAGE], [CROWD], [np.arange(len(CROWD)) % 3], COLOURS)
    result = evaluate(spotter(side), dataset)
    assert (result.metrics["AP"], result.max_detections) == (pytest.approx(1), len(CROWD))
    assert not caplog.text


WIDE_SCENES = {
    "2 x 2": (256, 256, lattice(256, 256, 45, 15)),
    "3 x 3": (384, 384, lattice(384, 384, 45, 20)),
    "5 x 5": (640, 640, lattice(640, 640, 75, 20)),
    "a row": (128, 768, lattice(128, 768, 53, 20)),
    "a column": (1024, 128, lattice(1024, 128, 53, 20)),
    "objects on seams": (384, 384, [(10, 10, 30, 30), (70, 70, 132, 132), (160, 240, 222, 302)]),
    "one speck": (900, 1200, [(701, 333, 715, 347)]),
    "a speck beside a large object": (640, 640, [(30, 40, 430, 420), (500, 555, 516, 571)]),
    "a speck in a close-up": (384, 384, [*lattice(300, 300, 140, 110), (350, 350, 364, 364)]),
    "three sizes": (1024, 1024, [(30, 40, 630, 620), (700, 700, 760, 760), (100, 900, 112, 912)]),
}


@pytest.mark.parametrize(("height", "width", "boxes"), WIDE_SCENES.values(), ids=WIDE_SCENES)
def test_objects_that_would_vanish_are_found_once_each(height, width, boxes, caplog):
    image, detector = painted(height, width, boxes), spotter()
    assert len(detector.predict(image, tile=0).boxes) < len(boxes)
    assert_finds(detector.predict(image), boxes, atol=max(height, width) / SIDE)
    assert not caplog.text


def test_a_class_filter_changes_nothing_else_in_a_tiled_image():
    image, detector = painted(384, 384, [(9, 9, 29, 29), (200, 9, 220, 29), (300, 300, 320, 320)]), spotter()
    found = detector.predict(image)
    assert_same(tuple(detector.predict(image, classes=["blue"])), tuple(x[found.labels == 2] for x in found))


def test_a_frame_is_tiled_as_it_was_even_if_the_source_refills_its_buffer():
    boxes = [[(9, 9, 29, 29)], [(300, 300, 320, 320)]]
    buffer = np.empty((384, 384, 3), np.uint8)

    def camera():
        for shown in boxes:
            buffer[...] = painted(384, 384, shown)
            yield buffer

    for found, shown in zip(spotter().stream(camera()), boxes, strict=True):
        assert_finds(found, shown, atol=1)


def test_tiles_can_be_added_to_an_earlier_look_at_the_whole_image():
    image, detector = painted(640, 640, [(30, 40, 430, 420), (500, 555, 516, 571)]), spotter()
    whole, predictor = detector.predict(image, min_score=0, tile=0), Predictor(detector)
    assert predictor.may_zoom(640, 640) and not predictor.may_zoom(SIDE, SIDE)
    assert_same(predictor.search_tiles(image, whole).prediction, detector.predict(image, min_score=0))


class Counted(Spotter):
    """Notes each pass through the network."""

    passes = []  # noqa: RUF012

    def __call__(self, images, image_sizes):
        jax.debug.callback(lambda: self.passes.append(1))
        return super().__call__(images, image_sizes)


@pytest.mark.parametrize(("factor", "most_passes"), [(1, 1), (3, 3), (6, 5)])
def test_a_close_up_in_more_pixels_is_not_tiled(factor, most_passes):
    scene = painted(SIDE, SIDE, [(5, 5, 30, 30), (50, 40, 110, 100), (10, 90, 40, 120)])
    image, detector = (
        cv2.resize(scene, None, fx=factor, fy=factor, interpolation=cv2.INTER_NEAREST),
        spotter(),
    )
    detector.model = Counted()
    Counted.passes.clear()
    found = detector.predict(image, min_score=0)
    jax.effects_barrier()
    assert 1 <= len(Counted.passes) <= most_passes
    assert len(found.boxes) == 3
    assert_same(found, detector.predict(image, min_score=0, tile=0))
