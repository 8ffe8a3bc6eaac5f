"""Annotation files as text, JSON or XML, however they were saved or edited."""

import codecs
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import msgspec
from bs4 import UnicodeDammit
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from autoassign_jax.data.problems import (
    MAX_BOXES_PER_IMAGE,
    MAX_LABEL_BYTES,
    MAX_NESTING,
    MAX_TABLE_BYTES,
    MEBIBYTE,
    Problems,
)
from autoassign_jax.errors import InputError, require
from autoassign_jax.remote import Place

_ENCODINGS = ("utf-8", "windows-1252", "mac-roman")
"""For a file without a byte-order mark. The last fits any bytes, so no installed detector is ever asked."""
_EMPTY = (
    b"",
    codecs.BOM_UTF8,
    codecs.BOM_UTF16_LE,
    codecs.BOM_UTF16_BE,
    codecs.BOM_UTF32_LE,
    codecs.BOM_UTF32_BE,
)
"""`UnicodeDammit` takes an empty text for a failure."""
_SNIFFED_BYTES = 65_536

# Both match strings too, so that nothing inside one is changed.
_STRING = rb'("(?:[^"\\]++|\\.)*+"?)'
_COMMENT_OR_NAN = re.compile(_STRING + rb"|//[^\r\n]*|/\*.*?(?:\*/|\Z)|(NaN|-?Infinity)", re.DOTALL)
_TRAILING_COMMA = re.compile(_STRING + rb"|,(?=\s*+[\]}])", re.DOTALL)
_KEY_OR_STRING = re.compile(_STRING + rb"(\s*+:)?", re.DOTALL)
_LEADING_COMMENTS = re.compile(rb"\A(//[^\r\n]*|/\*.*?\*/|\s)*+", re.DOTALL)
_MENDABLE = re.compile(rb"/[/*]|NaN|Infinity")
_NEAR_BYTES = 9

_XML_ENCODING = re.compile(
    rb"""\s*<\?xml[^>]*encoding=["'](?!utf|iso-8859-1\b|latin-?1\b|\w+-?1252)([\w.-]+)""", re.IGNORECASE
)
"""What an XML file declares, unless that is tried anyway. Editors leave a stale ISO-8859-1 above UTF-8."""


def read_text(path: Path, limit: int, problems: Problems) -> str:
    """The text of a file of at most `limit` bytes."""
    return decode(_read_bytes(path, limit), path, problems)


def _read_bytes(path: Path, limit: int) -> bytes:
    try:
        require(path.is_file(), f"{path} is not a file.")
        require(
            path.stat().st_size <= limit,
            f"{path} is over the limit of {limit // MEBIBYTE:,} MiB for such a file. Split it up.",
        )
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def decode(data: bytes, path: Place, problems: Problems, *, declared: Sequence[str] = ()) -> str:
    """The text that `data`, the content of `path`, stands for. The file may have `declared` its encoding."""
    if data in _EMPTY:
        return ""
    decoded = UnicodeDammit(data, user_encodings=[*declared, *_ENCODINGS])
    text, encoding = decoded.unicode_markup, decoded.original_encoding
    if text is None or encoding is None:  # it hides that error, and Mac Roman raises no other
        raise MemoryError
    require(
        "\0" not in text,
        f"{path} holds zero bytes, so it is damaged, or UTF-16 without a byte-order mark. Save it as UTF-8.",
    )
    if not (encoding.startswith("utf") or text.isascii()):
        advice = "save it as UTF-8" + ", and make it declare that" * bool(declared)
        message = f"It was read as {encoding}. If names look wrong, {advice}."
        problems.warn("declared encoding" if declared else "guessed encoding", path, "", message)
    return text.lstrip("\ufeff").rstrip("\x1a")  # Ctrl-Z ends files that DOS tools joined


def read_lines(path: Path, limit: int, problems: Problems) -> list[str]:
    """The lines of a text file, stripped."""
    return [line.strip() for line in read_text(path, limit, problems).splitlines()]


def read_box_lines(path: Path, problems: Problems) -> list[tuple[int, str]]:
    """The number and the text of each line that is not empty, in a file with a box a line."""
    lines = read_lines(path, MAX_LABEL_BYTES, problems)
    require(
        sum(map(bool, lines)) <= MAX_BOXES_PER_IMAGE,
        f"It has more than the limit of {MAX_BOXES_PER_IMAGE:,} boxes. Cut the image into tiles.",
    )
    return [(line_number, line) for line_number, line in enumerate(lines, 1) if line]


def sniff(path: Path) -> bytes:
    """The start and the end of a file, to look for a format's ASCII keys in. Empty if it is unreadable."""
    try:
        with path.open("rb") as file:
            head = file.read(_SNIFFED_BYTES)
            file.seek(max(len(head), path.stat().st_size - _SNIFFED_BYTES))
            both = head + file.read()
    except OSError:
        return b""
    return both.replace(b"\0", b"").lstrip(codecs.BOM_UTF8 + codecs.BOM_UTF16 + b" \t\r\n")


def sniff_json(path: Path) -> bytes:
    """What `sniff` gives, without the comments above the document."""
    return _LEADING_COMMENTS.sub(b"", sniff(path), count=1)


def find_lists(files: Sequence[Path], key: re.Pattern[bytes]) -> list[Path]:
    """The JSON files among `files` that are a list with `key` in it, judged without parsing them."""
    starts = ((file, sniff_json(file)) for file in files if file.suffix.lower() == ".json")
    return [file for file, text in starts if text.startswith(b"[") and key.search(text)]


def read_json(path: Path, problems: Problems) -> Any:
    """The content of a JSON file."""
    return parse_json(read_text(path, MAX_TABLE_BYTES, problems).encode(), path)


def parse_json(
    data: bytes, path: Path, *, shape: Any = Any, expected: str = "valid JSON", first_line: int = 1
) -> Any:
    """UTF-8 JSON as the type `shape`, which `expected` puts into words.

    Comments, trailing commas and NaN pass. Mending them is slow, so it waits until the parser meets one.
    """
    try:
        try:
            return msgspec.json.decode(data, type=shape)
        except msgspec.DecodeError as error:
            if not _is_mendable(data, error):
                raise
        data = _mended(data)
        return msgspec.json.decode(data, type=shape)
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be an annotation file.") from None
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not {expected}: {error}.") from None
    except msgspec.DecodeError as error:
        at, cause = _fault(data, error)
        line = data.count(b"\n", 0, at) + first_line
        column = at - data.rfind(b"\n", 0, at)
        raise InputError(
            f"{path} is not valid JSON at line {line}, column {column}: {cause}. "
            "Correct it, or export it again."
        ) from None


def _fault(data: bytes, error: msgspec.DecodeError) -> tuple[int, str]:
    """Where the parser stopped, and why."""
    found = re.fullmatch(r"(?:JSON is malformed: )?(.*) \(byte (\d+)\)", str(error))
    return (int(found[2]), found[1]) if found else (len(data), "it is empty or cut short")


def _is_mendable(data: bytes, error: msgspec.DecodeError) -> bool:
    at, cause = _fault(data, error)
    near = data[max(0, at - _NEAR_BYTES) : at + _NEAR_BYTES]
    return "comma" in cause or bool(_MENDABLE.search(near))


def _mended(data: bytes) -> bytes:
    """Without comments and trailing commas, and with null for NaN. The lines keep their numbers."""

    def replace(match: re.Match[bytes]) -> bytes:
        string, nan = match.groups()
        if nan:
            return b"null"
        return string or b"\n" * match[0].count(b"\n")

    return _TRAILING_COMMA.sub(rb"\1", _COMMENT_OR_NAN.sub(replace, data))


def with_lower_case_keys(data: bytes) -> bytes:
    """JSON with its keys in lower case."""
    return _KEY_OR_STRING.sub(lambda match: match[0].lower() if match[2] else match[0], data)


def read_xml(file: Path, limit: int, problems: Problems) -> Element:
    """The root element, with tags and attribute names in lower case, and tags without namespaces."""
    data = _read_bytes(file, limit)
    header = _XML_ENCODING.match(data)
    text = decode(data, file, problems, declared=[header[1].decode()] if header else []).lstrip()
    depth = 0
    try:
        for event, element in iterparse(io.StringIO(text), events=("start", "end")):
            depth += 1 if event == "start" else -1
            if depth > MAX_NESTING:
                raise InputError(f"It is nested deeper than the limit of {MAX_NESTING} levels.")
            if event == "end":
                element.tag = element.tag.rpartition("}")[2].lower()
                element.attrib = {key.lower(): value for key, value in element.items()}
    except DefusedXmlException:
        raise InputError(
            "It declares XML entities, which are never expanded. Write their text out."
        ) from None
    except (ParseError, UnicodeError) as error:
        raise InputError(f"It is not valid XML ({error}). Correct it, or export it again.") from None
    return element


def text_at(element: Element, path: str) -> str:
    """The text of the first element at `path`, stripped. Empty if there is none."""
    return (element.findtext(path) or "").strip()
