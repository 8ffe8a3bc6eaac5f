"""Recognising a YOLO data set, and finding its splits and their images."""

import collections
import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from autoassign_jax.data.file_names import (
    fold,
    folder_of,
    is_image,
)
from autoassign_jax.data.problems import (
    MAX_LIST_BYTES,
    Problems,
)
from autoassign_jax.errors import require
from autoassign_jax.formats.folders import LABEL_FOLDERS, ImageIndex, images_under, is_file, is_folder, walk
from autoassign_jax.formats.rows import Reader, Row
from autoassign_jax.formats.splits import UNNAMED, split_of_folder, split_of_folders
from autoassign_jax.formats.text import read_lines, sniff
from autoassign_jax.formats.yolo.label_files import ListedImage, find_label_files
from autoassign_jax.formats.yolo.lines import labelled_rows
from autoassign_jax.formats.yolo.names import (
    ClassLists,
    class_rows,
    read_yaml,
    warn_if_different,
)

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


def find_name_files(files: Sequence[Path]) -> list[Path]:
    """The lists of class names among `files`."""
    return [
        file for file in files if fold(file.name) == "classes.txt" or file.suffix in (".names", ".labels")
    ]


def has_label_files(files: Sequence[Path]) -> bool:
    """Whether any of `files` starts like a label file."""
    return any(file.suffix.lower() == ".txt" and _LABEL_LINE.match(sniff(file)) for file in files)


def splits_from_yaml(path: Path, images: Path | None) -> dict[str, Reader]:
    """The splits that a data.yaml gives, or else those of the folders beside it."""
    root, notes = path.parent, Problems()
    content = read_yaml(path, notes)
    bases = _bases(content.base, root, images)
    by_folder = {} if content.splits else _images_by_split(root, images, notes)
    places = _places(content.splits, bases, path, images, notes)
    require(by_folder or places, f"None of the folders that {path} names was found. Correct its paths.")

    def list_images(split: str, problems: Problems) -> list[ListedImage]:
        if by_folder:
            return by_folder[split]
        return [image for place in places[split] for image in _images_at(place, bases, problems)]

    @functools.cache
    def all_images() -> list[ListedImage]:
        return [image for split in by_folder or places for image in list_images(split, Problems())]

    def read(split: str, problems: Problems) -> Iterator[Row]:
        problems += notes
        listed = list_images(split, problems)
        fallbacks = [root] if by_folder else [root / "labels" / split, root / split / "labels"]
        files = find_label_files(listed, all_images, root, lambda _: fallbacks, problems)
        folders = {file.parent for file in files.values()}
        nearby = {above for folder in folders for above in (folder, *folder.parents) if root in above.parents}
        for folder in sorted(nearby):
            warn_if_different(folder / "classes.txt", path, content.names, problems)
        yield from class_rows(content.names, [])
        yield from labelled_rows(listed, files, dict.fromkeys(folders, content.names), content, problems)

    return {split: functools.partial(read, split) for split in by_folder or places}


def splits_from_names(name_files: Sequence[Path], root: Path, images: Path | None) -> dict[str, Reader]:
    """The images under `root` by their folders or Darknet's lists, each with the nearest class names."""
    if fold(root.name) in LABEL_FOLDERS and not images and not images_under(root):
        root = root.parent
    notes = Problems()
    members = _images_by_split(root, images, notes)

    def all_images() -> list[ListedImage]:
        return [image for listed in members.values() for image in listed]

    def read(split: str, problems: Problems) -> Iterator[Row]:
        problems += notes
        listed, lists = members[split], ClassLists(name_files, split, root, problems)
        files = find_label_files(
            listed, all_images, root, lambda folder: [lists.nearest(folder).parent], problems
        )
        folders = dict.fromkeys(file.parent for file in files.values())
        names = {folder: lists.names_for(folder) for folder in folders}
        yield from class_rows(lists.main_names, names.values())
        yield from labelled_rows(listed, files, names, None, problems)

    return {split: functools.partial(read, split) for split in members}


def _bases(written: str, root: Path, images: Path | None) -> list[Path]:
    """The folders that a data.yaml's paths may start from. Its own `path` is often another machine's."""
    base = Path(written.replace("\\", "/"))
    endings = [root.joinpath(*base.parts[start:]) for start in range(1, len(base.parts))]
    given = [images, images.parent] if images else []
    return [*given, root / base, root, *endings]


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


def _images_at(place: Path, bases: Sequence[Path], problems: Problems) -> Iterator[ListedImage]:
    """The images in a folder, or those that a text file lists."""
    if is_folder(place):
        yield from (ListedImage(path, [path]) for path in images_under(place))
        return
    index = functools.cache(lambda: ImageIndex(place.parent))
    for line in read_lines(place, MAX_LIST_BYTES, problems):
        if line and not line.startswith("#"):
            path = _locate(line, [place.parent, *bases])
            yield ListedImage(line, [str(path)] if path else index().find([line]))


def _images_by_split(root: Path, images: Path | None, problems: Problems) -> dict[str, list[ListedImage]]:
    """The images by the names of their folders, or else by Darknet's lists."""
    members: dict[str, list[ListedImage]] = collections.defaultdict(list)
    kind_of = functools.cache(lambda folder: split_of_folder(Path(folder), images or root))
    for path in images_under(images or root):
        members[kind_of(folder_of(path)) or UNNAMED].append(ListedImage(path, [path]))
    require(members, f"{images or root} has YOLO class names but no images. Name their folder with --images.")
    lists = _darknet_lists(root, images, problems) if list(members) == [UNNAMED] else {}
    if not lists:
        return members
    taken = {path for listed in lists.values() for image in listed for path in image.found}
    rest = [image for image in members[UNNAMED] if image.name not in taken]
    if rest and "train" not in lists:
        return lists | {UNNAMED: rest}
    for image in rest:
        message = "No list of images names it, so training leaves it out. Add it to train.txt."
        problems.warn("image in no split", image.name, "", message)
    return lists


def _darknet_lists(root: Path, images: Path | None, problems: Problems) -> dict[str, list[ListedImage]]:
    """The images that files such as train.txt and valid.txt list, by split."""
    lists: dict[str, list[ListedImage]] = {}
    bases = [images, root] if images else [root]
    for file in (Path(path) for path in walk(root, depth=1) if path.endswith(".txt")):
        split = split_of_folders([file.stem])
        if split and split not in lists:
            words = sniff(file).decode("ascii", "ignore").split()
            if any(map(is_image, words)):  # not the labels of an image called train1.jpg
                lists[split] = list(_images_at(file, bases, problems))
    return lists
