"""What every reader returns: a sequence of samples, and the problems found on the way."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, Self, overload

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8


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
    """One image and its boxes, as annotated. The pixels are read only when `image` is asked for."""

    name: str
    """The image's file name, for messages and results."""
    image_id: int | str
    height: int
    width: int
    boxes: Float[np.ndarray, "boxes 4"]
    """x1, y1, x2, y2 in pixels, float64. They may be empty or reach past the edge."""
    labels: Int[np.ndarray, " boxes"]
    """Indices into the data set's `class_names`."""
    crowd: Bool[np.ndarray, " boxes"]
    """Regions that are no training target, and that evaluation neither rewards nor punishes."""
    areas: Float[np.ndarray, " boxes"]
    """What evaluation sorts into small, medium and large: the mask's area where there is one."""
    read_image: Callable[[], UInt8[np.ndarray, "height width 3"]] = dataclasses.field(repr=False)
    origin: Origin | None = dataclasses.field(default=None, repr=False)

    @property
    def image(self) -> UInt8[np.ndarray, "height width 3"]:
        """The RGB pixels, decoded anew each time. Raises `InputError` if they cannot be read."""
        return self.read_image()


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
    """The samples of one split."""

    samples: Sequence[Sample] = dataclasses.field(repr=False)
    class_names: tuple[str, ...]
    category_ids: tuple[int | str, ...]
    """The id that the annotations give each class, which results must use."""
    problems: tuple[Problem, ...] = dataclasses.field(default=(), repr=False)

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
        """The samples at `indices`, with the same classes."""
        return dataclasses.replace(self, samples=[self.samples[i] for i in indices])
