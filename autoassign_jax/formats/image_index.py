"""Finding the image folder, and in it the file that an annotation means."""

import collections
import functools
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path

from autoassign_jax.formats.folders import (
    IMAGE_FOLDERS,
    LABEL_FOLDERS,
    base_name,
    entries_of,
    fold,
    image_stem,
    images_under,
    upload_name,
    without_upload_prefix,
)
from autoassign_jax.formats.splits import split_of_folders

_PROBED_NAMES = 64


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


class ImageFolders:
    """The search for image folders in and around the data set at `root`. Each folder is listed once."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._index = functools.cache(ImageIndex)
        self._named_subfolders = functools.cache(_named_subfolders)

    def find(self, near: Path, split: str | None, names: Sequence[Sequence[str]]) -> ImageIndex:
        """The first likely folder that holds half of the images, or else the one that holds most.

        `near` holds the annotations. Settling on one folder keeps a lost train/1.jpg from being replaced
        by val/1.jpg.
        """
        probes = names[:: len(names) // _PROBED_NAMES + 1]
        tried = []
        for folder in dict.fromkeys(self._likely(near, split)):
            index = self._index(folder)
            found = sum(map(index.has, probes))
            if 2 * found >= len(probes):
                return index
            tried.append((found, index))
        return max(tried, key=lambda pair: pair[0])[1]

    def _likely(self, near: Path, split: str | None) -> Iterator[Path]:
        base, inside = near, True
        while True:
            usual = [folder for folder in self._named_subfolders(base) if fold(folder.name) in IMAGE_FOLDERS]
            for parent in (*usual, base) if split else ():
                yield from (f for f in self._named_subfolders(parent) if split_of_folders([f.name]) == split)
            yield from usual
            if not inside:  # one level above the data set, only the usual names are tried
                return
            yield base
            is_part = fold(base.name) in LABEL_FOLDERS or split_of_folders([base.name]) is not None
            base, inside = base.parent, is_part or self._root in base.parents


def _named_subfolders(folder: Path) -> list[Path]:
    """Those that are named for images or for a split."""
    names = sorted(entry.name for entry in entries_of(str(folder)) if entry.is_dir())
    return [folder / name for name in names if fold(name) in IMAGE_FOLDERS or split_of_folders([name])]


def _parts(path: str) -> list[str]:
    return fold(path).replace("\\", "/").split("/")
