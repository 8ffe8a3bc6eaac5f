"""Image files and arrays as people have them, turned into upright 8-bit RGB."""

import contextlib
import dataclasses
import io
import struct
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from jaxtyping import UInt8
from numpy.typing import ArrayLike
from PIL import ExifTags, Image, UnidentifiedImageError

from autoassign_jax.data.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MEBIBYTE
from autoassign_jax.errors import InputError, require

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".gif"}
    | {".jp2", ".ppm", ".pgm"}
)
"""Lower case: compare with `path.suffix.lower()`."""

# Named, because some of Pillow's other plug-ins (EPS) run outside programs.
_FORMATS = frozenset({"JPEG", "PNG", "BMP", "TIFF", "WEBP", "AVIF", "GIF", "JPEG2000", "PPM"})
_JPEG_END = b"\xff\xd9"
# EXIF orientation: whether to swap the axes, then the step along rows and along columns.
_TURNS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


@dataclasses.dataclass(frozen=True, slots=True)
class Header:
    """What an image file says of itself before any pixel is decoded."""

    stored_size: tuple[int, int]
    orientation: int

    @property
    def size(self) -> tuple[int, int]:
        """Height and width when upright."""
        return self.stored_size[::-1] if _TURNS[self.orientation][0] else self.stored_size


def read_image(path: Path) -> UInt8[np.ndarray, "height width 3"]:
    """The RGB pixels of a file, turned upright by its EXIF orientation."""
    return decode_image(read_image_bytes(path), name=str(path))


def read_image_bytes(path: Path) -> bytes:
    """The content of an image file that is within the size limit."""
    with _naming(str(path)):
        require(path.is_file(), "there is no such file.")
        require(
            path.stat().st_size <= MAX_IMAGE_BYTES,
            f"it is over the limit of {MAX_IMAGE_BYTES // MEBIBYTE} MiB. Shrink it or cut it into tiles.",
        )
        return path.read_bytes()


def decode_image(data: bytes, *, name: str, upright: bool = True) -> UInt8[np.ndarray, "height width 3"]:
    """The RGB pixels of an encoded image. `name` is for messages."""
    with _naming(name), _open(data) as image:
        swap, rows, columns = _TURNS[_orientation(image) if upright else 1]
        pixels = None
        # OpenCV fills the missing part of a cut-off JPEG with grey, so it gets whole files only.
        if image.format == "JPEG" and image.mode in ("RGB", "L") and data.endswith(_JPEG_END):
            flags = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
            pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
        pixels = to_rgb(image) if pixels is None else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
    return np.ascontiguousarray((pixels.swapaxes(0, 1) if swap else pixels)[::rows, ::columns])


def read_header(source: bytes | Path, *, name: str | None = None) -> Header:
    """The stored size and EXIF orientation of an image, without decoding it."""
    with _naming(name or (str(source) if isinstance(source, Path) else "data")), _open(source) as image:
        return Header((image.height, image.width), _orientation(image))


def image_size(source: bytes | Path) -> tuple[int, int]:
    """The upright height and width of an image, from its header."""
    return read_header(source).size


def to_rgb(image: ArrayLike | Image.Image) -> UInt8[np.ndarray, "height width 3"]:
    """Grey, RGB or RGBA pixels of 8 or 16 bits as 8-bit RGB. What is transparent becomes white."""
    array = _pillow_pixels(image) if isinstance(image, Image.Image) else np.asarray(image)
    shape = array.shape
    if array.ndim == 2:
        array = array[..., None]
    require(
        array.ndim == 3 and array.shape[2] <= 4 and array.size > 0,
        f"An image must have the shape (height, width) or (height, width, 1 to 4 channels), not {shape}. "
        "Move channels to the last axis, and give several images as a list.",
    )
    require_within_limit(*array.shape[:2])
    array = _eight_bits(array)
    if array.shape[2] in (2, 4):
        colour, alpha = array[..., :-1], array[..., -1:].astype(np.uint16)
        array = (255 - ((255 - colour) * alpha + 127) // 255).astype(np.uint8)
    return np.ascontiguousarray(array.repeat(3, axis=2) if array.shape[2] == 1 else array)


def _eight_bits(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    if array.dtype == bool:
        return array.astype(np.uint8) * 255
    if array.dtype.kind == "u" and array.itemsize == 2:
        return ((array.astype(np.uint32) + 128) // 257).astype(np.uint8)
    require(
        array.dtype.kind in "iu" and array.min() >= 0 and array.max() <= 255,
        f"The range of {array.dtype} pixels is ambiguous (0 to 1, 0 to 255, or another). "
        "Scale them to 0..255 and convert them to uint8.",
    )
    return array.astype(np.uint8)


def _pillow_pixels(image: Image.Image) -> np.ndarray:
    if image.mode == "I" and image.format == "PPM":  # how Pillow opens a 16-bit PGM
        return np.array(image, np.uint16)
    if image.mode.startswith(("I", "F")):  # convert() would clip these at 255
        return np.array(image)
    return np.array(image.convert("RGBA" if image.has_transparency_data else "RGB"))


def _open(source: bytes | Path) -> Image.Image:
    require(isinstance(source, bytes) or source.is_file(), "there is no such file.")
    Image.init()
    formats = [name for name in Image.ID if name in _FORMATS]
    image = Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=formats)
    try:
        require_within_limit(image.height, image.width)
    except InputError:
        image.close()
        raise
    return image


def require_within_limit(height: int, width: int) -> None:
    """Refuse an image of too many pixels."""
    if height * width > MAX_IMAGE_PIXELS:
        raise InputError(
            f"{width}x{height} pixels is over the limit of {MAX_IMAGE_PIXELS:,}. "
            "Shrink it or cut it into tiles."
        )


def _orientation(image: Image.Image) -> int:
    # Not getexif(), which decodes a whole PNG. A TIFF has no such block: Pillow turns it by itself.
    exif = Image.Exif()
    try:
        exif.load(image.info.get("exif", b""))
        orientation = exif.get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):  # viewers ignore a damaged block too
        return 1
    return orientation if orientation in _TURNS else 1


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    """Turn whatever a decoder raises into an `InputError` that names the image."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise a dozen unrelated types on damaged files
        if isinstance(error, InputError):
            cause = str(error)
        elif isinstance(error, Image.DecompressionBombError):
            cause = f"it is over the limit of {MAX_IMAGE_PIXELS:,} pixels. Shrink it or cut it into tiles."
        elif isinstance(error, UnidentifiedImageError):
            cause = "it is empty, damaged or in an unsupported format. Save it again as JPEG or PNG."
        elif isinstance(error, OSError) and error.strerror:
            cause = f"{error.strerror}."
        else:
            cause = f"it is damaged or cut short ({error}). Copy or export it again."
        raise InputError(f"Cannot read the image {name}: {cause}") from error
