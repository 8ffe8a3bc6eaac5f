"""What a reader yields: a row for each class, each image and each box."""

import collections
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import msgspec

from autoassign_jax.config.data import BoxFormat
from autoassign_jax.data.dataset import Problem
from autoassign_jax.data.problems import MAX_BOXES_PER_IMAGE, FileProblems, Problems
from autoassign_jax.errors import InputError
from autoassign_jax.formats.values import Corners

_NUMBER = re.compile("0|[1-9][0-9]{0,8}")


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


Row = ClassRow | ImageRow | BoxRow
Reader = Callable[[Problems], Iterable[Row]]
"""Yields one split, and adds whatever is wrong with its files to the problems."""
FileReader = Callable[[Path, Problems], Iterable[Row]]
"""Yields what one file holds. It raises `InputError` if the file cannot be read at all."""


def warn_of_shape(kind: str, image: ImageRow, entry: object, problems: Problems) -> None:
    """Name a shape that outlines no object, such as a point or a line."""
    image.is_unlabelled = True
    place = f"{image.noun} {entry} ({image.reference})"
    problems.warn("annotation without a box", image.file, place, f"This shape ({kind}) is left out.")


def warn_of_rotation(file: Path, problems: Problems) -> None:
    """Say that a file's boxes are not the upright ones that it lists."""
    problems.warn("rotated boxes", file, "", "A box with a rotation becomes the upright box around it.")


def warn_of_upload_prefix(file: Path, problems: Problems) -> None:
    """Say that a file's images are not called as it, or its name, has them."""
    problems.warn("Label Studio's upload prefix", file, "", "Its images were found without that prefix.")


def read_together(
    members: Mapping[str, Sequence[Path]],
    read: FileReader,
    *,
    declared: Sequence[ClassRow] = (),
    notes: Mapping[str, Problems] | None = None,
    keeps_numbers: bool = False,
) -> dict[str, Reader]:
    """A reader for each split in `members`, and for each that the rows name themselves.

    This is for formats that have no list of classes: all the files are read at once, so that every split
    gets the same ones. `notes` are the problems that were met in finding a split's files. With
    `keeps_numbers`, classes that are all called by numbers have those as their ids.
    """
    read_once = functools.cache(functools.partial(_read_file, read))
    classes = list(declared)
    rows: dict[str, list[ImageRow | BoxRow]] = collections.defaultdict(list)
    faults: dict[str, Problems] = collections.defaultdict(Problems, notes or {})
    for split, files in members.items():
        for file in dict.fromkeys(files):
            own, problems = read_once(file)
            for row in own:
                if isinstance(row, ClassRow):
                    classes.append(row)
                else:
                    image = row.image if isinstance(row, BoxRow) else row
                    rows[image.split or split].append(row)
            for name in {row.split or split for row in own if isinstance(row, ImageRow)} or {split}:
                faults[name] += problems
                rows.setdefault(name, [])

    used = {row.class_name for own in rows.values() for row in own if isinstance(row, BoxRow)}
    if keeps_numbers and all(map(_NUMBER.fullmatch, used)):
        classes = [ClassRow(name, int(name)) for name in sorted(used, key=int)]
    else:
        classes = _in_order(classes, used)

    def read_split(split: str, problems: Problems) -> list[Row]:
        problems += faults[split]
        return [*classes, *rows[split]]

    return {split: functools.partial(read_split, split) for split in rows}


def _read_file(read: FileReader, file: Path) -> tuple[list[Row], list[Problem]]:
    rows: list[Row] = []
    problems = FileProblems()
    counts: collections.Counter[ImageRow] = collections.Counter()
    try:
        for row in read(file, problems):
            rows.append(row)
            if isinstance(row, BoxRow):
                counts[row.image] += 1
                if counts[row.image] > MAX_BOXES_PER_IMAGE:
                    raise InputError(
                        f"{row.image.reference} has more than the limit of {MAX_BOXES_PER_IMAGE:,} boxes. "
                        "Cut the image into tiles."
                    )
    except InputError as error:
        fault = Problems(problems)
        fault.error("bad annotation file", file, "", str(error))
        return [], fault
    return rows, problems


def _in_order(declared: Sequence[ClassRow], used: set[str]) -> list[ClassRow]:
    """The declared classes but for an unused background, then the others by name."""
    kept = {row.name: row for row in declared if row.name in used or row.name != "background"}
    return [*kept.values(), *(ClassRow(name) for name in sorted(used - kept.keys()))]
