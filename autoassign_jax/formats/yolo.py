"""YOLO text labels, described by a data.yaml (Ultralytics) or by a list of class names (Darknet).

The format leaves much to convention, so a split is read in four steps, which follow the entry points here:
the class names, the split's images, the label file of each image, and the lines of those files.
"""

import collections
import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from autoassign_jax.data.file_names import base_name, fold, is_image, upload_name, without_upload_prefix
from autoassign_jax.data.images import IMAGE_SUFFIXES
from autoassign_jax.data.problems import (
    MAX_LABEL_BYTES,
    MAX_LIST_BYTES,
    MAX_NESTING,
    MAX_YAML_BYTES,
    Problems,
)
from autoassign_jax.errors import InputError, require
from autoassign_jax.formats.folders import LABEL_FOLDERS, ImageIndex, images_under, is_file, is_folder, walk
from autoassign_jax.formats.rows import BoxRow, ClassRow, ImageRow, Reader, Row, warn_of_upload_prefix
from autoassign_jax.formats.splits import STANDARD, UNNAMED, split_of_folder, split_of_folders
from autoassign_jax.formats.text import read_box_lines, read_lines, read_text, sniff
from autoassign_jax.formats.values import NO_BREAK_SPACE, Corners, around_centre, class_name, number

YAML_SUFFIXES = (".yaml", ".yml")

_NAMES_KEY = re.compile(rb"""(^|[\r{,])\s*["']?names["']?\s*:""", re.MULTILINE)
_LABEL_LINE = re.compile(rb"(?!\d+(,\d+){7})[\d.]+[ \t,;]+[-\d.]")  # eight whole numbers are VisDrone's
_USUAL_STEMS = ("data", "dataset")

_Names = Mapping[int, str]
"""The class names by their numbers."""
_Listed = tuple[str, list[str]]
"""An image's name, and the files that were found for it."""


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
    content = _read_yaml(path, notes)
    bases = _bases(content.base, root, images)
    by_folder = {} if content.splits else _images_by_split(root, images, notes)
    places = _places(content.splits, bases, path, images, notes)
    require(by_folder or places, f"None of the folders that {path} names was found. Correct its paths.")

    def list_images(split: str, problems: Problems) -> list[_Listed]:
        if by_folder:
            return by_folder[split]
        return [image for place in places[split] for image in _images_at(place, bases, problems)]

    @functools.cache
    def all_images() -> list[_Listed]:
        return [image for split in by_folder or places for image in list_images(split, Problems())]

    def read(split: str, problems: Problems) -> Iterator[Row]:
        problems += notes
        listed = list_images(split, problems)
        spares = [root] if by_folder else [root / "labels" / split, root / split / "labels"]
        files = _pair_labels(listed, all_images, root, lambda _: spares, problems)
        folders = {file.parent for file in files.values()}
        nearby = {above for folder in folders for above in (folder, *folder.parents) if root in above.parents}
        for folder in sorted(nearby):
            _warn_if_different(folder / "classes.txt", path, content.names, problems)
        yield from _class_rows(content.names, [])
        yield from _labelled_rows(listed, files, dict.fromkeys(folders, content.names), content, problems)

    return {split: functools.partial(read, split) for split in by_folder or places}


def splits_from_names(name_files: Sequence[Path], root: Path, images: Path | None) -> dict[str, Reader]:
    """The images under `root` by their folders or Darknet's lists, each with the nearest class names."""
    if fold(root.name) in LABEL_FOLDERS and not images and not images_under(root):
        root = root.parent
    notes = Problems()
    members = _images_by_split(root, images, notes)

    def all_images() -> list[_Listed]:
        return [image for listed in members.values() for image in listed]

    def read(split: str, problems: Problems) -> Iterator[Row]:
        problems += notes
        listed, lists = members[split], _ClassLists(name_files, split, root, problems)
        files = _pair_labels(
            listed, all_images, root, lambda folder: [lists.nearest(folder).parent], problems
        )
        folders = dict.fromkeys(file.parent for file in files.values())
        names = {folder: lists.names_for(folder) for folder in folders}
        yield from _class_rows(lists.main_names, names.values())
        yield from _labelled_rows(listed, files, names, None, problems)

    return {split: functools.partial(read, split) for split in members}


# The class names: data.yaml

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_PLAIN_TAG = re.compile(r"!|tag:yaml\.org,2002:(str|int|float|bool|null|seq|map)")
_NOTHING = ("", "~", "null", "Null", "NULL", "None")
_CLASS_NUMBER = re.compile(r"[0-9]{1,9}")
_SPACE_INDENT = re.compile(r"^\t* +[^\s#]", re.MULTILINE)
_TAB_INDENT = re.compile(r"^\t+", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class _DataYaml:
    """What the YAML file says."""

    names: _Names
    base: str
    """The folder that the splits' paths start from."""
    splits: dict[str, list[str]]
    has_keypoints: bool | None
    """Whether long lines are boxes with keypoints, not polygons. None if it does not say."""


def _read_yaml(path: Path, problems: Problems) -> _DataYaml:
    """Values stay text, so that a class called `no` or `007` survives, and aliases are never copied out."""
    text = read_text(path, MAX_YAML_BYTES, problems).replace(NO_BREAK_SPACE, " ")
    if not _SPACE_INDENT.search(text):  # beside spaces, a tab's depth would be a guess
        text = _TAB_INDENT.sub(lambda tabs: "  " * len(tabs[0]), text)
    try:
        _require_plain(text)
        written = _mapping(yaml.compose(text, _LOADER), "The file")
        fields = {key.lower(): node for key, node in written.items()}
        names = _names(fields.get("names"))
        splits = _splits(fields, path, problems)
        base, count = (_texts(fields.get(key), key) for key in ("path", "nc"))
    except InputError as error:
        raise InputError(f"{path} does not describe a YOLO data set. {error}") from None
    except (yaml.YAMLError, UnicodeError) as error:  # libyaml decodes the escapes in a tag unchecked
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        hint = " Indent with spaces, not tabs." if _TAB_INDENT.search(text) else ""
        raise InputError(f"{path} is not valid YAML: {cause}.{hint}") from None
    if count and count != [str(len(names))]:
        message = f"It is {count[0]}, but there are {len(names)} names. The names are used."
        problems.warn("wrong class count", path, "nc", message)
    return _DataYaml(names, base[0] if base else ".", splits, _has_keypoints(fields))


def _require_plain(text: str) -> None:
    depth = 0
    for event in yaml.parse(text, _LOADER):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_NESTING:
            raise InputError(f"It is nested deeper than the limit of {MAX_NESTING} levels.")
        tag = getattr(event, "tag", None)
        if tag and not _PLAIN_TAG.fullmatch(tag):
            raise InputError(f"Line {event.start_mark.line + 1} has the tag {tag!r}. Tags are never run.")


def _names(node: yaml.Node | None) -> _Names:
    if isinstance(node, yaml.SequenceNode):
        nodes = dict(enumerate(node.value))
    else:
        require(isinstance(node, yaml.MappingNode), "It needs `names`: a list such as [cat, dog].")
        fields = _mapping(node, "names")
        require(all(map(_CLASS_NUMBER.fullmatch, fields)), "The keys of `names` must be class numbers.")
        nodes = {int(key): value for key, value in fields.items()}
        require(len(nodes) == len(fields), "`names` repeats a class number.")
    names = {key: _text(nodes[key], "A class name") for key in sorted(nodes)}
    require(names and all(names.values()), "`names` is empty, or has an empty name.")
    return {key: class_name(name) for key, name in names.items()}


def _splits(fields: dict[str, yaml.Node], path: Path, problems: Problems) -> dict[str, list[str]]:
    """The paths of each split. Its plain key, such as `train`, wins over one such as `train_images`."""
    splits = {}
    for key, node in fields.items():
        kind = split_of_folders([key])
        if kind not in STANDARD:
            continue
        if key.endswith(("labels", "annotations")) or (key != kind and _texts(fields.get(kind), kind)):
            message = "Only one key names a split's images, and its labels are found from those."
            problems.warn("ignored key", path, key, message)
        elif _texts(node, key):
            splits[kind] = _texts(node, key)
    return splits


def _has_keypoints(fields: dict[str, yaml.Node]) -> bool | None:
    if "kpt_shape" in fields:
        return True
    task = fields.get("task")
    return False if task and task.value in ("segment", "obb") else None


def _mapping(node: yaml.Node | None, what: str) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        raise InputError(f"{what} must hold `key: value` lines.")
    fields: dict[str, yaml.Node] = {}
    for key, value in node.value:
        name = _text(key, "A key")
        require(name not in fields, f"Line {key.start_mark.line + 1} repeats the key {name!r}.")
        fields[name] = value
    return fields


def _texts(node: yaml.Node | None, key: str) -> list[str]:
    if node is None:
        return []
    nodes = node.value if isinstance(node, yaml.SequenceNode) else [node]
    texts = [_text(item, f"`{key}`") for item in nodes]
    return [text for text in texts if text not in _NOTHING]


def _text(node: yaml.Node, what: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise InputError(f"{what} on line {node.start_mark.line + 1} must be plain text. Put it in quotes.")
    return node.value.strip()


# The class names: classes.txt and its like


class _ClassLists:
    """The lists that may serve one split. Where exports were put together, each keeps its own."""

    def __init__(self, files: Sequence[Path], split: str, root: Path, problems: Problems) -> None:
        kinds = {file: split_of_folder(file.parent, root) for file in files}
        by_depth = sorted(files, key=lambda file: len(file.parts))
        self._main = next((file for file in by_depth if kinds[file] == split), by_depth[0])
        self._problems = problems
        self.main_names = _read_names(self._main, problems)
        self._first_under: dict[Path, Path] = {}
        self._by_folder = collections.defaultdict(list)
        for file in dict.fromkeys([self._main, *(file for file in by_depth if kinds[file] in (split, None))]):
            self._by_folder[file.parent].append(file)
            for folder in file.parents:
                self._first_under.setdefault(folder, file)

    def nearest(self, folder: Path) -> Path:
        """The list that shares most of its path with `folder`."""
        lists = (self._first_under.get(above) for above in (folder, *folder.parents))
        return next(filter(None, lists), self._main)

    def names_for(self, folder: Path) -> _Names:
        """The class names of the label files in `folder`."""
        file = self.nearest(folder)
        names = self.main_names if file == self._main else _read_names(file, self._problems)
        if names != self.main_names:
            message = f"It differs from {self._main}. The label files nearest to it are read with it."
            self._problems.warn("several class lists", file, "", message)
        for other in self._by_folder[file.parent]:
            if other != file:
                _warn_if_different(other, file, names, self._problems)
        return names


def _read_names(file: Path, problems: Problems) -> _Names:
    """The names by class number."""
    lines = read_lines(file, MAX_LABEL_BYTES, problems)
    names = dict(enumerate(class_name(line) for line in lines if line))
    require(names, f"{file} is empty. List the class names in it, one a line.")
    last = max(position for position, line in enumerate(lines) if line)
    require(last < len(names), f"{file} has an empty line, which leaves the class numbers in doubt.")
    return names


def _warn_if_different(file: Path, used: Path, names: _Names, problems: Problems) -> None:
    """Name a list that is passed over although it gives some class number another name."""
    with contextlib.suppress(InputError):  # a list that cannot be read contradicts nothing
        if any(names.get(key, name) != name for key, name in _read_names(file, Problems()).items()):
            message = f"It differs from {used}, which is used. If this one is right, give it as the data set."
            problems.warn("unused class list", file, "", message)


def _class_rows(main: _Names, others: Iterable[_Names]) -> list[ClassRow]:
    """The main list's classes, then those that only other lists have, with the next numbers."""
    known = set(main.values())
    further = dict.fromkeys(name for names in others for name in names.values() if name not in known)
    return [ClassRow(name, key) for key, name in (*main.items(), *enumerate(further, max(main) + 1))]


# The images of a split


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


def _images_at(place: Path, bases: Sequence[Path], problems: Problems) -> Iterator[_Listed]:
    """The images in a folder, or those that a text file lists."""
    if is_folder(place):
        yield from ((path, [path]) for path in images_under(place))
        return
    index = functools.cache(lambda: ImageIndex(place.parent))
    for line in read_lines(place, MAX_LIST_BYTES, problems):
        if line and not line.startswith("#"):
            path = _locate(line, [place.parent, *bases])
            yield line, [str(path)] if path else index().find([line])


def _images_by_split(root: Path, images: Path | None, problems: Problems) -> dict[str, list[_Listed]]:
    """The images by the names of their folders, or else by Darknet's lists."""
    members: dict[str, list[_Listed]] = collections.defaultdict(list)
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


def _darknet_lists(root: Path, images: Path | None, problems: Problems) -> dict[str, list[_Listed]]:
    """The images that files such as train.txt and valid.txt list, by split."""
    lists: dict[str, list[_Listed]] = {}
    bases = [images, root] if images else [root]
    for file in (Path(path) for path in walk(root, depth=1) if path.endswith(".txt")):
        split = split_of_folders([file.stem])
        if split and split not in lists:
            words = sniff(file).decode("ascii", "ignore").split()
            if any(map(is_image, words)):  # not the labels of an image called train1.jpg
                lists[split] = list(_images_at(file, bases, problems))
    return lists


# The label file of each image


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


def _pair_labels(
    listed: Sequence[_Listed],
    all_images: Callable[[], Iterable[_Listed]],
    root: Path,
    spares: Callable[[Path], Sequence[Path]],
    problems: Problems,
) -> dict[str, Path]:
    """The label file of each listed image that has one, by the image's path.

    `spares` says where else the labels of a folder of images may be. A file that is found there, or by
    Label Studio's prefix, may belong to a namesake in another split, which `all_images` lists.
    """
    text_files = functools.cache(_text_files)
    folder_of = functools.cache(lambda folder: _label_folder(folder, root, spares(folder), text_files))
    paths = _paths(listed)
    claims = {path: _claim(Path(path), folder_of) for path in paths}
    if any(claim and (claim.is_spare or claim.by_prefix) for claim in claims.values()):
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


def _paths(listed: Iterable[_Listed]) -> list[str]:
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
    if not orphans:
        return
    for folder, labels in folders.items():
        images = images_under(folder, depth=0)  # also those that no list names
        orphans -= {labels.files.by_stem.get(fold(Path(path).stem)) for path in images}
    for file in sorted(orphans):
        message = "Its image is missing or in an unsupported format, so its boxes are left out."
        problems.warn("label file without an image", file, "", message)


# The lines of the label files

_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*")
"""A spreadsheet's error, such as #DIV/0!, starts none."""
_LARGEST_FRACTION = 2.0
"""Boxes may reach past the edge, but a value above this is in pixels."""
_BOX_LENGTHS = (4, 5)
"""A fifth value is a confidence or a track's id."""
_NO_SHAPE = (
    "A line must be `class x_centre y_centre width height`, or a class and a polygon. If keypoints follow "
    "the box, add `kpt_shape` to data.yaml."
)
_MARGIN = 0.02
"""How far a keypoint may lie outside its box, and a box outside its image."""
_MOST = 0.7
"""The share of a pose data set's lines that, at the least, keep all their keypoints inside the box."""
_SOME = 0.2
"""The share of telling lines that chance does not give a set of polygons."""


class _Evidence(NamedTuple):
    """What speaks for keypoints in a line of more than five numbers."""

    file: Path
    length: int
    has_flags: bool
    """Every third number after the box is a visibility: 0, 1 or 2."""
    is_certain: bool
    """It has flags that no polygon could have."""
    fits: bool
    """Its first four numbers are a box around the other points."""
    is_telling: bool
    """It fits, but its third and fourth number, as a point, do not. A polygon's second corner would."""


class _Line(NamedTuple):
    """A line, which is read both as a box and as a polygon until its split has shown which is right."""

    row: BoxRow
    """With the box that its first four numbers are."""
    as_polygon: Corners | None = None
    evidence: _Evidence | None = None
    """None for a line that can only be a box."""


def _labelled_rows(
    listed: Sequence[_Listed],
    label_files: Mapping[str, Path],
    names: Mapping[Path, _Names],
    description: _DataYaml | None,
    problems: Problems,
) -> Iterator[ImageRow | BoxRow]:
    """The listed images, then their boxes. `names` has the class names for each folder of label files."""
    has_keypoints = description.has_keypoints if description else None
    lines: list[_Line] = []
    without_file, has_empty_files = [], False
    for name, found in listed:
        path = found[0] if len(found) == 1 else name
        file = label_files.get(path)
        image = ImageRow(
            reference=name,
            file=file or Path(path),
            noun="line",
            in_fractions=True,
            found=found,
            name=base_name(name),
        )
        yield image
        if file:
            own = list(_read_lines(image, names[file.parent], problems, has_keypoints=bool(has_keypoints)))
            lines += own
            has_empty_files = has_empty_files or not own
        elif len(found) == 1:
            without_file.append(image)

    # In Ultralytics' layout a background needs no file. But where backgrounds have empty files, or most
    # images have none, the labelling is not done.
    are_backgrounds = description and not has_empty_files and len(without_file) <= len(label_files)
    fate = "It counts as background" if are_backgrounds else "It counts as unlabelled, and is not trained on"
    for image in without_file:
        image.is_unlabelled = not are_backgrounds
        message = f"{fate}. Give it a .txt file, which is empty for an image without objects."
        problems.warn("image without a label file", image.file, "", message)

    undecided = [line.evidence for line in lines if line.evidence and has_keypoints is None]
    yield from _box_rows(lines, _lengths_with_keypoints(undecided, problems), problems)


def _box_rows(lines: Iterable[_Line], pose_lengths: set[int], problems: Problems) -> Iterator[BoxRow]:
    """A long line is a box with keypoints if it has one of `pose_lengths`, and else a polygon."""
    for row, as_polygon, evidence in lines:
        if evidence is None or evidence.length in pose_lengths:
            yield row
        elif as_polygon:
            row.corners = as_polygon
            yield row
        else:
            problems.error("bad annotation", row.image.file, f"line {row.entry}", _NO_SHAPE)


def _read_lines(
    image: ImageRow, names: _Names, problems: Problems, *, has_keypoints: bool
) -> Iterator[_Line]:
    with problems.catching("bad annotation file", image.file, ""):
        for line_number, line in read_box_lines(image.file, problems):
            text = _COMMENT.sub("", line).strip()
            if not text:
                continue
            with problems.catching("bad annotation", image.file, f"line {line_number}"):
                name, values = _parse_line(text, names, has_keypoints=has_keypoints)
                row = BoxRow(image, line_number, name, around_centre(*values[:4]))
                if len(values) == 4:
                    yield _Line(row)
                else:
                    yield _Line(row, _around_polygon(values), _weigh(values, image.file))


def _parse_line(line: str, names: _Names, *, has_keypoints: bool) -> tuple[str, list[float]]:
    """The class name, and the numbers after it."""
    words = [word.strip(",") for word in line.replace(";", " ").split()]
    category, *values = map(number, words if len(words) > 1 else line.split(","))
    if not category.is_integer() or int(category) not in names:
        raise InputError(f"Class {category:g} has no name. Add it to the class names, or correct the line.")
    if has_keypoints or len(values) in _BOX_LENGTHS:
        values = values[:4]
    if len(values) < 4:
        raise InputError(_NO_SHAPE)
    if max(map(abs, values)) > _LARGEST_FRACTION:
        raise InputError("Coordinates must be fractions of the image's size. Divide pixels by that size.")
    return names[int(category)], values


def _around_polygon(values: Sequence[float]) -> Corners | None:
    xs, ys = values[0::2], values[1::2]
    return (min(xs), min(ys), max(xs), max(ys)) if len(xs) == len(ys) else None


def _weigh(values: Sequence[float], file: Path) -> _Evidence:
    """The evidence in the numbers after a line's class."""
    box, rest = values[:4], values[4:]
    flags = set(rest[2::3]) if len(rest) % 3 == 0 else set()
    has_flags = bool(flags) and flags <= {0, 1, 2}
    is_certain = has_flags and (2 in flags or len(rest) % 2 == 1)
    fits = any(len(rest) % step == 0 and _holds(box, rest[0::step], rest[1::step]) for step in (2, 3))
    is_telling = fits and (has_flags or not _holds(box, box[2:3], box[3:4]))
    return _Evidence(file, len(values), has_flags, is_certain, fits, is_telling)


def _holds(box: Sequence[float], xs: Sequence[float], ys: Sequence[float]) -> bool:
    """Whether a centre and a size are a box inside the image, around all the points but those at 0, 0."""
    x1, y1, x2, y2 = around_centre(*box)
    is_box = -_MARGIN <= x1 < x2 <= 1 + _MARGIN and -_MARGIN <= y1 < y2 <= 1 + _MARGIN
    points = ((x, y) for x, y in zip(xs, ys, strict=True) if x or y)
    return is_box and all(
        x1 - _MARGIN <= x <= x2 + _MARGIN and y1 - _MARGIN <= y <= y2 + _MARGIN for x, y in points
    )


def _lengths_with_keypoints(lines: Sequence[_Evidence], problems: Problems) -> set[int]:
    """The lengths of the lines that hold keypoints. Every object of a pose data set has as many."""
    found = [line for line in lines if line.is_certain] or _by_geometry(lines, problems)
    if found:
        message = (
            "Lines such as its own are read as a box and keypoints. To say so, add `kpt_shape` to data.yaml. "
            "If they are polygons, add `task: segment`."
        )
        problems.warn("keypoints", found[0].file, "", message)
    return {line.length for line in found}


def _by_geometry(lines: Sequence[_Evidence], problems: Problems) -> list[_Evidence]:
    """Lines that show the split to hold keypoints, where no visibility flag does. Doubt is reported."""
    if len({line.length for line in lines}) != 1:
        return []
    telling = [line for line in lines if line.is_telling]
    most_fit = sum(line.fits for line in lines) >= _MOST * len(lines)
    many_tell = len(telling) >= max(2, _SOME * len(lines)) or all(line.has_flags for line in lines)
    if telling and most_fit and many_tell:
        return telling
    if not (most_fit or many_tell):
        return []
    message = (
        "Lines such as its own are read as polygons. To say so, add `task: segment` to data.yaml. "
        "If they are a box and keypoints, add `kpt_shape`."
    )
    problems.warn("polygons or keypoints", lines[0].file, "", message)
    return []
