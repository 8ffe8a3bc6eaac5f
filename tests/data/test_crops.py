"""In square crops, boxes and cached features stay with their pixels through every crop, turn and mosaic."""

import dataclasses
import itertools
from collections.abc import Callable

import jax
import numpy as np
import pytest

import autoassign_jax as aa
from autoassign_jax.config.records import with_fields
from autoassign_jax.data.loader import Pipeline

BLANK = (124, 116, 104)
SIZES = [(200, 300), (300, 200), (130, 500), (90, 90)]
WIDE = aa.AugmentConfig(
    scale_range=(0.6, 1.6),
    flip_probability=0.5,
    vertical_flip_probability=0.5,
    quarter_turn_probability=0.5,
    mosaic_probability=0.5,
)


def bars():
    """Black images, each with one bar that has the colour of its label."""
    images, boxes = [], []
    for number, (height, width) in enumerate(SIZES):
        x, y = width // 3, height // 4
        images.append(np.zeros((height, width, 3), np.uint8))
        images[-1][y : y + 24, x : x + 48, number % 3] = 255
        boxes.append([[x, y, x + 48, y + 24]])
    return aa.Dataset.from_arrays(images, boxes, [[0], [1], [2], [0]], ["red", "green", "blue"])


def cell_means(image):
    return image.reshape(len(image) // 16, 16, -1, 16, 3).mean(axis=(1, 3))


@dataclasses.dataclass
class Extractor:
    """Stands in for a backbone, with features that can be checked against the pixels."""

    of_image: Callable
    batch_size: int
    channels: int = 3
    replaces_pixels: bool = False

    def abstract(self, shape):
        return jax.ShapeDtypeStruct((shape[0], shape[1] // 16, shape[2] // 16, self.channels), np.float32)

    def __call__(self, images):
        return [self.of_image(image) for image in images]


def take(count, *, extract=None, at_once=1, start=0, tile=None, total_steps=np.inf, **fields):
    config = aa.DataConfig(resize=aa.ResizeConfig(short_side=256, long_side=256), canvas=128, augment=WIDE)
    config = with_fields(config, {name.replace("__", "."): value for name, value in fields.items()})
    whole = aa.Config(batch_size=2, data=config, decode=aa.DecodeConfig(tile=tile))
    pipeline = Pipeline(bars(), whole, extract and Extractor(extract, at_once))
    return list(itertools.islice(pipeline.batches(start=start, total_steps=total_steps), count))


def boxes_of(batches):
    for batch in batches:
        for image, boxes, labels, valid in zip(
            getattr(batch.images, "pixels", batch.images), *batch.targets, strict=True
        ):
            yield from ((image, box, label) for box, label in zip(boxes[valid], labels[valid], strict=True))


@pytest.mark.parametrize("options", [{}, {"extract": cell_means, "cached_views": 3}, {"tile": 128}])
def test_each_box_is_filled_by_its_bar(options):
    found = list(boxes_of(take(40, **options)))
    assert len(found) > 60
    for image, box, label in found:
        x1, y1, x2, y2 = np.round(box + np.array([2, 2, -2, -2])).astype(int)
        assert (image[y1:y2, x1:x2, label] > 200).all()


def test_the_features_are_those_of_the_pixels_under_them():
    for batch in take(20, extract=cell_means, cached_views=3, canvas=192):
        for image, features in zip(*batch.images, strict=True):
            is_bare = ~features.any(axis=-1) & (cell_means(image) == BLANK).all(axis=-1)
            np.testing.assert_array_equal(features[~is_bare], cell_means(image)[~is_bare])


def test_each_view_is_computed_once_and_a_full_cache_or_a_resume_changes_no_batch(caplog):
    calls = []

    def counting(image):
        calls.append(image.shape)
        return cell_means(image)

    cached = take(30, extract=counting, cached_views=2, workers=0)
    assert len(calls) == 2 * len(SIZES)
    np.testing.assert_equal(take(30, extract=counting, cached_views=2, cache_gib=2e-4), cached)
    assert len(calls) > 50 and caplog.text.count("cache is full") == 1
    np.testing.assert_equal(take(10, extract=cell_means, cached_views=2, start=20), cached[20:])
    np.testing.assert_equal(take(30, extract=cell_means, cached_views=2, at_once=3), cached)


def test_the_last_stretch_has_no_mosaic():
    batches = take(40, total_steps=40, augment__mosaic_probability=1, augment__mosaic_until=0.5)
    most = [batch.targets.valid.sum(axis=1).max() for batch in batches]
    assert max(most[:20]) > 1 and max(most[20:]) == 1


def test_tiles_are_trained_on_at_the_scale_of_prediction_and_turned_both_ways():
    plain = aa.AugmentConfig(quarter_turn_probability=0.5)
    batches = take(20, tile=128, augment=plain, canvas=512)
    sizes = {tuple(np.round(box[2:] - box[:2])) for _, box, label in boxes_of(batches) if label == 1}
    assert sizes == {(96, 48), (48, 96)}
