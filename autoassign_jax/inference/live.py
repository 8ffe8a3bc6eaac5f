"""Sources that do not wait for the detector: cameras and network streams."""

import contextlib
import itertools
import os
import re
import threading
import time
import weakref
from collections.abc import Generator
from fractions import Fraction
from typing import Generic, NamedTuple, TypeVar

import cv2

from autoassign_jax.data.pixels import Pixels
from autoassign_jax.errors import InputError, require

T = TypeVar("T")

SCHEMES = ("http", "https", "rtsp", "rtsps", "rtmp", "rtmps", "rtp", "srt", "tcp", "udp")
USUAL_RATE = Fraction(25)
"""The frames a second of a source that does not say."""

_CAMERA = re.compile(r"(?:/dev/video)?(\d{1,2})", re.ASCII)
_ADDRESS = re.compile(rf"({'|'.join(SCHEMES)})://([^/?#]*)(.*)", re.IGNORECASE | re.DOTALL)
_HOST = re.compile(r"([\w.-]+|\[[\da-f:.]+\])(:\d+)?", re.IGNORECASE)
_PATIENCE_SECONDS = 2.0
"""How long closing waits for a source that is in the middle of a read."""


class FrameInfo(NamedTuple):
    """When and how a video's frame is shown. Times are in seconds, from the first frame."""

    number: int
    time: Fraction
    duration: Fraction
    pixel_aspect: Fraction
    """The width of a pixel over its height."""


def camera_number(source: str) -> int | None:
    """The camera that `source` stands for, if any. A file or folder of that name wins."""
    match = _CAMERA.fullmatch(source)
    return int(match[1]) if match and not (os.path.isfile(source) or os.path.isdir(source)) else None  # noqa: PTH112, PTH113


def is_address(source: str) -> bool:
    return bool(_ADDRESS.fullmatch(source))


def is_stream(source: str) -> bool:
    return is_address(source) or camera_number(source) is not None


def public_name(source: str) -> str:
    """What results and messages call a source. Of an address they get the scheme, the host and the port.

    Any other part may be a password or a token: cameras and services also put those into the path.
    """
    address = _ADDRESS.fullmatch(source)
    if address is None:
        number = camera_number(source)
        return source if number is None else f"camera {number}"
    scheme, authority, rest = address.groups()
    host = authority.rpartition("@")[2]
    is_certain = "@" not in rest and _HOST.fullmatch(host)  # else it may be a password with a slash in it
    return f"{scheme.lower()}://{host if is_certain else 'stream'}"


class Camera:
    """A camera of this computer. OpenCV knows them by number on every platform."""

    length, is_live = None, True

    def __init__(self, number: int, *, every: int = 1) -> None:
        # Each backend of OpenCV that fails would print a warning of its own.
        level = cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
        try:
            self._number, self._every, self._capture = number, every, cv2.VideoCapture(number)
        finally:
            cv2.utils.logging.setLogLevel(level)
        require(
            self._capture.isOpened(),
            f"Cannot open camera {number}. Check that it is connected, that no other program is using it, "
            "and that this one is allowed to. The first camera is 0.",
        )

    def __iter__(self) -> Generator[tuple[Pixels, FrameInfo], None, None]:
        with contextlib.closing(newest(self._frames())) as frames:
            for bgr, info in frames:
                yield cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB), info

    def _frames(self) -> Generator[tuple[Pixels, FrameInfo], None, None]:
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        period, started = 1 / (Fraction(rate) if rate > 0 else USUAL_RATE), None
        try:
            for number in itertools.count():
                has_frame, bgr = self._capture.read()
                if not has_frame:
                    raise InputError(f"Camera {self._number} gives no more frames. Check its connection.")
                now = time.monotonic()
                started = started or now
                if number % self._every == 0:
                    yield bgr, FrameInfo(number, Fraction(now - started), period, Fraction(1))
        finally:
            self._capture.release()


def newest(items: Generator[T, None, None]) -> Generator[T, None, None]:
    """A thread takes the items as they come, and each request gets the newest that it has not had.

    The last item is never skipped, and an error is raised after it. `close()` ends the thread.
    """
    slot = _Slot(items)
    close = weakref.finalize(slot, slot.close)  # also at exit, which a thread in native code would crash
    try:
        while taken := slot.take():
            yield taken.pop()
    finally:
        close()


class _Slot(Generic[T]):
    def __init__(self, items: Generator[T, None, None]) -> None:
        self._held: list[T] = []
        self._error: Exception | None = None
        self._has_ended = self._is_closed = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._fill, args=(items,), daemon=True)
        self._thread.start()

    def take(self) -> list[T]:
        """The newest item, or none once there are no more."""
        with self._changed:
            self._changed.wait_for(lambda: self._held or self._has_ended)
            held, self._held = self._held, []
        if self._error and not held:
            raise self._error
        return held

    def close(self) -> None:
        self._is_closed = True
        self._thread.join(_PATIENCE_SECONDS)

    def _fill(self, items: Generator[T, None, None]) -> None:
        try:
            with contextlib.closing(items):
                for item in itertools.takewhile(lambda _: not self._is_closed, items):
                    with self._changed:
                        self._held = [item]
                        self._changed.notify()
        except Exception as error:
            self._error = error
        finally:
            with self._changed:
                self._has_ended = True
                self._changed.notify()
