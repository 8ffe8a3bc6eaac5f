"""From a reader's rows to a `Dataset`: the classes, each row's image, and the samples."""

import collections
import contextlib
import gc
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from autoassign_jax.config.data import BoxFormat
from autoassign_jax.data.corrections import REVERSED_CORNERS
from autoassign_jax.data.dataset import Dataset, Origin, Sample
from autoassign_jax.data.images import ImageFile
from autoassign_jax.data.limits import MAX_BOXES_PER_IMAGE, MAX_CLASSES
from autoassign_jax.data.problems import Problems
from autoassign_jax.errors import require
from autoassign_jax.formats.conventions import pixel_corners
from autoassign_jax.formats.folders import base_name
from autoassign_jax.formats.locate import find_images
from autoassign_jax.formats.rows import (
    BoxRow,
    ClassRow,
    ImageRow,
    Reader,
    Row,
)

_pack = struct.Struct("8d").pack


class _Boxes(NamedTuple):
    """The boxes of a split, image after image."""

    counts: Int[np.ndarray, " images"]
    labels: Int[np.ndarray, " boxes"]
    crowd: Bool[np.ndarray, " boxes"]
    areas: Float[np.ndarray, " boxes"]
    corners: Float[np.ndarray, "boxes 4"]
    entries: Shaped[np.ndarray, " boxes"]
    as_written: dict[int, dict[int, tuple[Sequence[float], bool]]]
    """By image and box, what the file says where that was corrected."""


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
    ids = _classes(class_rows, root, problems)
    files = find_images(image_rows, root, images, problems)
    corners = _ordered_corners(image_rows, files, boxes, box_format, problems)
    samples = list(_samples(image_rows, files, boxes._replace(corners=corners), list(ids), problems))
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
    corrected = {}
    for row in rows:
        if isinstance(row, BoxRow):
            packed += _pack(positions[row.image], labels[row.class_name], row.crowd, row.area, *row.corners)
            if row.as_written:
                corrected[len(entries)] = row.as_written
            entries.append(row.entry)
        elif isinstance(row, ImageRow):
            positions[row] = len(positions)
        else:
            labels.setdefault(row.name, len(labels))
            classes.append(row)
    table = np.frombuffer(packed).reshape(-1, 8)
    order = np.argsort(table[:, 0], kind="stable")
    boxes = _Boxes(
        counts=np.bincount(table[:, 0].astype(int), minlength=len(positions)),
        labels=table[order, 1].astype(np.int32),
        crowd=table[order, 2].astype(bool),
        areas=table[order, 3],
        corners=table[order, 4:],
        entries=np.array(entries, object)[order],
        as_written=collections.defaultdict(dict),
    )
    places, starts = np.argsort(order), boxes.counts.cumsum() - boxes.counts
    for box, written in corrected.items():
        owner = int(table[box, 0])
        boxes.as_written[owner][int(places[box] - starts[owner])] = written
    return classes, list(positions), boxes


def _classes(categories: Sequence[ClassRow], root: Path, problems: Problems) -> dict[str, int | str]:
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
        other = spellings.setdefault(name.casefold(), name)
        if other != name:
            message = f"It is another class than {other!r}. If they are one, spell them alike."
            problems.warn("class names that differ only in case", root, name, message)
    return ids


def _ordered_corners(
    rows: Sequence[ImageRow],
    images: Sequence[ImageFile],
    boxes: _Boxes,
    box_format: BoxFormat | None,
    problems: Problems,
) -> Float[np.ndarray, "boxes 4"]:
    """The boxes in pixels, with the top left corner first."""
    owners = np.arange(len(rows)).repeat(boxes.counts)
    sizes = np.array([(image.width, image.height) * 2 for image in images]).reshape(-1, 4)
    corners = pixel_corners(rows, boxes.counts, boxes.corners, sizes[owners], box_format, problems)
    for box in np.flatnonzero((corners[:, 2:] < corners[:, :2]).any(axis=1)):
        row = rows[owners[box]]
        entry = f"{row.noun} {boxes.entries[box]} ({row.reference})"
        message = "It was drawn from the far corner, or has a negative size. Its corners are put in order."
        problems.warn(REVERSED_CORNERS, row.file, entry, message)
        place = int(box - np.searchsorted(owners, owners[box]))
        boxes.as_written[int(owners[box])].setdefault(place, (corners[box].tolist(), bool(boxes.crowd[box])))
        corners[box] = np.sort(corners[box].reshape(2, 2), axis=0).ravel()
    return corners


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

    corners = boxes.corners
    areas = np.where(
        boxes.areas > 0, boxes.areas, np.maximum(corners[:, 2:] - corners[:, :2], 0).prod(axis=1)
    )
    start = 0
    for position, (row, image, count) in enumerate(zip(rows, images, boxes.counts.tolist(), strict=True), 1):
        name = row.name or base_name(image.path)
        if count > MAX_BOXES_PER_IMAGE:
            message = f"{count:,} boxes is over the limit of {MAX_BOXES_PER_IMAGE:,}. Cut it into tiles."
            problems.error("too many boxes", row.file, name, message)
        own = slice(start, start + count)
        start += count
        yield Sample(
            name=name,
            image_id=position if row.id is None else row.id,
            height=image.height,
            width=image.width,
            boxes=corners[own],
            labels=boxes.labels[own],
            crowd=boxes.crowd[own],
            areas=areas[own],
            read_image=image,
            origin=Origin(str(row.file), row.noun, boxes.entries[own], boxes.as_written.get(position - 1)),
            absent_labels=None if row.absent_classes is None else labels(row.absent_classes),
            partial_labels=labels(row.partial_classes) if row.partial_classes else (),
            is_unlabelled=row.is_unlabelled,
            ignored_regions=row.ignored_regions,
        )
