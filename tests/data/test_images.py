import contextlib
import io
import re
import struct
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from autoassign_jax import Dataset, InputError, draw_boxes, open_dataset
from autoassign_jax.data.images import decode_image
from tests.formats.exports import coco, write_coco, write_heic

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 40, 3), dtype=np.uint8)


def encode(image, kind, orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, kind, **options)
    return buffer.getvalue()


def sample_of(image):
    """Its size is the one in a file's header."""
    return Dataset.from_arrays([image], [[]], [[]], ["thing"])[0]


def seen(data, name="photo.jpg"):
    """The pixels that the package sees in an image file with this content."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        path.write_bytes(data)
        sample = sample_of(path)
        pixels = np.asarray(draw_boxes(path, [], [], ["thing"]))  # which goes by no header
        np.testing.assert_array_equal(sample.image, pixels, strict=True)
        return pixels


@pytest.mark.parametrize("trailer", [b"", b"a motion photo's video"])
def test_a_jpeg_has_opencvs_pixels_whatever_its_path(trailer):
    data = encode(PIXELS, "JPEG")
    expected = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]
    np.testing.assert_array_equal(seen(data + trailer, name="猫 é.JPG"), expected)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_are_turned_upright_as_pillow_turns_them(kind, orientation):
    data = encode(PIXELS, kind, orientation)
    expected = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert expected.shape[:2] == ((40, 24) if orientation > 4 else (24, 40))
    np.testing.assert_array_equal(seen(data), expected)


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
    pixels = seen(encode(image, kind))
    assert pixels.dtype == np.uint8 and pixels.shape == (8, 8, 3)
    assert (pixels == np.array([[expected]])).all()


def test_16_bit_colour_keeps_its_brightness():
    data = cv2.imencode(".png", PIXELS[..., ::-1].astype(np.uint16) * 257)[1].tobytes()
    np.testing.assert_array_equal(seen(data), PIXELS)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "TIFF"])
@pytest.mark.parametrize("share", [0, 0.01, 0.6, 0.9])
def test_a_cut_off_image_is_refused_by_name(kind, share):
    data = encode(PIXELS, kind)
    with pytest.raises(InputError, match=r"cut\.img"):
        seen(data[: int(share * len(data))], name="cut.img")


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
def test_a_jpeg_without_its_end_marker_is_read_in_silence(caplog, capfd, mode, options, end):
    for margin in range(0, 128, 16):  # the data of a plain margin may end in zeros
        image = Image.fromarray(np.pad(PIXELS, [(0, margin), (0, 0), (0, 0)]))
        data = encode(image.convert(mode), "JPEG", **options)
        np.testing.assert_array_equal(seen(data[:-2] + end), seen(data))
    assert not caplog.records and not capfd.readouterr().err
    with pytest.raises(OSError, match="truncated"):  # other users of Pillow are not affected
        Image.open(io.BytesIO(data[:-99])).load()


@pytest.mark.parametrize(("mode", "options"), JPEGS, ids=str)
def test_a_jpeg_that_lacks_pixels_is_refused_wherever_it_is_cut(mode, options):
    data = encode(Image.fromarray(PIXELS).convert(mode), "JPEG", **options)
    for length in range(data.index(b"\xff\xda") + 18, len(data) - 4):
        with pytest.raises(InputError, match="cut short"):
            decode_image(data[:length], name="x")  # thousands of files would be slow


def test_zeros_in_place_of_a_jpegs_end_are_no_pixels():
    data = encode(PIXELS, "JPEG")
    np.testing.assert_array_equal(seen(data[:-2] + bytes(4096)), seen(data))
    with pytest.raises(InputError, match="ends before its last pixel"):
        seen(data[:-300] + bytes(4096))


def test_an_end_marker_does_not_hide_missing_pixels():
    with pytest.raises(InputError, match="ends before its last pixel"):
        seen(encode(PIXELS, "JPEG")[:-300] + b"\xff\xd9")
    assert (seen(encode(Image.new("RGB", (99, 99), "gray"), "JPEG", optimize=True)) == 128).all()


@pytest.mark.parametrize(("kind", "marker"), [("PNG", 12), ("GIF", 1)])
def test_other_formats_need_no_end_marker_either(kind, marker):
    data = encode(PIXELS, kind)
    np.testing.assert_array_equal(seen(data[:-marker]), seen(data))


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


def png_that_claims(side):
    data = encode(PIXELS, "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [13_300, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(InputError, match="limit of 175,000,000"):
        seen(png_that_claims(side))


@pytest.mark.filterwarnings("error")
def test_an_image_within_the_limit_is_not_called_a_decompression_bomb(tmp_path):
    (tmp_path / "a.png").write_bytes(png_that_claims(13_000))
    assert sample_of(tmp_path / "a.png").width == 13_000


@pytest.mark.parametrize(
    "array",
    [np.zeros((8, 8, 3)), np.zeros((3, 8, 8), np.uint8), np.zeros((0, 8), np.uint8), np.full((8, 8), 300)],
)
def test_an_ambiguous_array_is_refused(array):
    with pytest.raises(InputError):
        sample_of(array)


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
        assert seen(data[:at] + noise + data[at + len(noise) :]).shape[2] == 3


@pytest.fixture
def read(caplog):
    """The pixels of an image file with this content, and what the warnings about it speak of."""
    phrases = {
        "band beyond its colours": "further band",
        "turns some of its detail white": "detail under transparency",
        "quarter of the 16-bit range": "narrow 16-bit range",
        "first page or frame": "several pages",
    }

    def read(data):
        caplog.clear()
        pixels = seen(data)
        return pixels, [phrases[re.search("|".join(phrases), message)[0]] for message in caplog.messages]

    return read


def with_band(band):
    return np.dstack([PIXELS, np.broadcast_to(band, PIXELS.shape[:2]).astype(np.uint8)])


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("band", [0, 40, np.arange(40) * 6, np.linspace(0, 255, 40)])
def test_a_band_of_depth_or_infrared_leaves_the_colours_alone(read, kind, band):
    pixels, remarks = read(encode(with_band(band), kind))
    np.testing.assert_array_equal(pixels, PIXELS)
    assert remarks == ["further band"]


def test_transparency_is_named_only_where_it_hides_something(read):
    image = with_band(255 * (np.arange(40) < 10))
    pixels, remarks = read(encode(image, "PNG"))
    assert (pixels[:, 10:] == 255).all() and remarks == ["detail under transparency"]
    image[:, 10:] = 0
    cut_out, remarks = read(encode(image, "PNG"))
    assert (cut_out == pixels).all() and (cut_out[:, :10] == PIXELS[:, :10]).all() and not remarks


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("ground", "warm"), [(29_000, 29_100), (0, 4095), (500, 16_000)])
@pytest.mark.parametrize("flaw", ["none", "hot pixel", "no data"])
def test_objects_stay_visible_in_a_narrow_16_bit_range(read, suffix, channels, ground, warm, flaw):
    counts = np.full((24, 40, channels), ground, np.uint16)
    counts[8:16, 8:16] = warm
    if flaw == "hot pixel":
        counts[20, 20] = 60_000
    if flaw == "no data":
        counts[:, 34:] = 0
    pixels, remarks = read(cv2.imencode(suffix, counts)[1].tobytes())
    assert pixels[12, 12].min() > 200 and pixels[2, 2].max() < 50 and remarks == ["narrow 16-bit range"]


def test_an_object_of_two_pixels_is_not_taken_for_noise(caplog):
    counts = np.full((24, 40), 29_000, np.uint16)
    counts[5, 5:7] += 50
    assert np.ptp(sample_of(counts).image) > 200 and "16-bit range" in caplog.text


@pytest.mark.parametrize(
    ("kind", "second", "remarks"),
    [
        ("TIFF", PIXELS, ["several pages"]),
        ("TIFF", PIXELS[::4, ::4], []),
        ("WEBP", ~PIXELS, ["several pages"]),
    ],
)
def test_further_pages_are_named_but_a_preview_is_not(read, kind, second, remarks):
    data = encode(PIXELS, kind, save_all=True, append_images=[Image.fromarray(second)], lossless=True)
    pixels, found = read(data)
    np.testing.assert_array_equal(pixels, PIXELS)
    assert found == remarks


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_a_heic_photo_is_turned_upright_once(tmp_path, orientation):
    image = Image.fromarray(np.kron(PIXELS[:2, :3], np.ones((32, 32, 1), np.uint8)))
    image.getexif()[0x0112] = orientation
    expected = np.array(ImageOps.exif_transpose(image))
    path = write_heic(tmp_path / "a.heic", image, quality=-1, chroma=444, exif=image.getexif().tobytes())
    np.testing.assert_allclose(seen(path.read_bytes()), expected, rtol=0, atol=3)
    with pytest.raises(InputError, match="cut"):
        seen(path.read_bytes()[:-50], name="cut.heic")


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


def test_a_pil_image_is_turned_upright_and_left_as_it_is():
    image = Image.open(io.BytesIO(encode(PIXELS, "PNG", orientation=6)))
    np.testing.assert_array_equal(sample_of(image).image, np.rot90(PIXELS, -1))
    np.testing.assert_array_equal(image, PIXELS)


def test_the_annotated_size_decides_whether_exif_rotation_applies(tmp_path):
    def annotated_as(height, width):
        document = coco(["turned.png"], bbox=[1, 1, 9, 9])
        document["images"][0] |= {"height": height, "width": width}
        return open_dataset(write_coco(tmp_path / "x.json", document))[0].image

    (tmp_path / "turned.png").write_bytes(encode(PIXELS, "PNG", orientation=6))
    np.testing.assert_array_equal(annotated_as(40, 24), np.rot90(PIXELS, -1))
    np.testing.assert_array_equal(annotated_as(24, 40), PIXELS)
    assert annotated_as(121, 72).shape == (121, 72, 3)
    with pytest.raises(InputError, match=r"turned\.png: it is 24x40 but was annotated as 30x30"):
        annotated_as(30, 30)
