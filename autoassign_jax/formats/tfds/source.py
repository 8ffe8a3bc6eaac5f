"""Reading COCO 2017 as it is published, zipped or unpacked, for `prepare-coco`."""

import collections
import contextlib
import dataclasses
import hashlib
import logging
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from autoassign_jax.data.problems import Problems, summarize
from autoassign_jax.errors import InputError, require
from autoassign_jax.formats import coco
from autoassign_jax.formats.rows import BoxRow, ImageRow
from autoassign_jax.formats.text import decode

logger = logging.getLogger(__name__)

_SPLITS = {"train": "train2017", "validation": "val2017"}
_ANNOTATIONS = "annotations_trainval2017"
READ_DIRECTLY = "Fix it, or give the folder as --data, which needs no preparing and accepts more."
ID_RANGE = range(-(2**63), 2**63)
"""What a record can hold."""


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
    """The images of one split, all known to exist, and their boxes."""

    folder: Folder
    images: Sequence[ImageRow]
    boxes: Mapping[ImageRow, Sequence[BoxRow]]
    categories: Mapping[int, str]
    sizes: Sequence[int]
    """Of each image's file, in bytes."""
    annotations_sha256: str


@dataclasses.dataclass(frozen=True)
class CocoFiles:
    """The splits by their names in TFDS, and the categories of them all in the order of their ids."""

    splits: Mapping[str, Split]
    categories: Mapping[int, str]

    @property
    def fingerprint(self) -> str:
        """The same for the same data, zipped or not."""
        parts = [(name, split.annotations_sha256, split.sizes) for name, split in self.splits.items()]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@contextlib.contextmanager
def open_source(root: Path) -> Iterator[CocoFiles]:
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
        yield CocoFiles(splits, _category_table(pairs, root))


def _places(root: Path, folder: str, archive: str, stack: contextlib.ExitStack) -> Iterator[Folder]:
    """Where `folder` may be: unpacked in one of the usual ways, or still in `archive`.zip."""
    for parent in (root, root / archive, root / "images"):
        if (parent / folder).is_dir():
            yield Folder(parent / folder)
    for parent in (root, root / "zips", root / "annotations"):
        path = parent / f"{archive}.zip"
        if path.is_file():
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
            raise InputError(f"{where}, {problem.entry}: {problem.message} {READ_DIRECTLY}")
    for paragraph in summarize(problems):
        logger.warning("%s", paragraph)
    require(boxes and names, f"{where} lists no images or no categories.")

    categories = _category_table([(_record_id(key, where), name) for key, name in names.items()], where)
    folder, sizes = _find_images([image.reference for image in boxes], image_folders, where)
    return Split(folder, list(boxes), boxes, categories, sizes, hashlib.sha256(data).hexdigest())


def _record_id(value: object, where: str) -> int:
    """An id of an image or a category as the 64-bit number that TFDS needs."""
    key = coco.id_key(value, "id")
    if isinstance(key, str) or key not in ID_RANGE:
        raise InputError(f"{where} has the id {value!r}, which is no 64-bit whole number. {READ_DIRECTLY}")
    return key


def _find_images(names: Sequence[str], folders: Sequence[Folder], where: str) -> tuple[Folder, list[int]]:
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
            require(count == 1, f"{count} categories of {where} have the {what} {value!r}. {READ_DIRECTLY}")
    return dict(distinct)
