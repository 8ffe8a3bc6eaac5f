"""YOLO text labels, described by a data.yaml (Ultralytics) or by a list of class names (Darknet)."""

import collections
import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from autoassign_jax.data.limits import MAX_LIST_BYTES
from autoassign_jax.data.problems import Problems
from autoassign_jax.errors import require
from autoassign_jax.formats import yolo_yaml
from autoassign_jax.formats.folders import (
    LABEL_FOLDERS,
    fold,
    images_under,
    is_file,
    is_folder,
    is_image,
    walk,
)
from autoassign_jax.formats.image_index import ImageIndex
from autoassign_jax.formats.rows import Reader, Row
from autoassign_jax.formats.splits import UNNAMED, split_of_folder, split_of_folders
from autoassign_jax.formats.text import read_lines, sniff
from autoassign_jax.formats.yolo_labels import read_labels
from autoassign_jax.formats.yolo_names import ClassLists, warn_if_different
from autoassign_jax.formats.yolo_pairs import Listed, pair_labels

YAML_SUFFIXES = (".yaml", ".yml")

_NAMES_KEY = re.compile(rb"""(^|[\r{,])\s*["']?names["']?\s*:""", re.MULTILINE)
_LABEL_LINE = re.compile(rb"(?!\d+(,\d+){7})[\d.]+[ \t,;]+[-\d.]")  # eight whole numbers are VisDrone's
_USUAL_STEMS = ("data", "dataset")


def find_yaml_files(files: Sequence[Path]) -> list[Path]:
    """The YAML files that describe a data set, of those nearest to the top. data.yaml wins."""
    found = [file for file in files if file.suffix.lower() in YAML_SUFFIXES]
    found = [file for file in found if file.stem == "data" or _NAMES_KEY.search(sniff(file))]
    top = min((len(file.parts) for file in found), default=0)
    found = [file for file in found if len(file.parts) == top]
    return [file for file in found if file.stem in _USUAL_STEMS] or found


def has_label_files(files: Sequence[Path]) -> bool:
    """Whether any of `files` starts like a label file."""
    return any(file.suffix.lower() == ".txt" and _LABEL_LINE.match(sniff(file)) for file in files)


def splits_from_yaml(path: Path, images: Path | None) -> dict[str, Reader]:
    """The splits that a data.yaml gives."""
    notes = Problems()
    content = yolo_yaml.parse(path, notes)
    root = path.parent
    # Its paths often come from another machine, and are sought anew.
    base = content.base.replace("\\", "/")
    endings = [root.joinpath(*Path(base).parts[start:]) for start in range(1, len(Path(base).parts))]
    bases = [*([images, images.parent] if images else []), root / base, root, *endings]
    by_folder = {} if content.splits else _images_by_split(root, images, notes)
    places = _places(content.splits, bases, path, images, notes)
    require(by_folder or places, f"None of the folders that {path} names was found. Correct its paths.")

    def list_images(split: str, problems: Problems) -> list[Listed]:
        if by_folder:
            return by_folder[split]
        return [image for place in places[split] for image in _images_at(place, bases, problems)]

    def all_splits() -> list[Listed]:
        return [image for split in by_folder or places for image in list_images(split, Problems())]

    def read(split: str, problems: Problems) -> Iterator[Row]:
        problems += notes
        listed = list_images(split, problems)
        spares = [root] if by_folder else [root / "labels" / split, root / split / "labels"]
        files = pair_labels(listed, all_splits, root, lambda _: spares, problems)
        folders = dict.fromkeys(file.parent for file in files.values())
        nearby = {above for folder in folders for above in (folder, *folder.parents) if root in above.parents}
        for folder in sorted(nearby):
            warn_if_different(folder / "classes.txt", path, content.names, problems)
        return read_labels(
            listed,
            files,
            content.names,
            {},
            problems,
            has_keypoints=content.has_keypoints,
            may_omit_files=True,
        )

    return {split: functools.partial(read, split) for split in by_folder or places}


def _places(
    splits: dict[str, list[str]], bases: Sequence[Path], path: Path, images: Path | None, problems: Problems
) -> dict[str, list[Path]]:
    """The folders and lists of images that the YAML file at `path` means, for the splits that have them."""
    found = {}
    for split, entries in splits.items():
        places = [_locate(entry, bases) for entry in entries]
        if None in places and images and len(splits) == 1:
            places = [images]
        if None not in places:
            found[split] = list(filter(None, places))
            continue
        message = f"{entries[places.index(None)]!r} was not found, as written or under {path.parent}."
        remedy = "Correct the path, or name the data set's image folder with --images."
        require(split != "train", f"{path}, train: {message} {remedy}")
        problems.warn("missing split", path, split, f"{message} The split is left out. {remedy}")
    return found


def splits_from_names(name_files: Sequence[Path], root: Path, images: Path | None) -> dict[str, Reader]:
    """The images under `root` by their folders or Darknet's lists, each with the nearest class names."""
    if fold(root.name) in LABEL_FOLDERS and not images and not images_under(root):
        root = root.parent
    notes = Problems()
    members = _images_by_split(root, images, notes)

    def all_splits() -> list[Listed]:
        return [image for listed in members.values() for image in listed]

    def read(split: str, problems: Problems) -> Iterator[Row]:
        problems += notes
        listed, lists = members[split], ClassLists(name_files, split, root, problems)
        files = pair_labels(listed, all_splits, root, lambda folder: [lists.nearest(folder).parent], problems)
        folders = dict.fromkeys(file.parent for file in files.values())
        names = {folder: lists.names_for(folder) for folder in folders}
        return read_labels(listed, files, lists.main_names, names, problems)

    return {split: functools.partial(read, split) for split in members}


def _images_by_split(root: Path, images: Path | None, problems: Problems) -> dict[str, list[Listed]]:
    """The images by the names of their folders, or else by Darknet's lists."""
    members: dict[str, list[Listed]] = collections.defaultdict(list)
    kind_of = functools.cache(lambda folder: split_of_folder(Path(folder), images or root))
    for path in images_under(images or root):
        members[kind_of(path.rpartition(os.sep)[0]) or UNNAMED].append((path, [path]))
    require(members, f"{images or root} has YOLO class names but no images. Name their folder with --images.")
    lists = _darknet_lists(root, images, problems) if list(members) == [UNNAMED] else {}
    if not lists:
        return members
    taken = {path for listed in lists.values() for _, found in listed for path in found}
    rest = [image for image in members[UNNAMED] if image[0] not in taken]
    if rest and "train" not in lists:
        return lists | {UNNAMED: rest}
    for path, _ in rest:
        message = "No list of images names it, so training leaves it out. Add it to train.txt."
        problems.warn("image in no split", path, "", message)
    return lists


def _darknet_lists(root: Path, images: Path | None, problems: Problems) -> dict[str, list[Listed]]:
    """The images that files such as train.txt and valid.txt list, by split."""
    lists: dict[str, list[Listed]] = {}
    for file in (Path(path) for path in walk(root, depth=1) if path.endswith(".txt")):
        split = split_of_folders([file.stem])
        if split and split not in lists:
            words = sniff(file).decode(errors="replace").split()
            if any(map(is_image, words)):  # not the labels of an image called train1.jpg
                bases = [*([images] if images else []), root]
                lists[split] = list(_images_at(file, bases, problems))
    return lists


def _locate(entry: str, bases: Sequence[Path]) -> Path | None:
    """What a path means here: its longest ending that exists under one of `bases`, or itself."""
    parts = entry.replace("\\", "/").split("/")
    kind = split_of_folders(parts[-2:])
    candidates = []
    for start in range(len(parts)):
        # Roboflow writes ../train/images for a folder that lies beside the file, so that is tried first.
        if parts[start] not in ("", "..") and split_of_folders(parts[start:][-2:]) == kind:
            candidates += [base.joinpath(*parts[start:]) for base in bases]
    written = [base / "/".join(parts) for base in bases]
    candidates = candidates + written if parts[0] == ".." else written + candidates
    found = next((path for path in candidates if is_file(path) or is_folder(path)), None)
    return Path(os.path.normpath(found)) if found else None


def _images_at(place: Path, bases: Sequence[Path], problems: Problems) -> Iterator[Listed]:
    """The images in a folder, or those that a text file lists."""
    if is_folder(place):
        yield from ((path, [path]) for path in images_under(place))
        return
    index = functools.cache(lambda: ImageIndex(place.parent))
    for line in read_lines(place, MAX_LIST_BYTES, problems):
        if line and not line.startswith("#"):
            path = _locate(line, [place.parent, *bases])
            yield line, [str(path)] if path else index().find([line])
