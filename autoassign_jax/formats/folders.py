"""The files under a data set's folder, and among them the image that an annotation's name means."""

import collections
import functools
import os
import urllib.parse
from collections.abc import Callable, Sequence
from pathlib import Path

from autoassign_jax.data.file_names import (
    base_name,
    fold,
    image_stem,
    is_image,
    upload_name,
    without_upload_prefix,
)
from autoassign_jax.data.images import HEIF_SUFFIXES
from autoassign_jax.data.problems import MAX_FOLDER_DEPTH, MAX_SEARCHED_FILES
from autoassign_jax.errors import InputError

IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs", "img", "data")
LABEL_FOLDERS = ("labels", "annotations", "label", "annotation", "annots", "xml", "xmls")
_SKIPPED_FOLDERS = frozenset({"__macosx", "segmentationclass", "segmentationobject", "site-packages"})


def is_file(path: str | Path) -> bool:
    """Unlike `Path.is_file`, this never raises, whatever an annotation gives as a path."""
    return os.path.isfile(path)  # noqa: PTH113


def is_folder(path: str | Path) -> bool:
    """Unlike `Path.is_dir`, this never raises."""
    return os.path.isdir(path)  # noqa: PTH112


def walk(root: Path, *, depth: int = MAX_FOLDER_DEPTH) -> list[str]:
    """The paths of the files under `root`, sorted. Hidden files and VOC's masks are left out.

    Every link is followed unless it leads in a circle, since two splits may link to one image folder.
    """
    files: list[str] = []
    pending, count = [(str(root), [os.path.realpath(root)])], 0
    while pending:
        folder, ancestors = pending.pop()
        entries = entries_of(folder)
        count += len(entries)
        if count > MAX_SEARCHED_FILES:
            raise InputError(
                f"{root} holds more than {MAX_SEARCHED_FILES:,} files, the most that are searched. "
                "Give the annotation file, and its image folder with --images."
            )
        for entry in entries:
            if entry.is_file():
                files.append(entry.path)
            elif len(ancestors) <= depth and fold(entry.name) not in _SKIPPED_FOLDERS:
                real = os.path.realpath(entry.path)
                if not any(Path(ancestor).is_relative_to(real) for ancestor in ancestors):
                    pending.append((entry.path, [*ancestors, real]))
    return sorted(files)


def entries_of(folder: str) -> list[os.DirEntry[str]]:
    """The files and folders directly in `folder`, but for hidden ones."""
    try:
        with os.scandir(folder) as entries:
            return list(filter(_is_ordinary, entries))
    except OSError:  # such as lost+found; an image that is needed from it is reported as missing
        return []


def _is_ordinary(entry: os.DirEntry[str]) -> bool:
    try:
        return not entry.name.startswith(".") and (entry.is_file() or entry.is_dir())
    except OSError:  # a link that leads in a circle
        return False


def images_under(root: Path, *, depth: int = MAX_FOLDER_DEPTH) -> list[str]:
    """The paths of the images under `root`, sorted. A HEIC photo yields to a converted copy beside it."""
    paths = list(filter(is_image, walk(root, depth=depth)))
    originals = {path for path in paths if path.lower().endswith(HEIF_SUFFIXES)}
    copies = {image_stem(path) for path in paths if path not in originals} if originals else set()
    return [path for path in paths if path not in originals or image_stem(path) not in copies]


def whole_folders(files: Sequence[Path], suffix: str, is_known: Callable[[Path], object]) -> list[Path]:
    """Every file with `suffix` of the folders that hold a known one, so that a ruined one is reported."""
    found = [file for file in files if file.suffix.lower() == suffix]
    folders = set()
    for file in found:
        if file.parent not in folders and is_known(file):
            folders.add(file.parent)
    return [file for file in found if file.parent in folders]


class ImageIndex:
    """The images under one folder, by the names that annotations may call them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._by_stem = collections.defaultdict(list)
        self._by_parent: dict[str, dict[str, list[str]]] = collections.defaultdict(dict)
        for path in images_under(folder):
            parts = _parts(path)
            stem = image_stem(parts[-1])
            self._by_stem[stem].append(path)
            self._by_parent[parts[-2]].setdefault(stem, []).append(path)

    def find(self, names: Sequence[str]) -> list[str]:
        """The files that match best for the first of `names` that has any. Several mean a tie."""
        name, paths = self._namesakes(names)
        return _most_alike(paths, name) if len(paths) > 1 else paths

    def has(self, names: Sequence[str]) -> bool:
        """Whether `find` gives anything."""
        return bool(self._namesakes(names)[1])

    def _namesakes(self, names: Sequence[str]) -> tuple[str, list[str]]:
        spellings = (own for written in names for own in (written, urllib.parse.unquote(written)))
        for name in spellings:
            parts = _parts(name)
            has_parent = len(parts) > 1 and parts[-2] in self._by_parent  # a lost cats/1.jpg is no dogs/1.jpg
            by_stem = self._by_parent[parts[-2]] if has_parent else self._by_stem
            paths = by_stem.get(image_stem(parts[-1]))
            if paths:
                return name, paths
        for name in names:
            stem = image_stem(_parts(name)[-1])
            if without_upload_prefix(stem) != stem:
                return name, self._by_upload_name.get(upload_name(without_upload_prefix(stem)), [])
        return "", []

    @functools.cached_property
    def _by_upload_name(self) -> dict[str, list[str]]:
        paths: dict[str, list[str]] = collections.defaultdict(list)
        for stem, own in self._by_stem.items():
            paths[upload_name(stem)] += own
        return paths


def _most_alike(paths: Sequence[str], name: str) -> list[str]:
    parts = _parts(name)

    def likeness(path: str) -> tuple[int, ...]:
        own = _parts(path)
        shared = [a == b for a, b in zip(own[-2::-1], parts[-2::-1], strict=False)]
        exact = base_name(path) == base_name(name)
        return [*shared, False].index(False), own[-1] == parts[-1], exact, -len(own)

    best = max(map(likeness, paths))
    return [path for path in paths if likeness(path) == best]


def _parts(path: str) -> list[str]:
    return fold(path).replace("\\", "/").split("/")
