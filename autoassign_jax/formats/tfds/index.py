"""Everything about a split but its pixels, gathered in one pass over the shards and then cached.

Records hold no image size, and TFRecord files no table of contents: without the index, planning the
batches would mean reading all of COCO on every start.
"""

import hashlib
import logging
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from autoassign_jax.data.images import read_header
from autoassign_jax.errors import InputError
from autoassign_jax.files import atomic_path, cache_directory, locked
from autoassign_jax.formats.tfds.layout import Shard
from autoassign_jax.formats.tfds.libraries import import_example_class
from autoassign_jax.formats.tfds.records import OBJECT_ROW, Record, read_features
from autoassign_jax.formats.tfds.shards import damaged, scan_records
from autoassign_jax.progress import progress_bar

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 2
_IMAGE_ROW = np.dtype(
    [(field, np.int64) for field in ("id", "height", "width", "boxes", "shard", "position", "start", "stop")]
    + [(field, bool) for field in ("has_id", "y_is_up", "is_federated")]
)
_MENTION_ROW = np.dtype([("image", np.int32), ("label", np.int32), ("is_partial", bool)])


class Index(NamedTuple):
    """A split in the order of its records."""

    names: np.ndarray
    images: np.ndarray
    """A row per image. Its file is `record[start:stop]`; its size is 0 if that is unreadable."""
    objects: np.ndarray
    """A row per box, image after image."""
    mentions: np.ndarray
    """In a federated set, a row for each class that an image lacks, or has only some boxes of."""


def load_index(shards: Sequence[Shard]) -> Index:
    """The index of these shards: from the cache, unless one of them has changed.

    Of the processes that start together, one builds it, and the others wait for that.
    """
    path = cache_directory() / "tfds" / f"{_identity(shards)}.npz"
    index = _cached(path)
    if index:
        return index
    try:
        with locked(path.with_suffix(".lock")):
            if index := _cached(path):
                return index
            index = _build_index(shards)
            with atomic_path(path) as temporary:
                np.savez(temporary, **index._asdict())
    except OSError as error:
        logger.warning("Cannot cache the index (%s). Set AUTOASSIGN_CACHE to a writable folder.", error)
    return index or _build_index(shards)


def _cached(path: Path) -> Index | None:
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            return Index(*(arrays[field] for field in Index._fields))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return None


def _identity(shards: Sequence[Shard]) -> str:
    digest = hashlib.sha256(str(_FORMAT_VERSION).encode())
    for shard in shards:
        try:
            status = Path(shard.path).stat()
        except OSError as error:
            raise damaged(shard.path, error.strerror) from error
        digest.update(
            repr((str(shard.path.resolve()), shard.length, status.st_size, status.st_mtime_ns)).encode()
        )
    return digest.hexdigest()[:32]


def _build_index(shards: Sequence[Shard]) -> Index:
    logger.info(
        "Indexing %s images in %s, once.", f"{sum(s.length for s in shards):,}", shards[0].path.parent
    )
    images: list[tuple[int, ...]] = []
    names, objects, mentions = [], [np.empty(0, OBJECT_ROW)], []
    with progress_bar("Indexing", sum(shard.length for shard in shards)) as update:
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
    return Index(
        np.array(names, str),
        np.array(images, _IMAGE_ROW),
        np.concatenate(objects, dtype=OBJECT_ROW),
        np.array(mentions, _MENTION_ROW),
    )


def _parsed_records(shard: Shard) -> Iterator[tuple[int, bytes, Record]]:
    example_class = import_example_class()
    count = 0
    for position, data in scan_records(Path(shard.path)):
        try:
            record = read_features(example_class.FromString(data).features.feature, shard.path)
        except InputError:
            raise
        except Exception as error:  # protobuf's DecodeError, which only TFDS brings along, or a wrong length
            raise damaged(shard.path, f"record {count} is damaged") from error
        count += 1
        yield position, data, record
    if count != shard.length:
        raise damaged(shard.path, f"it has {count} records, and dataset_info.json lists {shard.length}")


def _stored_size(data: bytes) -> tuple[int, int]:
    try:
        return read_header(data).stored_size
    except InputError:
        return 0, 0
