"""What a reader yields: a row for each class, each image and each box."""

import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from autoassign_jax.config.data import BoxFormat
from autoassign_jax.data.corrections import ROTATED_BOXES
from autoassign_jax.data.pixels import require_within_limit
from autoassign_jax.data.problems import Problems
from autoassign_jax.errors import require
from autoassign_jax.formats.geometry import Corners
from autoassign_jax.formats.text import NO_BREAK_SPACE, as_text, number


# Structs, because COCO has a million rows: they are quicker to make than dataclasses.
class ClassRow(msgspec.Struct):
    """A class. These rows come first, in the order of the labels."""

    name: str
    id: int | str | None = None
    """By default, classes are numbered from 1."""


class ImageRow(msgspec.Struct, kw_only=True, eq=False):
    """An image. Its row comes before those of its boxes."""

    reference: str
    """What the annotations call it: a name, a stem or a path from any machine."""
    file: Path
    """The annotation file."""
    noun: str
    """What that file calls a box, such as "object" or "line"."""
    size: tuple[int, int] | None = None
    """The stated height and width. Without them, the image's header is read."""
    in_fractions: bool | None = False
    """Whether its boxes are in fractions of its size, not in pixels. None where the format allows both."""
    assumed_format: BoxFormat | None = None
    """Set where the file does not say what its boxes' numbers are. `corners` then holds them as written."""
    split: str | None = None
    """Its split, where one file holds several."""
    has_own_file: bool = False
    """Whether `file` describes this image alone, and so is named after it."""
    found: list[str] | None = None
    """The image's files, where the reader had to find them to find its labels."""
    name: str | None = None
    """The sample's name. By default, that of the image's file."""
    id: int | str | None = None
    """By default, images are numbered from 1."""
    absent_classes: tuple[str, ...] | None = None
    """In a federated data set, the classes that are known not to be in it."""
    partial_classes: tuple[str, ...] = ()
    """In a federated data set, the classes of which only some objects have a box."""
    is_unlabelled: bool = False
    """Whether nobody has labelled it, or labels of it are left out. It is then no background."""
    ignored_regions: tuple[tuple[float, ...], ...] = ()
    """The corners of regions in which nothing is scored. A reader may add to them after yielding the row."""


class BoxRow(msgspec.Struct):
    """A labelled object."""

    image: ImageRow
    entry: object
    """Its id or number in the file, for messages."""
    class_name: str
    corners: Corners
    crowd: bool = False
    area: float = 0.0
    """That of its mask. Zero stands for that of the box."""
    as_written: tuple[Corners, bool] | None = None
    """The corners and the crowd flag in the file, where the reader has corrected them."""


Row = ClassRow | ImageRow | BoxRow
Reader = Callable[[Problems], Iterable[Row]]
"""Yields one split, and adds whatever is wrong with its files to the problems."""


def class_name(value: object) -> str:
    """A class name with plain inner spaces and composed accents, so that equal names compare equal."""
    text = as_text(value).replace(NO_BREAK_SPACE, " ")
    require(text, "It needs a class name.")
    return unicodedata.normalize("NFC", text)


def stated_size(height: object, width: object) -> tuple[int, int] | None:
    """The size that an annotation states, or None where it is absent or zero."""
    rows, columns = (0 if value in (None, "") else round(number(value)) for value in (height, width))
    if rows <= 0 or columns <= 0:
        return None
    require_within_limit(rows, columns)
    return rows, columns


def warn_of_shape(kind: str, image: ImageRow, entry: object, problems: Problems) -> None:
    """Name a shape that outlines no object, such as a point or a line."""
    image.is_unlabelled = True
    place = f"{image.noun} {entry} ({image.reference})"
    problems.warn("annotation without a box", image.file, place, f"This shape ({kind}) is left out.")


def warn_of_rotation(file: Path, problems: Problems) -> None:
    """Say that a file's boxes are not the upright ones that it lists."""
    problems.warn(ROTATED_BOXES, file, "", "A box with a rotation becomes the upright box around it.")
