"""The size at which the network sees an image. Training and prediction share it."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from jaxtyping import Int, UInt8

from autoassign_jax.config.data import ResizeConfig

Shape = tuple[int, int]

COMMON_RATIOS = ((1, 1), (3, 4), (2, 3), (9, 16), (1, 3))
"""Images of these proportions, either way round, are padded no more than they must be. Padding changes
GroupNorm's statistics, and a model that was trained on one ratio has seen next to none."""


def resized_size(height: int, width: int, config: ResizeConfig) -> Shape:
    """The largest height and width of the same ratio that fit short_side x long_side, either way round."""
    return scaled_size((height, width), scale_in_prediction((height, width), config, tile=None))


def scale_in_prediction(size: Shape, config: ResizeConfig, tile: int | None) -> float:
    """By how much prediction enlarges an image, or each of its tiles."""
    short, long = sorted(min(side, tile or side) for side in size)
    return min(config.long_side / long, config.short_side / short)


def scaled_size(size: Shape, scale: float) -> Shape:
    """`size` times `scale` in whole pixels: halves round up, and no side is 0."""
    height, width = size
    return max(1, int(height * scale + 0.5)), max(1, int(width * scale + 0.5))


def padded_shape(size: Shape, config: ResizeConfig) -> Shape:
    """`size` rounded up to the next multiple of `pad_multiple`."""
    height, width = size
    return height + -height % config.pad_multiple, width + -width % config.pad_multiple


def batch_shape(size: Shape, config: ResizeConfig) -> Shape:
    """For prediction: the smallest of a few fixed shapes that holds a resized image."""
    return min((s for s in batch_shapes(config) if s[0] >= size[0] and s[1] >= size[1]), key=math.prod)


def batch_shapes(config: ResizeConfig) -> list[Shape]:
    """Those shapes, the smallest first."""
    wide = [resized_size(*ratio, config) for ratio in COMMON_RATIOS] + [(config.short_side, config.long_side)]
    shapes = [
        padded_shape(turned, config) for short, long in wide for turned in ((short, long), (long, short))
    ]
    return sorted(dict.fromkeys(shapes), key=math.prod)


def resize_image(
    image: UInt8[np.ndarray, "height width 3"], config: ResizeConfig
) -> UInt8[np.ndarray, "new_height new_width 3"]:
    """The image at its `resized_size`."""
    return resize_to(image, resized_size(image.shape[0], image.shape[1], config))


def resize_to(
    image: UInt8[np.ndarray, "height width 3"], size: Shape
) -> UInt8[np.ndarray, "new_height new_width 3"]:
    """OpenCV's bilinear resize, without antialiasing, which the reference weights were trained on."""
    height, width = size
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)


def pad_batch(
    images: Sequence[UInt8[np.ndarray, "_ _ 3"]], shape: Shape, batch_size: int
) -> tuple[UInt8[np.ndarray, "batch height width 3"], Int[np.ndarray, "batch 2"]]:
    """The images in one array, filled up with blanks, and their heights and widths."""
    batch = np.zeros((batch_size, *shape, 3), np.uint8)
    sizes = np.full((batch_size, 2), shape, np.int32)
    for row, image in enumerate(images):
        height, width = sizes[row] = image.shape[:2]
        batch[row, :height, :width] = image
    return batch, sizes
