"""What every reader returns: a sequence of samples, and the problems found on the way."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Literal, NamedTuple, Self, overload

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8
from numpy.typing import ArrayLike

from autoassign_jax.data.arrays import ImageLike, as_boxes, as_rgb
from autoassign_jax.data.images import ImageFile, image_size
from autoassign_jax.errors import InputError, require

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
    as_written: Mapping[int, tuple[Sequence[float], bool]] | None = None
    """The corners and the crowd flag in the file, for the boxes that the reader had to correct."""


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
    read_image: Callable[[], UInt8[np.ndarray, "height width 3"]] = dataclasses.field(repr=False)
    origin: Origin | None = dataclasses.field(default=None, repr=False)
    absent_labels: tuple[int, ...] | None = dataclasses.field(default=None, repr=False)
    partial_labels: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    is_unlabelled: bool = dataclasses.field(default=False, repr=False)
    look: Look | None = dataclasses.field(default=None, repr=False)
    ignored_regions: tuple[tuple[float, ...], ...] = dataclasses.field(default=(), repr=False)

    @property
    def image(self) -> UInt8[np.ndarray, "height width 3"]:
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


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Problem:
    """Something wrong with a data set. An error stops training; a warning does not."""

    severity: Literal["error", "warning"]
    kind: str
    file: str
    entry: str
    message: str
    """What is wrong, what is done about it, and how to fix it."""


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


def _sample(index: int, image: ImageLike, boxes: ArrayLike, labels: ArrayLike, classes: int) -> Sample:
    read_image: Callable[[], np.ndarray]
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
        areas=(corners[:, 2:] - corners[:, :2]).prod(axis=1),
        read_image=read_image,
    )
