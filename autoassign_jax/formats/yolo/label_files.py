"""Finding the label file of each image of a YOLO data set."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from autoassign_jax.data.file_names import fold, upload_name, without_upload_prefix
from autoassign_jax.data.images import IMAGE_SUFFIXES
from autoassign_jax.data.problems import (
    Problems,
)
from autoassign_jax.formats.folders import images_under, is_file, walk
from autoassign_jax.formats.rows import warn_of_upload_prefix
from autoassign_jax.formats.splits import split_of_folders


class ListedImage(NamedTuple):
    """An image of a split."""

    name: str
    """Its path, or the line that a list of images has for it."""
    found: list[str]
    """The files that the name could mean."""

    @property
    def path(self) -> str | None:
        """Its file, unless that is missing or in doubt."""
        return self.found[0] if len(self.found) == 1 else None


class _TextFiles(NamedTuple):
    """The text files of a folder."""

    by_stem: dict[str, Path]
    by_upload_name: dict[str, list[Path]]
    maybe_not_labels: list[Path]
    """Those that are named like a read-me, or a list of classes or images."""


class _LabelFolder(NamedTuple):
    """The label files that serve one folder of images."""

    path: Path
    files: _TextFiles
    is_fallback: bool
    """Whether it is none of that folder's usual places, so that it may be another's."""


class _Claim(NamedTuple):
    """An image's claim to a label file. Of several claims to one file, the least wins."""

    by_prefix: bool
    is_fallback: bool
    depth: int
    file: Path


def find_label_files(
    listed: Sequence[ListedImage],
    all_images: Callable[[], Iterable[ListedImage]],
    root: Path,
    fallbacks: Callable[[Path], Sequence[Path]],
    problems: Problems,
) -> dict[str, Path]:
    """The label file of each listed image that has one, by the image's path.

    `fallbacks` says where else the labels of a folder of images may be. A file that is found there, or by
    Label Studio's prefix, may belong to a namesake in another split, which `all_images` lists.
    """
    text_files = functools.cache(_text_files)
    folder_of = functools.cache(lambda folder: _label_folder(folder, root, fallbacks(folder), text_files))
    paths = _paths(listed)
    claims = {path: _claim(Path(path), folder_of) for path in paths}
    if any(claim and (claim.is_fallback or claim.by_prefix) for claim in claims.values()):
        claims |= {path: _claim(Path(path), folder_of) for path in _paths(all_images()) if path not in claims}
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
            problems.warn("label file of a namesake", path, "", message)
            continue
        pairs[path] = claim.file
        if claim.by_prefix:
            warn_of_upload_prefix(claim.file, problems)
        if counts[claim] > 1:
            message = (
                "Several images have its name, and all get its boxes. Rename those that should not, "
                "or name the folder of the right ones with --images."
            )
            problems.warn("shared label file", claim.file, "", message)
    folders = {folder: folder_of(folder) for folder in {Path(path).parent for path in paths}}
    _warn_of_orphans({folder: labels for folder, labels in folders.items() if labels}, set(winners), problems)
    return pairs


def _paths(listed: Iterable[ListedImage]) -> list[str]:
    return list(dict.fromkeys(image.path for image in listed if image.path))


def _claim(image: Path, folder_of: Callable[[Path], _LabelFolder | None]) -> _Claim | None:
    labels, stem = folder_of(image.parent), fold(image.stem)
    if labels is None:
        return None
    by_stem, by_upload_name, _ = labels.files
    by_prefix = stem not in by_stem
    files = by_upload_name.get(upload_name(stem), []) if by_prefix else [by_stem[stem]]
    depth = len(image.parts) if labels.is_fallback else 0
    return _Claim(by_prefix, labels.is_fallback, depth, files[0]) if len(files) == 1 else None


def _label_folder(
    folder: Path, root: Path, fallbacks: Sequence[Path], text_files: Callable[[Path], _TextFiles]
) -> _LabelFolder | None:
    """The first with label files: where `labels` stands for `images`, beside the images, or a fallback."""
    parts = folder.parts
    swapped = [
        Path(*parts[:at], name, *parts[at + 1 :])
        for at in reversed(range(len(parts)))
        if fold(parts[at]) in ("images", "jpegimages")
        for name in ("labels", "Labels")
    ]
    usual = [*swapped[:2], folder, folder / "labels"]
    split = [folder.name] if split_of_folders([folder.name]) else []
    others = [root.joinpath("labels", *split), root.joinpath(*split, "labels"), *fallbacks, root]
    for candidate in dict.fromkeys([*usual, *others]):
        files = text_files(candidate)
        own = {fold(path.stem): path for path in files.maybe_not_labels if _has_image(path, folder)}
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
            files.maybe_not_labels.append(path)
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
    if not orphans:
        return
    for folder, labels in folders.items():
        images = images_under(folder, depth=0)  # also those that no list names
        orphans -= {labels.files.by_stem.get(fold(Path(path).stem)) for path in images}
    for file in sorted(orphans):
        message = "Its image is missing or in an unsupported format, so its boxes are left out."
        problems.warn("label file without an image", file, "", message)
