"""Where the images come from, and how they are prepared."""

import dataclasses

from autoassign_jax.errors import require


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResizeConfig:
    """The size at which the network sees an image, in training and in prediction."""

    short_side: int = 800
    """Images are scaled, keeping their ratio, to fit short_side x long_side either way round."""
    long_side: int = 1333
    pad_multiple: int = 32
    """The padded height and width are multiples of this."""

    def __post_init__(self) -> None:
        require(
            1 <= self.short_side <= self.long_side,
            f"data.resize needs 1 <= short_side <= long_side, not {self.short_side} and {self.long_side}.",
        )
        require(
            self.pad_multiple >= 1, f"data.resize.pad_multiple must be at least 1, not {self.pad_multiple}."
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig:
    """The data set and the input pipeline."""

    path: str | None = None
    """A TFDS directory, a data set's folder or its annotation file. None uses `default`."""
    images: str | None = None
    """The image folder, where it cannot be found from `path`."""
    default: str = "scenes"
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
    """Threads that decode and transform images."""
    resize: ResizeConfig = ResizeConfig()
    augment: AugmentConfig = AugmentConfig()
