"""A TIFF reads like the same pixels in a plain file, or is refused with the cause."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from autoassign_jax import Dataset, InputError, draw_boxes

RGB = np.random.default_rng(0).integers(0, 256, (40, 56, 3), dtype=np.uint8)
GREY = RGB[..., 0]
SMOOTH = np.asarray(Image.fromarray(RGB[:2, :3]).resize((56, 40), Image.Resampling.BILINEAR))


@pytest.fixture
def read(tmp_path):
    """The pixels that the package sees in a TIFF of these bytes, or of these bands and options."""

    def read(content, **options):
        path = tmp_path / "image.tif"
        path.write_bytes(content if isinstance(content, bytes) else tiff(content, **options))
        pixels = np.asarray(draw_boxes(path, np.zeros((0, 4)), np.zeros(0, int), ["thing"]))
        [sample] = Dataset.from_arrays([path], [[]], [[]], ["thing"])  # which goes by the header
        assert (sample.height, sample.width) == pixels.shape[:2]
        return pixels

    return read


def tiff(bands, *, photometric="minisblack", planarconfig="contig", **options):
    if bands.ndim == 3:
        options["planarconfig"] = planarconfig
        bands = np.moveaxis(bands, 2, 0) if planarconfig == "separate" else bands
    file = io.BytesIO()
    tifffile.imwrite(file, bands, photometric=photometric, **options)
    return file.getvalue()


def by_pillow(image, **options):
    file = io.BytesIO()
    image.save(file, "TIFF", **options)
    return file.getvalue()


def as_rgb(grey):
    return np.dstack([grey] * 3)


def over_the_range(pixels, dtype):
    info = np.iinfo(dtype)
    return (pixels.astype(int) * ((info.max - info.min) // 255) + info.min).astype(dtype)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"byteorder": ">", "rowsperstrip": 7},
        {"tile": (16, 32), "bigtiff": True},
        {"compression": "lzw", "predictor": True, "byteorder": ">"},
        {"compression": "zlib", "tile": (32, 16)},
        {"compression": "zstd"},
    ],
    ids=str,
)
def test_every_layout_and_depth_gives_the_same_pixels_and_no_warning(read, caplog, layout, dtype):
    np.testing.assert_array_equal(read(over_the_range(GREY, dtype), **layout), as_rgb(GREY))
    for photometric in ("rgb", "minisblack"):
        for planarconfig in ("contig", "separate"):
            found = read(
                over_the_range(RGB, dtype), photometric=photometric, planarconfig=planarconfig, **layout
            )
            np.testing.assert_array_equal(found, RGB, err_msg=f"{photometric}, {planarconfig}")
    assert not caplog.records


@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize(
    ("count", "photometric"),
    [(2, "minisblack"), (4, "minisblack"), (4, "rgb"), (5, "rgb"), (13, "minisblack")],
)
def test_further_bands_are_left_out_and_named(read, caplog, count, photometric, dtype, planarconfig):
    bands = over_the_range(np.dstack([RGB] + [255 * (GREY > 99)] * 10)[..., :count], dtype)
    extra = ["unspecified"] * (count - (3 if photometric == "rgb" else 1))
    found = read(bands, photometric=photometric, planarconfig=planarconfig, extrasamples=extra)
    np.testing.assert_array_equal(found, as_rgb(GREY) if count == 2 else RGB)
    assert "band beyond its colours" in caplog.text


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("kind", ["unassalpha", "assocalpha"])
@pytest.mark.parametrize(("colour", "photometric"), [(RGB, "rgb"), (GREY[..., None], "minisblack")])
def test_what_is_transparent_becomes_white(read, colour, photometric, kind, dtype):
    alpha = np.full((40, 56, 1), 255)
    alpha[:, :8], alpha[:, 8] = 0, 102
    shown = colour * alpha / 255
    bands = over_the_range(np.dstack([shown.round() if kind == "assocalpha" else colour, alpha]), dtype)
    found = read(bands, photometric=photometric, extrasamples=[kind], planarconfig="separate")
    np.testing.assert_allclose(found, np.broadcast_to(shown + 255 - alpha, RGB.shape), rtol=0, atol=1)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_white_is_zero_is_no_negative(read, dtype):
    np.testing.assert_array_equal(read(over_the_range(~GREY, dtype), photometric="miniswhite"), as_rgb(GREY))


@pytest.mark.parametrize("dtype", ["int16", "int32", "uint32"])
@pytest.mark.parametrize("scale", [16, 100])
def test_counts_read_alike_in_any_type_of_integer(read, dtype, scale):
    counts = RGB.astype(np.uint16) * scale
    np.testing.assert_array_equal(read(counts.astype(dtype)), read(counts))


def test_negative_counts_and_no_data_leave_the_contrast(read):
    counts = np.full((40, 56), -300, np.int16)
    counts[8:16, 8:16] = 200
    found = read(counts)
    assert found[12, 12, 0] > 200 and found[2, 2, 0] < 50
    counts += 1000
    counts[:, 50:] = -9999
    found = read(counts, extratags=[("GDAL_NODATA", "s", 0, "-9999")])
    assert found[12, 12, 0] > 200 and found[2, 2, 0] < 50


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_a_few_bits_reach_from_black_to_white(read, bits):
    levels = GREY >> (8 - bits)
    found = read(levels.astype(bool if bits == 1 else np.uint8), bitspersample=bits)
    np.testing.assert_array_equal(found, as_rgb(levels / (2**bits - 1) * 255).round())


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        *((mode, "tiff_lzw") for mode in ("1", "P", "PA", "CMYK", "YCbCr", "LAB")),
        *(("1", compression) for compression in ("group3", "group4")),
        *((mode, "jpeg") for mode in ("L", "RGB", "YCbCr", "CMYK")),
    ],
)
@pytest.mark.parametrize("orientation", [1, 6])
def test_other_colour_models_and_codecs_read_as_in_pillow(read, mode, compression, orientation):
    data = by_pillow(
        Image.fromarray(SMOOTH).convert(mode), compression=compression, tiffinfo={274: orientation}
    )
    np.testing.assert_array_equal(read(data), Image.open(io.BytesIO(data)).convert("RGB"))


def test_jpeg_compression_keeps_the_colours_of_planes_and_of_bands_tagged_grey(read):
    options = {"compression": "jpeg", "compressionargs": {"level": 100}}
    planes = io.BytesIO(tiff(SMOOTH, planarconfig="separate", **options))
    with tifffile.TiffFile(planes) as opened:
        opened.pages.first.tags["PhotometricInterpretation"].overwrite(tifffile.PHOTOMETRIC.RGB)
    np.testing.assert_allclose(read(planes.getvalue()), SMOOTH, rtol=0, atol=2)

    # As libtiff writes them: nothing in the JPEG data says that its bands are not YCbCr.
    strip = imagecodecs.jpeg8_encode(SMOOTH, level=100, colorspace="ycbcr", subsampling="444")
    strip = strip[:2] + strip[strip.index(b"\xff\xdb") :]
    file = io.BytesIO()
    layout = {"shape": SMOOTH.shape, "dtype": np.uint8, "planarconfig": "contig", "rowsperstrip": len(SMOOTH)}
    tifffile.imwrite(file, iter([strip]), photometric="minisblack", compression="jpeg", **layout)
    np.testing.assert_allclose(read(file.getvalue()), SMOOTH, rtol=0, atol=2)


def test_planar_16_bit_cmyk_has_its_colours(read):
    inks = over_the_range(np.dstack([~RGB, np.zeros_like(GREY)]), "uint16")
    np.testing.assert_array_equal(read(inks, photometric="separated", planarconfig="separate"), RGB)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_orientation_is_applied_once(read, orientation):
    def upright(pixels):
        image = Image.fromarray(pixels)
        image.getexif()[274] = orientation
        return ImageOps.exif_transpose(image)

    tag = [("Orientation", "H", 1, orientation)]
    found = read(over_the_range(RGB, "uint16"), planarconfig="separate", extratags=tag)
    np.testing.assert_array_equal(found, upright(RGB))
    ycbcr = np.dstack([GREY, np.full((40, 56, 2), 128, np.uint8)])
    found = read(ycbcr, photometric="ycbcr", subsampling=(1, 1), extratags=tag)
    np.testing.assert_array_equal(found, upright(as_rgb(GREY)))


def test_previews_and_masks_are_no_pages(read, caplog):
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        writer.write(RGB[::4, ::4], subfiletype=1)
        writer.write(RGB)
        writer.write(GREY > 0, subfiletype=4, photometric="mask")
    np.testing.assert_array_equal(read(file.getvalue()), RGB)
    assert not caplog.records


@pytest.mark.parametrize(
    ("bands", "options", "cause"),
    [
        (RGB / np.float32(255), {"planarconfig": "separate"}, "float32 pixels, whose range is ambiguous"),
        (GREY.astype(np.float16), {}, "float16 pixels"),
        (over_the_range(RGB, "uint32"), {}, "do not fit in 16 bits"),
        (over_the_range(GREY, "int32"), {}, "do not fit in 16 bits"),
        (GREY, {"photometric": "cfa"}, r"colour model \(CFA\)"),
    ],
)
def test_what_has_no_clear_colours_is_refused_with_the_cause(read, bands, options, cause):
    with pytest.raises(InputError, match=rf"image\.tif: .*{cause}"):
        read(bands, **options)


@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "jpeg"])
@pytest.mark.parametrize("layout", [{}, {"rowsperstrip": 16}, {"tile": (16, 16)}], ids=str)
def test_a_file_that_is_cut_short_is_refused(read, compression, layout):
    with pytest.raises(InputError, match="cut short"):
        read(tiff(RGB, photometric="rgb", compression=compression, **layout)[:-40])


def test_too_many_bands_are_refused_from_the_header(read):
    file = io.BytesIO(tiff(np.zeros((1, 1, 200), np.uint16), compression="zlib"))
    with tifffile.TiffFile(file) as opened:
        for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            opened.pages.first.tags[name].overwrite(10_000)
    with pytest.raises(InputError, match="200 bands are over the limit"):
        read(file.getvalue())
