"""A COCO file's annotations as one table: in bulk where they are plain, else one by one."""

import itertools
import math
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np
from jaxtyping import Float, Shaped

from autoassign_jax.data.formats.coco_json import Annotation, id_key
from autoassign_jax.data.formats.samples import Classes
from autoassign_jax.data.formats.text import flag, number
from autoassign_jax.data.limits import MAX_COORDINATE
from autoassign_jax.data.problems import Problems
from autoassign_jax.errors import InputError, require

_CHUNK = 1000
"""Annotations that are read together, so that an odd one slows down only its neighbours."""

Indices = Mapping[int | str, int]


def read_boxes(
    annotations: Sequence[Annotation],
    image_keys: Sequence[int | str],
    classes: Classes,
    path: Path,
    problems: Problems,
) -> tuple[Float[np.ndarray, "boxes 8"], Shaped[np.ndarray, " boxes"]]:
    """A row per box (image, label, crowd, area, x, y, width, height), and each box's annotation id."""
    positions = {key: position for position, key in enumerate(image_keys)}
    tables = [np.zeros((0, 8))]
    entries: list[object] = []
    for start in range(0, len(annotations), _CHUNK):
        chunk = annotations[start : start + _CHUNK]
        ids: list[object] = [
            a.id if type(a.id) in (int, str) else f"number {n}" for n, a in enumerate(chunk, start + 1)
        ]
        table = _plain_rows(chunk, positions, classes.labels)
        if table is None:
            kept = list(_rows(chunk, ids, positions, classes.labels, path, problems))
            table, ids = np.array([row for _, row in kept]).reshape(-1, 8), [entry for entry, _ in kept]
        tables.append(table)
        entries += ids
    return np.concatenate(tables), np.array(entries, object)


def _plain_rows(
    chunk: Sequence[Annotation], positions: Indices, labels: Indices
) -> Float[np.ndarray, "boxes 8"] | None:
    """What `_rows` would give, or None if any annotation needs converting or has a problem."""
    images, categories = [a.image_id for a in chunk], [a.category_id for a in chunk]
    crowds, areas, boxes = [a.iscrowd for a in chunk], [a.area for a in chunk], [a.bbox for a in chunk]
    try:
        corners = list(itertools.chain.from_iterable(boxes))
        if not (
            set(map(type, images + categories)) <= {int, str}
            and set(crowds) <= {0, 1, None}
            and set(map(type, areas)) <= {int, float, type(None)}
            and set(map(len, boxes)) == {4}
            and set(map(type, corners)) <= {int, float}
        ):
            return None
        columns = [[positions[i] for i in images], [labels[c] for c in categories], list(map(bool, crowds))]
        table = np.hstack([np.array([*columns, areas], float).T, np.array(corners, float).reshape(-1, 4)])
    except (KeyError, TypeError, OverflowError):
        return None
    return None if (abs(table) > MAX_COORDINATE).any() else table


def _rows(
    chunk: Sequence[Annotation],
    ids: Sequence[object],
    positions: Indices,
    labels: Indices,
    path: Path,
    problems: Problems,
) -> Iterator[tuple[object, tuple[float, ...]]]:
    """The id and the row of each annotation that has a box. The others are added to `problems`."""
    for entry, annotation in zip(ids, chunk, strict=True):
        try:
            image = positions.get(id_key(annotation.image_id, "image_id"))
            label = labels.get(id_key(annotation.category_id, "category_id"))
            box = _box(annotation)
            if label is None:
                raise InputError(f'Category {annotation.category_id!r} is not in "categories". Add it there.')
            if image is None:
                message = f'Image {annotation.image_id!r} is not in "images", so the box is left out.'
                problems.warn("box without an image", path, f"annotation {entry}", message)
            elif box is None:
                message = 'It has neither a "bbox" nor a polygon, and is left out.'
                problems.warn("annotation without a box", path, f"annotation {entry}", message)
            else:
                crowd = annotation.iscrowd != 0 and flag(annotation.iscrowd)
                area = math.nan if annotation.area in (None, "", []) else number(annotation.area)
                yield entry, (image, label, crowd, area, *box)
        except InputError as error:
            problems.error("bad annotation", path, f"annotation {entry}", str(error))


def _box(annotation: Annotation) -> Sequence[float] | None:
    """x, y, width and height, from the polygons where there is no `bbox`."""
    box = annotation.bbox
    if isinstance(box, list) and len(box) == 4:
        return list(map(number, box))
    require(box in (None, []), f'"bbox" must be [x, y, width, height], not {reprlib.repr(box)}.')
    try:
        polygons = msgspec.json.decode(annotation.segmentation, type=list[list[float]])
    except (msgspec.DecodeError, UnicodeDecodeError):  # absent, or a run-length mask
        return None
    xs = [number(x) for polygon in polygons for x in polygon[0::2]]
    ys = [number(y) for polygon in polygons for y in polygon[1::2]]
    return (min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)) if ys else None
