"""The data set that every reader returns: a sequence of samples, each an image with its boxes."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple, Self, overload

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from autoassign_jax.data.images import ImageFile, ImageLike, as_rgb, image_size
from autoassign_jax.data.pixels import Pixels
from autoassign_jax.data.problems import Problem
from autoassign_jax.errors import InputError, require

MIN_BOX_SIDE = 0.999
"""One pixel, less the rounding of boxes that were stored as fractions of the image."""
THUMBNAIL = 16


class Look(NamedTuple):
    """What recognises an image and its copies."""

    fingerprint: str
    """A hash of its pixels."""
    thumbnail: bytes
    """Its grey levels on a square of `THUMBNAIL` pixels."""


class ImageRecord(functools.partial[np.ndarray]):
    """Reads an image from a published set's records, which are too many to decode before each run."""


@dataclasses.dataclass(frozen=True, slots=True)
class Origin:
    """Where a sample's boxes are written, so that a message can point at one."""

    file: str
    noun: str
    """What the file calls a box: "annotation", "object" or "line"."""
    entries: Sequence[object] | np.ndarray
    """The id or number of each box."""


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Sample:
    """One image and its boxes, as annotated. The pixels are read only when `image` is asked for.

    Attributes:
        name: The image's file name, for messages and results.
        image_id: Its id in the annotations.
        height: Its height in pixels.
        width: Its width in pixels.
        boxes: x1, y1, x2, y2 in pixels, as float64. A box may be empty, or reach past the edge.
        labels: Indices into the data set's `class_names`.
        crowd: Marks regions that are no training target, and that evaluation neither rewards nor punishes.
        areas: What evaluation sorts into small, medium and large: the mask's area where there is one.
        read_image: A function that returns the pixels.
        origin: Where the boxes are written, for messages.
        absent_labels: In a federated data set such as LVIS, the classes that are known not to be in the
            image. Of the other classes without a box, nothing is known. None in any other data set.
        partial_labels: In a federated data set, the classes of which only some objects have a box.
        is_unlabelled: Nobody has labelled the image, or labels of it were left out. If it has no boxes, it
            may still show objects, and so is no background.
        is_model_labelled: Its boxes are a teacher's detections.
        look: What recognises its copies, once the checks of the data have decoded it.
        ignored_regions: x1, y1, x2, y2 of regions in which no box of any class is scored, as in VisDrone.

    Example:
        >>> sample = generate_scenes(1, seed=0)[0]
        >>> sample.image.shape, len(sample.boxes) == len(sample.labels)
        ((128, 128, 3), True)
    """

    name: str
    image_id: int | str
    height: int
    width: int
    boxes: Float[np.ndarray, "boxes 4"]
    labels: Int[np.ndarray, " boxes"]
    crowd: Bool[np.ndarray, " boxes"]
    areas: Float[np.ndarray, " boxes"]
    read_image: Callable[[], Pixels] = dataclasses.field(repr=False)
    origin: Origin | None = dataclasses.field(default=None, repr=False)
    absent_labels: tuple[int, ...] | None = dataclasses.field(default=None, repr=False)
    partial_labels: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    is_unlabelled: bool = dataclasses.field(default=False, repr=False)
    is_model_labelled: bool = dataclasses.field(default=False, repr=False)
    look: Look | None = dataclasses.field(default=None, repr=False)
    ignored_regions: tuple[tuple[float, ...], ...] = dataclasses.field(default=(), repr=False)

    @property
    def image(self) -> Pixels:
        """The RGB pixels, decoded anew each time. Raises `InputError` if they cannot be read."""
        return self.read_image()


def file_of(sample: Sample) -> ImageFile | None:
    """The sample's image file, unless it is an array or lies in a record."""
    return sample.read_image if isinstance(sample.read_image, ImageFile) else None


def shown_name(sample: Sample) -> str:
    """The name for a report or a picture that may be passed on. An absolute path loses its folders."""
    path = PureWindowsPath(sample.name)  # which takes the slashes of any system
    return path.name if path.root or sample.name.startswith("~") else sample.name


def path_of(sample: Sample) -> str:
    """The path of the sample's image file, or else its name."""
    file = file_of(sample)
    return file.path if file else sample.name


def is_target(sample: Sample) -> Bool[np.ndarray, " boxes"]:
    """The boxes that mmdetection trains on: no crowd, a pixel or more each way, and touching the image."""
    low, high = sample.boxes[:, :2], sample.boxes[:, 2:]
    usable = (high - low >= MIN_BOX_SIDE) & (high > 0) & (low < (sample.width, sample.height))
    return usable[:, 0] & usable[:, 1] & (sample.areas > 0) & ~sample.crowd


def is_labelled(sample: Sample) -> bool:
    """Whether the sample's boxes, even if there are none, say what it shows."""
    return bool(len(sample.labels)) or not sample.is_unlabelled


def is_background(sample: Sample) -> bool:
    """Whether the labels say that there is no object. In a federated set they say so of some classes only."""
    return not (len(sample.labels) or sample.is_unlabelled or sample.absent_labels is not None)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Dataset(Sequence[Sample]):
    """A sequence of samples: one split of a data set. `open_dataset` and `from_arrays` make one.

    Attributes:
        samples: The images with their boxes.
        class_names: The name of each label.
        category_ids: The id that the annotations give each class, which results must use.
        problems: What was found to be wrong when it was read.

    Example:
        >>> scenes = generate_scenes(10, seed=0)
        >>> len(scenes[:8]), scenes.class_names
        (8, ('circle', 'square', 'triangle'))
    """

    samples: Sequence[Sample] = dataclasses.field(repr=False)
    class_names: tuple[str, ...]
    category_ids: tuple[int | str, ...]
    problems: tuple[Problem, ...] = dataclasses.field(default=(), repr=False)

    @classmethod
    def from_arrays(
        cls,
        images: Iterable[ImageLike],
        boxes: Iterable[ArrayLike],
        labels: Iterable[ArrayLike],
        class_names: Sequence[str],
    ) -> Self:
        """A data set of images and boxes that a program already holds.

        Args:
            images: RGB arrays, PIL images or paths, of any sizes. A file is read whenever it is used.
            boxes: For each image, its boxes as rows of x1, y1, x2, y2 in pixels. There may be none.
            labels: For each image, the class of each box, as an index into `class_names`.
            class_names: The name of each class.

        Returns:
            The data set. Its category ids are the labels.

        Example:
            >>> images = [np.zeros((48, 64, 3), np.uint8), np.zeros((64, 64, 3), np.uint8)]
            >>> dataset = Dataset.from_arrays(images, [[[4, 4, 30, 20]], []], [[1], []], ["cat", "dog"])
            >>> [len(sample.boxes) for sample in dataset]
            [1, 0]
        """
        names = tuple(map(str, class_names))
        require(
            names and not isinstance(class_names, str) and len(set(names)) == len(names),
            f"class_names must be a list with a name of its own for each class, not {class_names!r}.",
        )
        require(not isinstance(images, str | os.PathLike), "images must be a list of arrays or paths.")
        columns = list(images), list(boxes), list(labels)
        counts = [len(column) for column in columns]
        require(len(set(counts)) == 1, f"images, boxes and labels must be equally long, not {counts}.")
        samples = [_sample(index, *row, len(names)) for index, row in enumerate(zip(*columns, strict=True))]
        corners = [sample.boxes.max() for sample in samples if len(sample.boxes)]
        require(
            max(corners, default=np.inf) > 1,
            "Every box lies within the first pixel. Multiply the coordinates by the image's size.",
        )
        return cls(samples=samples, class_names=names, category_ids=tuple(range(len(names))))

    def __len__(self) -> int:
        return len(self.samples)

    def __iter__(self) -> Iterator[Sample]:
        return iter(self.samples)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Sample | Self:
        if isinstance(index, slice):
            return self.select(range(len(self))[index])
        return self.samples[index]

    def select(self, indices: Iterable[int]) -> Self:
        """Pick some of the samples, to make a split of your own or a quick trial.

        Args:
            indices: The positions of the samples, in the order that they should have.

        Returns:
            A data set of those samples, with the same classes.

        Example:
            >>> scenes = generate_scenes(10, seed=0)
            >>> len(scenes.select([7, 2, 5]))
            3
        """
        return dataclasses.replace(self, samples=[self.samples[i] for i in indices])


def has_targets(dataset: Dataset) -> bool:
    return any(is_target(sample).any() for sample in dataset)


def relabelled(sample: Sample, new_labels: Int[np.ndarray, " classes"]) -> Sample:
    """`sample` with the new label of each class. A class whose new label is -1 is left out."""

    def renumbered(old: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(set(new_labels[list(old)].tolist()) - {-1}))

    def wholly_absent(old: tuple[int, ...]) -> tuple[int, ...]:  # a merged class is, if all its parts are
        return tuple(sorted(set(renumbered(old)) - set(np.delete(new_labels, old).tolist())))

    labels = new_labels[sample.labels.astype(int)]  # an empty array that a program made may be of floats
    rows = np.flatnonzero(labels >= 0)
    origin = sample.origin
    return dataclasses.replace(
        sample,
        boxes=sample.boxes[rows],
        labels=labels[rows],
        crowd=sample.crowd[rows],
        areas=sample.areas[rows],
        origin=origin and dataclasses.replace(origin, entries=[origin.entries[row] for row in rows.tolist()]),
        absent_labels=sample.absent_labels and wholly_absent(sample.absent_labels),
        partial_labels=renumbered(sample.partial_labels),
    )


def _sample(index: int, image: ImageLike, boxes: ArrayLike, labels: ArrayLike, classes: int) -> Sample:
    read_image: Callable[[], Pixels]
    try:
        if isinstance(image, str | os.PathLike):
            name, path = str(image), Path(image).expanduser()
            height, width = image_size(path)
            read_image = ImageFile(str(path), height, width)
        else:
            name, pixels = f"image {index}", as_rgb(image)
            height, width, _ = pixels.shape
            read_image = functools.partial(as_rgb, pixels)
        corners, indices = as_boxes(boxes, labels, classes)
    except InputError as error:
        raise InputError(f"Image {index}: {error}") from None
    return Sample(
        name=name,
        image_id=index + 1,
        height=height,
        width=width,
        boxes=corners,
        labels=indices,
        crowd=np.zeros(len(indices), bool),
        areas=areas(corners),
        read_image=read_image,
    )


def as_boxes(
    boxes: Any, labels: Any, classes: int
) -> tuple[Float[np.ndarray, "boxes 4"], Int[np.ndarray, " boxes"]]:
    """Copies of one image's boxes and labels. Raises `InputError` for what would be misread."""
    try:
        corners, indices = np.array(boxes, np.float64), np.array(labels, np.float64)
    except (TypeError, ValueError):
        raise InputError("Boxes must be rows of four numbers, and labels indices into class_names.") from None
    corners = corners if corners.size else corners.reshape(0, 4)
    require(
        corners.ndim == 2 and corners.shape[1] == 4 and indices.shape == corners.shape[:1],
        f"Boxes and labels must have the shapes (n, 4) and (n,), not {corners.shape} and {indices.shape}.",
    )
    is_sound = np.isfinite(corners).all(axis=1) & (corners[:, 2:] >= corners[:, :2]).all(axis=1)
    if not is_sound.all():
        raise InputError(
            f"The box {corners[~is_sound][0].tolist()} is not x1, y1, x2, y2 with x1 <= x2 and y1 <= y2. "
            "If it holds a width and a height, add x1 and y1 to them."
        )
    is_class = (indices >= 0) & (indices < classes) & (indices == indices.round())
    if not is_class.all():
        raise InputError(
            f"The label {indices[~is_class][0]:g} is no class. Labels are indices into class_names, from "
            f"0 to {classes - 1}."
        )
    return corners, indices.astype(np.int32)


def areas(boxes: Float[np.ndarray, "boxes 4"]) -> Float[np.ndarray, " boxes"]:
    """In NumPy, so that reading data needs no JAX. `autoassign_jax.boxes` serves compiled code."""
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)


def shared_areas(
    boxes: Float[np.ndarray, "n 4"], others: Float[np.ndarray, "m 4"]
) -> Float[np.ndarray, "n m"]:
    """The area of the intersection of each pair."""
    low = np.maximum(boxes[:, None, :2], others[:, :2])
    high = np.minimum(boxes[:, None, 2:], others[:, 2:])
    return (high - low).clip(0).prod(axis=2)
