"""From whatever a user calls an image to the padded pixels that the network takes."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int, UInt8
from PIL import Image, ImageOps

from autoassign_jax.config.data import ResizeConfig
from autoassign_jax.data.images import read_image, to_rgb
from autoassign_jax.data.resize import padded_shape, resized_size
from autoassign_jax.errors import InputError, require

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray

COMMON_RATIOS = ((1, 1), (3, 4), (2, 3), (9, 16), (1, 3))
"""Images of these proportions, either way round, are padded no more than they must be. Padding changes
GroupNorm's statistics, and a model that was trained on one ratio has seen next to none."""


def as_rgb(image: Any) -> UInt8[np.ndarray, "height width 3"]:
    """The upright 8-bit RGB pixels of a file, a PIL image or an array."""
    if isinstance(image, str | os.PathLike):
        path = Path(image).expanduser()
        require(not path.is_dir(), f"{path} is a folder. Give a list of its image files.")
        return read_image(path)
    if isinstance(image, Image.Image):
        try:
            return to_rgb(ImageOps.exif_transpose(image) or image)
        except OSError as error:  # Pillow decodes only now
            raise InputError(f"Cannot read the PIL image: {error}. Is its file open and whole?") from error
    require(
        hasattr(image, "__array__"),
        f"An image must be a path, a PIL image or an RGB array, not {type(image).__name__}.",
    )
    return to_rgb(image)


def batch_shape(size: tuple[int, int], config: ResizeConfig) -> tuple[int, int]:
    """The smallest of a few fixed shapes that holds a resized image. Each shape costs a compilation."""
    wide = [resized_size(*ratio, config) for ratio in COMMON_RATIOS] + [(config.short_side, config.long_side)]
    shapes = [
        padded_shape(turned, config) for short, long in wide for turned in ((short, long), (long, short))
    ]
    return min((s for s in shapes if s[0] >= size[0] and s[1] >= size[1]), key=lambda s: s[0] * s[1])


def pad_batch(
    images: Sequence[UInt8[np.ndarray, "_ _ 3"]], shape: tuple[int, int], batch_size: int
) -> tuple[UInt8[np.ndarray, "batch height width 3"], Int[np.ndarray, "batch 2"]]:
    """The images in one array, filled up with blanks, and their heights and widths."""
    batch = np.zeros((batch_size, *shape, 3), np.uint8)
    sizes = np.full((batch_size, 2), shape, np.int32)
    for row, image in enumerate(images):
        height, width = sizes[row] = image.shape[:2]
        batch[row, :height, :width] = image
    return batch, sizes
