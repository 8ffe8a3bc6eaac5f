"""Where the images come from, and how they are prepared."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

from autoassign_jax.config.fields import (
    AUTO,
    OrAuto,
    Validated,
    at_least,
    between,
    non_empty,
    positive,
    such_that,
    without_auto,
)
from autoassign_jax.errors import require

CANVAS_MULTIPLE, MIN_CANVAS = 32, 64
BoxFormat = Literal["xyxy", "xywh", "cxcywh"]

MAX_ZOOM = 8.0
"""A zoomed image is held whole before it is cropped, so memory grows with the square of this."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResizeConfig(Validated):
    """The size at which the network sees an image, in training and in prediction.

    Attributes:
        short_side: Images are scaled, keeping their aspect ratio, so that the shorter side is at most this.
        long_side: The most that the longer side may be.
        pad_multiple: The padded height and width are multiples of this.

    Example:
        >>> small = ResizeConfig(short_side=384, long_side=640)
    """

    _prefix = "data.resize."

    short_side: OrAuto[int] = positive(800)
    long_side: OrAuto[int] = positive(1333)
    pad_multiple: int = positive(32)

    def _check(self) -> None:
        require(
            AUTO in (self.short_side, self.long_side) or self.short_side <= self.long_side,
            f"data.resize.short_side ({self.short_side}) must not exceed data.resize.long_side "
            f"({self.long_side}). Set both.",
        )

    @property
    def landscape_shape(self) -> tuple[int, int]:
        """The padded height and width that hold any resized image that is wider than high."""
        sides = without_auto(self)
        short, long, multiple = sides.short_side, sides.long_side, self.pad_multiple
        return short + -short % multiple, long + -long % multiple


@dataclasses.dataclass(frozen=True, kw_only=True)
class AugmentConfig(Validated):
    """Data augmentation: random changes to the training images. By default there is at most a flip.

    Attributes:
        transform: A function of your own, `transform(image, boxes, labels, rng) -> (image, boxes, labels)`.
            It runs first, on the image at its original size.
        flip_probability: The chance of a left-right flip. "auto" makes it 0.5 if the training set shows that
            a mirror changes no label, and else 0.
        vertical_flip_probability: The chance of a top-bottom flip, for scenes that have no up and down.
        quarter_turn_probability: The chance of a turn by 90 degrees, to the left or to the right.
        mosaic_probability: The chance that a training image is a mosaic of crops of four images.
        mosaic_until: The share of the run after which there are no more mosaics.
        scale_range: The range of an extra zoom, up to 8. What no longer fits is cropped at random.
        brightness: The largest relative change of brightness.
        contrast: The largest relative change of contrast.
        saturation: The largest relative change of saturation.
        hue: The largest turn of the hue, as a fraction of the colour circle, up to 0.5.

    Example:
        >>> stronger = AugmentConfig(scale_range=(0.5, 2.0), brightness=0.2, hue=0.05)
    """

    _prefix = "data.augment."

    transform: Callable[..., Any] | None = None
    flip_probability: OrAuto[float] = between(AUTO, 0, 1)
    vertical_flip_probability: OrAuto[float] = between(0.0, 0, 1)
    quarter_turn_probability: OrAuto[float] = between(0.0, 0, 1)
    mosaic_probability: float = between(0.0, 0, 1)
    mosaic_until: float = between(0.85, 0, 1)
    scale_range: tuple[float, float] = such_that(
        (1.0, 1.0),
        lambda zooms: 0 < zooms[0] <= zooms[1] <= MAX_ZOOM,
        f"(low, high) with 0 < low <= high <= {MAX_ZOOM:g}",
    )
    brightness: float = between(0.0, 0, 1)
    contrast: float = between(0.0, 0, 1)
    saturation: float = between(0.0, 0, 1)
    hue: float = between(0.0, 0, 0.5)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig(Validated):
    """The data set and the input pipeline.

    Attributes:
        path: A TFDS directory, a data set's folder or its annotation file. None uses `default`.
        images: The image folder, where it cannot be found from `path`.
        unlabelled: Photos, videos or folders of them, which the `teacher` labels for the training set.
        max_unlabelled: The most of those photos and frames that are used, evenly spread.
        box_format: What the four numbers of a box are, where a CSV or metadata.jsonl file does not say:
            two corners ("xyxy"), the top left corner and the size ("xywh"), or the centre and the size
            ("cxcywh").
        default: What to train on without `path`: generated "scenes", "coco" from TFDS, or "none".
        train_split: The split to train on. None picks the one that is named like a training split.
        val_split: The split to evaluate on. None picks the one that is named like a validation split.
        val_fraction: The share of images that is held out for validation where there is no such split.
        rename: Pairs of an old and a new class name. Classes that come to share a name are merged.
        classes: Train on these classes alone, by their new names. Objects of the others count as background.
        max_train_images: Use only the first so many training images.
        max_val_images: Use only the first so many validation images.
        keep_empty_images: Train on the images that the labels list without boxes, as background.
        min_image_size: Images with a shorter side than this are left out of training.
        max_shapes: The most padded shapes that training batches may have. Each costs one compilation.
        canvas: Train on square crops with this side, a multiple of 32, in place of whole images. Mosaics,
            quarter turns, tiles and cached features need such crops, by default of the short side.
        cached_views: With a frozen DINOv2, each image has so many fixed augmented copies, whose
            features are computed once. 0 computes them in every step.
        cached_side: The most that a side of such a copy may be, unless `canvas` is larger. The copy of a
            larger image is a crop.
        cache_gib: The most memory, in GiB, that those features and the validation set's take. What does not
            fit is computed again.
        workers: The number of threads that decode and transform images. 0 does it between steps, and None
            chooses from the cores and devices.
        resize: The size at which the network sees an image.
        augment: The data augmentation.

    Example:
        >>> own = DataConfig(path="my_export", val_fraction=0.1, classes=("cat",))
    """

    _prefix = "data."

    path: str | None = non_empty(None)
    images: str | None = non_empty(None)
    unlabelled: tuple[str, ...] = ()
    max_unlabelled: int = positive(300)
    box_format: BoxFormat | None = None
    default: Literal["scenes", "coco", "none"] = "scenes"
    train_split: str | None = non_empty(None)
    val_split: str | None = non_empty(None)
    val_fraction: float = such_that(0.2, lambda share: 0 < share < 1, "above 0 and less than 1")
    rename: tuple[str, ...] = such_that(
        (),
        lambda names: len(names) % 2 == 0 and all(names) and len(set(names[::2])) == len(names[::2]),
        "pairs of names, OLD NEW ..., with each old name once",
    )
    classes: tuple[str, ...] = ()
    max_train_images: int | None = positive(None)
    max_val_images: int | None = positive(None)
    keep_empty_images: bool = True
    min_image_size: int = at_least(32, 0)
    max_shapes: int = positive(4)
    canvas: OrAuto[int | None] = such_that(
        None,
        lambda side: side >= MIN_CANVAS and side % CANVAS_MULTIPLE == 0,
        f"a multiple of {CANVAS_MULTIPLE} from {MIN_CANVAS} up",
    )
    cached_views: OrAuto[int] = at_least(0, 0)
    cached_side: int = positive(640)
    cache_gib: float = at_least(4.0, 0)
    workers: int | None = at_least(None, 0)
    resize: ResizeConfig = ResizeConfig()
    augment: AugmentConfig = AugmentConfig()
