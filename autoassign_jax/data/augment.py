"""From an annotated image to a training example: choose the boxes, then resize, crop, flip and recolour."""

from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float, Int, UInt8

from autoassign_jax.config.data import AugmentConfig, DataConfig
from autoassign_jax.data.arrays import as_boxes, as_rgb
from autoassign_jax.data.dataset import Sample
from autoassign_jax.data.limits import MAX_CLASSES
from autoassign_jax.data.overlap import areas
from autoassign_jax.data.resize import Shape, resize_to, resized_size, scaled_size
from autoassign_jax.data.subset import is_target
from autoassign_jax.errors import InputError, require

MIN_VISIBLE_FRACTION = 0.3
"""A box is dropped when a crop leaves less than this of its area."""
LUMA = (0.299, 0.587, 0.114)
"""The share of red, green and blue in a colour's grey (ITU-R BT.601)."""


class Example(NamedTuple):
    """One image as the network will see it, before padding."""

    image: UInt8[np.ndarray, "height width 3"]
    boxes: Float[np.ndarray, "boxes 4"]
    labels: Int[np.ndarray, " boxes"]


def training_example(
    sample: Sample, shape: Shape, config: DataConfig, rng: np.random.Generator, *, classes: int = MAX_CLASSES
) -> Example:
    """Read `sample` and change it at random, so that it fits `shape`. Boxes keep their order."""
    augment, example = config.augment, transformed_example(sample, config.augment, rng, classes=classes)
    size = resized_size(example.image.shape[0], example.image.shape[1], config.resize)
    if augment.transform:  # it may have changed the proportions that `shape` was chosen for
        size = scaled_size(size, min(1, shape[0] / size[0], shape[1] / size[1]))
    height, width = scaled_size(size, random_zoom(augment, rng))
    example = resized(example, (height, width))
    if height > shape[0] or width > shape[1]:
        top, left = (int(rng.integers(max(slack, 0) + 1)) for slack in (height - shape[0], width - shape[1]))
        example = cropped(example, top, left, shape)
    return recoloured(reoriented(example, augment, rng), augment, rng)


def plain_example(sample: Sample) -> Example:
    """The pixels of `sample` with the boxes to train on, unchanged."""
    keep = is_target(sample)
    return Example(sample.image, sample.boxes[keep], sample.labels[keep])


def resized(example: Example, size: Shape) -> Example:
    """`example` at another height and width, with its boxes cut at the edges."""
    (old_height, old_width, _), (height, width) = example.image.shape, size
    boxes = example.boxes * np.array([[width / old_width, height / old_height] * 2])
    return Example(resize_to(example.image, size), np.clip(boxes, 0, [width, height] * 2), example.labels)


def transformed_example(
    sample: Sample, config: AugmentConfig, rng: np.random.Generator, *, classes: int
) -> Example:
    """`sample` after the user's function. That gets copies, which it may change in place."""
    example = plain_example(sample)
    if config.transform is None:
        return example
    height, width, _ = example.image.shape
    boxes = np.clip(example.boxes, 0, [width, height] * 2)
    result = config.transform(example.image.copy(), boxes, example.labels.copy(), rng)
    try:
        require(
            isinstance(result, tuple | list) and len(result) == 3, "It must return (image, boxes, labels)."
        )
        image, (boxes, labels) = as_rgb(result[0]), as_boxes(result[1], result[2], classes)
    except InputError as error:
        raise InputError(f"data.augment.transform gave a wrong result for {sample.name!r}. {error}") from None
    boxes = np.clip(boxes, 0, [image.shape[1], image.shape[0]] * 2)
    is_visible = areas(boxes) > 0
    return Example(image, boxes[is_visible], labels[is_visible])


def random_zoom(config: AugmentConfig, rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(*np.log(config.scale_range))))


def reoriented(example: Example, config: AugmentConfig, rng: np.random.Generator) -> Example:
    """`example` after the random flips and quarter turns."""
    if rng.random() < (config.flip_probability or 0):
        example = _flip(example, axis=1)
    if rng.random() < config.vertical_flip_probability:
        example = _flip(example, axis=0)
    if config.quarter_turn_probability and rng.random() < config.quarter_turn_probability:
        transposed = Example(cv2.transpose(example.image), example.boxes[:, [1, 0, 3, 2]], example.labels)
        example = _flip(transposed, axis=int(rng.integers(2)))
    return example


def recoloured(example: Example, config: AugmentConfig, rng: np.random.Generator) -> Example:
    if not (config.brightness or config.contrast or config.saturation or config.hue):
        return example
    return example._replace(image=_recolour(example.image, config, rng))


def cropped(example: Example, top: int, left: int, shape: Shape) -> Example:
    """The part of `example` from this corner, of at most `shape`, with the boxes that it shows enough of."""
    image, boxes, labels = example
    height, width = min(shape[0], image.shape[0] - top), min(shape[1], image.shape[1] - left)
    visible = np.clip(boxes - [left, top, left, top], 0, [width, height, width, height])
    keep = areas(visible) > MIN_VISIBLE_FRACTION * areas(boxes)
    return Example(image[top : top + height, left : left + width], visible[keep], labels[keep])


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
