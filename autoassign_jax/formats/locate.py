"""Finding the image file that each row means."""

import collections
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from autoassign_jax.data.file_names import base_name, fold, folder_of, image_stem, without_upload_prefix
from autoassign_jax.data.images import ImageFile, cause_of, image_size
from autoassign_jax.data.problems import Problems
from autoassign_jax.errors import InputError
from autoassign_jax.formats.folders import IMAGE_FOLDERS, LABEL_FOLDERS, ImageIndex, entries_of, is_file
from autoassign_jax.formats.rows import ImageRow, warn_of_upload_prefix
from autoassign_jax.formats.splits import STANDARD, split_of_file, split_of_folder, split_of_folders

_PROBED_NAMES = 64


def find_images(
    rows: Sequence[ImageRow], root: Path, images: Path | None, problems: Problems
) -> list[ImageFile]:
    """The image of each row. The rows of one file, or of one folder of files, share an image folder."""
    found = {position: (row.found, root) for position, row in enumerate(rows) if row.found is not None}
    groups = collections.defaultdict(list)
    for position, row in enumerate(rows):
        if position not in found:
            groups[row.file.parent if row.has_own_file else row.file].append(position)
    given = ImageIndex(images) if images and groups else None
    folders = _ImageFolders(root)
    for positions in groups.values():
        folder, matches = _search([rows[position] for position in positions], root, given, folders, problems)
        for position, paths in zip(positions, matches, strict=True):
            found[position] = paths, folder
    return [_image_file(row, *found[position], problems) for position, row in enumerate(rows)]


class _ImageFolders:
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
        """From `near` upwards: the split's folders, those with the usual names, and then any."""
        base, inside = near, True
        while True:
            usual = [folder for folder in self._named_subfolders(base) if fold(folder.name) in IMAGE_FOLDERS]
            if split:
                below = (folder for parent in (*usual, base) for folder in self._named_subfolders(parent))
                yield from (folder for folder in below if split_of_folders([folder.name]) == split)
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


def _search(
    rows: Sequence[ImageRow], root: Path, given: ImageIndex | None, folders: _ImageFolders, problems: Problems
) -> tuple[Path, list[list[str]]]:
    """The image folder of some rows, and the files in it that each of them could mean."""
    file, near = rows[0].file, rows[0].file.parent
    if rows[0].has_own_file:
        names = list(map(_names_by_file, rows))
        index = given or folders.find(near, split_of_folder(near, root), names)
        return index.folder, [index.find([f"{near.name}/{name}" for name in own]) for own in names]
    split = rows[0].split or split_of_file(file, root)
    index = given or folders.find(near, split, [[row.reference] for row in rows])
    base = given.folder if given else near
    found = [
        _at_its_path(row.reference, base, absolute=not given) or index.find([row.reference]) for row in rows
    ]
    if not given and split in STANDARD:
        by_bare_name = (paths for row, paths in zip(rows, found, strict=True) if "/" not in row.reference)
        _warn_of_other_splits([paths[0] for paths in by_bare_name if len(paths) == 1], split, file, problems)
    return index.folder, found


def _names_by_file(row: ImageRow) -> list[str]:
    """The annotation file's own name comes first: the name inside it goes stale when the pair is renamed."""
    if fold(image_stem(row.reference)) == fold(row.file.stem):
        return [row.reference]
    return [row.file.stem, row.reference]


def _at_its_path(name: str, base: Path, *, absolute: bool) -> list[str]:
    """The file that a name with folders leads to, if there is one."""
    name = name.replace("\\", "/")
    if "/" not in name or (not absolute and Path(name).is_absolute()):
        return []
    return [str(base / name)] if is_file(base / name) else []


def _warn_of_other_splits(paths: Sequence[str], split: str | None, file: Path, problems: Problems) -> None:
    for folder in dict.fromkeys(map(folder_of, paths)):
        kind = split_of_folders([Path(folder).name])
        if kind != split and kind in STANDARD:
            message = f"They were found in {folder}. If those are only namesakes, use --images."
            problems.warn("images in another split's folder", file, "", message)


def _image_file(row: ImageRow, found: Sequence[str], folder: Path, problems: Problems) -> ImageFile:
    """The row's image, of which a search in `folder` gave `found`."""
    path, size, fault = row.reference, row.size, ""
    if len(found) == 1:
        path = found[0]
        if _has_prefix(row.reference) and not _has_prefix(path):
            warn_of_upload_prefix(row.file, problems)
    elif found:
        fault = f"it could be {found[0]} or {found[1]}. Name the right folder with --images."
    else:
        fault = f"it is not under {folder}. Restore it, or name its folder with --images."
    if size is None and not fault:
        try:
            size = image_size(Path(path))
        except InputError as error:
            fault = cause_of(error, path)
    if size is None:
        problems.warn("unreadable image", path, "", fault)
    # Without a size the sample stays, one pixel large, so that it is counted and named.
    return ImageFile(path, *(size or (1, 1)), fault)


def _has_prefix(path: str) -> bool:
    name = base_name(path)
    return without_upload_prefix(name) != name
