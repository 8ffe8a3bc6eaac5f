"""The formats that need more than Pillow: JPEG, HEIC and TIFF.

libjpeg fills a JPEG up with grey where its data ends too early. Here, one that lacks only its end marker is
read, and one that lacks pixels is refused.

Pillow misreads several layouts of TIFF without an error. Here, one may be planar or interleaved, tiled or in
strips, compressed, and of either byte order. Signed and 32-bit integers are read if their values fit in 16
bits, and GDAL's no-data value is then read as zero.
"""

import contextlib
import io
import math
import re
from collections.abc import Iterator
from typing import IO, Any

import cv2
import imagecodecs
import numpy as np
from jaxtyping import Shaped, UInt, UInt8
from PIL import Image, JpegImagePlugin
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffFile, TiffPage

from autoassign_jax.data.pixels import FURTHER_BAND, SEVERAL_PAGES, Pixels, pillow_pixels
from autoassign_jax.data.problems import MAX_IMAGE_PIXELS, MEBIBYTE
from autoassign_jax.errors import InputError, require

SIGNATURE_BYTES = 16
"""The start of a file that tells its format."""
AS_STORED = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION

# JPEG

JPEG_SIGNATURE = b"\xff\xd8\xff"
_END = b"\xff\xd9"
_RESTARTS = [bytes([0xFF, marker]) for marker in range(0xD0, 0xD8)]
_SCAN_HEADER = re.compile(rb"\xff\xda\x00.(\x01.{2}|\x02.{4}|\x03.{6}|\x04.{8})(.{3})", re.DOTALL)
"""The number of components and two bytes for each, then the first and last coefficient and their bits."""
_COEFFICIENTS = 64
_FILLER_BYTES = 1024
"""More than the blocks of one coding unit take, some of which may lie outside the picture."""
_MISSING_GREY = 128


def jpeg_pixels(data: bytes) -> Pixels:
    """The stored pixels. The end marker may be missing, or be followed by a video, but no pixel may be."""
    if not data.endswith(_END):
        data = data.removesuffix(_END[:1])
        _require_whole_jpeg(data)
        return _decode_jpeg(data + _END)
    pixels = _decode_jpeg(data)
    if (pixels[-1, -1] == _MISSING_GREY).all():  # a tool may have put the marker on a file that was cut
        _require_whole_jpeg(data.removesuffix(_END))
    return pixels


def _decode_jpeg(data: bytes) -> Pixels:
    """By OpenCV where it can, since Pillow would hold a second copy of a photo."""
    with _opened_jpeg(data) as image:
        if image.mode != "CMYK":
            pixels = cv2.imdecode(np.frombuffer(data, np.uint8), AS_STORED)
            if pixels is not None:
                return pixels
        return pillow_pixels(image)


def _require_whole_jpeg(data: bytes) -> None:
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
    with _opened_jpeg(data) as image:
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
    with _opened_jpeg(data + tail) as image:
        return image.histogram()


def _opened_jpeg(data: bytes) -> contextlib.AbstractContextManager[JpegImagePlugin.JpegImageFile]:
    return contextlib.closing(JpegImagePlugin.JpegImageFile(io.BytesIO(data)))


# HEIC

_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")


def is_heif(signature: bytes) -> bool:
    """Whether a file that starts so is a HEIC photo, whatever its name says."""
    return signature[8:12] in _HEIF_BRANDS


def heif_image(file: IO[bytes]) -> Image.Image:
    """Only its header is read. To register the plug-in would change Pillow for the whole process."""
    return _pillow_heif().HeifImageFile(file, "")


def heif_pixels(data: bytes) -> UInt8[np.ndarray, "height width ..."]:
    """Turned upright already, and without the copy that Pillow would make."""
    return np.array(_pillow_heif().open_heif(io.BytesIO(data)))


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


# TIFF

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
"""Either byte order, of classic TIFF and of BigTIFF."""

Bands = UInt[np.ndarray, "height width bands"]

_MAX_DECODED_BYTES = 8 * MAX_IMAGE_PIXELS
"""The largest image in four bands of 16 bits."""
_INKS = 4
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_FOR_LIBTIFF = (PHOTOMETRIC.YCBCR, PHOTOMETRIC.LOGL, PHOTOMETRIC.LOGLUV)
_COLOUR_MODELS = (
    *(PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB),
    *(PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED, PHOTOMETRIC.CIELAB, *_FOR_LIBTIFF),
)
_LIBTIFF_FLIPS = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}
"""By orientation, the axes that libtiff reverses when it converts to RGB. It never swaps them."""
_CONVERT = "Scale its values to 0..255, and save it as 8-bit grey or RGB."


def tiff_header(file: IO[bytes]) -> tuple[int, int, int]:
    """The stored height and width, and the orientation, which is numbered as in EXIF."""
    with TiffFile(file) as tiff:
        page = _main_page(tiff)
        return page.imagelength, page.imagewidth, _orientation(page)


def tiff_pixels(data: bytes) -> tuple[Bands, list[str]]:
    """Grey or RGB of 8 or 16 bits and any alpha, as stored, and the remarks on what was left out."""
    with TiffFile(io.BytesIO(data)) as tiff:
        page = _main_page(tiff)
        _require_readable(page, len(data))
        remarks = [SEVERAL_PAGES] if _has_more_pages(tiff, page) else []
        if _needs_libtiff(page):
            return _converted_by_libtiff(data, page), remarks
        colours, alphas = _used_bands(page)
        if len(colours) + len(alphas) < page.samplesperpixel:
            remarks.append(FURTHER_BAND)
        stored = _stored_bands(page)
        is_all_colour = len(colours) == stored.shape[2]  # which spares a huge image a copy
        colour = _as_grey_or_rgb(stored if is_all_colour else stored[..., colours], page)
        if alphas:
            return _with_alpha(colour, _unsigned(stored[..., alphas], page), page), remarks
        return colour, remarks


def _main_page(tiff: TiffFile) -> TiffPage:
    """The first page that is no preview."""
    require(tiff.pages, "it is damaged or cut short (it has no page). Copy or export it again.")
    page = next((page for page in _pages(tiff) if not page.is_reduced), tiff.pages.first)
    require(page.imagelength and page.imagewidth, "it is damaged (it has no size). Copy or export it again.")
    return page


def _pages(tiff: TiffFile) -> Iterator[TiffPage]:
    return (page.aspage() for page in tiff.pages)


def _orientation(page: TiffPage) -> int:
    return page.tags.valueof("Orientation", 1)


def _has_more_pages(tiff: TiffFile, main: TiffPage) -> bool:
    """Previews, masks and the smaller levels of a pyramid do not count."""
    others = (page for page in _pages(tiff) if page.offset != main.offset)
    area = main.imagelength * main.imagewidth
    return main.imagedepth > 1 or any(x.imagelength * x.imagewidth >= area and not x.is_mask for x in others)


def _require_readable(page: TiffPage, file_bytes: int) -> None:
    model = getattr(page.photometric, "name", page.photometric)
    require(page.photometric in _COLOUR_MODELS, f"its colour model ({model}) is not supported. {_CONVERT}")
    require(page.dtype is not None, f"its bit depth ({page.bitspersample}) is not supported. {_CONVERT}")
    require(
        np.dtype(page.dtype).kind in "bui",
        f"it has {page.dtype} pixels, whose range is ambiguous (0 to 1, 0 to 255, or another). {_CONVERT}",
    )
    require(
        page.nbytes <= _MAX_DECODED_BYTES,
        f"its {page.samplesperpixel} bands are over the limit of {_MAX_DECODED_BYTES // MEBIBYTE:,} MiB when "
        "decoded. Save the three that show the objects best, or cut it into tiles.",
    )
    if not page.is_contiguous or _needs_libtiff(page):  # their decoders fill in what is missing
        ends = [start + count for start, count in zip(page.dataoffsets, page.databytecounts, strict=False)]
        is_whole = len(ends) >= math.prod(page.chunked) and max(ends) <= file_bytes
        require(is_whole, "it is damaged or cut short (it lacks pixels). Copy or export it again.")


def _needs_libtiff(page: TiffPage) -> bool:
    """tifffile converts no colours, except through the JPEG decoder."""
    is_plain_jpeg = page.compression == COMPRESSION.JPEG and page.planarconfig == PLANARCONFIG.CONTIG
    if is_plain_jpeg and page.photometric == PHOTOMETRIC.YCBCR:
        return False
    return page.photometric in _FOR_LIBTIFF or page.compression == COMPRESSION.OJPEG


def _converted_by_libtiff(data: bytes, page: TiffPage) -> Pixels:
    rgba = imagecodecs.tiff_decode(data, index=page.index, asrgb=True)
    return np.flip(rgba[..., :3], _LIBTIFF_FLIPS.get(_orientation(page), ()))


def _used_bands(page: TiffPage) -> tuple[list[int], list[int]]:
    """The bands of the colours, and that of the alpha if there is one.

    Three bands are RGB even if they are tagged as grey, which is what GDAL writes for more than 8 bits.
    """
    first_extra = page.samplesperpixel - len(page.extrasamples)
    alphas = [band for band, kind in enumerate(page.extrasamples, first_extra) if kind in _ALPHAS]
    others = [band for band in range(page.samplesperpixel) if band not in alphas]
    if page.photometric == PHOTOMETRIC.SEPARATED:
        require(first_extra == _INKS, f"it has {first_extra} inks, and not the four of CMYK. {_CONVERT}")
        return others[:_INKS], alphas[:1]
    is_rgb = len(others) >= 3 and page.photometric != PHOTOMETRIC.PALETTE
    return others[: 3 if is_rgb else 1], alphas[:1]


def _stored_bands(page: TiffPage) -> Shaped[np.ndarray, "height width bands"]:
    if page.compression == COMPRESSION.JPEG and page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB):
        # tifffile sets up the JPEG decoder by these, which must say what one strip or tile holds.
        if page.planarconfig == PLANARCONFIG.SEPARATE:
            page.photometric = PHOTOMETRIC.MINISBLACK
        elif page.samplesperpixel == 3:
            page.photometric, page.extrasamples = PHOTOMETRIC.RGB, ()
    # Planes, depth, height, width and interleaved bands. The callers bring their own threads.
    first_slice = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    return np.moveaxis(first_slice, 0, -1).reshape(page.imagelength, page.imagewidth, -1)


def _as_grey_or_rgb(colour: Shaped[np.ndarray, "height width bands"], page: TiffPage) -> Bands:
    if page.photometric == PHOTOMETRIC.PALETTE:
        palette = np.asarray(page.colormap).T
        palette = palette >> 8 if palette.max() > 255 else palette  # some writers store 8 bits, and not 16
        return palette.astype(np.uint8)[colour[..., 0].astype(np.uint16)]
    colour = _unsigned(colour, page)
    if page.photometric == PHOTOMETRIC.SEPARATED:
        paper = ~colour
        return (paper[..., :3] * (paper[..., 3:] / np.float32(_white(colour)))).round().astype(colour.dtype)
    if page.photometric == PHOTOMETRIC.CIELAB and colour.shape[2] == 3:
        lab = (colour >> (8 * colour.itemsize - 8)).astype(np.uint8)
        return np.array(Image.frombytes("LAB", lab.shape[1::-1], lab.tobytes()).convert("RGB"))
    is_negative = page.tags.valueof("PhotometricInterpretation") == PHOTOMETRIC.MINISWHITE
    return ~colour if is_negative else colour


def _unsigned(bands: Shaped[np.ndarray, "height width bands"], page: TiffPage) -> Bands:
    """Values of 8 or 16 bits. Those that are not negative stay as they are in an unsigned file."""
    if page.bitspersample in range(1, 8):
        return bands.astype(np.uint8) * np.uint8(255 // (2**page.bitspersample - 1))
    if bands.dtype in (np.uint8, np.uint16):
        return bands
    if page.nodata:  # often -9999, far from the values that matter
        bands[bands == page.nodata] = 0
    low, high, lowest = int(bands.min()), int(bands.max()), np.iinfo(bands.dtype).min
    black = lowest if low < lowest / 2 else min(low, 0)
    require(high - black < 2**16, f"its values, from {low:,} to {high:,}, do not fit in 16 bits. {_CONVERT}")
    is_8_bit = bands.itemsize == 1 or (low >= 0 and high <= 255)
    return (bands.astype(np.int32) - black).astype(np.uint8 if is_8_bit else np.uint16)


def _with_alpha(colour: Bands, alpha: UInt[np.ndarray, "height width 1"], page: TiffPage) -> Bands:
    opacity = alpha / np.float32(_white(alpha))
    if EXTRASAMPLE.ASSOCALPHA in page.extrasamples:  # the colours were multiplied by it
        plain = colour / np.where(opacity > 0, opacity, 1)
        colour = plain.round().clip(max=_white(colour)).astype(colour.dtype)
    return np.dstack([colour, (opacity * _white(colour)).round().astype(colour.dtype)])


def _white(bands: Bands) -> int:
    return np.iinfo(bands.dtype).max
