import contextlib
import io
import re
import struct
import subprocess
import sys
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from autoassign_jax import Dataset, draw_boxes
from autoassign_jax.data.images import ImageFile, decode_image, image_size, read_image
from autoassign_jax.errors import InputError
from tests.data.exports import write_heic

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 40, 3), dtype=np.uint8)


def encode(image, kind, orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, kind, **options)
    return buffer.getvalue()


def to_rgb(array):
    return Dataset.from_arrays([array], [[]], [[]], ["thing"])[0].image


@pytest.mark.parametrize("trailer", [b"", b"a motion photo's video"])
def test_a_jpeg_has_opencvs_pixels_whatever_its_path(tmp_path, trailer):
    data = encode(PIXELS, "JPEG")
    (path := tmp_path / "猫 é.JPG").write_bytes(data + trailer)
    expected = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]
    np.testing.assert_array_equal(read_image(path), expected)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_are_turned_upright_as_pillow_turns_them(kind, orientation):
    data = encode(PIXELS, kind, orientation)
    expected = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert image_size(data) == expected.shape[:2] == ((40, 24) if orientation > 4 else (24, 40))
    np.testing.assert_array_equal(decode_image(data, name="x"), expected)


@pytest.mark.parametrize(
    ("image", "kind", "expected"),
    [
        (Image.new("L", (8, 8), 77), "JPEG", (77, 77, 77)),
        (Image.new("1", (8, 8), 1), "PNG", (255, 255, 255)),
        (Image.new("RGB", (8, 8), (255, 0, 51)).convert("P"), "GIF", (255, 0, 51)),
        (Image.new("RGBA", (8, 8), (10, 20, 30, 255)), "PNG", (10, 20, 30)),
        (Image.new("RGBA", (8, 8), (0, 0, 255, 0)), "PNG", (255, 255, 255)),
        (Image.new("LA", (8, 8), (0, 51)), "PNG", (204, 204, 204)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        *((np.full((8, 8), 100 * 257, np.uint16), kind, (100, 100, 100)) for kind in ("PNG", "TIFF", "PPM")),
    ],
)
def test_every_colour_mode_becomes_rgb(image, kind, expected):
    pixels = decode_image(encode(image, kind), name="x")
    assert pixels.dtype == np.uint8 and pixels.shape == (8, 8, 3)
    assert (pixels == np.array([[expected]])).all()


def test_16_bit_colour_keeps_its_brightness():
    data = cv2.imencode(".png", PIXELS[..., ::-1].astype(np.uint16) * 257)[1].tobytes()
    np.testing.assert_array_equal(decode_image(data, name="x"), PIXELS)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "TIFF"])
@pytest.mark.parametrize("share", [0, 0.01, 0.6, 0.9])
def test_a_cut_off_image_is_refused_by_name(kind, share):
    data = encode(PIXELS, kind)
    with pytest.raises(InputError, match=r"cut\.img"):
        decode_image(data[: int(share * len(data))], name="cut.img")


def seen(folder, data):
    """The pixels that the package sees in an image file with this content."""
    (path := folder / "photo.jpg").write_bytes(data)
    return np.asarray(draw_boxes(path, np.zeros((0, 4)), np.zeros(0, int), ["thing"]))


JPEGS = [
    ("RGB", {}),
    ("RGB", {"progressive": True}),
    ("RGB", {"restart_marker_blocks": 1}),
    ("RGB", {"optimize": True, "subsampling": 0, "orientation": 6}),
    ("L", {}),
    ("CMYK", {}),
]


@pytest.mark.parametrize(("mode", "options"), JPEGS, ids=str)
@pytest.mark.parametrize("end", [b"", b"\xff"], ids=["none", "half"])
def test_a_jpeg_without_its_end_marker_is_read_in_silence(tmp_path, caplog, capfd, mode, options, end):
    for margin in range(0, 128, 16):  # the data of a plain margin may end in zeros
        image = Image.fromarray(np.pad(PIXELS, [(0, margin), (0, 0), (0, 0)]))
        data = encode(image.convert(mode), "JPEG", **options)
        np.testing.assert_array_equal(seen(tmp_path, data[:-2] + end), seen(tmp_path, data))
    assert not caplog.records and not capfd.readouterr().err
    with pytest.raises(OSError, match="truncated"):  # other users of Pillow are not affected
        Image.open(io.BytesIO(data[:-99])).load()


@pytest.mark.parametrize(("mode", "options"), JPEGS, ids=str)
def test_a_jpeg_that_lacks_pixels_is_refused_wherever_it_is_cut(mode, options):
    data = encode(Image.fromarray(PIXELS).convert(mode), "JPEG", **options)
    for length in range(data.index(b"\xff\xda") + 18, len(data) - 4):
        with pytest.raises(InputError, match="cut short"):
            decode_image(data[:length], name="x")


def test_zeros_in_place_of_a_jpegs_end_are_no_pixels(tmp_path):
    data = encode(PIXELS, "JPEG")
    np.testing.assert_array_equal(seen(tmp_path, data[:-2] + bytes(4096)), seen(tmp_path, data))
    with pytest.raises(InputError, match="ends before its last pixel"):
        seen(tmp_path, data[:-300] + bytes(4096))


def test_an_end_marker_does_not_hide_missing_pixels(tmp_path):
    with pytest.raises(InputError, match="ends before its last pixel"):
        seen(tmp_path, encode(PIXELS, "JPEG")[:-300] + b"\xff\xd9")
    assert (seen(tmp_path, encode(Image.new("RGB", (99, 99), "gray"), "JPEG", optimize=True)) == 128).all()


@pytest.mark.parametrize(("kind", "marker"), [("PNG", 12), ("GIF", 1)])
def test_other_formats_need_no_end_marker_either(tmp_path, kind, marker):
    data = encode(PIXELS, kind)
    np.testing.assert_array_equal(seen(tmp_path, data[:-marker]), seen(tmp_path, data))


def test_only_heic_photos_need_pillow_heif(tmp_path):
    write_heic(tmp_path / "a.heic", Image.fromarray(PIXELS))
    (tmp_path / "a.jpg").write_bytes(encode(PIXELS, "JPEG"))
    program = (
        "import sys; sys.modules['pillow_heif'] = None; from autoassign_jax import draw_boxes\n"
        "for name in ('a.jpg', 'a.heic'): draw_boxes(f'{sys.argv[1]}/{name}', [], [], ['thing']); print(name)"
    )
    done = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert done.stdout == "a.jpg\n"
    assert re.search(r"InputError: .*a\.heic: .*`pip install pillow-heif`", done.stderr)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [13_300, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = encode(PIXELS, "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(InputError, match="limit of 175,000,000"):
        decode_image(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:], name="x")


@pytest.mark.parametrize(
    "array",
    [np.zeros((8, 8, 3)), np.zeros((3, 8, 8), np.uint8), np.zeros((0, 8), np.uint8), np.full((8, 8), 300)],
)
def test_an_ambiguous_array_is_refused(array):
    with pytest.raises(InputError):
        to_rgb(array)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=150)
@given(
    st.sampled_from(["JPEG", "PNG", "WEBP", "GIF", "TIFF"]),
    st.integers(0, 400),
    st.binary(min_size=1, max_size=2),
)
def test_a_damaged_image_gives_pixels_or_an_input_error(kind, at, noise):
    data = encode(PIXELS, kind, orientation=6)
    with contextlib.suppress(InputError):
        assert decode_image(data[:at] + noise + data[at + len(noise) :], name="x").shape[2] == 3


def read(folder, data):
    """The pixels and the remarks of an image file with this content."""
    path = folder / "image"
    path.write_bytes(data)
    return ImageFile(str(path), *image_size(data)).read()


def with_band(band):
    return np.dstack([PIXELS, np.broadcast_to(band, PIXELS.shape[:2]).astype(np.uint8)])


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("band", [0, 40, np.arange(40) * 6, np.linspace(0, 255, 40)])
def test_a_band_of_depth_or_infrared_leaves_the_colours_alone(tmp_path, kind, band):
    pixels, remarks = read(tmp_path, encode(with_band(band), kind))
    np.testing.assert_array_equal(pixels, PIXELS)
    assert remarks == ["further band"]


def test_transparency_is_named_only_where_it_hides_something(tmp_path):
    image = with_band(255 * (np.arange(40) < 10))
    pixels, remarks = read(tmp_path, encode(image, "PNG"))
    assert (pixels[:, 10:] == 255).all() and remarks == ["detail under transparency"]
    image[:, 10:] = 0
    cut_out, remarks = read(tmp_path, encode(image, "PNG"))
    assert (cut_out == pixels).all() and (cut_out[:, :10] == PIXELS[:, :10]).all() and not remarks


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("ground", "warm"), [(29_000, 29_100), (0, 4095), (500, 16_000)])
@pytest.mark.parametrize("flaw", ["none", "hot pixel", "no data"])
def test_objects_stay_visible_in_a_narrow_16_bit_range(tmp_path, suffix, channels, ground, warm, flaw):
    counts = np.full((24, 40, channels), ground, np.uint16)
    counts[8:16, 8:16] = warm
    if flaw == "hot pixel":
        counts[20, 20] = 60_000
    if flaw == "no data":
        counts[:, 34:] = 0
    pixels, remarks = read(tmp_path, cv2.imencode(suffix, counts)[1].tobytes())
    assert pixels[12, 12].min() > 200 and pixels[2, 2].max() < 50 and remarks == ["narrow 16-bit range"]


def test_an_object_of_two_pixels_is_not_taken_for_noise(caplog):
    counts = np.full((24, 40), 29_000, np.uint16)
    counts[5, 5:7] += 50
    assert np.ptp(to_rgb(counts)) > 200 and "16-bit range" in caplog.text


@pytest.mark.parametrize(
    ("kind", "second", "remarks"),
    [
        ("TIFF", PIXELS, ["several pages"]),
        ("TIFF", PIXELS[::4, ::4], []),
        ("WEBP", ~PIXELS, ["several pages"]),
    ],
)
def test_further_pages_are_named_but_a_preview_is_not(tmp_path, kind, second, remarks):
    data = encode(PIXELS, kind, save_all=True, append_images=[Image.fromarray(second)], lossless=True)
    pixels, found = read(tmp_path, data)
    np.testing.assert_array_equal(pixels, PIXELS)
    assert found == remarks


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_a_heic_photo_is_turned_upright_once(tmp_path, orientation):
    image = Image.fromarray(np.kron(PIXELS[:2, :3], np.ones((32, 32, 1), np.uint8)))
    image.getexif()[0x0112] = orientation
    expected = np.array(ImageOps.exif_transpose(image))
    path = write_heic(tmp_path / "a.heic", image, quality=-1, chroma=444, exif=image.getexif().tobytes())
    assert image_size(path) == expected.shape[:2]
    np.testing.assert_allclose(read_image(path), expected, rtol=0, atol=3)
    with pytest.raises(InputError, match="cut"):
        decode_image(path.read_bytes()[:-50], name="cut.heic")


READ_UNDER_A_CAP = """
import resource, sys, psutil, cv2
from pathlib import Path
from autoassign_jax.data.images import read_image
from autoassign_jax.errors import InputError
cv2.setNumThreads(0)
used, (_, hard_limit) = psutil.Process().memory_info().vms, resource.getrlimit(resource.RLIMIT_AS)
for mebibytes in (200, 800):
    resource.setrlimit(resource.RLIMIT_AS, (used + mebibytes * 2**20, hard_limit))
    try:
        print(read_image(Path(sys.argv[1])).shape)
    except InputError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
@pytest.mark.parametrize(("kind", "trailer"), [("JPEG", b"a motion photo's video"), ("TIFF", b"")])
def test_108_megapixels_take_little_memory_and_give_no_warning(tmp_path, kind, trailer):
    options = {"orientation": 6} if kind == "JPEG" else {"compression": "packbits"}
    path = tmp_path / "photo"
    path.write_bytes(encode(Image.new("RGB", (12_000, 9000)), kind, **options) + trailer)
    done = subprocess.run([sys.executable, "-c", READ_UNDER_A_CAP, path], capture_output=True, text=True)
    refusal, shape = done.stdout.splitlines()
    assert "too little memory" in refusal and not done.stderr
    assert shape == ("(12000, 9000, 3)" if kind == "JPEG" else "(9000, 12000, 3)")


def test_the_annotated_size_decides_whether_exif_rotation_applies(tmp_path):
    (path := tmp_path / "turned.png").write_bytes(encode(PIXELS, "PNG", orientation=6))
    np.testing.assert_array_equal(ImageFile(str(path), 40, 24)(), np.rot90(PIXELS, -1))
    np.testing.assert_array_equal(ImageFile(str(path), 24, 40)(), PIXELS)
    assert ImageFile(str(path), 121, 72)().shape == (121, 72, 3)
    with pytest.raises(InputError, match=r"turned\.png: it is 24x40 but was annotated as 30x30"):
        ImageFile(str(path), 30, 30)()
