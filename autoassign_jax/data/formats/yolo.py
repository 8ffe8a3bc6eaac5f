"""YOLO text labels, described by a data.yaml (Ultralytics) or by a list of class names (Darknet)."""

import collections
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from autoassign_jax.data.dataset import Dataset
from autoassign_jax.data.formats import yolo_yaml
from autoassign_jax.data.formats.folders import (
    LABEL_FOLDERS,
    ImageIndex,
    fold,
    is_file,
    is_folder,
    is_image,
    walk,
)
from autoassign_jax.data.formats.samples import Classes, class_name, make_classes
from autoassign_jax.data.formats.splits import UNNAMED, Splits, split_of_folder, split_of_folders
from autoassign_jax.data.formats.text import read_lines, sniff
from autoassign_jax.data.formats.yolo_labels import Listed, read_labelled_images
from autoassign_jax.data.limits import MAX_LABEL_BYTES, MAX_LIST_BYTES
from autoassign_jax.data.problems import Problems
from autoassign_jax.errors import require

YAML_SUFFIXES = (".yaml", ".yml")

_NAMES_KEY = re.compile(rb"""(^|[\r{,])\s*["']?names["']?\s*:""", re.MULTILINE)
_USUAL_STEMS = ("data", "dataset")


def find_yaml_files(files: Sequence[Path]) -> list[Path]:
    """The YAML files that describe a data set, of those nearest to the top. data.yaml wins."""
    found = [file for file in files if file.suffix.lower() in YAML_SUFFIXES]
    found = [file for file in found if file.stem == "data" or _NAMES_KEY.search(sniff(file))]
    top = min((len(file.parts) for file in found), default=0)
    found = [file for file in found if len(file.parts) == top]
    return [file for file in found if file.stem in _USUAL_STEMS] or found


def find_name_files(files: Sequence[Path]) -> list[Path]:
    """The files that list class names, one a line."""
    return [f for f in files if fold(f.name) == "classes.txt" or f.suffix in (".names", ".labels")]


def splits_from_yaml(path: Path, images: Path | None) -> Splits:
    """The splits that a data.yaml gives. Its paths often come from another machine, and are sought anew."""
    problems = Problems()
    description = yolo_yaml.parse(path, problems)
    classes = make_classes(description.names, path, problems)
    root = path.parent
    base = description.base.replace("\\", "/")
    endings = [root.joinpath(*Path(base).parts[start:]) for start in range(1, len(Path(base).parts))]
    bases = [*([images, images.parent] if images else []), root / base, root, *endings]
    if not description.splits:
        return _splits_by_folder(root, images, lambda _: (classes, problems, root))

    def read(split: str, places: Sequence[Path]) -> Dataset:
        own = Problems(problems)
        listed = [image for place in places for image in _images_at(place, bases, own)]
        spare = [root / "labels" / split, root / split / "labels"]
        return read_labelled_images(
            listed, root, classes, own, spare_folders=spare, has_keypoints=description.has_keypoints
        )

    splits = {}
    for split, entries in description.splits.items():
        places = [_locate(entry, bases) for entry in entries]
        if None in places and images and len(description.splits) == 1:
            places = [images]
        if None not in places:
            splits[split] = functools.partial(read, split, list(filter(None, places)))
            continue
        message = f"{entries[places.index(None)]!r} was not found, as written or under {root}."
        remedy = "Correct the path, or name the data set's image folder with --images."
        require(split != "train", f"{path}, train: {message} {remedy}")
        problems.warn("missing split", path, split, f"{message} The split is left out. {remedy}")
    require(splits, f"None of the folders that {path} names was found. Correct its paths.")
    return splits


def splits_from_names(name_files: Sequence[Path], root: Path, images: Path | None) -> Splits:
    """The images under `root` by their folders or Darknet's lists, each split with its own class names."""
    if fold(root.name) in LABEL_FOLDERS and not images and not any(map(is_image, walk(root))):
        root = root.parent

    def classes_of(split: str) -> tuple[Classes, Problems, Path]:
        own = [file for file in name_files if split_of_folder(file.parent, root) == split]
        file, problems = min(own or name_files, key=lambda file: len(file.parts)), Problems()
        lines = read_lines(file, MAX_LABEL_BYTES, problems)
        names: dict[int | str, str] = dict(enumerate(class_name(line) for line in lines if line))
        require(names, f"{file} is empty. List the class names in it, one a line.")
        last = max(position for position, line in enumerate(lines) if line)
        require(last < len(names), f"{file} has an empty line, which leaves the class numbers in doubt.")
        return make_classes(names, file, problems), problems, file.parent

    return _splits_by_folder(root, images, classes_of)


def _splits_by_folder(
    root: Path, images: Path | None, classes_of: Callable[[str], tuple[Classes, Problems, Path]]
) -> Splits:
    """`classes_of` gives a split's classes, their problems, and the folder of the file that names them."""
    members: dict[str, list[Listed]] = collections.defaultdict(list)
    for path in filter(is_image, walk(images or root)):
        members[split_of_folder(Path(path).parent, images or root) or UNNAMED].append((path, [path]))
    require(members, f"{images or root} has YOLO class names but no images. Name their folder with --images.")
    notes = Problems()
    if list(members) == [UNNAMED] and (lists := _darknet_lists(root, images, notes)):
        taken = {path for listed in lists.values() for _, found in listed for path in found}
        rest = [image for image in members[UNNAMED] if image[0] not in taken]
        if rest and "train" not in lists:
            lists[UNNAMED], rest = rest, []
        for path, _ in rest:
            message = "No list of images names it, so training leaves it out. Add it to train.txt."
            notes.warn("image in no split", path, "", message)
        members = lists

    def read(split: str) -> Dataset:
        classes, problems, folder = classes_of(split)
        own = Problems(problems + notes)
        return read_labelled_images(members[split], root, classes, own, spare_folders=[folder])

    return {split: functools.partial(read, split) for split in members}


def _darknet_lists(root: Path, images: Path | None, problems: Problems) -> dict[str, list[Listed]]:
    """The images that files such as train.txt and valid.txt list, by split."""
    lists: dict[str, list[Listed]] = {}
    for file in (Path(path) for path in walk(root, depth=1) if path.endswith(".txt")):
        if (split := split_of_folders([file.stem])) and split not in lists:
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
        yield from ((path, [path]) for path in walk(place) if is_image(path))
        return
    index = functools.cache(lambda: ImageIndex(place.parent))
    for line in read_lines(place, MAX_LIST_BYTES, problems):
        if line and not line.startswith("#"):
            path = _locate(line, [place.parent, *bases])
            yield line, [str(path)] if path else index().find([line])
