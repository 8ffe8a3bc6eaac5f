"""Video files, told by their content and read frame by frame.

PyAV is imported on first use. Its wheels bundle x264 and x265, which are under the GPL, so an installation
that needs no video may leave it out.
"""

# pathlib raises on a name that is too long or odd, where os.path just says no.
# ruff: noqa: PTH113, PTH122

import importlib
import os
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8

from autoassign_jax.errors import InputError, require

_USUAL_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv", ".3gp", ".ogv"}
    | {".mts", ".m2ts", ".mxf", ".vob"}
)
"""A file with such a name that does not open is a damaged video, which is not to be passed over."""
_ADDRESS = re.compile(r"([A-Za-z][\w+.-]+):/|[^/\\:]+:[^/\\]*@")
"""A scheme, or a user and a password. `pathlib` turns two slashes into one, so one will do."""

Pixels = UInt8[np.ndarray, "height width 3"]


class FrameInfo(NamedTuple):
    """When and how a frame is shown. Times are in seconds, from the first frame."""

    number: int
    time: Fraction
    duration: Fraction
    pixel_aspect: Fraction
    """The width of a pixel over its height."""


class NoVideoError(InputError):
    """A file opens, but holds only sound or a single picture."""


class Video:
    """A video file. Iterating gives its frames, upright and in RGB. Damage is logged and passed over."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.fspath(path)
        refuse_address(self._path)
        require(os.path.isfile(path), f"Cannot read the video {path}: there is no such file.")
        try:
            importlib.import_module("av")
        except ImportError as error:
            raise InputError(f"Cannot read {path} as a video without PyAV: pip install av") from error
        from autoassign_jax.inference.video_container import stated_frames

        self.length = stated_frames(self._path)

    def __iter__(self) -> Iterator[Pixels]:
        return (pixels for pixels, _ in self.frames())

    def frames(self) -> Iterator[tuple[Pixels, FrameInfo]]:
        from autoassign_jax.inference.video_decoder import decoded_frames
        from autoassign_jax.inference.video_pixels import as_shown

        return as_shown(decoded_frames(self._path), self._path)


def is_video(path: str) -> bool:
    """Whether FFmpeg finds moving pictures in a file, or its name says that it should."""
    is_named_so = os.path.splitext(path)[1].lower() in _USUAL_SUFFIXES
    try:
        video = Video(path)
        # FFmpeg guesses at the format of any bytes, so only a decoded frame is proof.
        return is_named_so or next(video.frames(), None) is not None
    except NoVideoError:
        return False
    except InputError:
        return is_named_so


def refuse_address(source: str) -> None:
    """The message repeats the scheme only, since any other part may be a password or a token."""
    address = _ADDRESS.match(source)
    if address and not os.path.lexists(source):
        start = f" ({address[1]}://...)" if address[1] else ""
        raise InputError(
            f"Cannot read a network address{start}: only local files are read. Download the file, or record "
            "the camera or stream to one."
        )
