"""Where the images come from, and how they are prepared."""

import dataclasses
from typing import Literal

from autoassign_jax.config.validation import Validated, at_least, between, non_empty, positive, such_that
from autoassign_jax.errors import require

MAX_ZOOM = 8.0
"""A zoomed image is held whole before it is cropped, so memory grows with the square of this."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResizeConfig(Validated):
    """The size at which the network sees an image, in training and in prediction."""

    _prefix = "data.resize."

    short_side: int = positive(800)
    """Images are scaled, keeping their ratio, to fit short_side x long_side either way round."""
    long_side: int = positive(1333)
    pad_multiple: int = positive(32)
    """The padded height and width are multiples of this."""

    def _check(self) -> None:
        require(
            self.short_side <= self.long_side,
            f"data.resize.short_side ({self.short_side}) must not exceed data.resize.long_side "
            f"({self.long_side}). Set both.",
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class AugmentConfig(Validated):
    """Random changes to training images. The defaults are the recipe's: a flip and nothing else."""

    _prefix = "data.augment."

    flip_probability: float = between(0.5, 0, 1)
    """Chance of a left-right flip."""
    vertical_flip_probability: float = between(0.0, 0, 1)
    """Chance of a top-bottom flip, for scenes that have no up and down."""
    scale_range: tuple[float, float] = such_that(
        (1.0, 1.0),
        lambda zooms: 0 < zooms[0] <= zooms[1] <= MAX_ZOOM,
        f"(low, high) with 0 < low <= high <= {MAX_ZOOM:g}",
    )
    """Range of an extra zoom. What no longer fits the padded shape is cropped at random."""
    brightness: float = between(0.0, 0, 1)
    """Largest relative change of brightness."""
    contrast: float = between(0.0, 0, 1)
    """Largest relative change of contrast."""
    saturation: float = between(0.0, 0, 1)
    """Largest relative change of saturation."""
    hue: float = between(0.0, 0, 0.5)
    """Largest turn of the hue, as a fraction of the colour circle."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig(Validated):
    """The data set and the input pipeline."""

    _prefix = "data."

    path: str | None = non_empty(None)
    """A TFDS directory, a data set's folder or its annotation file. None uses `default`."""
    images: str | None = non_empty(None)
    """The image folder, where it cannot be found from `path`."""
    default: Literal["scenes", "coco", "none"] = "scenes"
    """What to train on without `path`: generated "scenes", "coco" from TFDS, or "none"."""
    train_split: str | None = non_empty(None)
    """The split to train on. None picks the one that is named like a training split."""
    val_split: str | None = non_empty(None)
    """The split to evaluate on. None picks the one that is named like a validation split."""
    val_fraction: float = such_that(0.2, lambda share: 0 < share < 1, "above 0 and less than 1")
    """The share of images held out for validation where there is no such split."""
    max_train_images: int | None = positive(None)
    """Use only the first so many training images."""
    max_val_images: int | None = positive(None)
    """Use only the first so many validation images."""
    keep_empty_images: bool = False
    """Train on images without boxes too, as background."""
    min_image_size: int = at_least(32, 0)
    """Images with a shorter side than this are left out of training."""
    max_shapes: int = positive(4)
    """The most padded shapes that batches may have. Each costs one compilation."""
    workers: int = at_least(2, 0)
    """Threads that decode and transform images, a batch each. 0 does it in the caller's thread."""
    resize: ResizeConfig = ResizeConfig()
    augment: AugmentConfig = AugmentConfig()
