"""Text files however they were saved, and the numbers in them."""

import json
import math
import re
import reprlib
from pathlib import Path

from autoassign_jax.data.corrections import TWO_ENCODINGS
from autoassign_jax.data.limits import MAX_BOXES_PER_IMAGE, MAX_COORDINATE, MAX_LABEL_BYTES, MEBIBYTE
from autoassign_jax.data.problems import Problems
from autoassign_jax.errors import InputError, require

NO_BREAK_SPACE = "\xa0"
"""What text that was copied from a web page has in place of some spaces."""

_SNIFFED_BYTES = 65_536
_MARK_BYTES = b"\xef\xbb\xbf\xff\xfe\0"
"""What byte-order marks are made of."""
_EAST_ASIAN = re.compile("gb|big5|jis|euc|ks_?c|9[345]\\d")
"""Declarations to trust before UTF-8. A stale one such as ISO-8859-1 would fit any bytes."""
# 1,234 could be a thousand and more; 0,123 and 12,5 cannot.
_DECIMAL_COMMA = re.compile(r"[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))([eE][-+]?\d+)?")


def read_bytes(path: Path, limit: int) -> bytes:
    """The content of a file of at most `limit` bytes."""
    try:
        require(path.is_file(), f"{path} is not a file.")
        require(
            path.stat().st_size <= limit,
            f"{path} is over the limit of {limit // MEBIBYTE:,} MiB for such a file. Split it up.",
        )
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def sniff(path: Path) -> bytes:
    """The start and the end of a file, with ASCII readable in any encoding. Empty if it is unreadable."""
    try:
        with path.open("rb") as file:
            head = file.read(_SNIFFED_BYTES)
            file.seek(max(len(head), path.stat().st_size - _SNIFFED_BYTES))
            return (head + file.read()).replace(b"\0", b"").lstrip(_MARK_BYTES + b" \t\r\n")
    except OSError:
        return b""


def decode(data: bytes, path: Path, problems: Problems) -> str:
    """Text as Unicode, or in the encoding that it declares as XML, or else as Windows-1252."""
    from bs4.dammit import EncodingDetector, UnicodeDammit  # slow to import, and clean JSON does without it

    if not data.lstrip(_MARK_BYTES):  # UnicodeDammit takes an empty text for a failure
        return ""
    declared = EncodingDetector.find_declared_encoding(data) or ""
    binding = [declared] if _EAST_ASIAN.search(declared) else []
    encodings = [*binding, json.detect_encoding(data), declared, "windows-1252"]
    decoded = UnicodeDammit(data, user_encodings=list(filter(None, encodings)))
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or ""
    require(not decoded.contains_replacement_characters, f"{path} is not text. Save it as UTF-8.")
    if not text.isascii():
        _report_doubt(data, encoding, declared, path, problems)
    return text.lstrip("\ufeff").rstrip("\x1a")  # Ctrl-Z ends files that DOS tools joined


def _report_doubt(data: bytes, encoding: str, declared: str, path: Path, problems: Problems) -> None:
    if not encoding.startswith(declared or "utf"):
        message = f"It was read as {encoding}. If names look wrong, save it as UTF-8."
        problems.warn("guessed encoding", path, "", message)
    elif not encoding.startswith("utf") and "\ufffd" not in data.decode(errors="replace"):
        message = f"It was read as {encoding}, as it declares. If names look wrong, make it declare UTF-8."
        problems.warn(TWO_ENCODINGS, path, "", message)


def read_text(path: Path, limit: int, problems: Problems) -> str:
    """The text of a file of at most `limit` bytes."""
    return decode(read_bytes(path, limit), path, problems)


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


def as_text(value: object) -> str:
    """A name or another single value as text, stripped. An absent one is empty."""
    if isinstance(value, list | dict):
        raise InputError(f"{reprlib.repr(value)} stands where a single value belongs.")
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value).strip()


def number(value: object) -> float:
    """A coordinate or size, from a number or its text."""
    if type(value) is float and -MAX_COORDINATE <= value <= MAX_COORDINATE:  # millions of times in COCO
        return value
    result = math.nan
    if type(value) in (float, int, str):
        try:
            result = float(value)  # type: ignore[arg-type]
        except (ValueError, OverflowError):
            if isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value.strip()):
                result = float(value.replace(",", "."))
    if value is None:
        raise InputError("A value is absent, null or NaN, which is not a plain number.")
    if not abs(result) <= MAX_COORDINATE:
        raise InputError(f"{reprlib.repr(value)} is not a plain number within {MAX_COORDINATE:,.0f} of zero.")
    return result


def flag(value: object) -> bool:
    """A yes-or-no field in any of its spellings. An absent one is no."""
    word = as_text(value).lower()
    if word in ("0", "0.0", "false", "no", "none", "", "unspecified"):
        return False
    require(word in ("1", "1.0", "true", "yes"), f"{reprlib.repr(value)} is neither 0 nor 1.")
    return True
