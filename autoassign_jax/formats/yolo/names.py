"""What describes a YOLO data set: a data.yaml, or lists of class names such as classes.txt."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import yaml

from autoassign_jax.data.problems import (
    MAX_LABEL_BYTES,
    MAX_NESTING,
    MAX_YAML_BYTES,
    Problems,
)
from autoassign_jax.errors import InputError, require
from autoassign_jax.formats.rows import ClassRow
from autoassign_jax.formats.splits import STANDARD, split_of_folder, split_of_folders
from autoassign_jax.formats.text import read_lines, read_text
from autoassign_jax.formats.values import NO_BREAK_SPACE, class_name

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_PLAIN_TAG = re.compile(r"!|tag:yaml\.org,2002:(str|int|float|bool|null|seq|map)")
_NOTHING = ("", "~", "null", "Null", "NULL", "None")
_CLASS_NUMBER = re.compile(r"[0-9]{1,9}")
_SPACE_INDENT = re.compile(r"^\t* +[^\s#]", re.MULTILINE)
_TAB_INDENT = re.compile(r"^\t+", re.MULTILINE)

Names = Mapping[int, str]
"""The class names by their numbers."""


@dataclasses.dataclass(frozen=True)
class DataYaml:
    """What the YAML file says."""

    names: Names
    base: str
    """The folder that the splits' paths start from."""
    splits: dict[str, list[str]]
    has_keypoints: bool | None
    """Whether long lines are boxes with keypoints, not polygons. None if it does not say."""


def read_yaml(path: Path, problems: Problems) -> DataYaml:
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
    return DataYaml(names, base[0] if base else ".", splits, _has_keypoints(fields))


def _require_plain(text: str) -> None:
    depth = 0
    for event in yaml.parse(text, _LOADER):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_NESTING:
            raise InputError(f"It is nested deeper than the limit of {MAX_NESTING} levels.")
        tag = getattr(event, "tag", None)
        if tag and not _PLAIN_TAG.fullmatch(tag):
            raise InputError(f"Line {event.start_mark.line + 1} has the tag {tag!r}. Tags are never run.")


def _names(node: yaml.Node | None) -> Names:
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


class ClassLists:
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

    def names_for(self, folder: Path) -> Names:
        """The class names of the label files in `folder`."""
        file = self.nearest(folder)
        names = self.main_names if file == self._main else _read_names(file, self._problems)
        if names != self.main_names:
            message = f"It differs from {self._main}. The label files nearest to it are read with it."
            self._problems.warn("several class lists", file, "", message)
        for other in self._by_folder[file.parent]:
            if other != file:
                warn_if_different(other, file, names, self._problems)
        return names


def _read_names(file: Path, problems: Problems) -> Names:
    """The names by class number."""
    lines = read_lines(file, MAX_LABEL_BYTES, problems)
    names = dict(enumerate(class_name(line) for line in lines if line))
    require(names, f"{file} is empty. List the class names in it, one a line.")
    last = max(position for position, line in enumerate(lines) if line)
    require(last < len(names), f"{file} has an empty line, which leaves the class numbers in doubt.")
    return names


def warn_if_different(file: Path, used: Path, names: Names, problems: Problems) -> None:
    """Name a list that is passed over although it gives some class number another name."""
    with contextlib.suppress(InputError):  # a list that cannot be read contradicts nothing
        if any(names.get(key, name) != name for key, name in _read_names(file, Problems()).items()):
            message = f"It differs from {used}, which is used. If this one is right, give it as the data set."
            problems.warn("unused class list", file, "", message)


def class_rows(main: Names, others: Iterable[Names]) -> list[ClassRow]:
    """The main list's classes, then those that only other lists have, with the next numbers."""
    known = set(main.values())
    further = dict.fromkeys(name for names in others for name in names.values() if name not in known)
    return [ClassRow(name, key) for key, name in (*main.items(), *enumerate(further, max(main) + 1))]
