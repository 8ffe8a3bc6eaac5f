"""TIFF files of any layout, depth and number of bands. Pillow misreads several of those without an error."""

import io
import math
from collections.abc import Iterator
from typing import IO

import imagecodecs
import numpy as np
from jaxtyping import Shaped, UInt, UInt8
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffFile, TiffPage

from autoassign_jax.data.limits import MAX_IMAGE_PIXELS, MEBIBYTE
from autoassign_jax.data.pixels import FURTHER_BAND, SEVERAL_PAGES, require_within_limit
from autoassign_jax.errors import require

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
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
        colour = _as_grey_or_rgb(_chosen(stored, colours), page)
        if alphas:
            return _with_alpha(colour, _unsigned(stored[..., alphas], page), page), remarks
        return colour, remarks


def _main_page(tiff: TiffFile) -> TiffPage:
    """The first page that is no preview."""
    require(tiff.pages, "it is damaged or cut short (it has no page). Copy or export it again.")
    page = next((page for page in _pages(tiff) if not page.is_reduced), tiff.pages.first)
    require(page.imagelength and page.imagewidth, "it is damaged (it has no size). Copy or export it again.")
    require_within_limit(page.imagelength, page.imagewidth)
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


def _converted_by_libtiff(data: bytes, page: TiffPage) -> UInt8[np.ndarray, "height width 3"]:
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


def _chosen(
    stored: Shaped[np.ndarray, "height width bands"], bands: list[int]
) -> Shaped[np.ndarray, "height width chosen"]:
    """Without a copy where all are chosen, since the image may be huge."""
    return stored if len(bands) == stored.shape[2] else stored[..., bands]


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
