import colorsys

import numpy as np
import pytest

import autoassign_jax as aa
from tests.data.synthetic import make_dataset, make_sample

MIN_VISIBLE_FRACTION = 0.3


def augmented(sample, count, **augment):
    """So many draws of the image, boxes and labels, at twice the size of a 48 x 64 sample."""
    data = aa.DataConfig(
        resize=aa.ResizeConfig(short_side=96, long_side=128),
        augment=aa.AugmentConfig(**({"flip_probability": 0} | augment)),
        workers=0,
    )
    batch = next(aa.batches(make_dataset([sample]), aa.Config(batch_size=count, data=data)))
    rows = zip(batch.images, batch.image_sizes, *batch.targets, strict=True)
    return [(image[:h, :w], boxes[valid], labels[valid]) for image, (h, w), boxes, labels, valid in rows]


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
        boxes=boxes, labels=np.arange(6) % 3, crowd=np.arange(6) == 1, areas=np.array([9, 9, 9, 9, 0, 9.0])
    )
    ((_, boxes, labels),) = augmented(sample, 1)
    assert labels.tolist() == [0, 2]
    np.testing.assert_array_equal(boxes, np.float32([(100, 80, 128, 96), (0.8, 0, 2.8, 14)]))


def test_boxes_follow_the_pixels_through_zoom_crop_and_flips():
    sample = make_sample(boxes=[(6, 4, 26, 20)])
    outcomes = set()
    flips = {"flip_probability": 0.5, "vertical_flip_probability": 0.5}
    for image, boxes, labels in augmented(sample, 200, scale_range=(0.5, 2.5), **flips):
        rows, columns = np.nonzero(image[..., 0] > 127)
        if len(labels):
            painted = (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
            np.testing.assert_allclose(boxes[0], painted, atol=0.6)
        outcomes.add(len(labels))
    assert outcomes == {0, 1}


def test_a_box_is_dropped_when_a_crop_hides_most_of_it():
    sample = make_sample(boxes=[(0, 0, 32, 24)])
    for image, _, labels in augmented(sample, 50, scale_range=(2, 2)):
        visible = np.mean(image > 127)  # the whole box would fill the crop
        assert len(labels) == (visible > MIN_VISIBLE_FRACTION)


def test_flips_happen_as_often_as_configured():
    flipped = [boxes[0, 0] > 64 for _, boxes, _ in augmented(make_sample(), 400, flip_probability=0.25)]
    assert np.mean(flipped) == pytest.approx(0.25, abs=0.06)


def recoloured(**augment):
    """What becomes of a brown and a grey, whose greys are 100 and 140, over many draws."""
    image = np.full((48, 64, 3), 140, np.uint8)
    image[:, :32] = (130, 90, 73)
    sample = make_sample(read_image=lambda: image)
    pixels = np.array([image[0, [0, -1]] for image, _, _ in augmented(sample, 100, **augment)], float)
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
