"""Arrays and PIL images of any depth and any channels, turned into 8-bit RGB."""

from collections.abc import Iterator

import cv2
import numpy as np
from jaxtyping import UInt8, UInt16
from PIL import Image

from autoassign_jax.data.problems import MAX_IMAGE_PIXELS
from autoassign_jax.errors import InputError, require

Pixels = UInt8[np.ndarray, "height width 3"]
_Colour = UInt8[np.ndarray, "height width channels"]
_Band = UInt8[np.ndarray, "height width"]

FURTHER_BAND = "further band"
SEVERAL_PAGES = "several pages"
TRANSPARENCY = "detail under transparency"
NARROW_RANGE = "narrow 16-bit range"
PIXEL_REMARKS = {
    FURTHER_BAND: "It has a band beyond its colours that does not look like transparency (alpha), such as "
    "depth or infrared. Only its first three bands are used, or of two bands the first.",
    SEVERAL_PAGES: "Only its first page or frame is used. If the objects are on others, save the three "
    "bands that show them best as one RGB image.",
    TRANSPARENCY: "Its last band is taken for transparency (alpha), which turns some of its detail white. "
    "If that band is something else, such as a mask or depth, save the image without it.",
    NARROW_RANGE: "Its values use at most a quarter of the 16-bit range, so its contrast is stretched. "
    "To give all images one scale, convert them to 8 bits yourself.",
}
"""What a user should know of the conversion of an image, by the kind of problem."""

_STRIP_PIXELS = 2**20
_FULL_RANGE = 2**16 - 1
_NARROW_RANGE = 2**14
"""That of a 14-bit sensor, whose images would get 64 of the 256 levels."""
_STRETCH_MARGIN = 1 / 16
"""Room at both ends, so that a speck outside the range differs from the pixels at its ends."""
_MOST_TRANSLUCENT = 0.1
"""The share of pixels that the soft edges of a cut-out may take."""
_PLAIN_LEVELS = 8
"""Colours that differ by less than this show no detail."""


def to_rgb(array: np.ndarray) -> tuple[Pixels, list[str]]:
    """Grey or RGB of 8 or 16 bits, with or without alpha, as 8-bit RGB. What is transparent becomes white.

    The list has the keys of the `PIXEL_REMARKS` that apply.
    """
    shape = array.shape
    if array.ndim == 2:
        array = array[..., None]
    require(
        array.ndim == 3 and array.shape[2] <= 4 and array.size > 0,
        f"An image must have the shape (height, width) or (height, width, 1 to 4 channels), not {shape}. "
        "Move channels to the last axis, and give several images as a list.",
    )
    require_within_limit(*array.shape[:2])
    has_alpha = array.shape[2] in (2, 4)
    colour = array[..., :-1] if has_alpha else array
    used = narrow_range(colour) if _is_16_bit(colour) else None
    remarks = [NARROW_RANGE] if used else []
    colour = _scaled(colour, *used) if used else _eight_bits(colour)
    if has_alpha:
        colour, remark = _without_last_band(colour, _eight_bits(array[..., -1]))
        remarks += remark
    if colour.shape[2] == 1:
        colour = colour.repeat(3, axis=2)
    return np.ascontiguousarray(colour), remarks


def require_within_limit(height: int, width: int) -> None:
    """Refuse an image of too many pixels."""
    if height * width > MAX_IMAGE_PIXELS:
        raise InputError(
            f"{width}x{height} pixels is over the limit of {MAX_IMAGE_PIXELS:,}. "
            "Shrink it or cut it into tiles."
        )


def pillow_pixels(image: Image.Image) -> np.ndarray:
    """A PIL image as an array: RGB, RGBA, or grey of more than 8 bits."""
    image.load()
    is_deep = image.mode.startswith(("I", "F"))  # convert() would clip these at 255
    mode = "RGBA" if image.has_transparency_data else "RGB"

    def strip(rows: slice) -> np.ndarray:
        part = image.crop((0, rows.start, image.width, rows.stop))
        return np.asarray(part if is_deep else part.convert(mode))

    first = strip(slice(0, 1))
    is_16_bit_pgm = image.mode == "I" and image.format == "PPM"
    array = np.empty((image.height, *first.shape[1:]), np.uint16 if is_16_bit_pgm else first.dtype)
    for rows in _strips(array):
        array[rows] = strip(rows)
    return array


def _strips(array: np.ndarray) -> Iterator[slice]:
    """A few rows at a time, so that the steps of a conversion never copy a whole large photo."""
    height, width = array.shape[:2]
    step = max(1, _STRIP_PIXELS // max(1, width))
    return (slice(top, min(top + step, height)) for top in range(0, height, step))


def _is_16_bit(array: np.ndarray) -> bool:
    return array.dtype.kind == "u" and array.itemsize == 2


def _eight_bits(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    if array.dtype == bool:
        return array.astype(np.uint8) * 255
    if _is_16_bit(array):
        return _scaled(array, 0, _FULL_RANGE)
    require(
        array.dtype.kind in "iu" and array.min() >= 0 and array.max() <= 255,
        f"The range of {array.dtype} pixels is ambiguous (0 to 1, 0 to 255, or another). "
        "Scale them to 0..255 and convert them to uint8.",
    )
    return array.astype(np.uint8)


def narrow_range(array: UInt16[np.ndarray, "height width channels"]) -> tuple[float, float] | None:
    """The values to map to black and white, where a sensor's raw counts use little of the 16 bits."""
    counts = np.zeros(_FULL_RANGE + 1, int)
    for rows in _strips(array):
        smooth = cv2.medianBlur(np.ascontiguousarray(array[rows], np.uint16), 3)  # without dead or hot pixels
        counts += np.bincount(smooth.ravel(), minlength=len(counts))
    inner = np.flatnonzero(counts[1:-1]) + 1
    has_gaps = len(inner) > 1 and counts[0] + counts[-1] < array.size / 2  # black or white for "no data"
    used = inner if has_gaps else np.flatnonzero(counts)
    low, high = (used[0], used[-1]) if len(used) > 1 else (array.min(), array.max())
    width = int(high) - int(low)
    if not 0 < width <= _NARROW_RANGE:
        return None
    return int(low) - width * _STRETCH_MARGIN, int(high) + width * _STRETCH_MARGIN


def _scaled(array: UInt16[np.ndarray, "*shape"], black: float, white: float) -> UInt8[np.ndarray, "*shape"]:
    table = np.interp(np.arange(_FULL_RANGE + 1), [black, white], [0, 255]).round().astype(np.uint8)
    result = np.empty(array.shape, np.uint8)
    for rows in _strips(array):
        result[rows] = table[array[rows]]
    return result


def _without_last_band(colour: _Colour, band: _Band) -> tuple[_Colour, list[str]]:
    """Opacity is mostly all or nothing, or draws in one colour. Depth and infrared do neither."""
    opaque, clear = np.count_nonzero(band == 255), np.count_nonzero(band == 0)
    if opaque == band.size:
        return colour, []
    if not _has_detail(colour, band, below=256):
        return _on_white(colour, band), []
    translucent = 1 - (opaque + clear) / band.size
    if not opaque or translucent > 1 / 2:
        return colour, [FURTHER_BAND]
    loses_detail = translucent > _MOST_TRANSLUCENT or _has_detail(colour, band, below=1)
    return _on_white(colour, band), [TRANSPARENCY] if loses_detail else []


def _has_detail(colour: _Colour, band: _Band, *, below: int) -> bool:
    """Whether the colours vary among the pixels at which `band` is below a value."""
    first = None
    for rows in _strips(colour):
        chosen = colour[rows][band[rows] < below].astype(np.int16)
        if len(chosen):
            first = chosen[:1] if first is None else first
            if np.abs(chosen - first).max() >= _PLAIN_LEVELS:
                return True
    return False


def _on_white(colour: _Colour, alpha: _Band) -> _Colour:
    result = np.empty(colour.shape, np.uint8)
    for rows in _strips(colour):
        result[rows] = 255 - ((255 - colour[rows]) * alpha[rows, :, None].astype(np.uint16) + 127) // 255
    return result
