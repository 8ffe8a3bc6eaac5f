"""Parsing a COCO file into the few fields that detection needs, without building its masks."""

import contextlib
import re
import reprlib
from pathlib import Path
from typing import Any

import msgspec

from autoassign_jax.data.formats.text import decode, read_bytes
from autoassign_jax.data.limits import MAX_JSON_BYTES
from autoassign_jax.data.problems import Problems
from autoassign_jax.errors import InputError

# Both match strings too, so that nothing inside one is changed.
_STRING = rb'("(?:[^"\\]++|\\.)*+"?)'
_COMMENT_OR_NAN = re.compile(_STRING + rb"|//[^\r\n]*|/\*.*?(?:\*/|\Z)|(NaN|-?Infinity)", re.DOTALL)
_TRAILING_COMMA = re.compile(_STRING + rb"|,(?=\s*+[\]}])", re.DOTALL)
_MENDABLE = re.compile(rb"/[/*]|NaN|Infinity")
_NEAR_BYTES = 9
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")


# The fields are Any, so that a wrong one is reported with its entry, together with all the others.
class Image(msgspec.Struct, gc=False):
    id: Any = None
    file_name: Any = None
    coco_url: Any = None
    height: Any = None
    width: Any = None


class Annotation(msgspec.Struct, gc=False):
    id: Any = None
    image_id: Any = None
    category_id: Any = None
    bbox: Any = None
    area: Any = None
    iscrowd: Any = None
    segmentation: msgspec.Raw = msgspec.Raw(b"null")


class Category(msgspec.Struct, gc=False):
    id: Any = None
    name: Any = None
    supercategory: Any = None


class Document(msgspec.Struct):
    images: list[Image]
    annotations: list[Annotation] | None = None
    categories: list[Category] | None = None


def parse(path: Path, problems: Problems) -> Document:
    """The content of a COCO file. Comments, trailing commas and Python's NaN are accepted."""
    data = read_bytes(path, MAX_JSON_BYTES)
    # Nearly every file is clean UTF-8, and a large one should not be copied to find that out.
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return msgspec.json.decode(data, type=Document)
    data, mended = decode(data, path, problems).encode(), False
    while True:
        try:
            return msgspec.json.decode(data, type=Document)
        except RecursionError:
            raise InputError(f"{path} is nested too deeply to be a COCO file.") from None
        except msgspec.ValidationError as error:
            raise InputError(
                f"{path} is not a COCO annotation file: {error}. It must be an object with the lists "
                '"images", "annotations" and "categories". Export as COCO, Pascal VOC or YOLO.'
            ) from None
        except msgspec.DecodeError as error:
            found = re.search(r"\(byte (\d+)\)", str(error))
            at = int(found[1]) if found else len(data)
            near = data[max(0, at - _NEAR_BYTES) : at + _NEAR_BYTES]
            if mended or not found or not ("comma" in str(error) or _MENDABLE.search(near)):
                line, column = data.count(b"\n", 0, at) + 1, at - data.rfind(b"\n", 0, at)
                cause = str(error).removeprefix("JSON is malformed: ").partition(" (byte")[0]
                raise InputError(
                    f"{path} is not valid JSON at line {line}, column {column}: "
                    f"{cause if found else 'it is empty or cut short'}. Correct it, or export it again."
                ) from None
            data, mended = _mend(data), True


def id_key(value: object, field: str) -> int | str:
    """An id in the form in which 7, 7.0 and "7" are equal."""
    if type(value) is int:
        return value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str):
        raise InputError(f'"{field}" must be a whole number or a string, not {reprlib.repr(value)}.')
    return int(value) if _WHOLE_NUMBER.fullmatch(value.strip()) else value.strip()


def _mend(data: bytes) -> bytes:
    def replace(match: re.Match[bytes]) -> bytes:
        return match[1] or (b"null" if match[2] else b"\n" * match[0].count(b"\n"))

    return _TRAILING_COMMA.sub(rb"\1", _COMMENT_OR_NAN.sub(replace, data))
