"""From a reader's rows to a `Dataset`: the classes, each row's image, and its boxes in pixels."""

import collections
import contextlib
import gc
import struct
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from autoassign_jax.config.data import BoxFormat
from autoassign_jax.data.dataset import Dataset, Origin, Sample, areas
from autoassign_jax.data.file_names import base_name
from autoassign_jax.data.images import ImageFile
from autoassign_jax.data.problems import MAX_BOXES_PER_IMAGE, MAX_CLASSES, Problems
from autoassign_jax.errors import require
from autoassign_jax.formats.locate import find_images
from autoassign_jax.formats.rows import BoxRow, ClassRow, ImageRow, Reader, Row
from autoassign_jax.formats.values import to_corners

_BOX_RECORD = struct.Struct("8d")
"""A box's image, label, crowd flag, area and corners."""
_LARGEST_FRACTION = 1.5
"""No data set has all its boxes within the first pixels, but fractions may reach past the edge."""
_TOLERANCE = 2
"""Pixels that a box may reach past the edge and still fit."""
_MOST_MISFITS = 0.1
_REMEDY = (
    "Say which with --box-format (--data.box-format in training): xyxy is two corners, xywh the top left "
    "corner and the size, and cxcywh the centre and the size."
)

_Numbers = Float[np.ndarray, "boxes 4"]
_Sizes = Int[np.ndarray, "boxes 4"]
"""The width and the height of each box's image, twice."""


class _Boxes(NamedTuple):
    """The boxes of a split, image after image."""

    owners: Int[np.ndarray, " boxes"]
    """The position of each box's image."""
    labels: Int[np.ndarray, " boxes"]
    crowd: Bool[np.ndarray, " boxes"]
    areas: Float[np.ndarray, " boxes"]
    corners: _Numbers
    entries: Shaped[np.ndarray, " boxes"]

    def slices(self, images: int) -> Iterator[slice]:
        """Where the boxes of each image lie."""
        bounds = np.searchsorted(self.owners, np.arange(images + 1)).tolist()
        return map(slice, bounds, bounds[1:])


@contextlib.contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Reading makes millions of objects and no cycles. Searching them anyway takes a sixth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_cycle_collection()
def build_dataset(read: Reader, root: Path, images: Path | None, box_format: BoxFormat | None) -> Dataset:
    """The split that `read` yields. `root` is the data set's folder, and `images` the user's image folder."""
    problems = Problems()
    class_rows, image_rows, boxes = _collect(read(problems))
    ids = _category_ids(class_rows, root, problems)
    files = find_images(image_rows, root, images, problems)
    boxes = boxes._replace(corners=_pixel_corners(image_rows, files, boxes, box_format, problems))
    _put_corners_in_order(image_rows, boxes, problems)
    samples = list(_samples(image_rows, files, boxes, list(ids), problems))
    return Dataset(
        samples=samples,
        class_names=tuple(ids),
        category_ids=tuple(ids.values()),
        problems=tuple(dict.fromkeys(problems)),
    )


def _collect(rows: Iterable[Row]) -> tuple[list[ClassRow], list[ImageRow], _Boxes]:
    """The rows by kind. Boxes are packed as they come: kept as objects, COCO's take twice the time."""
    classes, packed = [], bytearray()
    entries: list[object] = []
    labels: dict[str, int] = {}
    positions: dict[ImageRow, int] = {}
    for row in rows:
        if isinstance(row, BoxRow):
            owner, label = positions[row.image], labels[row.class_name]
            packed += _BOX_RECORD.pack(owner, label, row.crowd, row.area, *row.corners)
            entries.append(row.entry)
        elif isinstance(row, ImageRow):
            positions[row] = len(positions)
        else:
            labels.setdefault(row.name, len(labels))
            classes.append(row)
    table = np.frombuffer(packed).reshape(-1, 8)
    order = np.argsort(table[:, 0], kind="stable")
    boxes = _Boxes(
        owners=table[order, 0].astype(int),
        labels=table[order, 1].astype(np.int32),
        crowd=table[order, 2].astype(bool),
        areas=table[order, 3],
        corners=table[order, 4:],
        entries=np.array(entries, object)[order],
    )
    return classes, list(positions), boxes


def _category_ids(categories: Sequence[ClassRow], root: Path, problems: Problems) -> dict[str, int | str]:
    """The id of each class, by name. Ids that share a name become one class, which keeps the first id."""
    require(len(categories) <= MAX_CLASSES, f"{root} has more than the limit of {MAX_CLASSES:,} classes.")
    ids: dict[str, int | str] = {}
    for position, category in enumerate(categories, 1):
        own = position if category.id is None else category.id
        first = ids.setdefault(category.name, own)
        if first != own:
            message = f"Id {first} has the same name, so they are one class. To part them, rename one."
            problems.warn("repeated class name", root, f"class {own} ({category.name})", message)
    spellings: dict[str, str] = {}
    for name in ids:
        other = spellings.setdefault(_plain_spelling(name), name)
        if other != name:
            message = f"It is another class than {other!r}. If they are one, spell them alike."
            problems.warn("class names that look alike", root, name, message)
    return ids


def _plain_spelling(name: str) -> str:
    """Without letter case, full-width forms, invisible characters and a full stop."""
    visible = "".join(filter(str.isprintable, name))
    return unicodedata.normalize("NFKC", visible).casefold().rstrip(".")


def _pixel_corners(
    rows: Sequence[ImageRow],
    images: Sequence[ImageFile],
    boxes: _Boxes,
    box_format: BoxFormat | None,
    problems: Problems,
) -> _Numbers:
    """x1, y1, x2 and y2 in pixels. What a file leaves open is settled for the file as a whole."""
    sizes = np.array([(image.width, image.height) * 2 for image in images]).reshape(-1, 4)[boxes.owners]
    in_fractions = np.array([row.in_fractions for row in rows], bool)[boxes.owners]
    corners = boxes.corners * np.where(in_fractions[:, None], sizes, 1)

    open_files: dict[tuple[Path, BoxFormat | None], list[int]] = collections.defaultdict(list)
    for row, span in zip(rows, boxes.slices(len(rows)), strict=True):
        if row.in_fractions is None and span.stop > span.start:
            open_files[row.file, row.assumed_format] += range(span.start, span.stop)
    for (file, assumed), own in open_files.items():
        if corners[own].max() <= _LARGEST_FRACTION:
            corners[own] *= sizes[own]
        if assumed and not box_format:
            _check_assumption(corners[own], sizes[own], assumed, file, problems)
        if assumed:
            corners[own] = to_corners(corners[own], box_format or assumed)

    if box_format and rows and not any(row.assumed_format for row in rows):
        message = f"The file says what its boxes' numbers are, so the box format {box_format} is not used."
        problems.warn("unused box format", rows[0].file, "", message)
    return corners


def _check_assumption(
    numbers: _Numbers, sizes: _Sizes, assumed: BoxFormat, file: Path, problems: Problems
) -> None:
    """Report it if the boxes fit their images as well in another format, or better."""
    misfits = {name: _misfit_share(to_corners(numbers, name), sizes) for name in get_args(BoxFormat)}
    own = misfits.pop(assumed)
    best = min(misfits.values())
    rivals = " or ".join(name for name, share in misfits.items() if share == best)
    if own > _MOST_MISFITS and best < own / 2:
        message = f"As {assumed}, {own:.0%} of its boxes do not fit their images. They look like {rivals}."
        problems.error("unclear box format", file, "", f"{message} {_REMEDY}")
    elif best <= own:
        message = f"Its boxes were read as {assumed}, but could be {rivals}."
        problems.warn("unclear box format", file, "", f"{message} {_REMEDY}")


def _misfit_share(corners: _Numbers, sizes: _Sizes) -> float:
    is_outside = ((corners < -_TOLERANCE) | (corners > sizes + _TOLERANCE)).any(axis=1)
    is_reversed = (corners[:, 2:] < corners[:, :2]).any(axis=1)
    return float((is_outside | is_reversed).mean())


def _put_corners_in_order(rows: Sequence[ImageRow], boxes: _Boxes, problems: Problems) -> None:
    """Make the top left corner of each box its first, in place."""
    corners = boxes.corners
    for box in np.flatnonzero((corners[:, 2:] < corners[:, :2]).any(axis=1)):
        row = rows[boxes.owners[box]]
        entry = f"{row.noun} {boxes.entries[box]} ({row.reference})"
        message = "It was drawn from the far corner, or has a negative size. Its corners are put in order."
        problems.warn("reversed corners", row.file, entry, message)
        corners[box] = np.sort(corners[box].reshape(2, 2), axis=0).ravel()


def _samples(
    rows: Sequence[ImageRow],
    images: Sequence[ImageFile],
    boxes: _Boxes,
    class_names: Sequence[str],
    problems: Problems,
) -> Iterator[Sample]:
    label_of = {name: label for label, name in enumerate(class_names)}

    def labels(names: Iterable[str]) -> tuple[int, ...]:
        return tuple(sorted({label_of[name] for name in names if name in label_of}))

    object_areas = np.where(boxes.areas > 0, boxes.areas, areas(boxes.corners))
    for position, (row, image, own) in enumerate(zip(rows, images, boxes.slices(len(rows)), strict=True), 1):
        name = row.name or base_name(image.path)
        count = own.stop - own.start
        if count > MAX_BOXES_PER_IMAGE:
            message = f"{count:,} boxes is over the limit of {MAX_BOXES_PER_IMAGE:,}. Cut it into tiles."
            problems.error("too many boxes", row.file, name, message)
        yield Sample(
            name=name,
            image_id=position if row.id is None else row.id,
            height=image.height,
            width=image.width,
            boxes=boxes.corners[own],
            labels=boxes.labels[own],
            crowd=boxes.crowd[own],
            areas=object_areas[own],
            read_image=image,
            origin=Origin(str(row.file), row.noun, boxes.entries[own]),
            absent_labels=None if row.absent_classes is None else labels(row.absent_classes),
            partial_labels=labels(row.partial_classes) if row.partial_classes else (),
            is_unlabelled=row.is_unlabelled,
            ignored_regions=row.ignored_regions,
        )
