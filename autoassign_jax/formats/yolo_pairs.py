"""Finding the label file of each image of a YOLO data set."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from autoassign_jax.data.corrections import NAMESAKE, UPLOAD_PREFIX
from autoassign_jax.data.images import IMAGE_SUFFIXES
from autoassign_jax.data.problems import Problems
from autoassign_jax.formats.folders import (
    fold,
    images_under,
    is_file,
    upload_name,
    walk,
    without_upload_prefix,
)
from autoassign_jax.formats.splits import split_of_folders

Listed = tuple[str, list[str]]
"""An image's name, and the files that were found for it."""
Spares = Callable[[Path], Sequence[Path]]
"""Where else the labels of a folder of images may be."""


class _TextFiles(NamedTuple):
    """The text files of a folder."""

    by_stem: dict[str, Path]
    by_upload_name: dict[str, list[Path]]
    doubtful: list[Path]
    """Those that are named like a read-me, or a list of classes or images."""


class _LabelFolder(NamedTuple):
    """The label files that serve one folder of images."""

    path: Path
    files: _TextFiles
    is_spare: bool
    """Whether it is none of that folder's usual places, so that it may be another's."""


class _Claim(NamedTuple):
    """An image's claim to a label file. Of several claims to one file, the least wins."""

    by_prefix: bool
    is_spare: bool
    depth: int
    file: Path


def pair_labels(
    listed: Sequence[Listed],
    all_splits: Callable[[], Iterable[Listed]],
    root: Path,
    spares: Spares,
    problems: Problems,
) -> dict[str, Path]:
    """The label file of each listed image that has one, by the image's path."""
    text_files = functools.cache(_text_files)
    folder_of = functools.cache(lambda folder: _label_folder(folder, root, spares(folder), text_files))
    paths = _paths(listed)
    claims = {path: _claim(Path(path), folder_of) for path in paths}
    if any(claim and (claim.is_spare or claim.by_prefix) for claim in claims.values()):
        claims |= {path: _claim(Path(path), folder_of) for path in _paths(all_splits()) if path not in claims}
    counts = collections.Counter(filter(None, claims.values()))
    winners: dict[Path, _Claim] = {}
    for rival in counts:
        winners[rival.file] = min(rival, winners.get(rival.file, rival))

    pairs = {}
    for path in paths:
        claim = claims[path]
        if claim is None:
            continue
        if claim != winners[claim.file]:
            message = "The label file of its name is another image's, so it has no boxes."
            problems.warn(NAMESAKE, path, "", message)
        else:
            pairs[path] = claim.file
            if claim.by_prefix:
                problems.warn(UPLOAD_PREFIX, claim.file, "", "Its image was found without that prefix.")
            if counts[claim] > 1:
                message = (
                    "Several images have its name, and all get its boxes. Rename those that should not, "
                    "or name the folder of the right ones with --images."
                )
                problems.warn("shared label file", claim.file, "", message)
    folders = {folder: folder_of(folder) for folder in {Path(path).parent for path in paths}}
    _warn_of_orphans({folder: labels for folder, labels in folders.items() if labels}, set(winners), problems)
    return pairs


def _paths(listed: Iterable[Listed]) -> list[str]:
    return list(dict.fromkeys(found[0] for _, found in listed if len(found) == 1))


def _claim(image: Path, folder_of: Callable[[Path], _LabelFolder | None]) -> _Claim | None:
    labels, stem = folder_of(image.parent), fold(image.stem)
    if labels is None:
        return None
    by_stem, by_upload_name, _ = labels.files
    by_prefix = stem not in by_stem
    files = by_upload_name.get(upload_name(stem), []) if by_prefix else [by_stem[stem]]
    depth = len(image.parts) if labels.is_spare else 0
    return _Claim(by_prefix, labels.is_spare, depth, files[0]) if len(files) == 1 else None


def _label_folder(
    folder: Path, root: Path, spares: Sequence[Path], text_files: Callable[[Path], _TextFiles]
) -> _LabelFolder | None:
    """The first that has label files: where `labels` stands for `images`, beside the images, or a spare."""
    parts = folder.parts
    swapped = [
        Path(*parts[:at], name, *parts[at + 1 :])
        for at in reversed(range(len(parts)))
        if fold(parts[at]) in ("images", "jpegimages")
        for name in ("labels", "Labels")
    ]
    usual = [*swapped[:2], folder, folder / "labels"]
    split = [folder.name] if split_of_folders([folder.name]) else []
    others = [root.joinpath("labels", *split), root.joinpath(*split, "labels"), *spares, root]
    for candidate in dict.fromkeys([*usual, *others]):
        files = text_files(candidate)
        own = {fold(path.stem): path for path in files.doubtful if _has_image(path, folder)}
        if own:
            files = files._replace(by_stem=files.by_stem | own)
        if files.by_stem:
            return _LabelFolder(candidate, files, candidate not in usual)
    return None


def _text_files(folder: Path) -> _TextFiles:
    files = _TextFiles({}, collections.defaultdict(list), [])
    for path in (Path(path) for path in walk(folder, depth=0) if path.lower().endswith(".txt")):
        stem = fold(path.stem)
        if stem in ("classes", "images", "license") or stem.startswith("readme") or split_of_folders([stem]):
            files.doubtful.append(path)
            continue
        files.by_stem[stem] = path
        if without_upload_prefix(stem) != stem:
            files.by_upload_name[upload_name(without_upload_prefix(stem))].append(path)
    return files


def _has_image(path: Path, folder: Path) -> bool:
    return any(is_file(folder / f"{path.stem}{suffix}") for suffix in IMAGE_SUFFIXES)


def _warn_of_orphans(folders: dict[Path, _LabelFolder], claimed: set[Path], problems: Problems) -> None:
    distinct = {labels.path: labels.files for labels in folders.values()}
    orphans = {file for files in distinct.values() for file in files.by_stem.values()} - claimed
    for folder, labels in folders.items() if orphans else ():
        images = images_under(folder, depth=0)  # also those that no list names
        orphans -= {labels.files.by_stem.get(fold(Path(path).stem)) for path in images}
    for file in sorted(orphans):
        message = "Its image is missing or in an unsupported format, so its boxes are left out."
        problems.warn("label file without an image", file, "", message)
