"""Listing folders, and comparing the names of files."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from autoassign_jax.data.file_names import (  # noqa
    base_name,
    fold,
    image_stem,
    is_image,
    upload_name,
    without_upload_prefix,
)
from autoassign_jax.data.images import HEIF_SUFFIXES
from autoassign_jax.data.limits import MAX_FOLDER_DEPTH, MAX_SEARCHED_FILES
from autoassign_jax.errors import InputError

IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs", "img", "data")
LABEL_FOLDERS = ("labels", "annotations", "label", "annotation", "annots", "xml", "xmls")

_SKIPPED_FOLDERS = frozenset({"__macosx", "segmentationclass", "segmentationobject", "site-packages"})


def walk(root: Path, *, depth: int = MAX_FOLDER_DEPTH) -> list[str]:
    """The paths of the files under `root`, sorted. Hidden files and VOC's masks are left out."""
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


def is_file(path: str | Path) -> bool:
    """Unlike `Path.is_file`, this never raises, whatever an annotation gives as a path."""
    return os.path.isfile(path)  # noqa: PTH113


def is_folder(path: str | Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112


def _is_ordinary(entry: os.DirEntry[str]) -> bool:
    try:
        return not entry.name.startswith(".") and (entry.is_file() or entry.is_dir())
    except OSError:  # a link that leads in a circle
        return False


def entries_of(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(filter(_is_ordinary, entries))
    except OSError:  # such as lost+found; an image that is needed from it is reported as missing
        return []
