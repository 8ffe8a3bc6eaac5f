import colorsys

import numpy as np
import pytest

from autoassign_jax.config.data import AugmentConfig, DataConfig, ResizeConfig
from autoassign_jax.data.augment import MIN_VISIBLE_FRACTION, training_example
from tests.data.synthetic import make_sample


def transform(sample, seed=0, **augment):
    """The example at twice the size of a 48 x 64 sample."""
    config = DataConfig(
        resize=ResizeConfig(short_side=96, long_side=128),
        augment=AugmentConfig(**({"flip_probability": 0} | augment)),
    )
    return training_example(sample, (96, 128), config, np.random.default_rng(seed))


def test_boxes_are_filtered_scaled_and_clipped_in_order():
    boxes = [
        (50, 40, 70, 60),  # past the edge
        (1, 1, 9, 9),  # a crowd
        (5, 5, 5.9, 20),  # too thin
        (64, 5, 80, 20),  # outside
        (2, 2, 8, 8),  # an empty mask
        (0.4, -3, 1.4, 7),  # one pixel wide, though 1.4 - 0.4 < 1
    ]
    sample = make_sample(
        boxes=boxes, labels=np.arange(6), crowd=np.arange(6) == 1, areas=np.array([9, 9, 9, 9, 0, 9.0])
    )
    example = transform(sample)
    assert example.labels.tolist() == [0, 5]
    np.testing.assert_allclose(example.boxes, [(100, 80, 128, 96), (0.8, 0, 2.8, 14)])


def test_boxes_follow_the_pixels_through_zoom_crop_and_flips():
    sample = make_sample(boxes=[(6, 4, 26, 20)])
    outcomes = set()
    for seed in range(200):
        image, boxes, labels = transform(
            sample, seed, scale_range=(0.5, 2.5), flip_probability=0.5, vertical_flip_probability=0.5
        )
        assert image.shape[0] <= 96 and image.shape[1] <= 128
        rows, columns = np.nonzero(image[..., 0] > 127)
        if len(labels):
            painted = (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
            np.testing.assert_allclose(boxes[0], painted, atol=0.6)
        outcomes.add(len(labels))
    assert outcomes == {0, 1}


def test_a_box_is_dropped_when_a_crop_hides_most_of_it():
    sample = make_sample(boxes=[(0, 0, 32, 24)])
    for seed in range(50):
        example = transform(sample, seed, scale_range=(2, 2))
        visible = np.mean(example.image > 127)  # the whole box would fill the crop
        assert len(example.labels) == (visible > MIN_VISIBLE_FRACTION)


def test_flips_happen_as_often_as_configured():
    flipped = [transform(make_sample(), seed, flip_probability=0.25).boxes[0, 0] > 64 for seed in range(400)]
    assert np.mean(flipped) == pytest.approx(0.25, abs=0.06)


def recoloured(**augment):
    """What becomes of a brown and a grey, whose greys are 100 and 140, over many seeds."""
    image = np.full((48, 64, 3), 140, np.uint8)
    image[:, :32] = (130, 90, 73)
    sample = make_sample(read_image=lambda: image)
    pixels = np.array([transform(sample, seed, **augment).image[0, [0, -1]] for seed in range(100)], float)
    return pixels[:, 0], pixels[:, 1]


def assert_spans(values, low, high):
    assert (np.min(values), np.max(values)) == pytest.approx((low, high), abs=0.06 * (high - low))


def test_brightness_scales_every_channel():
    brown, grey = recoloured(brightness=0.3)
    assert_spans(grey / 140, 0.7, 1.3)
    np.testing.assert_allclose(brown, grey / 140 * [[130, 90, 73]], atol=1)


def test_contrast_scales_about_the_mean_grey():
    brown, grey = recoloured(contrast=0.8)
    assert_spans((grey - 120) / 20, 0.2, 1.8)
    np.testing.assert_allclose((brown + grey) @ [0.299, 0.587, 0.114] / 2, 120, atol=0.6)


def test_saturation_scales_colours_and_leaves_greys():
    brown, grey = recoloured(saturation=0.5)
    assert_spans((brown[:, 0] - brown[:, 2]) / 57, 0.5, 1.5)
    assert np.all(grey == 140)


def test_hue_turns_colours_and_leaves_greys():
    brown, grey = recoloured(hue=1 / 6)
    turns = (
        np.array([colorsys.rgb_to_hsv(*pixel)[0] for pixel in brown]) - colorsys.rgb_to_hsv(130, 90, 73)[0]
    )
    assert_spans((turns + 0.5) % 1 - 0.5, -1 / 6, 1 / 6)
    assert np.all(grey == 140)
