"""A detection set of TFDS, in ArrayRecord or TFRecord files, as data sets.

Records hold no image size, and TFRecord files no table of contents. So everything about a split but its
pixels is gathered in one pass over the shards, and cached as its index.
"""

import collections
import functools
import hashlib
import logging
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, UInt8

from autoassign_jax.data.dataset import Dataset, ImageRecord, Sample, areas
from autoassign_jax.data.images import decode_image, read_header
from autoassign_jax.data.problems import Problems
from autoassign_jax.download import require_free_space
from autoassign_jax.errors import InputError, require
from autoassign_jax.files import atomic_path, cache_directory, locked
from autoassign_jax.formats.tfds.layout import (
    Shard,
    damaged,
    import_example_class,
    read_categories,
    read_record,
    read_splits,
    scan_records,
)
from autoassign_jax.progress import progress_bar
from autoassign_jax.remote import Place, as_os_errors, copy_file

logger = logging.getLogger(__name__)

_COCO_DECIMALS = 2
_INDEX_VERSION = 2
_IMAGE_ROW = np.dtype(
    [(field, np.int64) for field in ("id", "height", "width", "boxes", "shard", "position", "start", "stop")]
    + [(field, bool) for field in ("has_id", "y_is_up", "is_federated")]
)
_OBJECT_ROW = np.dtype([("box", np.float32, 4), ("label", np.int64), ("crowd", bool), ("area", np.float64)])
_MENTION_ROW = np.dtype([("image", np.int32), ("label", np.int32), ("is_partial", bool)])

# TFDS's detection sets name their features in several ways.
_GROUPS = ("bobjects", "objects", "faces")
"""Open Images has boxes under the first, and labels of the whole image under the second."""
_LABELS = ("label", "type")
_IGNORED = ("is_crowd", "is_difficult", "is_group_of", "invalid")
_NAMES = ("image/filename", "image/file_name", "id")
_ONLY_IN_KITTI = "objects/rotation_y"


class _Index(NamedTuple):
    """A split in the order of its records."""

    names: np.ndarray
    images: np.ndarray
    """A row per image. Its file is `record[start:stop]`; its size is 0 if that is unreadable."""
    objects: np.ndarray
    """A row per box, image after image."""
    mentions: np.ndarray
    """In a federated set, a row for each class that an image lacks, or has only some boxes of."""


class _Record(NamedTuple):
    """What one record says."""

    image: bytes
    name: str | None
    image_id: int | None
    objects: np.ndarray
    """Boxes are (ymin, xmin, ymax, xmax) as fractions of the image. An area that is not given is NaN."""
    y_is_up: bool
    """TFDS's KITTI, unlike its other sets, measures y from the bottom."""
    absent_labels: list[int] | None
    partial_labels: list[int]


def read_tfds(folder: Place) -> dict[str, Callable[[], Dataset]]:
    """For each labelled split of a version folder, a function that reads it once, in the order of its ids."""
    splits, categories = read_splits(folder), read_categories(folder)
    return {
        name: functools.cache(functools.partial(_read_split, shards, categories))
        for name, shards in splits.items()
    }


def _read_split(shards: Sequence[Shard], categories: Mapping[int, str]) -> Dataset:
    if not isinstance(shards[0].path, Path):
        shards = _local_copies(shards)
    index = _load_index(shards)
    labels = np.concatenate([index.objects["label"], index.mentions["label"]])
    require(
        ((labels >= 0) & (labels < len(categories))).all(),
        f"{shards[0].path.parent} has labels outside its {len(categories)} classes. Prepare it again.",
    )
    problems = Problems()
    samples = _samples(index, [Path(shard.path) for shard in shards], problems)
    return Dataset(
        samples=sorted(samples, key=lambda sample: sample.image_id),
        class_names=tuple(categories.values()),
        category_ids=tuple(categories),
        problems=tuple(problems),
    )


def _samples(index: _Index, paths: Sequence[Path], problems: Problems) -> Iterator[Sample]:
    boxes = _pixel_boxes(index)
    labels, crowd = index.objects["label"].astype(np.int32), index.objects["crowd"].copy()
    object_areas = np.where(np.isnan(index.objects["area"]), areas(boxes), index.objects["area"])
    mentioned = collections.defaultdict(set)
    for number, label, is_partial in index.mentions.tolist():
        mentioned[number, is_partial].add(label)
    places_by_name = np.argsort(np.argsort(index.names, kind="stable")).tolist()
    first = 0
    for number, (name, row) in enumerate(zip(index.names.tolist(), index.images.tolist(), strict=True)):
        image_id, height, width, count, shard, position, start, stop, has_id, _, is_federated = row
        own = slice(first, first + count)
        first += count
        if not height:
            message = "It is damaged or in an unknown format, and is left out. Prepare the data set again."
            problems.warn("unreadable image", paths[shard], name, message)
            continue
        yield Sample(
            name=name,
            image_id=image_id if has_id else places_by_name[number] + 1,
            height=height,
            width=width,
            boxes=boxes[own],
            labels=labels[own],
            crowd=crowd[own],
            areas=object_areas[own],
            read_image=ImageRecord(_read_image, paths[shard], position, start, stop, name),
            absent_labels=tuple(sorted(mentioned.get((number, False), ()))) if is_federated else None,
            partial_labels=tuple(sorted(mentioned.get((number, True), ()))),
        )


def _pixel_boxes(index: _Index) -> Float[np.ndarray, "boxes 4"]:
    sizes = np.stack([index.images["width"], index.images["height"]] * 2, axis=1)
    sizes = sizes.repeat(index.images["boxes"], axis=0)
    boxes = index.objects["box"][:, [1, 0, 3, 2]] * sizes
    # Undo the rounding to float32 where it can be told, so that ties at an IoU threshold fall as in the JSON.
    annotated = boxes.round(_COCO_DECIMALS)
    boxes = np.where(abs(boxes - annotated) <= abs(boxes) * np.finfo(np.float32).eps, annotated, boxes)
    is_flipped = index.images["y_is_up"].repeat(index.images["boxes"])
    boxes[is_flipped, 1::2] = (sizes[:, 1::2] - boxes[:, :0:-2])[is_flipped]
    return boxes


def _read_image(path: Path, position: int, start: int, stop: int, name: str) -> UInt8[np.ndarray, "h w 3"]:
    # The boxes refer to the pixels as stored, whatever the EXIF orientation says.
    return decode_image(read_record(path, position)[start:stop], name=f"{name} in {path}", upright=False)


def _local_copies(shards: Sequence[Shard]) -> list[Shard]:
    """Shards on gs://, copied to the cache once, since a bucket is slow to give records in random order."""
    source = shards[0].path.parent
    try:
        with as_os_errors():
            statuses: dict[Place, Any] = {shard.path: shard.path.stat() for shard in shards}
        versions = [(str(path), status.length, status.mtime) for path, status in statuses.items()]
        folder = cache_directory() / "tfds" / hashlib.sha256(repr(versions).encode()).hexdigest()[:16]
        with locked(folder / ".lock"):
            for half_written in folder.glob(".*.tmp*"):
                half_written.unlink()
            missing = {
                path: status.length for path, status in statuses.items() if not (folder / path.name).exists()
            }
            if missing:
                _copy(missing, folder)
    except OSError as error:
        raise InputError(f"Cannot copy the data from {source}: {error}. Run it again to go on.") from error
    return [Shard(folder / shard.path.name, shard.length) for shard in shards]


def _copy(sizes: Mapping[Place, int], folder: Path) -> None:
    total = sum(sizes.values())
    require_free_space(folder, total)
    logger.info("Copying %.1f GB from %s to %s, once.", total / 1e9, next(iter(sizes)).parent, folder)
    with progress_bar("Copying", total, counts_bytes=True) as update:
        for path, size in sizes.items():
            with atomic_path(folder / path.name) as temporary:
                copy_file(path, temporary)
            update(advance=size)


def _load_index(shards: Sequence[Shard]) -> _Index:
    """The index of these shards: from the cache, unless one of them has changed.

    Of the processes that start together, one builds it, and the others wait for that.
    """
    path = cache_directory() / "tfds" / f"{_identity(shards)}.npz"
    index = _cached(path)
    if index:
        return index
    try:
        with locked(path.with_suffix(".lock")):
            index = _cached(path)
            if index:
                return index
            index = _build_index(shards)
            with atomic_path(path) as temporary:
                np.savez(temporary, **index._asdict())
    except OSError as error:
        logger.warning("Cannot cache the index (%s). Set AUTOASSIGN_CACHE to a writable folder.", error)
    return index or _build_index(shards)


def _cached(path: Path) -> _Index | None:
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            return _Index(*(arrays[field] for field in _Index._fields))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return None


def _identity(shards: Sequence[Shard]) -> str:
    digest = hashlib.sha256(str(_INDEX_VERSION).encode())
    for shard in shards:
        try:
            status = Path(shard.path).stat()
        except OSError as error:
            raise damaged(shard.path, error.strerror) from error
        version = str(shard.path.resolve()), shard.length, status.st_size, status.st_mtime_ns
        digest.update(repr(version).encode())
    return digest.hexdigest()[:32]


def _build_index(shards: Sequence[Shard]) -> _Index:
    total = sum(shard.length for shard in shards)
    logger.info("Indexing %s images in %s, once.", f"{total:,}", shards[0].path.parent)
    images: list[tuple[int, ...]] = []
    names, objects, mentions = [], [np.empty(0, _OBJECT_ROW)], []
    with progress_bar("Indexing", total) as update:
        for number, shard in enumerate(shards):
            for position, data, record in _parsed_records(shard):
                start = data.index(record.image)
                where = (number, position, start, start + len(record.image))
                flags = record.image_id is not None, record.y_is_up, record.absent_labels is not None
                mentions += [(len(images), label, False) for label in record.absent_labels or ()]
                mentions += [(len(images), label, True) for label in record.partial_labels]
                names.append(record.name or str(len(images) if record.image_id is None else record.image_id))
                size = _stored_size(record.image)
                images.append((record.image_id or 0, *size, len(record.objects), *where, *flags))
                objects.append(record.objects)
                update(advance=1)
    return _Index(
        np.array(names, str),
        np.array(images, _IMAGE_ROW),
        np.concatenate(objects, dtype=_OBJECT_ROW),
        np.array(mentions, _MENTION_ROW),
    )


def _parsed_records(shard: Shard) -> Iterator[tuple[int, bytes, _Record]]:
    example_class = import_example_class()
    count = 0
    for position, data in scan_records(Path(shard.path)):
        try:
            record = _read_features(example_class.FromString(data).features.feature, shard.path)
        except InputError:
            raise
        except Exception as error:  # protobuf's DecodeError, which only TFDS brings along, or a wrong length
            raise damaged(shard.path, f"record {count} is damaged") from error
        count += 1
        yield position, data, record
    if count != shard.length:
        raise damaged(shard.path, f"it has {count} records, and dataset_info.json lists {shard.length}")


def _read_features(features: Any, where: object) -> _Record:
    """Raises `ValueError` if a feature has the wrong type or length."""
    group = next((name for name in _GROUPS if f"{name}/bbox" in features), None)
    if group is None or "image" not in features:
        raise InputError(
            f"The records of {where} lack {'image' if group else 'objects/bbox'}. Only TFDS's detection sets "
            "are read: coco, voc, lvis, kitti, wider_face and open_images, and those laid out like them."
        )

    def integers(*keys: str) -> list[int] | None:
        return next((list(features[key].int64_list.value) for key in keys if key in features), None)

    boxes = np.reshape(features[f"{group}/bbox"].float_list.value, (-1, 4))
    rows = np.zeros(len(boxes), _OBJECT_ROW)
    rows["box"], rows["area"] = boxes, np.nan
    for column, names in (("label", _LABELS), ("crowd", _IGNORED), ("area", ("area",))):
        values = integers(*(f"{group}/{name}" for name in names))
        if values is not None:
            array = np.reshape(values, len(rows))
            rows[column] = array > 0 if column == "crowd" else array  # Open Images has -1 for "not known"

    (image,) = features["image"].bytes_list.value
    (name,) = next((features[key].bytes_list.value for key in _NAMES if key in features), None) or [None]
    image_ids = integers("image/id")
    return _Record(
        image=image,
        name=name and name.decode(errors="replace"),
        image_id=image_ids[0] if image_ids else None,
        objects=rows,
        y_is_up=_ONLY_IN_KITTI in features,
        absent_labels=integers("neg_category_ids"),
        partial_labels=integers("not_exhaustive_category_ids") or [],
    )


def _stored_size(data: bytes) -> tuple[int, int]:
    try:
        return read_header(data).stored_size
    except InputError:
        return 0, 0
