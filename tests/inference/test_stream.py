import io
import itertools
import threading
import weakref

import numpy as np
import pytest
from PIL import Image

from autoassign_jax import (
    DecodeConfig,
    InputError,
)
from autoassign_jax.inference.sources import open_video
from tests.inference.finder import (
    assert_same,
    make_detector,
    moving_rectangle,
    paint,
    write_video,
)

BOX = (30, 12, 100, 81)
IMAGE = paint(96, 128, BOX, label=2)


def test_a_stream_is_lazy_reads_one_frame_ahead_and_keeps_no_frame():
    taken, second_is_taken = [], threading.Event()

    def camera():
        for number in itertools.count():
            frame = IMAGE.copy()
            taken.append(weakref.ref(frame))
            if number == 1:
                second_is_taken.set()
            yield frame

    stream = make_detector().stream(camera())
    assert not taken
    next(stream)
    assert second_is_taken.wait(10)
    assert len(list(itertools.islice(stream, 19))) == 19
    assert len(taken) <= 21 and sum(frame() is not None for frame in taken) <= 3
    stream.close()


def test_each_frame_gets_what_predict_gives_even_if_the_source_reuses_its_buffer():
    frames, detector = moving_rectangle(5), make_detector()

    def refilled(buffer):
        for frame in frames:
            buffer[...] = frame
            yield buffer

    assert_same(list(detector.stream(refilled(np.empty_like(IMAGE)))), detector.predict(frames))


def test_an_error_of_the_source_comes_after_the_frames_before_it():
    def broken():
        yield IMAGE
        raise ConnectionError("the camera is gone")

    stream = make_detector().stream(broken())
    assert len(next(stream).boxes) == 1
    with pytest.raises(ConnectionError):
        next(stream)
    with pytest.raises(InputError, match="For one image, use predict"):
        make_detector().stream(IMAGE)


def test_a_video_file_streams_in_rgb(tmp_path):
    write_video(tmp_path / "a: 猫 %d.avi", frames := moving_rectangle(4))
    assert_same([pixels for pixels, _ in open_video(str(tmp_path / "a: 猫 %d.avi"))], frames)
    assert_same(list(make_detector().stream(tmp_path / "a: 猫 %d.avi")), make_detector().predict(frames))
    with pytest.raises(InputError, match=r"is a video.*stream"):
        make_detector().predict(tmp_path / "a: 猫 %d.avi")


def test_bytes_and_folders_are_predicted(tmp_path):
    frames, detector = moving_rectangle(3), make_detector()
    (tmp_path / "deep").mkdir()
    for name, frame in zip(("a.png", "b.PNG", "deep/a.png"), frames, strict=True):
        Image.fromarray(frame).save(tmp_path / name)
    (tmp_path / "notes.txt").touch()
    assert_same(detector.predict(tmp_path), detector.predict(frames))
    Image.fromarray(IMAGE).save(file := io.BytesIO(), "PNG")
    assert_same(detector.predict(file.getvalue()), detector.predict(IMAGE))


@pytest.fixture
def purple():
    """It is found as red, and with a lower score as blue."""
    return paint(96, 128, BOX, label=0) + paint(96, 128, BOX, label=2, brightness=140)


def test_a_threshold_a_class_filter_and_class_agnostic_nms_each_leave_one_detection(purple):
    detector = make_detector()
    detector.min_score = 0.9
    assert detector.predict(purple).labels.tolist() == next(detector.stream([purple])).labels.tolist() == [0]
    assert detector.predict(purple, min_score=0).labels.tolist() == [0, 2]
    assert next(detector.stream([purple], min_score=0)).labels.tolist() == [0, 2]
    detector.min_score = 0.3
    detector.decode = DecodeConfig(class_agnostic=True)
    assert detector.predict(purple).labels.tolist() == [0]
    assert detector.predict(purple, classes=["blue"]).labels.tolist() == [2]
    with pytest.raises(InputError, match=r"no class named 'blu'.*'blue'"):
        detector.predict(purple, classes=["blu"])
    with pytest.raises(InputError, match="from 0 to 1"):
        detector.predict(purple, min_score=50)


def test_a_prediction_converts_for_supervision(purple):
    pytest.importorskip("supervision")
    detector = make_detector()
    prediction = detector.predict(purple)
    detections = prediction.to_supervision(detector.class_names)
    assert_same((detections.xyxy, detections.confidence, detections.class_id), tuple(prediction))
    assert detections["class_name"].tolist() == ["red", "blue"]
    assert len(detector.predict(0 * purple).to_supervision(detector.class_names)) == 0
