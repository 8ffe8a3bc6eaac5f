"""Images as people have them, decoded upright and at the size that their boxes were drawn on.

Some labelling tools show a photo upright and others show it as it is stored, so the annotated size decides
whether its EXIF rotation applies. The size cannot reveal a half turn, a mirroring or a quarter turn of a
square image, so those are always applied. So is the rotation of a HEIC photo, which its decoder makes.
"""

import contextlib
import dataclasses
import io
import logging
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from autoassign_jax.data.decoders import (
    AS_STORED,
    JPEG_SIGNATURE,
    SIGNATURE_BYTES,
    TIFF_SIGNATURES,
    heif_image,
    heif_pixels,
    is_heif,
    jpeg_pixels,
    tiff_header,
    tiff_pixels,
)
from autoassign_jax.data.pixels import (
    PIXEL_REMARKS,
    SEVERAL_PAGES,
    Pixels,
    narrow_range,
    pillow_pixels,
    require_within_limit,
    to_rgb,
)
from autoassign_jax.data.problems import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MEBIBYTE
from autoassign_jax.errors import InputError, require

logger = logging.getLogger(__name__)

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray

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

_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "JPEG2000", "PPM", "AVIF")
"""Named, because some of Pillow's other plug-ins (EPS) run outside programs."""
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

    def __call__(self) -> Pixels:
        return self.read()[0]

    def read(self) -> tuple[Pixels, list[str]]:
        """The pixels, and the keys of the `REMARKS` that apply."""
        with _naming(self.path):
            require(not self.fault, self.fault)
            data = _content(Path(self.path))
            header = _header(io.BytesIO(data))
            misfit = self._misfit(header)
            pixels, remarks = _decode(data, 1 if misfit == _UNROTATED else header.orientation)
            if pixels.shape[:2] != (self.height, self.width):
                interpolation = cv2.INTER_AREA if pixels.shape[1] > self.width else cv2.INTER_LINEAR
                pixels = cv2.resize(pixels, (self.width, self.height), interpolation=interpolation)
        return pixels, [*remarks, misfit] if misfit else remarks

    def _misfit(self, header: Header) -> str | None:
        """How the image that the boxes were drawn on differs from the upright one, going by its size."""
        height, width = header.size
        if (height, width) == (self.height, self.width):
            return None
        if header.stored_size == (self.height, self.width):
            return _UNROTATED
        # The same ratio, up to a rounding of one pixel in the smaller of the two sizes.
        if abs(height * self.width - width * self.height) <= max(height, width, self.height, self.width):
            return _RESIZED
        raise InputError(
            f"it is {width}x{height} but was annotated as {self.width}x{self.height}, so its boxes would not "
            "fit. Restore the image that was labelled, or correct the annotation."
        )


def as_rgb(image: Any) -> Pixels:
    """The upright 8-bit RGB pixels of a file, a PIL image or an array. What is left out is logged."""
    if isinstance(image, str | os.PathLike):
        path = Path(image).expanduser()
        require(not path.is_dir(), f"{path} is a folder. Give a list of its image files.")
        return read_image(path)
    if isinstance(image, Image.Image):
        try:
            image = pillow_pixels(ImageOps.exif_transpose(image))
        except OSError as error:  # Pillow decodes only now
            raise InputError(f"Cannot read the PIL image: {error}. Is its file open and whole?") from error
    require(
        hasattr(image, "__array__"),
        f"An image must be a path, a PIL image or an RGB array, not {type(image).__name__}.",
    )
    pixels, remarks = to_rgb(np.asarray(image))
    for remark in remarks:
        logger.warning("An image of %dx%d pixels: %s", pixels.shape[1], pixels.shape[0], REMARKS[remark])
    return pixels


def read_image(path: Path) -> Pixels:
    """The RGB pixels of a file, turned upright by its EXIF orientation. What is left out is logged."""
    with _naming(str(path)):
        data = _content(path)
        pixels, remarks = _decode(data, _header(io.BytesIO(data)).orientation)
    for remark in remarks:
        logger.warning("%r: %s", str(path), REMARKS[remark])
    return pixels


def decode_image(data: bytes, *, name: str, upright: bool = True) -> Pixels:
    """The RGB pixels of an encoded image. `name` is for messages."""
    with _naming(name):
        header = _header(io.BytesIO(data))
        return _decode(data, header.orientation if upright else 1)[0]


def read_header(source: bytes | Path, *, name: str = "data") -> Header:
    """The stored size and EXIF orientation of an image, without decoding it."""
    if isinstance(source, bytes):
        with _naming(name):
            return _header(io.BytesIO(source))
    with _naming(str(source)):
        require(source.is_file(), "there is no such file.")
        with source.open("rb") as file:
            return _header(file)


def image_size(source: bytes | Path) -> tuple[int, int]:
    """The upright height and width of an image, from its header."""
    return read_header(source).size


def _content(path: Path) -> bytes:
    require(path.is_file(), "there is no such file.")
    require(
        path.stat().st_size <= MAX_IMAGE_BYTES,
        f"it is over the limit of {MAX_IMAGE_BYTES // MEBIBYTE} MiB. Shrink it or cut it into tiles.",
    )
    return path.read_bytes()


def _header(file: IO[bytes]) -> Header:
    """This also refuses an image of too many pixels, so it comes before any decoding."""
    if _signature(file).startswith(TIFF_SIGNATURES):
        height, width, orientation = tiff_header(file)
    else:
        with contextlib.closing(_open(file)) as image:
            height, width, orientation = image.height, image.width, _orientation(image)
    require_within_limit(height, width)
    return Header((height, width), int(orientation) if orientation in _TURNS else 1)


def _orientation(image: Image.Image) -> int:
    exif = Image.Exif()  # not getexif(), which decodes a whole PNG
    try:
        exif.load(image.info.get("exif", b""))
        return exif.get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):  # viewers ignore a damaged block too
        return 1


def _decode(data: bytes, orientation: int) -> tuple[Pixels, list[str]]:
    """The decoders give arrays, of up to 16 bits, so the turn is NumPy's and not Pillow's."""
    pixels, remarks = _stored_pixels(data)
    swaps, rows, columns = _TURNS[orientation]
    if swaps:
        pixels = pixels.swapaxes(0, 1)
    return np.ascontiguousarray(pixels[::rows, ::columns]), remarks


def _stored_pixels(data: bytes) -> tuple[Pixels, list[str]]:
    if data.startswith(JPEG_SIGNATURE):  # the further pictures of a phone's photo are previews
        return jpeg_pixels(data), []
    array, left_out = tiff_pixels(data) if data.startswith(TIFF_SIGNATURES) else _other_pixels(data)
    pixels, changed = to_rgb(array)
    return pixels, list(dict.fromkeys(changed + left_out))


def _other_pixels(data: bytes) -> tuple[np.ndarray, list[str]]:
    with contextlib.closing(_open(io.BytesIO(data))) as image:
        if image.format == "HEIF":
            return heif_pixels(data), []
        remarks = [SEVERAL_PAGES] if getattr(image, "is_animated", False) else []
        if image.mode in ("RGB", "RGBA") and ";16" in str(getattr(image, "tile", "")):  # Pillow keeps 8 bits
            deep = cv2.imdecode(np.frombuffer(data, np.uint8), AS_STORED | cv2.IMREAD_ANYDEPTH)
            if deep is not None and deep.shape == (image.height, image.width, 3) and narrow_range(deep):
                return deep, remarks
        return pillow_pixels(image), remarks


def _open(file: IO[bytes]) -> Image.Image:
    """`Image.open` warns of a decompression bomb at 90 megapixels, and only a global setting stops that."""
    signature = _signature(file)
    Image.init()
    plugins = [Image.OPEN[name] for name in _PILLOW_FORMATS if name in Image.OPEN]
    for factory, accepts in plugins:
        if accepts and accepts(signature) is True:
            with contextlib.suppress(SyntaxError, IndexError, TypeError, struct.error):  # Pillow's "not mine"
                return factory(file, "")
            file.seek(0)
    if is_heif(signature):
        return heif_image(file)
    raise UnidentifiedImageError


def _signature(file: IO[bytes]) -> bytes:
    signature = file.read(SIGNATURE_BYTES)
    file.seek(0)
    return signature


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
    if isinstance(error, InputError):
        return False
    if isinstance(error, cv2.error) and error.code == cv2.Error.StsNoMem:
        return True
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))


def cause_of(error: InputError, path: str) -> str:
    """An image's error message without the opening that names the file."""
    return str(error).removeprefix(f"Cannot read the image {path}: ")
