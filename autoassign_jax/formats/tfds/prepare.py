"""Preparing COCO 2017 as TFDS's coco/2017 in ArrayRecord files, from local files or from a download.

TFDS's own builder needs TensorFlow, and shuffles through a second copy of the data on disk. Here the
order is drawn first, so each image goes straight to its shard, and a finished shard is never redone.
"""

import collections
import contextlib
import dataclasses
import hashlib
import io
import logging
import math
import os
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import msgspec
import numpy as np
import PIL.Image

from autoassign_jax.data.images import decode_image, read_header
from autoassign_jax.data.problems import Problems, summarize
from autoassign_jax.download import download, require_free_space
from autoassign_jax.errors import InputError, require
from autoassign_jax.files import atomic_path, cache_directory, locked, write_text
from autoassign_jax.formats import coco
from autoassign_jax.formats.rows import BoxRow, ImageRow
from autoassign_jax.formats.text import decode
from autoassign_jax.formats.tfds.layout import (
    CONFIG,
    INFO_FILE,
    NAME,
    VERSION,
    Metadata,
    Shard,
    import_array_record,
    import_example_class,
    import_tfds,
    newest_version,
    read_metadata,
    read_splits,
    shard_path,
    user_directory,
    write_array_record,
)
from autoassign_jax.progress import progress_bar
from autoassign_jax.remote import Place, copy_file, files_under

logger = logging.getLogger(__name__)


class Archive(NamedTuple):
    """One of COCO's zips, as TFDS's checksum list describes it."""

    path: str
    size: int
    sha256: str


COCO_URL = "http://images.cocodataset.org"  # plain HTTP, as in TFDS: the hashes vouch for the content
ARCHIVES = (
    Archive(
        "annotations/annotations_trainval2017.zip",
        252_907_541,
        "113a836d90195ee1f884e704da6304dfaaecff1f023f49b6ca93c4aaae470268",
    ),
    Archive(
        "zips/val2017.zip", 815_585_330, "4f7e2ccb2866ec5041993c9cf2a952bbed69647b115d0f74da7ce8f4bef82f05"
    ),
    Archive(
        "zips/train2017.zip",
        19_336_861_798,
        "69a8bb58ea5f8f99d24875f21416de2e9ded3178e903f1f7603e283b9e06d929",
    ),
)
SHARD_BYTES = 128 * 2**20

_COCO_IMAGES = {"train": 118_287, "validation": 5_000}
_SPLITS = {"train": "train2017", "validation": "val2017"}
_ANNOTATIONS = "annotations_trainval2017"
_READ_DIRECTLY = "Fix it, or give the folder as --data, which needs no preparing and accepts more."
_ID_RANGE = range(-(2**63), 2**63)
"""What a record can hold."""
_RECORD_OVERHEAD_BYTES = 1024
_FILE_FORMAT = "array_record"


def ensure_coco() -> Place:
    """The user's TFDS directory, after downloading and preparing COCO 2017 if it is not there."""
    root = user_directory()
    prepare_coco(root)
    return root


def has_local_coco() -> bool:
    """Whether `ensure_coco` would return at once."""
    root = user_directory()
    return isinstance(root, Path) and newest_version(root / NAME / CONFIG) is not None


def prepare_coco(root: Place, source: Path | None = None) -> Place:
    """Build COCO in the TFDS directory `root` unless it is there, and return its version folder.

    `source` holds COCO's zips or their content. Without it they are downloaded, and deleted afterwards.
    """
    try:
        folder = newest_version(root / NAME / CONFIG)
        if folder:
            return _check_existing(folder, source)
        if not isinstance(root, Path):
            return _prepare_and_upload(root / NAME / CONFIG / VERSION, source)
        parent = root / NAME / CONFIG
        require(source is None or source.is_dir(), f"{source} is not a folder. Give the one that holds COCO.")
        import_tfds()  # fail before the download, not after it
        import_array_record()
        with locked(parent / ".prepare.lock"):
            folder = newest_version(parent)
            if folder:  # another process was first
                return _check_existing(folder, source)
            folder = parent / VERSION
            require(
                not any(folder.glob("*")),
                f"{folder} is not empty, but has no dataset_info.json. Move it away, and run this again.",
            )
            downloads = root / "downloads" / "autoassign-coco2017"
            with _open_source(source or _download(downloads)) as opened:
                _write_version(opened, folder)
            if source is None:
                shutil.rmtree(downloads)
            return folder
    except OSError as error:
        raise InputError(f"Cannot prepare COCO in {root}: {error}.") from error


def _prepare_and_upload(folder: Place, source: Path | None) -> Place:
    """It is built in the cache. Its dataset_info.json goes up last, since that marks it as finished."""
    write_text(folder / "metadata.json", "{}")  # to hear now if the bucket cannot be written
    staging = cache_directory() / "tfds" / f"upload-{hashlib.sha256(str(folder).encode()).hexdigest()[:16]}"
    with locked(staging.with_suffix(".lock")):
        if newest_version(folder.parent) is None:  # else another process was first
            local = prepare_coco(staging, source)
            logger.info("Uploading COCO to %s.", folder)
            for name in sorted(files_under(local), key=lambda name: name == INFO_FILE):
                copy_file(local / name, folder / name)
            shutil.rmtree(staging)
    return folder


def _check_existing(folder: Place, source: Path | None) -> Place:
    splits = read_splits(folder)
    for shard in (shard for shards in splits.values() for shard in shards):
        require(shard.path.exists(), f"{shard.path} is missing. Delete {folder}, and run this again.")
    images = {name: sum(shard.length for shard in shards) for name, shards in splits.items()}
    if source is None and images != _COCO_IMAGES:
        logger.warning(
            "%s is not the whole of COCO 2017: it has %s images. Delete it to download the whole.",
            folder,
            " and ".join(f"{count:,} {name}" for name, count in images.items()),
        )
    fingerprint = source and read_metadata(folder).source
    if source and fingerprint:
        with _open_source(source) as opened:
            require(
                opened.fingerprint == fingerprint,
                f"{folder} was prepared from other data than {source}. Delete it, or choose another --to.",
            )
    logger.info("COCO is already prepared in %s, and is left as it is.", folder)
    return folder


def _download(folder: Path) -> Path:
    url = (os.environ.get("AUTOASSIGN_COCO_URL") or COCO_URL).rstrip("/")
    size = sum(archive.size for archive in ARCHIVES)
    logger.info(
        "Downloading COCO 2017 to %s: %.1f GB, and as much again while it is prepared. "
        "If you interrupt this, the next run goes on from there.",
        folder,
        size / 1e9,
    )
    folder.mkdir(parents=True, exist_ok=True)
    try:
        if url == COCO_URL:
            staged = folder.parents[1].glob(f"{NAME}/{CONFIG}/.incomplete-*/*")
            written = sum(path.stat().st_size for path in (*folder.iterdir(), *staged))
            require_free_space(folder, 2 * size - written)
        for archive in ARCHIVES:
            address, destination = f"{url}/{archive.path}", folder / Path(archive.path).name
            if url == COCO_URL:
                download(address, destination, sha256_prefix=archive.sha256, size=archive.size)
            else:  # a mirror may have packed its own zips; their CRCs are checked as they are read
                download(address, destination)
    except InputError as error:
        raise InputError(
            f"{error}\nCOCO 2017 is a download of {size / 1e9:.1f} GB. Ways forward without it:\n"
            "  --data PATH                          train on a data set that you have\n"
            "  autoassign prepare-coco --from DIR   use COCO's zips or folders from elsewhere\n"
            "  --config quickstart                  train on generated scenes, with no download\n"
            "  AUTOASSIGN_COCO_URL=URL              download from a mirror"
        ) from error
    return folder


# Reading COCO as it is published, zipped or unpacked


@dataclasses.dataclass(frozen=True)
class _Folder:
    """A folder on disk, or the folder `inside` the zip archive at `path`."""

    path: Path
    archive: zipfile.ZipFile | None = None
    inside: str = ""

    def size(self, name: str) -> int | None:
        """The file's size, or None if the folder has no such file."""
        if self.archive:
            member = self.archive.NameToInfo.get(self.inside + name)
            return member.file_size if member else None
        within = not PurePosixPath(name).is_absolute() and ".." not in PurePosixPath(name).parts
        return (self.path / name).stat().st_size if within and (self.path / name).is_file() else None

    def read(self, name: str) -> bytes:
        try:
            return self.archive.read(self.inside + name) if self.archive else (self.path / name).read_bytes()
        except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(
                f"Cannot read {name!r} in {self.path}: {error}. Delete it and fetch it again."
            ) from error


@dataclasses.dataclass(frozen=True)
class _Split:
    """The images of one split, all known to exist, and their boxes."""

    folder: _Folder
    images: Sequence[ImageRow]
    boxes: Mapping[ImageRow, Sequence[BoxRow]]
    categories: Mapping[int, str]
    sizes: Sequence[int]
    """Of each image's file, in bytes."""
    annotations_sha256: str


@dataclasses.dataclass(frozen=True)
class _CocoFiles:
    """The splits by their names in TFDS, and the categories of them all in the order of their ids."""

    splits: Mapping[str, _Split]
    categories: Mapping[int, str]

    @property
    def fingerprint(self) -> str:
        """The same for the same data, zipped or not."""
        parts = [(name, split.annotations_sha256, split.sizes) for name, split in self.splits.items()]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@contextlib.contextmanager
def _open_source(root: Path) -> Iterator[_CocoFiles]:
    """Find and check COCO's annotations and images under `root`. Archives stay open for the block."""
    require(root.is_dir(), f"{root} is not a folder. Give the one that holds COCO's zips or folders.")
    with contextlib.ExitStack() as stack:
        splits = {}
        for split, name in _SPLITS.items():
            file = f"instances_{name}.json"
            places = _places(root, "annotations", _ANNOTATIONS, stack)
            annotations = next((folder for folder in places if folder.size(file) is not None), None)
            image_folders = list(_places(root, name, name, stack))
            if annotations and image_folders:
                splits[split] = _read_split(annotations, file, image_folders)
        require(
            splits,
            f"{root} does not hold COCO 2017. It needs annotations/instances_train2017.json and "
            f"instances_val2017.json (or {_ANNOTATIONS}.zip), and train2017/ and val2017/ (or their zips).",
        )
        for split in _SPLITS.keys() - splits.keys():
            logger.warning("%s lacks the images or annotations of %s: it is left out.", root, _SPLITS[split])
        pairs = [pair for split in splits.values() for pair in split.categories.items()]
        yield _CocoFiles(splits, _category_table(pairs, root))


def _places(root: Path, folder: str, archive: str, stack: contextlib.ExitStack) -> Iterator[_Folder]:
    """Where `folder` may be: unpacked in one of the usual ways, or still in `archive`.zip."""
    for parent in (root, root / archive, root / "images"):
        if (parent / folder).is_dir():
            yield _Folder(parent / folder)
    for parent in (root, root / "zips", root / "annotations"):
        path = parent / f"{archive}.zip"
        if path.is_file():
            try:
                opened = stack.enter_context(zipfile.ZipFile(path))
            except zipfile.BadZipFile as error:
                raise InputError(
                    f"{path} is cut short or not a zip. Delete it and fetch it again."
                ) from error
            yield _Folder(path, opened, f"{folder}/")
            yield _Folder(path, opened)


def _read_split(annotations: _Folder, file: str, image_folders: Sequence[_Folder]) -> _Split:
    where = f"{file} in {annotations.path}"
    data = annotations.read(file)
    path, problems = annotations.path / file, Problems()
    document = coco.parse(decode(data, path, problems).encode(), path)
    names = coco.category_names(document, path, problems)
    boxes: dict[ImageRow, list[BoxRow]] = {}
    for row in coco.read_rows(document, names, path, problems):
        if isinstance(row, ImageRow):
            row.id = _record_id(row.id, where)
            boxes[row] = []
        elif row.corners[2] < row.corners[0] or row.corners[3] < row.corners[1]:
            problems.error("bad annotation", path, f"annotation {row.entry}", "Its size is negative.")
        else:
            boxes[row.image].append(row)
    for problem in problems:
        if problem.entry:  # whatever would be left out
            raise InputError(f"{where}, {problem.entry}: {problem.message} {_READ_DIRECTLY}")
    for paragraph in summarize(problems):
        logger.warning("%s", paragraph)
    require(boxes and names, f"{where} lists no images or no categories.")

    categories = _category_table([(_record_id(key, where), name) for key, name in names.items()], where)
    folder, sizes = _find_images([image.reference for image in boxes], image_folders, where)
    return _Split(folder, list(boxes), boxes, categories, sizes, hashlib.sha256(data).hexdigest())


def _record_id(value: object, where: str) -> int:
    """An id of an image or a category as the 64-bit number that TFDS needs."""
    key = coco.id_key(value, "id")
    if isinstance(key, str) or key not in _ID_RANGE:
        raise InputError(f"{where} has the id {value!r}, which is no 64-bit whole number. {_READ_DIRECTLY}")
    return key


def _find_images(names: Sequence[str], folders: Sequence[_Folder], where: str) -> tuple[_Folder, list[int]]:
    """The first folder that has every image: one may be half unpacked beside its archive."""
    lacks = []
    for folder in folders:
        sizes = [folder.size(name) for name in names]
        missing = [name for name, size in zip(names, sizes, strict=True) if size is None]
        if not missing:
            return folder, [size or 0 for size in sizes]
        lacks.append((len(missing), missing[0], folder.path))
    count, example, path = min(lacks)
    raise InputError(f"{path} lacks {count} of the {len(names)} images of {where}, such as {example!r}.")


def _category_table(pairs: Sequence[tuple[int, str]], where: object) -> dict[int, str]:
    distinct = sorted(set(pairs))
    for column, what in enumerate(("id", "name")):
        for value, count in collections.Counter(pair[column] for pair in distinct).items():
            require(count == 1, f"{count} categories of {where} have the {what} {value!r}. {_READ_DIRECTLY}")
    return dict(distinct)


# Writing it as TFDS would


def _write_version(source: _CocoFiles, folder: Path) -> None:
    """Write the version folder, which appears only when it is whole. The caller holds the lock."""
    staging = folder.with_name(f".incomplete-{source.fingerprint}")
    for other in set(folder.parent.glob(".incomplete-*")) - {staging}:
        shutil.rmtree(other)
    staging.mkdir(exist_ok=True)
    for half_written in staging.glob(".*"):
        half_written.unlink()

    needed = sum(size + _RECORD_OVERHEAD_BYTES for split in source.splits.values() for size in split.sizes)
    require_free_space(staging, needed - sum(path.stat().st_size for path in staging.iterdir()))
    labels = {name: label for label, name in enumerate(source.categories.values())}
    shards = {name: _write_split(name, split, labels, staging) for name, split in source.splits.items()}
    _write_info(source, shards, staging)
    staging.replace(folder)


def _write_split(name: str, split: _Split, labels: Mapping[str, int], folder: Path) -> list[Shard]:
    count = min(math.ceil(sum(split.sizes) / SHARD_BYTES) or 1, len(split.images))
    # Shuffled, as TFDS's users expect. RandomState's stream is frozen, so a later run resumes the same plan.
    parts = np.array_split(np.random.RandomState(0).permutation(len(split.images)), count)
    shards = []
    with progress_bar(f"Writing {name}", len(split.images)) as update:
        for number, part in enumerate(parts):
            path = shard_path(folder, NAME, name, _FILE_FORMAT, number, count)
            if not path.exists():
                with atomic_path(path) as temporary:
                    write_array_record(temporary, (_record(split.images[i], split, labels) for i in part))
            shards.append(Shard(path, len(part)))
            update(advance=len(part))
    return shards


def _record(row: ImageRow, split: _Split, labels: Mapping[str, int]) -> bytes:
    data, (height, width) = _annotated_pixels(row, split.folder)
    boxes = split.boxes[row]
    corners = [box.corners for box in boxes]
    fractions = [(y1 / height, x1 / width, y2 / height, x2 / width) for x1, y1, x2, y2 in corners]
    features = {
        "image": ("bytes_list", [data]),
        "image/filename": ("bytes_list", [row.reference.encode()]),
        "image/id": ("int64_list", [row.id]),
        "objects/area": ("int64_list", [_area(box) for box in boxes]),
        "objects/bbox": ("float_list", [value for box in fractions for value in box]),
        "objects/id": ("int64_list", [_annotation_id(box) for box in boxes]),
        "objects/is_crowd": ("int64_list", [int(box.crowd) for box in boxes]),
        "objects/label": ("int64_list", [labels[box.class_name] for box in boxes]),
    }
    fields = {key: {kind: {"value": values}} for key, (kind, values) in features.items()}
    return import_example_class()(features={"feature": fields}).SerializeToString(deterministic=True)


def _area(box: BoxRow) -> int:
    x1, y1, x2, y2 = box.corners
    # The corners are sums, whose rounding must not take a whole area down by one.
    return int(box.area if box.area > 0 else round((x2 - x1) * (y2 - y1), 6))


def _annotation_id(box: BoxRow) -> int:
    return box.entry if isinstance(box.entry, int) and box.entry in _ID_RANGE else -1


def _annotated_pixels(row: ImageRow, folder: _Folder) -> tuple[bytes, tuple[int, int]]:
    """A file whose stored pixels are those that the boxes refer to, and its height and width."""
    data = folder.read(row.reference)
    name = f"{row.reference!r} in {folder.path}"
    header = read_header(data, name=name)
    size = row.size or header.size
    if size == header.stored_size:
        return data, size
    require(
        size == header.size,
        f"The image {name} is {header.size[1]}x{header.size[0]}, but its annotations say "
        f"{size[1]}x{size[0]}. {_READ_DIRECTLY}",
    )
    upright = io.BytesIO()  # annotated after the EXIF turn, which no reader of TFDS makes
    PIL.Image.fromarray(decode_image(data, name=name)).save(upright, "PNG")
    return upright.getvalue(), size


def _write_info(source: _CocoFiles, shards: Mapping[str, Sequence[Shard]], folder: Path) -> None:
    tfds = import_tfds()
    metadata = Metadata(list(source.categories.items()), source.fingerprint)
    info = tfds.core.DatasetInfo(
        builder=tfds.core.DatasetIdentity(
            name=NAME,
            config_name=CONFIG,
            version=tfds.core.Version(VERSION),
            data_dir=str(folder),
            module_name="tensorflow_datasets.object_detection.coco",
        ),
        description="Images and boxes in the layout of COCO 2017, written by autoassign prepare-coco.",
        features=_features(tfds.features, list(source.categories.values())),
        metadata=tfds.core.MetadataDict(msgspec.to_builtins(metadata)),
    )
    info.set_file_format(_FILE_FORMAT)
    splits = [
        tfds.core.SplitInfo(
            name=name,
            shard_lengths=[shard.length for shard in own],
            num_bytes=sum(Path(shard.path).stat().st_size for shard in own),
        )
        for name, own in shards.items()
    ]
    info.set_splits(tfds.core.SplitDict(splits))
    info.write_to_directory(folder)


def _features(features: Any, class_names: Sequence[str]) -> Any:
    # TFDS keeps the names a line each, and fails on its own file if they don't survive that.
    lines = [" ".join(name.split()) for name in class_names]
    named = all(lines) and len(set(lines)) == len(lines)
    objects = {
        "id": np.int64,
        "area": np.int64,
        "bbox": features.BBoxFeature(),
        "label": features.ClassLabel(names=lines) if named else features.ClassLabel(num_classes=len(lines)),
        "is_crowd": np.bool_,
    }
    return features.FeaturesDict(
        {
            "image": features.Image(encoding_format="jpeg"),
            "image/filename": features.Text(),
            "image/id": np.int64,
            "objects": features.Sequence(objects),
        }
    )
