"""Image files as people have them, decoded upright and at the size that their boxes were drawn on."""

import contextlib
import dataclasses
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from jaxtyping import UInt8
from PIL import Image, UnidentifiedImageError

from autoassign_jax.data.decoders import stored_header, stored_pixels
from autoassign_jax.data.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MEBIBYTE
from autoassign_jax.data.pixels import PIXEL_REMARKS
from autoassign_jax.data.pixels import to_rgb as to_rgb
from autoassign_jax.errors import InputError, require

logger = logging.getLogger(__name__)

HEIF_SUFFIXES = (".heic", ".heif", ".hif")
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".gif"}
    | {".jp2", ".ppm", ".pgm", *HEIF_SUFFIXES}
)
"""Lower case: compare with `path.suffix.lower()`."""

_UNROTATED, _RESIZED = "EXIF rotation ignored", "image of another size"
REMARKS = PIXEL_REMARKS | {
    _UNROTATED: "The annotated size is that of the image before its EXIF rotation, so it is used unrotated. "
    "Look at its boxes with `autoassign check-data`.",
    _RESIZED: "It has the annotated ratio but not the annotated size, and is scaled to fit its boxes.",
}
"""What a user should know of an image that can be read, by the kind of problem."""

_NO_MEMORY = re.compile("out of memory|memory allocation error|bad_alloc", re.IGNORECASE)
"""How Pillow's decoders, libheif and OpenCV word it."""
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


class ImageMemoryError(InputError):
    """An image is sound, but too large for the memory that is free."""


@dataclasses.dataclass(frozen=True, slots=True)
class Header:
    """What an image file says of itself before any pixel is decoded."""

    stored_size: tuple[int, int]
    orientation: int

    @property
    def size(self) -> tuple[int, int]:
        """Height and width when upright."""
        return self.stored_size[::-1] if _TURNS[self.orientation][0] else self.stored_size


@dataclasses.dataclass(frozen=True, slots=True)
class ImageFile:
    """A sample's `read_image`: it returns exactly `height` x `width` pixels, or raises `InputError`."""

    path: str
    height: int
    width: int
    fault: str = ""
    """Why the file cannot be used, where that was clear when the data set was opened."""

    def __call__(self) -> UInt8[np.ndarray, "height width 3"]:
        return self.read()[0]

    def read(self) -> tuple[UInt8[np.ndarray, "height width 3"], list[str]]:
        """The pixels, and the keys of the `REMARKS` that apply."""
        if self.fault:
            raise InputError(f"Cannot read the image {self.path}: {self.fault}")
        data = read_image_bytes(Path(self.path))
        misfit = self._misfit(read_header(data, name=self.path))
        with _naming(self.path):
            pixels, remarks = _decode(data, upright=misfit != _UNROTATED)
            if pixels.shape[:2] != (self.height, self.width):
                interpolation = cv2.INTER_AREA if pixels.shape[1] > self.width else cv2.INTER_LINEAR
                pixels = cv2.resize(pixels, (self.width, self.height), interpolation=interpolation)
        return pixels, [*remarks, misfit] if misfit else remarks

    def _misfit(self, header: Header) -> str | None:
        """How the view that the boxes were drawn on differs from the upright image, going by its size."""
        height, width = header.size
        if (height, width) == (self.height, self.width):
            return None
        if header.stored_size == (self.height, self.width):
            return _UNROTATED
        # The same ratio, up to a rounding of one pixel in the smaller of the two sizes.
        if abs(height * self.width - width * self.height) <= max(height, width, self.height, self.width):
            return _RESIZED
        raise InputError(
            f"Cannot read the image {self.path}: it is {width}x{height} but was annotated as "
            f"{self.width}x{self.height}, so its boxes would not fit. Restore the image that was labelled, "
            "or correct the annotation."
        )


def read_image(path: Path) -> UInt8[np.ndarray, "height width 3"]:
    """The RGB pixels of a file, turned upright by its EXIF orientation. What is left out is logged."""
    data = read_image_bytes(path)
    with _naming(str(path)):
        pixels, remarks = _decode(data, upright=True)
    for remark in remarks:
        logger.warning("%r: %s", str(path), REMARKS[remark])
    return pixels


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
    with _naming(name):
        return _decode(data, upright=upright)[0]


def _decode(data: bytes, *, upright: bool) -> tuple[UInt8[np.ndarray, "height width 3"], list[str]]:
    swap, rows, columns = _TURNS[_header(data).orientation if upright else 1]
    pixels, remarks = stored_pixels(data)
    turned = (pixels.swapaxes(0, 1) if swap else pixels)[::rows, ::columns]
    return np.ascontiguousarray(turned), remarks


def read_header(source: bytes | Path, *, name: str = "data") -> Header:
    """The stored size and EXIF orientation of an image, without decoding it."""
    with _naming(str(source) if isinstance(source, Path) else name):
        return _header(source)


def image_size(source: bytes | Path) -> tuple[int, int]:
    """The upright height and width of an image, from its header."""
    return read_header(source).size


def _header(source: bytes | Path) -> Header:
    height, width, orientation = stored_header(source)
    return Header((height, width), int(orientation) if orientation in _TURNS else 1)


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    """Turn whatever a decoder raises into an `InputError` that names the image."""
    try:
        yield
    except Exception as error:  # Pillow's decoders raise a dozen unrelated types on damaged files
        if _is_out_of_memory(error):
            raise ImageMemoryError(
                f"Cannot read the image {name}: there is too little memory to decode it. "
                "Shrink it, cut it into tiles, or free some memory."
            ) from error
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


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, cv2.error) and error.code == cv2.Error.StsNoMem:
        return True
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))


def cause_of(error: InputError, path: str) -> str:
    """An image's error message without the opening that names the file."""
    return str(error).removeprefix(f"Cannot read the image {path}: ")
