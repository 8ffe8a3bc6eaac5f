"""JPEG files, which libjpeg fills up with grey where their data ends too early."""

import contextlib
import io
import re

import cv2
import numpy as np
from PIL import JpegImagePlugin

from autoassign_jax.data.pixels import Pixels, pillow_pixels

_END = b"\xff\xd9"
_RESTARTS = [bytes([0xFF, marker]) for marker in range(0xD0, 0xD8)]
_SCAN_HEADER = re.compile(rb"\xff\xda\x00.(\x01.{2}|\x02.{4}|\x03.{6}|\x04.{8})(.{3})", re.DOTALL)
"""The number of components and two bytes for each, then the first and last coefficient and their bits."""
_COEFFICIENTS = 64
_FILLER_BYTES = 1024
"""More than the blocks of one coding unit take, some of which may lie outside the picture."""
_MISSING_GREY = 128
_AS_STORED = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION


def jpeg_pixels(data: bytes) -> Pixels:
    """The stored pixels. The end marker may be missing, or be followed by a video, but no pixel may be."""
    if not data.endswith(_END):
        data = data.removesuffix(_END[:1])
        _require_whole(data)
        return _decode(data + _END)
    pixels = _decode(data)
    if (pixels[-1, -1] == _MISSING_GREY).all():  # a tool may have put the marker on a file that was cut
        _require_whole(data.removesuffix(_END))
    return pixels


def _decode(data: bytes) -> Pixels:
    """By OpenCV where it can, since Pillow would hold a second copy of a photo."""
    with _opened(data) as image:
        if image.mode != "CMYK":
            pixels = cv2.imdecode(np.frombuffer(data, np.uint8), _AS_STORED)
            if pixels is not None:
                return pixels
        return pillow_pixels(image)


def _require_whole(data: bytes) -> None:
    """An interrupted copy may end in zeros, which also decode. They count as data only if they just fit."""
    stripped = data.rstrip(b"\0")
    if stripped.endswith(b"\xff"):  # as data, that byte is followed by a zero
        stripped += b"\0"
    if _is_whole(stripped):
        return
    zeros_just_fit = len(data) > len(stripped) and _is_whole(data) and not _is_whole(data[:-1])
    if not zeros_just_fit:
        raise OSError("its data ends before its last pixel")


def _is_whole(data: bytes) -> bool:
    with _opened(data) as image:
        with contextlib.suppress(OSError):
            image.draft(None, (1, 1))
            image.load()
            return True
        if image.info.get("progressive") and _finished_coefficients(data) < _COEFFICIENTS * image.layers:
            return False
    # libjpeg reads ahead, so loading also fails on data that ends with the last pixel. Such data, and no
    # other, gives the same picture whatever follows it.
    return _histogram_with(data, b"\x00", first_restart=0) == _histogram_with(data, b"\xd3", first_restart=4)


def _finished_coefficients(data: bytes) -> int:
    """How many a progressive file has sent to their last bit. It could be decoded after any of its scans."""
    count = 0
    for components, (first, last, bits) in _SCAN_HEADER.findall(data):
        span = last - first + 1
        if bits & 0x0F == 0 and 0 < span < _COEFFICIENTS:  # a scan of them all belongs to a thumbnail
            count += components[0] * span
    return count


def _histogram_with(data: bytes, filler: bytes, *, first_restart: int) -> list[int]:
    """The data may end where a restart marker is due. libjpeg takes any but the two that follow that one."""
    markers = _RESTARTS[first_restart:] + _RESTARTS[:first_restart]
    tail = b"".join(filler * _FILLER_BYTES + marker for marker in (*markers, _END))
    with _opened(data + tail) as image:
        return image.histogram()


def _opened(data: bytes) -> contextlib.AbstractContextManager[JpegImagePlugin.JpegImageFile]:
    return contextlib.closing(JpegImagePlugin.JpegImageFile(io.BytesIO(data)))
