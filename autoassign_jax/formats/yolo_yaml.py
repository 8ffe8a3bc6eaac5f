"""Parsing a YOLO data set's YAML file. Values stay text, so that a class called `no` or `007` survives."""

import dataclasses
import re
from pathlib import Path

import yaml

from autoassign_jax.data.corrections import IGNORED_KEY
from autoassign_jax.data.limits import MAX_NESTING, MAX_YAML_BYTES
from autoassign_jax.data.problems import Problems
from autoassign_jax.errors import InputError, require
from autoassign_jax.formats.rows import class_name
from autoassign_jax.formats.splits import STANDARD, split_of_folders
from autoassign_jax.formats.text import NO_BREAK_SPACE, read_text

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_PLAIN_TAG = re.compile(r"!|tag:yaml\.org,2002:(str|int|float|bool|null|seq|map)")
_NOTHING = ("", "~", "null", "Null", "NULL", "None")
_CLASS_NUMBER = re.compile(r"[0-9]{1,9}")
_SPACE_INDENT = re.compile(r"^\t* +[^\s#]", re.MULTILINE)
_TAB_INDENT = re.compile(r"^\t+", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class DataYaml:
    """What the YAML file says."""

    names: dict[int, str]
    base: str
    """The folder that the splits' paths start from."""
    splits: dict[str, list[str]]
    has_keypoints: bool | None
    """Whether long lines are boxes with keypoints, not polygons. None if it does not say."""


def parse(path: Path, problems: Problems) -> DataYaml:
    """The content of a data.yaml. Tags are refused, and aliases are never copied out."""
    text = read_text(path, MAX_YAML_BYTES, problems).replace(NO_BREAK_SPACE, " ")
    if not _SPACE_INDENT.search(text):  # beside spaces, a tab's depth would be a guess
        text = _TAB_INDENT.sub(lambda tabs: "  " * len(tabs[0]), text)
    try:
        _require_plain(text)
        fields = {
            key.lower(): node for key, node in _mapping(yaml.compose(text, _LOADER), "The file").items()
        }
        names = _names(fields.get("names"))
        splits = _splits(fields, path, problems)
        base, count = (_texts(fields.get(key), key) for key in ("path", "nc"))
    except InputError as error:
        raise InputError(f"{path} does not describe a YOLO data set. {error}") from None
    except (yaml.YAMLError, UnicodeError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        hint = " Indent with spaces, not tabs." if _TAB_INDENT.search(text) else ""
        raise InputError(f"{path} is not valid YAML: {cause}.{hint}") from None
    if count and count != [str(len(names))]:
        message = f"It is {count[0]}, but there are {len(names)} names. The names are used."
        problems.warn("wrong class count", path, "nc", message)
    return DataYaml(names, base[0] if base else ".", splits, _has_keypoints(fields))


def _has_keypoints(fields: dict[str, yaml.Node]) -> bool | None:
    if "kpt_shape" in fields:
        return True
    task = fields.get("task")
    return False if task and task.value in ("segment", "obb") else None


def _splits(fields: dict[str, yaml.Node], path: Path, problems: Problems) -> dict[str, list[str]]:
    """The paths of each split. Its plain key, such as `train`, wins over one such as `train_images`."""
    splits = {}
    for key, node in fields.items():
        kind = split_of_folders([key])
        if kind not in STANDARD:
            continue
        if key.endswith(("labels", "annotations")) or (key != kind and _texts(fields.get(kind), kind)):
            message = "Only one key names a split's images, and its labels are found from those."
            problems.warn(IGNORED_KEY, path, key, message)
        elif _texts(node, key):
            splits[kind] = _texts(node, key)
    return splits


def _require_plain(text: str) -> None:
    depth = 0
    for event in yaml.parse(text, _LOADER):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_NESTING:
            raise InputError(f"It is nested deeper than the limit of {MAX_NESTING} levels.")
        tag = getattr(event, "tag", None)
        if tag and not _PLAIN_TAG.fullmatch(tag):
            raise InputError(f"Line {event.start_mark.line + 1} has the tag {tag!r}. Tags are never run.")


def _mapping(node: yaml.Node | None, what: str) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        raise InputError(f"{what} must hold `key: value` lines.")
    fields: dict[str, yaml.Node] = {}
    for key, value in node.value:
        name = _text(key, "A key")
        require(name not in fields, f"Line {key.start_mark.line + 1} repeats the key {name!r}.")
        fields[name] = value
    return fields


def _names(node: yaml.Node | None) -> dict[int, str]:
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
