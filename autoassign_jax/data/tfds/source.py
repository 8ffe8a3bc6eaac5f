"""COCO as it is published, in zip archives or unpacked: what `prepare-coco` reads."""

import collections
import contextlib
import dataclasses
import hashlib
import json
import logging
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated

import msgspec

from autoassign_jax.errors import InputError, require

logger = logging.getLogger(__name__)

_SPLITS = {"train": "train2017", "validation": "val2017"}
_ANNOTATIONS = "annotations_trainval2017"
READ_DIRECTLY = "Fix it, or give the folder as --data, which needs no preparing and accepts more."

_Id = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]


class Image(msgspec.Struct, gc=False):
    id: _Id
    file_name: str
    height: int | None = None
    width: int | None = None


class Annotation(msgspec.Struct, gc=False):
    image_id: _Id
    category_id: _Id
    bbox: tuple[float, float, float, float]
    id: _Id | None = None
    area: Annotated[float, msgspec.Meta(ge=0, le=2.0**62)] | None = None
    iscrowd: bool | None = None


class _Category(msgspec.Struct):
    id: _Id
    name: str


class _Instances(msgspec.Struct):
    """The masks, most of the file's 470 MB, are skipped while parsing."""

    images: list[Image]
    annotations: list[Annotation]
    categories: list[_Category]


@dataclasses.dataclass(frozen=True)
class Folder:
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
class Split:
    """The images of one split, all known to exist, and their annotations by image id."""

    folder: Folder
    images: Sequence[Image]
    annotations: Mapping[int, Sequence[Annotation]]
    categories: Mapping[int, str]
    sizes: Sequence[int]
    """Of each image's file, in bytes."""
    annotations_sha256: str


@dataclasses.dataclass(frozen=True)
class Source:
    """The splits by their names in TFDS, and the categories of them all in the order of their ids."""

    splits: Mapping[str, Split]
    categories: Mapping[int, str]

    @property
    def fingerprint(self) -> str:
        """The same for the same data, zipped or not."""
        parts = [(name, split.annotations_sha256, split.sizes) for name, split in self.splits.items()]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@contextlib.contextmanager
def open_source(root: Path) -> Iterator[Source]:
    """Find and check COCO's annotations and images under `root`. Archives stay open for the block."""
    require(root.is_dir(), f"{root} is not a folder. Give the one that holds COCO's zips or folders.")
    with contextlib.ExitStack() as stack:
        splits = {}
        for split, name in _SPLITS.items():
            file = f"instances_{name}.json"
            labelled = (
                f for f in _places(root, "annotations", _ANNOTATIONS, stack) if f.size(file) is not None
            )
            annotations = next(labelled, None)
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
        yield Source(splits, _category_table(pairs, root))


def _places(root: Path, folder: str, archive: str, stack: contextlib.ExitStack) -> Iterator[Folder]:
    """Where `folder` may be: unpacked in one of the usual ways, or still in `archive`.zip."""
    for parent in (root, root / archive, root / "images"):
        if (parent / folder).is_dir():
            yield Folder(parent / folder)
    for parent in (root, root / "zips", root / "annotations"):
        if (path := parent / f"{archive}.zip").is_file():
            try:
                opened = stack.enter_context(zipfile.ZipFile(path))
            except zipfile.BadZipFile as error:
                raise InputError(
                    f"{path} is cut short or not a zip. Delete it and fetch it again."
                ) from error
            yield Folder(path, opened, f"{folder}/")
            yield Folder(path, opened)


def _read_split(annotations: Folder, file: str, image_folders: Sequence[Folder]) -> Split:
    where = f"{file} in {annotations.path}"
    data = annotations.read(file)
    try:
        encoding = json.detect_encoding(data)
        text = data if encoding == "utf-8" else data.decode(encoding)
        instances = msgspec.json.decode(text, type=_Instances, strict=False)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"Cannot read {where}: {error}. {READ_DIRECTLY}") from error

    images = instances.images
    categories = _category_table([(category.id, category.name) for category in instances.categories], where)
    require(images and categories, f"{where} lists no images or no categories.")
    by_image: dict[int, list[Annotation]] = {image.id: [] for image in images}
    require(len(by_image) == len(images), f"{where} gives two images the same id. {READ_DIRECTLY}")
    for number, annotation in enumerate(instances.annotations):
        if annotation.image_id not in by_image:
            fault = f"names the unknown image {annotation.image_id}"
        elif annotation.category_id not in categories:
            fault = f"names the unknown category {annotation.category_id}"
        elif not math.isfinite(sum(annotation.bbox)) or min(annotation.bbox[2:]) < 0:
            fault = f"has the impossible box {list(annotation.bbox)}"
        else:
            by_image[annotation.image_id].append(annotation)
            continue
        raise InputError(f"annotations[{number}] of {where} {fault}. {READ_DIRECTLY}")

    folder, sizes = _find_images(images, image_folders, where)
    return Split(folder, images, by_image, categories, sizes, hashlib.sha256(data).hexdigest())


def _find_images(images: Sequence[Image], folders: Sequence[Folder], where: str) -> tuple[Folder, list[int]]:
    """The first folder that has every image: one may be half unpacked beside its archive."""
    lacks = []
    for folder in folders:
        sizes = [folder.size(image.file_name) for image in images]
        missing = [image.file_name for image, size in zip(images, sizes, strict=True) if size is None]
        if not missing:
            return folder, [size or 0 for size in sizes]
        lacks.append((len(missing), missing[0], folder.path))
    count, example, path = min(lacks)
    raise InputError(f"{path} lacks {count} of the {len(images)} images of {where}, such as {example!r}.")


def _category_table(pairs: Sequence[tuple[int, str]], where: object) -> dict[int, str]:
    distinct = sorted(set(pairs))
    for column, what in enumerate(("id", "name")):
        for value, count in collections.Counter(pair[column] for pair in distinct).items():
            require(count == 1, f"{count} categories of {where} have the {what} {value!r}. {READ_DIRECTLY}")
    return dict(distinct)
