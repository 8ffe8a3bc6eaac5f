"""A detection set as TFDS stores it: its folders, its small files, and the records in its shards.

TFDS and array-record are imported only when a shard needs them, so that all else works without them.
"""

import contextlib
import dataclasses
import importlib
import os
import re
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec

from autoassign_jax.data.coco_categories import COCO_CATEGORIES
from autoassign_jax.data.problems import Problems
from autoassign_jax.errors import InputError, require
from autoassign_jax.formats.text import decode
from autoassign_jax.remote import Place, place

NAME, CONFIG, VERSION = "coco", "2017", "1.1.0"
"""Those of TFDS's own COCO 2017, so that either can stand in for the other."""
INFO_FILE = "dataset_info.json"

_OTHER_SETS = ("voc", "lvis", "kitti", "wider_face", "open_images*")
_LABELLED_TESTS = (("voc", "2007"), ("kitti", None), ("open_images_v4", None))
"""The names and configs whose test split has boxes. None stands for any config."""
_LABEL_FILES = ("bobjects-label.labels.txt", "objects-type.labels.txt", "objects-label.labels.txt")
_VERSION_PATTERN = re.compile(r"\d+\.\d+\.\d+")
# A TFRecord is its length, a checksum of that, the data, and a checksum of the data.
_TFRECORD_HEADER = struct.Struct("<QI")
_TFRECORD_FOOTER_BYTES = 4
_PYTHONS = "Python 3.11 to 3.14"
"""Those that array-record has wheels for. TFDS depends on it."""

_Struct = TypeVar("_Struct")


@dataclasses.dataclass(frozen=True)
class Shard:
    """One file of records."""

    path: Place
    length: int


class Metadata(msgspec.Struct):
    """What `prepare-coco` adds to TFDS's files, in metadata.json."""

    categories: list[tuple[int, str]] = []
    """Each label's category id and name."""
    source: str | None = None
    """The fingerprint of the files that it was prepared from."""


class _Split(msgspec.Struct, rename="camel"):
    name: str
    shard_lengths: list[int] = []


class _Info(msgspec.Struct, rename="camel"):
    name: str
    config_name: str = ""
    splits: list[_Split] = []
    file_format: str = "tfrecord"


def user_directory() -> Place:
    """Where TFDS keeps the user's data sets."""
    return place(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")


def find_version_folder(path: Place) -> Place | None:
    """The newest finished version in a TFDS root, a data set's or a config's folder, or `path` if it is one.

    A root stands for COCO 2017 if it has that, and else for its only detection set.
    """
    try:
        # Hugging Face's data sets have a dataset_info.json too.
        is_named = _VERSION_PATTERN.fullmatch(path.name)
        if (path / INFO_FILE).exists() and (is_named or any(path.glob("*-00000-of-?????"))):
            return path
        usual = newest_version(path / NAME / CONFIG) or newest_version(path / CONFIG) or newest_version(path)
        if usual:
            return usual
        is_a_set = any(path.match(name) for name in _OTHER_SETS)
        sets = [path] if is_a_set else [folder for name in _OTHER_SETS for folder in path.glob(name)]
        configs = [config for folder in sets for config in (folder, *folder.glob("*")) if config.is_dir()]
    except OSError:
        return None
    found = sorted(filter(None, map(newest_version, configs)), key=str)
    listed = ", ".join(str(folder.parent) for folder in found)
    require(len(found) < 2, f"{path} holds several data sets of TFDS. Give one of them: {listed}.")
    return found[0] if found else None


def newest_version(folder: Place) -> Place | None:
    """The finished version with the highest number directly under `folder`."""
    try:
        versions = [
            child
            for child in folder.glob("[0-9]*.*.*[0-9]")
            if _VERSION_PATTERN.fullmatch(child.name) and (child / INFO_FILE).exists()
        ]
    except OSError:
        return None
    return max(versions, key=lambda child: [int(part) for part in child.name.split(".")], default=None)


def shard_path(folder: Place, name: str, split: str, file_format: str, number: int, count: int) -> Place:
    """TFDS's name for shard `number` of `count`."""
    return folder / f"{name}-{split}.{file_format}-{number:05d}-of-{count:05d}"


def read_splits(folder: Place) -> dict[str, list[Shard]]:
    """The shards of each split of a version folder, but for test splits that have no boxes."""
    info = _read_json(folder / INFO_FILE, _Info)
    require(
        info.file_format in ("array_record", "tfrecord"),
        f"{folder} holds {info.file_format!r} files, but only ArrayRecord and TFRecord are read. "
        "Prepare it again with `autoassign prepare-coco --to DIR`.",
    )
    has_test_boxes = {(info.name, None), (info.name, info.config_name)} & set(_LABELLED_TESTS)
    splits = {}
    for split in info.splits:
        lengths = split.shard_lengths
        if lengths and (has_test_boxes or not split.name.startswith("test")):
            splits[split.name] = [
                Shard(shard_path(folder, info.name, split.name, info.file_format, i, len(lengths)), length)
                for i, length in enumerate(lengths)
            ]
    require(splits, f"{folder / INFO_FILE} lists no labelled split. Delete {folder} and prepare it again.")
    return splits


def read_metadata(folder: Place) -> Metadata:
    """Empty for a data set that TFDS itself prepared."""
    path = folder / "metadata.json"
    return _read_json(path, Metadata) if path.exists() else Metadata()


def read_categories(folder: Place) -> dict[int, str]:
    """Category ids and their names, in the order of the labels."""
    categories = read_metadata(folder).categories
    if categories:
        return dict(categories)
    name = _read_json(folder / INFO_FILE, _Info).name
    labels = next((folder / file for file in _LABEL_FILES if (folder / file).exists()), None)
    if labels is None and name == NAME:
        return dict(COCO_CATEGORIES)
    if labels is None:
        features = folder / "features.json"
        require(
            features.exists() and b'"faces"' in features.read_bytes(),
            f"{folder} holds the TFDS data set {name!r}, which names no classes of boxes.",
        )
        return {1: "face"}
    lines = decode(labels.read_bytes(), labels, Problems()).split("\n")
    names = [line.strip() for line in lines if line.strip()]
    ids = {name: category for category, name in COCO_CATEGORIES.items()}
    if sorted(names) == sorted(ids):
        return {ids[name]: name for name in names}
    # TFDS keeps no ids. LVIS's own count from 1.
    return dict(enumerate(names, 0 if name == NAME else 1))


def _read_json(path: Place, kind: type[_Struct]) -> _Struct:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind, strict=False)  # 64-bit numbers are quoted
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"Cannot read {path}: {error}. Copy the data set or prepare it again.") from error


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
    """The record with that number (ArrayRecord) or at that offset (TFRecord).

    Every call opens the file anew, so threads and processes share nothing and no file stays open.
    """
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


def import_tfds() -> Any:
    """TFDS, kept from asking Google Cloud Storage and the cloud's metadata address for anything."""
    os.environ["NO_GCE_CHECK"] = "true"
    tfds = _import("tensorflow_datasets", f"`pip install .` brings it with {_PYTHONS} only.")
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    return tfds


def import_example_class() -> Any:
    """The protocol buffer that a record holds: TFDS's own copy of `tf.train.Example`."""
    import_tfds()
    return importlib.import_module("tensorflow_datasets.proto").tf_example_pb2.Example


def import_array_record() -> Any:
    """The module with `ArrayRecordReader` and `ArrayRecordWriter`."""
    return _import(
        "array_record.python.array_record_module",
        f"It exists for Linux and Apple silicon only (on Windows, use WSL), with {_PYTHONS}.",
    )


def _import(module: str, remedy: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0].replace("_", "-")
        raise InputError(
            f"Preparing COCO and reading a TFDS directory need {package}, which cannot be imported "
            f"({error}). {remedy} Use such an environment, or give the folder of COCO's unpacked JSON files "
            "and images as --data, which needs neither TFDS nor preparing."
        ) from error
