"""Streams that the tests serve on this machine, and a stand-in for a camera."""

import base64
import contextlib
import itertools
import threading
import traceback
from pathlib import Path

import cv2
import numpy as np
import pytest

from autoassign_jax import InputError
from autoassign_jax.cli.predict import main
from autoassign_jax.inference.live import newest, public_name
from benchmarks.live import served
from tests.cli.predicting import rows, use_finder
from tests.file_server import dead_url
from tests.inference.finder import make_detector, moving_rectangle
from tests.inference.videos import encode

FRAMES = moving_rectangle(16)
PATIENCE = 30
"""Seconds after which a test that waits for a thread fails."""


@pytest.fixture(autouse=True)
def _finder_in_an_empty_folder(monkeypatch, tmp_path):
    use_finder(monkeypatch, tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def number_of(prediction):
    return round((prediction.boxes[0, 0] - 10) / 4)


def file_behind_a_password(path):
    data = path.read_bytes()

    def answer(handler):
        is_known = handler.headers["Authorization"] == f"Basic {base64.b64encode(b'me:s3cr').decode()}"
        handler.send_response(200 if is_known else 401)
        handler.send_header("WWW-Authenticate", 'Basic realm="camera"')
        handler.send_header("Content-Length", str(len(data) if is_known else 0))
        handler.end_headers()
        with contextlib.suppress(ConnectionError):
            handler.wfile.write(data if is_known else b"")

    return answer


def motion_jpeg(handler):
    """As a network camera sends it, but all at once."""
    handler.send_response(200)
    handler.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
    handler.end_headers()
    for frame in FRAMES:
        jpeg = cv2.imencode(".jpg", frame[..., ::-1])[1].tobytes()
        head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
        handler.wfile.write(head.encode() + jpeg + b"\r\n")


def numbers_for_a_slow_reader(predictions):
    """It takes one frame, and the rest only once the source has ended."""
    before = set(threading.enumerate())
    first = next(predictions)
    for thread in set(threading.enumerate()) - before:
        if "_fill" in thread.name:
            thread.join(PATIENCE)
    return map(number_of, itertools.chain([first], predictions))


@pytest.mark.parametrize("name", ["clip.mkv", "clip.ts", "clip.mp4"])
def test_the_address_of_a_file_gives_every_frame_however_slow_the_reader(name):
    muxing = {"movflags": "+faststart"} if name == "clip.mp4" else None
    with served(file_behind_a_password(encode(name, FRAMES, muxing=muxing))) as host:
        predictions = make_detector().stream(f"http://me:s3cr@{host}/{name}")
        assert list(numbers_for_a_slow_reader(predictions)) == list(range(len(FRAMES)))


def test_a_live_stream_skips_to_its_newest_frame():
    with served(motion_jpeg) as host:
        numbers = list(numbers_for_a_slow_reader(make_detector().stream(f"http://{host}/video")))
    assert len(numbers) <= 2 and numbers[-1] == len(FRAMES) - 1


def test_each_request_gets_the_newest_item_and_then_the_error():
    may_go_on, has_ended = threading.Event(), threading.Event()

    def items():
        yield 0
        assert may_go_on.wait(PATIENCE)
        yield from (1, 2, 3)
        has_ended.set()
        raise OSError("unplugged")

    taken = newest(items())
    assert next(taken) == 0
    may_go_on.set()
    assert has_ended.wait(PATIENCE) and next(taken) == 3
    with pytest.raises(OSError, match="unplugged"):
        next(taken)


def test_no_secret_of_an_address_is_written_or_shown(caplog, capfd):
    caplog.set_level("DEBUG", "autoassign_jax")
    with served(file_behind_a_password(encode("clip.mkv", FRAMES[:3]))) as host:
        address = f"http://me:s3cr@{host}/s3cr/clip.mkv?token=s3cr"
        assert main(["model", address, "--labels", "coco"]) == 0
    assert {row["frame"] for row in rows()} == {0, 1, 2}
    files = [path for path in Path("predictions").rglob("*") if path.is_file()]
    assert not [path for path in files if "s3cr" in str(path) or b"s3cr" in path.read_bytes()]
    assert "s3cr" not in caplog.text + "".join(capfd.readouterr())


@pytest.mark.parametrize(
    "address", ["rtsp://me:s3cr@{}/live", "http://{}/s3cr.mp4?key=s3cr", "HTTP://me:s3cr@{}/1"]
)
def test_an_address_that_does_not_answer_is_named_without_its_secrets(address, caplog, capfd):
    with dead_url() as url:
        address = address.format(host := url.removeprefix("http://"))
        with pytest.raises(InputError, match=f"Cannot open the stream .*{host}") as failure:
            make_detector().stream(address)
        with pytest.raises(InputError, match="None of the images or videos"):
            main(["model", address])
        with pytest.raises(InputError, match="not a network address") as refusal:
            make_detector().predict(address)
    shown = [traceback.format_exception(error.type, error.value, None) for error in (failure, refusal)]
    assert "s3cr" not in f"{shown} {caplog.text} {capfd.readouterr()}"


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("rtsp://me:s3cr@camera.local:554/s3cr", "rtsp://camera.local:554"),
        ("rtsp://me:s3@cr@[::1]/1", "rtsp://[::1]"),
        ("rtsp://me:1234/s3cr@camera/1", "rtsp://stream"),
        ("srt://camera:9000?passphrase=s3cr", "srt://camera:9000"),
    ],
)
def test_only_the_scheme_and_the_host_of_an_address_are_public(address, name):
    assert public_name(address) == name


def test_a_wrong_password_is_reported():
    with (
        served(file_behind_a_password(encode("clip.mkv", FRAMES[:1]))) as host,
        pytest.raises(InputError, match=r"401.*its password"),
    ):
        make_detector().stream(f"http://me:wrong@{host}/clip.mkv")


@pytest.fixture
def camera(monkeypatch):
    """Camera 0 gives `FRAMES`, and is then unplugged. The list holds the cameras that were released."""
    released = []

    class Capture:
        def __init__(self, number):
            self.frames = iter(FRAMES)
            self.isOpened, self.get = lambda: number == 0, lambda _: 30.0
            self.release = lambda: released.append(number)

        def read(self):
            frame = next(self.frames, None)
            return (False, None) if frame is None else (True, np.ascontiguousarray(frame[..., ::-1]))

    monkeypatch.setattr(cv2, "VideoCapture", Capture)
    return released


def test_a_camera_skips_to_its_newest_frame_and_says_when_it_is_gone(camera):
    numbers = []
    with pytest.raises(InputError, match="Camera 0 gives no more frames"):
        numbers += numbers_for_a_slow_reader(make_detector().stream(0))
    assert len(numbers) <= 2 and numbers[-1] == len(FRAMES) - 1 and camera == [0]


def test_what_a_camera_gave_is_kept_in_rgb(camera):
    assert main(["model", "0"]) == 2
    last = next(row for row in rows() if row["frame"] == len(FRAMES) - 1)
    assert (last["file_name"], last["category_name"]) == ("camera-0", "[red]")
    assert Path("predictions/camera-0.detections.mp4").exists()


def test_a_camera_that_is_not_there_is_refused(camera):
    with pytest.raises(InputError, match="Cannot open camera 1"):
        make_detector().stream(1)
