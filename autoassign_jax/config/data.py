"""Where the images come from, and how they are prepared."""

import dataclasses
import os
from typing import Literal, get_args

from autoassign_jax.errors import require

DefaultData = Literal["scenes", "coco", "none"]
MAX_ZOOM = 8.0
"""A zoomed image is held whole before it is cropped, so memory grows with the square of this."""


def _require_integer(field: str, value: object, *, least: int) -> None:
    require(
        isinstance(value, int) and not isinstance(value, bool) and value >= least,
        f"data.{field} must be a whole number of at least {least}, not {value!r}.",
    )


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _require_fraction(field: str, value: float, *, most: float = 1) -> None:
    require(
        _is_number(value) and 0 <= value <= most,
        f"data.{field} must be a number from 0 to {most}, not {value!r}.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResizeConfig:
    """The size at which the network sees an image, in training and in prediction."""

    short_side: int = 800
    """Images are scaled, keeping their ratio, to fit short_side x long_side either way round."""
    long_side: int = 1333
    pad_multiple: int = 32
    """The padded height and width are multiples of this."""

    def __post_init__(self) -> None:
        for field in ("short_side", "long_side", "pad_multiple"):
            _require_integer(f"resize.{field}", getattr(self, field), least=1)
        require(
            self.short_side <= self.long_side,
            f"data.resize.short_side ({self.short_side}) must not exceed data.resize.long_side "
            f"({self.long_side}). Set both.",
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class AugmentConfig:
    """Random changes to training images. The defaults are the recipe's: a flip and nothing else."""

    flip_probability: float = 0.5
    """Chance of a left-right flip."""
    vertical_flip_probability: float = 0.0
    """Chance of a top-bottom flip, for scenes that have no up and down."""
    scale_range: tuple[float, float] = (1.0, 1.0)
    """Range of an extra zoom. What no longer fits the padded shape is cropped at random."""
    brightness: float = 0.0
    """Largest relative change of brightness."""
    contrast: float = 0.0
    """Largest relative change of contrast."""
    saturation: float = 0.0
    """Largest relative change of saturation."""
    hue: float = 0.0
    """Largest turn of the hue, as a fraction of the colour circle."""

    def __post_init__(self) -> None:
        for field in (
            "flip_probability",
            "vertical_flip_probability",
            "brightness",
            "contrast",
            "saturation",
        ):
            _require_fraction(f"augment.{field}", getattr(self, field))
        _require_fraction("augment.hue", self.hue, most=0.5)
        zooms = self.scale_range
        require(
            isinstance(zooms, tuple | list)
            and len(zooms) == 2
            and all(map(_is_number, zooms))
            and 0 < zooms[0] <= zooms[1] <= MAX_ZOOM,
            f"data.augment.scale_range must be (low, high) with 0 < low <= high <= {MAX_ZOOM:g}, "
            f"not {zooms!r}.",
        )
        object.__setattr__(self, "scale_range", tuple(zooms))  # a list would make the config unhashable


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig:
    """The data set and the input pipeline."""

    path: str | None = None
    """A TFDS directory, a data set's folder or its annotation file. None uses `default`."""
    images: str | None = None
    """The image folder, where it cannot be found from `path`."""
    default: DefaultData = "scenes"
    """What to train on without `path`: generated "scenes", "coco" from TFDS, or "none"."""
    train_split: str | None = None
    """The split to train on. None picks the one that is named like a training split."""
    val_split: str | None = None
    """The split to evaluate on. None picks the one that is named like a validation split."""
    val_fraction: float = 0.2
    """The share of images held out for validation where there is no such split."""
    max_train_images: int | None = None
    """Use only the first so many training images."""
    max_val_images: int | None = None
    """Use only the first so many validation images."""
    keep_empty_images: bool = False
    """Train on images without boxes too, as background."""
    min_image_size: int = 32
    """Images with a shorter side than this are left out of training."""
    max_shapes: int = 4
    """The most padded shapes that batches may have. Each costs one compilation."""
    workers: int = 2
    """Threads that decode and transform images, a batch each. 0 does it in the caller's thread."""
    resize: ResizeConfig = ResizeConfig()
    augment: AugmentConfig = AugmentConfig()

    def __post_init__(self) -> None:
        for field in ("path", "images"):
            if isinstance(value := getattr(self, field), os.PathLike):
                object.__setattr__(self, field, os.fspath(value))  # configs are stored as JSON
        for field in ("path", "images", "train_split", "val_split"):
            value = getattr(self, field)
            require(
                value is None or (isinstance(value, str) and value),
                f"data.{field} must be a non-empty string or None, not {value!r}.",
            )
        require(
            self.default in get_args(DefaultData),
            f"data.default must be one of {', '.join(map(repr, get_args(DefaultData)))}, "
            f"not {self.default!r}. A data set of your own goes in data.path.",
        )
        require(
            _is_number(self.val_fraction) and 0 <= self.val_fraction < 1,
            f"data.val_fraction must be at least 0 and less than 1, not {self.val_fraction!r}.",
        )
        for field in ("max_train_images", "max_val_images"):
            if getattr(self, field) is not None:
                _require_integer(field, getattr(self, field), least=1)
        _require_integer("min_image_size", self.min_image_size, least=0)
        _require_integer("max_shapes", self.max_shapes, least=1)
        _require_integer("workers", self.workers, least=0)
        for field, kind in (
            ("keep_empty_images", bool),
            ("resize", ResizeConfig),
            ("augment", AugmentConfig),
        ):
            value = getattr(self, field)
            require(isinstance(value, kind), f"data.{field} must be of type {kind.__name__}, not {value!r}.")
