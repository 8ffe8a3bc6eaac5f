"""Videos as people have them, through `autoassign predict`. Pre-labels show what the network saw."""

import itertools
import re
import socket
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc
from PIL import Image

from autoassign_jax import InputError, open_dataset
from autoassign_jax.cli.predict import main
from tests.cli.predicting import BOX, photo, rows, use_finder
from tests.inference.finder import make_detector, moving_rectangle, paint
from tests.inference.videos import LOSSLESS, add_silence, decode, encode, spoil

DRAWN = "predictions/clip.detections.mp4"
MJPEG = {"codec": "mjpeg", "pix_fmt": "yuvj420p"}
BRIGHT_RED = paint(96, 128, BOX)


@pytest.fixture(autouse=True)
def _finder_in_an_empty_folder(monkeypatch, tmp_path):
    use_finder(monkeypatch, tmp_path)


def predict(*arguments):
    return main(["model", *map(str, arguments)])


def column(key):
    """Its value for the best detection of each image or frame."""
    return [next(group)[key] for _, group in itertools.groupby(rows(), lambda row: row["image_id"])]


def frames_seen():
    return [sample.image for sample in open_dataset("predictions/labels")]


def stream_of(path):
    with av.open(path) as container:
        stream = container.streams.video[0]
        seconds = float(stream.duration * stream.time_base)
        return stream.codec_context.name, stream.pix_fmt, stream.sample_aspect_ratio, seconds


def test_the_labelled_video_is_h264_that_a_browser_plays_while_it_loads(caplog):
    encode("clip.mkv", [paint(95, 127, BOX)] * 3, **LOSSLESS)
    assert predict("clip.mkv") == 0 and not caplog.text
    assert stream_of(DRAWN) == ("h264", "yuv420p", 1, pytest.approx(0.3))
    data = Path(DRAWN).read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")
    assert [frame.shape for frame in decode(DRAWN)[1]] == [(96, 128, 3)] * 3


@pytest.mark.parametrize(("name", "start"), [("clip.mkv", 0), ("clip.mp4", 0), ("clip.ts", 5000)])
def test_each_frame_keeps_its_time_at_a_variable_rate(name, start, caplog):
    times = [0, 40, 300, 320, 2000, 2100]
    encode(name, moving_rectangle(6), times=[start + time for time in times])
    assert predict(name) == 0 and not caplog.text
    assert column("time") == decode(DRAWN)[0] == [time / 1000 for time in times]


def test_a_pause_longer_than_mp4_can_hold_loses_no_frame():
    encode("clip.mkv", moving_rectangle(3), times=[0, 40_000_000, 40_000_100], options={"bf": "0"})
    assert predict("clip.mkv") == 0 and column("time") == [0, 40_000, 40_000.1]
    assert np.diff(decode(DRAWN)[0])[1] == pytest.approx(0.1)


def test_the_frames_after_a_long_stretch_of_sound_are_read(caplog):
    with av.open("clip.mkv", "w") as container:
        video = container.add_stream("mjpeg", 10, width=128, height=96, pix_fmt="yuvj420p")
        sound = container.add_stream("pcm_u8", 8000, layout="mono")
        for tick in range(6000):
            if tick in (0, 5000):
                frame = av.VideoFrame.from_ndarray(BRIGHT_RED)
                frame.pts = tick // 100
                container.mux(video.encode(frame))
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8), np.uint8), "u8", "mono")
            silence.sample_rate, silence.pts = 8000, 8 * tick
            container.mux(sound.encode(silence))
    assert predict("clip.mkv") == 0 and column("time") == [0, 5] and not caplog.text


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_frames_are_turned_and_mirrored_as_a_player_shows_them(turns, is_mirrored):
    stored = paint(96, 96, (10, 20, 40, 30))
    shown = np.rot90(stored, turns)[:, :: -1 if is_mirrored else 1]
    detector = make_detector()
    (found,) = detector.stream(encode("clip.mov", [stored], turn=(90 * turns, is_mirrored), **LOSSLESS))
    np.testing.assert_array_equal(found.boxes, detector.predict(shown).boxes)


@pytest.mark.parametrize(("degrees", "size", "aspect"), [(0, (96, 128), 2), (90, (128, 96), Fraction(1, 2))])
def test_pixels_keep_their_shape(degrees, size, aspect):
    encode("clip.mp4", [BRIGHT_RED] * 2, turn=(degrees,), sample_aspect_ratio=Fraction(2))
    assert predict("clip.mp4") == 0
    assert decode(DRAWN)[1][0].shape[:2] == size and stream_of(DRAWN)[2] == aspect


@pytest.mark.parametrize(("order", "first_row"), [("tff", 0), ("bff", 1)])
def test_an_interlaced_frame_shows_its_first_field_without_combs(order, first_row):
    fields = [paint(96, 128, (8 * n, 20, 8 * n + 32, 70)).max(axis=2) for n in range(10)]
    frames = [np.dstack([second] * 3) for second in fields[1::2]]
    for frame, first in zip(frames, fields[::2], strict=True):
        frame[first_row::2] = first[first_row::2, :, None]
    parity = av.filter.Graph()
    source = parity.add_buffer(width=128, height=96, format="rgb24", time_base=Fraction(1))
    parity.link_nodes(source, parity.add("setfield", order), parity.add("buffersink"))
    marked = [parity.vpush(av.VideoFrame.from_ndarray(frame)) or parity.vpull() for frame in frames]
    encode("clip.ts", marked, options={"flags": "+ildct+ilme", "qp": "5"})
    assert predict("clip.ts", "--labels", "coco") == 0
    assert column("time") == [0, 0.1, 0.2, 0.3, 0.4]
    for seen, first in zip(frames_seen(), fields[::2], strict=True):
        np.testing.assert_array_equal(seen[26:64, :, 1] > 127, first[26:64] > 127)


@pytest.mark.parametrize("levels", [ColorRange.MPEG, ColorRange.JPEG])
@pytest.mark.parametrize(("matrix", "tag"), [(Colorspace.ITU601, 6), (Colorspace.ITU709, 1)])
def test_colours_follow_the_stated_range_and_matrix(matrix, tag, levels):
    colour = (30, 220, 60)
    frame = av.VideoFrame.from_ndarray(np.full((96, 128, 3), colour, np.uint8))
    frame = frame.reformat(format="yuv420p", dst_colorspace=matrix, dst_color_range=levels)
    encode("clip.mp4", [frame], colorspace=tag, color_range=levels)
    assert predict("clip.mp4", "--labels", "coco") == 0
    np.testing.assert_allclose(frames_seen()[0][60, 60], colour, atol=4)
    np.testing.assert_allclose(decode(DRAWN)[1][0][60, 60], colour, atol=6)


@pytest.mark.slow
def test_hdr_white_is_white():
    white = av.VideoFrame.from_ndarray(np.full((96, 128, 3), round(0.58 * 255), np.uint8))  # by ITU-R BT.2408
    tags = {"color_trc": ColorTrc.SMPTE2084, "color_primaries": ColorPrimaries.BT2020}
    encode("clip.mp4", [white], pix_fmt="yuv420p10le", **tags)
    assert predict("clip.mp4", "--labels", "coco") == 0 and frames_seen()[0].min() > 200


def test_joined_recordings_of_two_sizes_give_all_frames_in_one_video():
    parts = encode("a.ts", [BRIGHT_RED] * 3), encode("b.ts", [paint(96, 96, (0, 0, 96, 96), label=2)] * 3)
    Path("clip.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert predict("clip.ts") == 0 and column("bbox")[-1] == [0, 0, 96, 96]
    times, frames = decode(DRAWN)
    assert times == column("time") == [0, 0.1, 0.2, 0.3, 0.4, 0.5]
    assert np.flatnonzero(frames[-1][60].max(axis=1) > 127)[[0, -1]].tolist() == [16, 111]  # still a square


@pytest.mark.parametrize("number", [0, 3, 7])
def test_a_lost_frame_is_reported_and_the_others_keep_their_numbers(number, caplog):
    spoil(encode("clip.avi", moving_rectangle(8), **MJPEG), number)
    assert predict("clip.avi") == 0 and "clip.avi is damaged" in caplog.text
    assert column("frame") == [other for other in range(8) if other != number] and len(decode(DRAWN)[0]) == 7


def test_frames_that_are_lost_with_their_headers_are_reported(caplog):
    path = encode("clip.mkv", moving_rectangle(10), **MJPEG)
    data = bytearray(path.read_bytes())
    fifth = [match.start() for match in re.finditer(b"\xff\xd8", data)][4]
    data[fifth - 8 : fifth] = bytes(8)
    path.write_bytes(data)
    assert predict("clip.mkv") == 0 and "clip.mkv is damaged" in caplog.text
    assert len(column("time")) < 10 and column("time")[-1] == 0.9
    assert av.logging.get_level() is None


def test_b_frames_in_an_avi_come_at_an_even_pace(caplog):
    encode("clip.avi", [BRIGHT_RED] * 9)
    assert predict("clip.avi") == 0 and column("time") == [n / 10 for n in range(9)] and not caplog.text


def test_damage_that_the_decoder_conceals_is_reported(caplog):
    noise = np.random.default_rng(0).integers(0, 256, (6, 96, 128, 3), np.uint8)
    spoil(encode("clip.mp4", noise, options={"bf": "0"}), 2, start=0.5)
    assert len(list(make_detector().stream("clip.mp4"))) == 6 and "is damaged" in caplog.text


@pytest.mark.parametrize("name", ["clip.avi", "clip.mkv", "clip.mp4"])
def test_a_file_that_is_cut_short_gives_what_it_has_and_says_so(name, caplog):
    muxing = {"movflags": "+faststart"} if name == "clip.mp4" else None
    path = encode(name, moving_rectangle(10) * 3, muxing=muxing, **MJPEG)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    assert predict(name, "--no-pictures") == 0 and 10 < len(column("frame")) < 30
    assert f"{name} is cut short" in caplog.text and "of 3.0 seconds" in caplog.text


def test_a_video_is_found_whatever_its_name(caplog):
    Path("cam").mkdir()
    kinds = {
        "a.ts": "mpegts",
        "b.dat": "mpeg",
        "c": "mp4",
        "d.txt": "matroska",
        "e.264": "h264",
        "f.jpg": "avi",
    }
    for name, kind in kinds.items():
        encode(
            f"cam/{name}", [BRIGHT_RED] * 2, format=kind, codec="libx264" if name != "b.dat" else "mpeg2video"
        )
    encode("cam/g.mjpg", [BRIGHT_RED] * 2, format="mjpeg", **MJPEG)
    first, second = map(Image.fromarray, moving_rectangle(2))
    first.save("cam/h.gif", append_images=[second])
    names = sorted(path.as_posix() for path in Path("cam").iterdir())
    for out, sources in (("found", ["cam"]), ("named", names)):
        assert predict(*sources, "--out", out) == 0 and not caplog.text
        assert sorted((row["file_name"], row["frame"]) for row in rows(out)) == [
            (name, frame) for name in names for frame in (0, 1)
        ]


def test_stills_sound_with_a_cover_and_text_are_no_videos():
    photo("in/1.png"), photo("in/cover.bak")
    for name, kind in (("2.gif", "GIF"), ("scan.tga", "TGA"), ("photo.old", "JPEG"), ("photo.tmp", "AVIF")):
        Image.fromarray(BRIGHT_RED).save(f"in/{name}", kind)
    for name in ("notes.txt", "about.nfo", "code.ts", "art.ans", "table.bin"):
        Path("in", name).write_text("0 0.5 0.5 0.25 0.25\n" * 800)
    with av.open("in/song.mp4", "w") as container:
        cover = container.add_stream("mjpeg", width=128, height=96, pix_fmt="yuvj420p")
        cover.disposition = av.stream.Disposition.attached_pic
        sound = container.add_stream("aac", 8000, layout="mono")
        container.mux(cover.encode(av.VideoFrame.from_ndarray(BRIGHT_RED)))
        add_silence(container, sound, 1)
    assert predict("in") == 0
    assert column("file_name") == ["in/1.png", "in/2.gif"] and not any("frame" in row for row in rows())
    assert predict("in/cover.bak", "--out", "named") == 0 and "frame" not in rows("named")[0]
    for path in Path("in").iterdir():
        with pytest.raises(InputError, match="Cannot read the video"):
            make_detector().stream(path)


@pytest.fixture
def listener():
    """The address of a server of the test's own, which must get no connection."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield f"127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_local_file_opens_no_address(listener, caplog):
    lists = {
        "list.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nhttp://{listener}/a.ts\n#EXT-X-ENDLIST\n",
        "list.mp4": f"ffconcat version 1.0\nfile http://{listener}/a.ts\n",
        "cam.sdp": f"v=0\nc=IN IP4 127.0.0.1\nm=video {listener.split(':')[1]} RTP/AVP 32\n",
    }
    for name, text in lists.items():
        Path(name).write_text(text)
    encode(name := f"tcp:{listener}", [BRIGHT_RED] * 2, format="mpegts")
    assert predict(".", name, *lists) == 2 and len(rows()) == 2
    assert caplog.text.count("a text or a playlist") == len(lists)


@pytest.mark.parametrize(("every", "frames"), [(1, list(range(7))), (3, [0, 3, 6]), (9, [0])])
def test_every_takes_each_nth_frame_with_its_own_number_and_time(every, frames):
    path = encode("clip.mkv", moving_rectangle(7), **LOSSLESS)
    assert predict(path, "--every", every) == 0
    assert column("frame") == frames and column("time") == decode(DRAWN)[0] == [n / 10 for n in frames]
    assert [found.boxes[0, 0] for found in make_detector().stream(path, every=every)] == [
        pytest.approx(10 + 4 * n, abs=1) for n in frames
    ]


def test_every_must_be_a_count():
    with pytest.raises(InputError, match="--every must be a whole number above 0"):
        predict(encode("clip.mp4", [BRIGHT_RED]), "--every", 0)


def test_pre_labels_leave_out_a_frame_that_differs_from_the_last_kept_by_noise_alone():
    rng, still = np.random.default_rng(0), paint(96, 128, BOX, brightness=200) + 20
    with_speck = still.copy()
    with_speck[4:12, 4:12] = 100
    scenes = [still] * 3 + [with_speck] * 2 + [still]
    encode("clip.mkv", [x + rng.integers(0, 6, x.shape, np.uint8) for x in scenes], **LOSSLESS)
    assert predict("clip.mkv", "--labels", "coco") == 0 and column("frame") == list(range(6))
    assert [Path(x.name).stem[-1] for x in open_dataset("predictions/labels")] == ["0", "3", "5"]


def test_without_pyav_images_work_and_a_video_says_what_to_install(monkeypatch, caplog):
    photo("in/1.png"), Path("in/1.txt").write_text("a note"), encode("clip.ts", [BRIGHT_RED] * 2)
    monkeypatch.setitem(sys.modules, "av", None)
    assert predict("in") == 0
    assert predict("in", "clip.ts") == 2 and "pip install av" in caplog.text
