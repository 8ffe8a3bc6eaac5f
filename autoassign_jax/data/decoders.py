"""From the bytes of an image file to its stored pixels, by the library that suits its format."""

import contextlib
import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from autoassign_jax.data import tiff
from autoassign_jax.data.jpeg import jpeg_pixels
from autoassign_jax.data.pixels import (
    SEVERAL_PAGES,
    Pixels,
    narrow_range,
    pillow_pixels,
    require_within_limit,
    to_rgb_with_remarks,
)
from autoassign_jax.errors import InputError, require

SIGNATURE_BYTES = 16
"""The start of a file that tells its format."""

# Named, because some of Pillow's other plug-ins (EPS) run outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "JPEG2000", "PPM", "AVIF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
_DEEP_AS_STORED = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION | cv2.IMREAD_ANYDEPTH


def stored_header(source: bytes | Path) -> tuple[int, int, int]:
    """The stored height and width, and the EXIF orientation. No pixel is decoded."""
    require(isinstance(source, bytes) or source.is_file(), "there is no such file.")
    with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
        if _signature(file).startswith(tiff.SIGNATURES):
            return tiff.tiff_header(file)
        with _opened(file) as image:
            return image.height, image.width, _orientation(image)


def stored_pixels(data: bytes) -> tuple[Pixels, list[str]]:
    """The pixels before any EXIF rotation, and the remarks on what was changed or left out."""
    array, unused = tiff.tiff_pixels(data) if data.startswith(tiff.SIGNATURES) else _other_pixels(data)
    pixels, remarks = to_rgb_with_remarks(array)
    return pixels, list(dict.fromkeys(remarks + unused))


def is_heif(signature: bytes) -> bool:
    """Whether a file that starts so is a HEIC photo, whatever its name says."""
    return signature[8:12] in _HEIF_BRANDS


def _other_pixels(data: bytes) -> tuple[np.ndarray, list[str]]:
    with _opened(io.BytesIO(data)) as image:
        # The further pictures of a phone's photo are previews.
        if image.format in ("JPEG", "MPO"):
            return jpeg_pixels(data), []
        if image.format == "HEIF":
            return np.array(_pillow_heif().open_heif(io.BytesIO(data))), []
        remarks = [SEVERAL_PAGES] if getattr(image, "is_animated", False) else []
        if image.mode in ("RGB", "RGBA") and ";16" in str(getattr(image, "tile", "")):  # Pillow keeps 8 bits
            deep = cv2.imdecode(np.frombuffer(data, np.uint8), _DEEP_AS_STORED)
            if deep is not None and deep.shape == (image.height, image.width, 3) and narrow_range(deep):
                return deep, remarks
        return pillow_pixels(image), remarks


@contextlib.contextmanager
def _opened(file: IO[bytes]) -> Iterator[Image.Image]:
    """An image of which only the header has been read. Its pixels are freed after the block."""
    with contextlib.closing(_identify(file)) as image:
        require_within_limit(image.height, image.width)
        yield image


def _identify(file: IO[bytes]) -> Image.Image:
    """`Image.open`, without its warning of a decompression bomb, which a phone's photo can set off."""
    signature = _signature(file)
    Image.init()
    plugins = [Image.OPEN[name] for name in _FORMATS if name in Image.OPEN]
    for factory in (factory for factory, accepts in plugins if accepts and accepts(signature) is True):
        with contextlib.suppress(SyntaxError, IndexError, TypeError, struct.error):  # Pillow's "not mine"
            return factory(file, "")
        file.seek(0)
    if is_heif(signature):
        return _pillow_heif().HeifImageFile(file, "")
    raise UnidentifiedImageError


def _signature(file: IO[bytes]) -> bytes:
    signature = file.read(SIGNATURE_BYTES)
    file.seek(0)
    return signature


def _orientation(image: Image.Image) -> int:
    exif = Image.Exif()  # not getexif(), which decodes a whole PNG
    try:
        exif.load(image.info.get("exif", b""))
        return exif.get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):  # viewers ignore a damaged block too
        return 1


def _pillow_heif() -> Any:
    """Imported on first use, so that an installation can leave out the GPL codec in its wheels."""
    try:
        import pillow_heif
    except ImportError as error:
        raise InputError(
            f"it is a HEIC photo, and pillow-heif cannot be imported ({error}). Run "
            "`pip install pillow-heif`, or convert the photo to JPEG."
        ) from error
    return pillow_heif
