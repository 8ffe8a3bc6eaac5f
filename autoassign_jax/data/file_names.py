"""Comparing the names of files, whichever system or tool wrote them."""

import os
import re
import unicodedata
import urllib.parse

from autoassign_jax.data.images import IMAGE_SUFFIXES

_UPLOAD_PREFIX = re.compile(r"^(?!20\d\d[01]\d[0-3]\d)[0-9a-f]{8}(-|__)(?=.)")  # but no date


def fold(name: str) -> str:
    """A name as Windows and macOS compare it: without case, and with accents composed."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def base_name(path: str) -> str:
    """The last part of a path from any system. Many times quicker than `Path(path).name`."""
    return path.replace("\\", "/").rpartition("/")[2]


def folder_of(path: str) -> str:
    """The folder of a file of this system. Many times quicker than `Path(path).parent`."""
    return path.rpartition(os.sep)[0]


def is_image(path: str) -> bool:
    """Whether `path` has the extension of an image."""
    return path[path.rfind(".") :].lower() in IMAGE_SUFFIXES


def image_stem(name: str) -> str:
    """`name` without its extension, if that is an image's."""
    return name.rpartition(".")[0] if is_image(name) else name


def without_upload_prefix(name: str) -> str:
    """`name` without the eight hex digits that Label Studio puts before an uploaded file's name."""
    return _UPLOAD_PREFIX.sub("", name)


def upload_name(name: str) -> str:
    """What Label Studio keeps of an uploaded file's name."""
    return re.sub(r"[^-\w.]", "", urllib.parse.unquote(name).replace(" ", "_"))
