"""Text files however they were saved, and the numbers in them."""

import codecs
import contextlib
import math
import re
import reprlib
from pathlib import Path

from autoassign_jax.data.limits import MAX_COORDINATE, MEBIBYTE
from autoassign_jax.data.problems import Problems
from autoassign_jax.errors import InputError, require

_SNIFFED_BYTES = 65_536
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_XML_ENCODING = re.compile(rb"""\s*<\?xml[^>]{0,80}encoding\s*=\s*["']([\w.-]+)""")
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
            return (head + file.read()).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    except OSError:
        return b""


def decode(data: bytes, path: Path, problems: Problems) -> str:
    """Text by its byte-order mark or XML declaration, else as UTF-8, else as Windows-1252 with a warning."""
    encodings = [encoding for mark, encoding in _BYTE_ORDER_MARKS if data.startswith(mark)][:1]
    if not encodings and b"\0" in data[:2]:
        encodings = ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    for encoding in encodings or [*_declared_encoding(data), "utf-8", ""]:
        with contextlib.suppress(UnicodeError):
            text = data.decode(encoding or "cp1252")
            if not encoding:
                message = "It is not UTF-8, and was read as Windows-1252. If names look wrong, save as UTF-8."
                problems.warn("guessed encoding", path, "", message)
            return text.lstrip("\ufeff").rstrip("\x1a")  # Ctrl-Z ends files that DOS tools joined
    raise InputError(f"{path} is not text in a known encoding. Save it as UTF-8.")


def _declared_encoding(data: bytes) -> list[str]:
    """The encoding that an XML file declares, unless an editor has saved the file as UTF-8 since."""
    if data.isascii() or not (declared := _XML_ENCODING.match(data)):
        return []
    try:
        text = data.decode(encoding := declared[1].decode())
    except (ValueError, LookupError):
        return []
    with contextlib.suppress(UnicodeError):
        if len(data.decode()) < len(text):  # read in another encoding, UTF-8's characters fall apart
            return []
    return [encoding] if text.lstrip().startswith("<?xml") else []


def read_text(path: Path, limit: int, problems: Problems) -> str:
    """The text of a file of at most `limit` bytes."""
    return decode(read_bytes(path, limit), path, problems)


def read_lines(path: Path, limit: int, problems: Problems) -> list[str]:
    """The lines of a text file, stripped."""
    return [line.strip() for line in read_text(path, limit, problems).splitlines()]


def number(value: object) -> float:
    """A coordinate or size, from a number or its text."""
    result = math.nan
    if type(value) in (float, int, str):
        try:
            result = float(value)  # type: ignore[arg-type]
        except (ValueError, OverflowError):
            if isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value.strip()):
                result = float(value.replace(",", "."))
    if not abs(result) <= MAX_COORDINATE:
        raise InputError(f"{reprlib.repr(value)} is not a plain number within {MAX_COORDINATE:,.0f} of zero.")
    return result


def flag(value: object) -> bool:
    """A yes-or-no field in any of its spellings. An absent one is no."""
    word = str(value).strip().lower()
    if word in ("0", "0.0", "false", "no", "none", "", "unspecified"):
        return False
    require(word in ("1", "1.0", "true", "yes"), f"{reprlib.repr(value)} is neither 0 nor 1.")
    return True
