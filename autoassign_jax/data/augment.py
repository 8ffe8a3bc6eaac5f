"""From an annotated image to a training example: choose the boxes, then resize, crop, flip and recolour."""

from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from autoassign_jax.config.data import AugmentConfig, DataConfig
from autoassign_jax.data.dataset import Sample
from autoassign_jax.data.resize import resize_to, resized_size, scaled_size

MIN_BOX_SIDE = 0.999
"""One pixel, less the rounding of boxes that were stored as fractions of the image."""
MIN_VISIBLE_FRACTION = 0.3
"""A box is dropped when a crop leaves less than this of its area."""
LUMA = (0.299, 0.587, 0.114)
"""The share of red, green and blue in a colour's grey (ITU-R BT.601)."""


class Example(NamedTuple):
    """One image as the network will see it, before padding."""

    image: UInt8[np.ndarray, "height width 3"]
    boxes: Float[np.ndarray, "boxes 4"]
    labels: Int[np.ndarray, " boxes"]

    @classmethod
    def without_boxes(cls, image: UInt8[np.ndarray, "height width 3"]) -> "Example":
        """An example of background only."""
        return cls(image, np.zeros((0, 4)), np.zeros(0, np.int32))


def is_target(sample: Sample) -> Bool[np.ndarray, " boxes"]:
    """The boxes that mmdetection trains on: no crowd, a pixel or more each way, and touching the image."""
    low, high = sample.boxes[:, :2], sample.boxes[:, 2:]
    usable = (high - low >= MIN_BOX_SIDE) & (high > 0) & (low < (sample.width, sample.height))
    return usable[:, 0] & usable[:, 1] & (sample.areas > 0) & ~sample.crowd


def training_example(
    sample: Sample, shape: tuple[int, int], config: DataConfig, rng: np.random.Generator
) -> Example:
    """Read `sample` and change it at random, so that it fits `shape`. Boxes keep their order."""
    augment = config.augment
    zoom = float(np.exp(rng.uniform(*np.log(augment.scale_range))))
    height, width = scaled_size(resized_size(sample.height, sample.width, config.resize), zoom)
    keep = is_target(sample)
    boxes = sample.boxes[keep] * np.array([[width / sample.width, height / sample.height] * 2])
    example = Example(
        resize_to(sample.image, (height, width)),
        np.clip(boxes, 0, [width, height, width, height]),
        sample.labels[keep],
    )
    if height > shape[0] or width > shape[1]:
        example = _crop(example, shape, rng)
    if rng.random() < augment.flip_probability:
        example = _flip(example, axis=1)
    if rng.random() < augment.vertical_flip_probability:
        example = _flip(example, axis=0)
    if augment.brightness or augment.contrast or augment.saturation or augment.hue:
        example = example._replace(image=_recolour(example.image, augment, rng))
    return example


def _crop(example: Example, shape: tuple[int, int], rng: np.random.Generator) -> Example:
    image, boxes, labels = example
    height, width = np.minimum(image.shape[:2], shape)
    top, left = rng.integers(image.shape[0] - height + 1), rng.integers(image.shape[1] - width + 1)
    visible = np.clip(boxes - [left, top, left, top], 0, [width, height, width, height])
    keep = _areas(visible) > MIN_VISIBLE_FRACTION * _areas(boxes)
    return Example(image[top : top + height, left : left + width], visible[keep], labels[keep])


def _areas(boxes: Float[np.ndarray, "boxes 4"]) -> Float[np.ndarray, " boxes"]:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def _flip(example: Example, *, axis: int) -> Example:
    low, high = (0, 2) if axis == 1 else (1, 3)
    boxes = example.boxes.copy()
    boxes[:, [low, high]] = example.image.shape[axis] - boxes[:, [high, low]]
    return Example(cv2.flip(example.image, axis), boxes, example.labels)


def _recolour(
    image: UInt8[np.ndarray, "height width 3"], config: AugmentConfig, rng: np.random.Generator
) -> UInt8[np.ndarray, "height width 3"]:
    """Hue, saturation, contrast and brightness are all affine in RGB, so one pass applies the four."""
    limits = np.array([config.brightness, config.contrast, config.saturation])
    brightness, contrast, saturation = 1 + rng.uniform(-limits, limits)
    angle = 2 * np.pi * rng.uniform(-config.hue, config.hue)

    turn, _ = cv2.Rodrigues(np.full(3, angle / np.sqrt(3)))  # about the axis of the greys
    to_grey = np.tile(LUMA, (3, 1))
    colour = (saturation * np.eye(3) + (1 - saturation) * to_grey) @ turn
    mean_grey = to_grey @ cv2.mean(image)[:3]
    return cv2.transform(image, brightness * np.column_stack([contrast * colour, (1 - contrast) * mean_grey]))
