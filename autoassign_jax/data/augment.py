"""Data augmentation: the random changes to one image and its boxes."""

from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float, Int, UInt8

from autoassign_jax.config.data import AugmentConfig, DataConfig
from autoassign_jax.data.dataset import Sample, areas, as_boxes, is_target
from autoassign_jax.data.images import as_rgb
from autoassign_jax.data.resize import Shape, resize_to, resized_size, scaled_size
from autoassign_jax.errors import InputError, require

MIN_VISIBLE_FRACTION = 0.3
"""A box is dropped when a crop leaves less than this of its area."""
ON_OBJECT = 0.5
"""The share of crops that are placed around an object. The others lie anywhere."""
BLANK = (124, 116, 104)
"""The colour around a crop that is too small: ImageNet's mean, which is 0 after normalisation."""
LUMA = (0.299, 0.587, 0.114)
"""The share of red, green and blue in a colour's grey (ITU-R BT.601)."""


class Example(NamedTuple):
    """One image as the network will see it, before padding."""

    image: UInt8[np.ndarray, "height width 3"]
    boxes: Float[np.ndarray, "boxes 4"]
    labels: Int[np.ndarray, " boxes"]

    @property
    def size(self) -> Shape:
        return self.image.shape[0], self.image.shape[1]


def plain_example(sample: Sample) -> Example:
    """The pixels of `sample` with the boxes to train on, unchanged."""
    keep = is_target(sample)
    return Example(sample.image, sample.boxes[keep], sample.labels[keep])


def transformed_example(
    sample: Sample, config: AugmentConfig, rng: np.random.Generator, *, classes: int
) -> Example:
    """`sample` after the user's function. That gets copies, which it may change in place."""
    example = plain_example(sample)
    if config.transform is None:
        return example
    height, width = example.size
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


def whole_image(example: Example, shape: Shape, config: DataConfig, rng: np.random.Generator) -> Example:
    """`example` resized, zoomed and flipped. What then exceeds `shape` is cropped at random."""
    size = resized_size(*example.size, config.resize)
    if config.augment.transform:  # it may have changed the proportions that `shape` was chosen for
        size = scaled_size(size, min(1, shape[0] / size[0], shape[1] / size[1]))
    height, width = scaled_size(size, random_zoom(config.augment, rng))
    example = resized(example, (height, width))
    if height > shape[0] or width > shape[1]:
        top, left = (int(rng.integers(max(slack, 0) + 1)) for slack in (height - shape[0], width - shape[1]))
        example = cropped(example, top, left, shape)
    return reoriented(example, config.augment, rng)


def zoomed_part(
    example: Example, scale: float, shape: Shape, config: AugmentConfig, rng: np.random.Generator
) -> Example:
    """A random part of `example` at `scale`, flipped and turned, and padded to `shape` or its transpose."""
    # Cropped first, so that a large image is never held at its zoomed size.
    part = _at_most(example.size, scaled_size(shape, 1 / scale))
    example = cropped(example, *crop_corner(example, part, rng), part)
    upright = resized(example, _at_most(scaled_size(part, scale), shape))
    example = reoriented(upright, config, rng)
    height, width = shape if example.size == upright.size else shape[::-1]
    image = np.full((height, width, 3), BLANK, np.uint8)
    image[: example.size[0], : example.size[1]] = example.image
    return example._replace(image=image)


def _at_most(size: Shape, limit: Shape) -> Shape:
    return min(size[0], limit[0]), min(size[1], limit[1])


def random_zoom(config: AugmentConfig, rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(*np.log(config.scale_range))))


def resized(example: Example, size: Shape) -> Example:
    """`example` at another height and width, with its boxes cut at the edges."""
    (old_height, old_width), (height, width) = example.size, size
    boxes = example.boxes * np.array([[width / old_width, height / old_height] * 2])
    return Example(resize_to(example.image, size), np.clip(boxes, 0, [width, height] * 2), example.labels)


def crop_corner(example: Example, shape: Shape, rng: np.random.Generator, *, step: int = 1) -> Shape:
    """The top and left of a random crop that fits the image, in multiples of `step`."""
    slack = np.maximum(np.subtract(example.size, shape), 0)
    low, high = np.zeros(2), slack
    if len(example.boxes) and rng.random() < ON_OBJECT:
        x1, y1, x2, y2 = example.boxes[rng.integers(len(example.boxes))]
        low, high = np.sort([np.subtract((y2, x2), shape), (y1, x1)], axis=0).clip(0, slack)
    top, left = rng.integers(low.astype(int) // step, high.astype(int) // step, endpoint=True) * step
    return int(top), int(left)


def cropped(example: Example, top: int, left: int, shape: Shape) -> Example:
    """The part of `example` from this corner, of at most `shape`, with the boxes that it shows enough of."""
    image, boxes, labels = example
    height, width = min(shape[0], image.shape[0] - top), min(shape[1], image.shape[1] - left)
    visible = np.clip(boxes - [left, top, left, top], 0, [width, height, width, height])
    keep = areas(visible) > MIN_VISIBLE_FRACTION * areas(boxes)
    return Example(image[top : top + height, left : left + width], visible[keep], labels[keep])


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


def _flip(example: Example, *, axis: int) -> Example:
    low, high = (0, 2) if axis == 1 else (1, 3)
    boxes = example.boxes.copy()
    boxes[:, [low, high]] = example.image.shape[axis] - boxes[:, [high, low]]
    return Example(cv2.flip(example.image, axis), boxes, example.labels)


def recoloured(example: Example, config: AugmentConfig, rng: np.random.Generator) -> Example:
    """Random hue, saturation, contrast and brightness. All are affine in RGB, so one pass applies them."""
    if not (config.brightness or config.contrast or config.saturation or config.hue):
        return example
    limits = np.array([config.brightness, config.contrast, config.saturation])
    brightness, contrast, saturation = 1 + rng.uniform(-limits, limits)
    angle = 2 * np.pi * rng.uniform(-config.hue, config.hue)

    turn, _ = cv2.Rodrigues(np.full(3, angle / np.sqrt(3)))  # about the axis of the greys
    to_grey = np.tile(LUMA, (3, 1))
    colour = (saturation * np.eye(3) + (1 - saturation) * to_grey) @ turn
    mean_grey = to_grey @ cv2.mean(example.image)[:3]
    matrix = brightness * np.column_stack([contrast * colour, (1 - contrast) * mean_grey])
    return example._replace(image=cv2.transform(example.image, matrix))
