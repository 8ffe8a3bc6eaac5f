"""Parsing JSON, also after it was edited by hand, and taking values out of it."""

import contextlib
import re
import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from autoassign_jax.data.limits import MAX_TABLE_BYTES
from autoassign_jax.data.problems import Problems
from autoassign_jax.errors import InputError
from autoassign_jax.formats.text import decode, read_bytes, sniff

# Both match strings too, so that nothing inside one is changed.
_STRING = rb'("(?:[^"\\]++|\\.)*+"?)'
_COMMENT_OR_NAN = re.compile(_STRING + rb"|//[^\r\n]*|/\*.*?(?:\*/|\Z)|(NaN|-?Infinity)", re.DOTALL)
_TRAILING_COMMA = re.compile(_STRING + rb"|,(?=\s*+[\]}])", re.DOTALL)
_KEY_OR_STRING = re.compile(_STRING + rb"(\s*+:)?", re.DOTALL)
_LEADING_COMMENTS = re.compile(rb"\A(//[^\r\n]*|/\*.*?\*/|\s)*+", re.DOTALL)
_MENDABLE = re.compile(rb"/[/*]|NaN|Infinity")
_NEAR_BYTES = 9


def sniff_json(path: Path) -> bytes:
    """What `sniff` gives, without the comments above the document."""
    return _LEADING_COMMENTS.sub(b"", sniff(path), count=1)


def find_lists(files: Sequence[Path], key: re.Pattern[bytes]) -> list[Path]:
    """The JSON files among `files` that are a list with `key` in it, judged without parsing them."""
    starts = ((file, sniff_json(file)) for file in files if file.suffix.lower() == ".json")
    return [file for file, text in starts if text.startswith(b"[") and key.search(text)]


def with_lower_case_keys(text: str) -> bytes:
    """A JSON text with its keys in lower case."""
    return _KEY_OR_STRING.sub(lambda match: match[0].lower() if match[2] else match[0], text.encode())


def read_json(path: Path, problems: Problems) -> Any:
    """The content of a JSON file."""
    return parse_json(read_bytes(path, MAX_TABLE_BYTES), path, problems)


def parse_json(
    data: bytes,
    path: Path,
    problems: Problems,
    *,
    shape: Any = Any,
    expected: str = "valid JSON",
    first_line: int = 1,
) -> Any:
    """JSON as the type `shape`, which `expected` puts into words. Comments, trailing commas and NaN pass."""
    # Nearly every file is clean UTF-8, and a large one should not be copied to find that out.
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return msgspec.json.decode(data, type=shape)
    data, mended = decode(data, path, problems).encode(), False
    while True:
        try:
            return msgspec.json.decode(data, type=shape)
        except RecursionError:
            raise InputError(f"{path} is nested too deeply to be an annotation file.") from None
        except msgspec.ValidationError as error:
            raise InputError(f"{path} is not {expected}: {error}.") from None
        except msgspec.DecodeError as error:
            found = re.search(r"\(byte (\d+)\)", str(error))
            at = int(found[1]) if found else len(data)
            near = data[max(0, at - _NEAR_BYTES) : at + _NEAR_BYTES]
            if mended or not found or not ("comma" in str(error) or _MENDABLE.search(near)):
                line, column = data.count(b"\n", 0, at) + first_line, at - data.rfind(b"\n", 0, at)
                cause = str(error).removeprefix("JSON is malformed: ").partition(" (byte")[0]
                raise InputError(
                    f"{path} is not valid JSON at line {line}, column {column}: "
                    f"{cause if found else 'it is empty or cut short'}. Correct it, or export it again."
                ) from None
            data, mended = _mend(data), True


def _mend(data: bytes) -> bytes:
    def replace(match: re.Match[bytes]) -> bytes:
        return match[1] or (b"null" if match[2] else b"\n" * match[0].count(b"\n"))

    return _TRAILING_COMMA.sub(rb"\1", _COMMENT_OR_NAN.sub(replace, data))


def as_fields(value: object) -> dict[str, Any]:
    """A JSON object, with its keys in lower case."""
    if not isinstance(value, dict):
        raise InputError(f"{reprlib.repr(value)} stands where an object in braces belongs.")
    return {key.lower(): item for key, item in value.items()}


def as_list(value: object) -> list[Any]:
    """A JSON list. Null is an empty one."""
    if not isinstance(value, list | None):
        raise InputError(f"{reprlib.repr(value)} stands where a list belongs.")
    return value or []


def first_of(fields: dict[str, Any], *keys: str) -> Any:
    """The value of the first of `keys` that is there."""
    for key in keys:
        if key in fields:
            return fields[key]
    raise InputError(f"It needs {' or '.join(map(repr, keys))}.")
