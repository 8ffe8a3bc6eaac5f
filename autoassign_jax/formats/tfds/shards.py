"""Records in ArrayRecord and TFRecord files.

Every read opens its file anew, so threads and processes share nothing and no file stays open.
"""

import contextlib
import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from autoassign_jax.errors import InputError
from autoassign_jax.formats.tfds.libraries import import_array_record

# A TFRecord is its length, a checksum of that, the data, and a checksum of the data.
_TFRECORD_HEADER = struct.Struct("<QI")
_TFRECORD_FOOTER_BYTES = 4


def scan_records(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each record of a shard, with the position that `read_record` finds it at."""
    with _open(path) as shard:
        if _is_array_record(path):
            for number in range(shard.num_records()):
                yield number, shard.read([number])[0]
        else:
            while shard.tell() < os.fstat(shard.fileno()).st_size:
                offset = shard.tell()
                yield offset, _next_tfrecord(shard)


def read_record(path: Path, position: int) -> bytes:
    """The record with that number (ArrayRecord) or at that offset (TFRecord)."""
    with _open(path) as shard:
        if _is_array_record(path):
            return shard.read([position])[0]
        shard.seek(position)
        return _next_tfrecord(shard)


def write_array_record(path: Path, records: Iterable[bytes]) -> None:
    """Write a shard whose records can be read one by one."""
    try:
        # JPEG does not shrink, so compressing it would only cost time.
        writer = import_array_record().ArrayRecordWriter(str(path), "group_size:1,uncompressed")
        with contextlib.closing(writer):
            for record in records:
                writer.write(record)
    except RuntimeError as error:  # how array-record reports a full disk
        raise OSError(str(error)) from error


def damaged(path: object, cause: object) -> InputError:
    """The error for a shard that cannot be read."""
    return InputError(f"Cannot read the shard {path}: {cause}. Copy it again, or prepare the data set again.")


def _is_array_record(path: Path) -> bool:
    return path.suffix.startswith(".array_record")


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        if _is_array_record(path):
            options = "readahead_buffer_size:0,max_parallelism:0"
            shard = import_array_record().ArrayRecordReader(str(path), options)
        else:
            shard = path.open("rb")
        with contextlib.closing(shard):  # array-record reports a file that did not open on closing it
            yield shard
    except (OSError, EOFError, RuntimeError, IndexError) as error:
        raise damaged(path, error) from error


def _next_tfrecord(file: IO[bytes]) -> bytes:
    header = file.read(_TFRECORD_HEADER.size)
    if len(header) == _TFRECORD_HEADER.size:
        length, _ = _TFRECORD_HEADER.unpack(header)
        if file.tell() + length + _TFRECORD_FOOTER_BYTES <= os.fstat(file.fileno()).st_size:
            return file.read(length + _TFRECORD_FOOTER_BYTES)[:length]
    raise EOFError("it is cut short or damaged")
