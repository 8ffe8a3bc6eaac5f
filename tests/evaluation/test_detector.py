import dataclasses

import jax
import numpy as np
import pytest

from autoassign_jax import DecodeConfig, Detector, InputError, build_model, evaluate, load_config
from tests.data.synthetic import make_sample
from tests.inference.finder import COLOURS, RESIZE, assert_same, make_detector, rectangles
from tests.training.runs import TINY

DATASET = rectangles([(150, 200), (75, 100), (300, 400), (151, 199), (90, 120)])


def predict(dataset=DATASET, detector=None):
    return evaluate(detector or make_detector(), dataset).predictions


def test_every_image_is_predicted_once_in_its_own_pixels():
    for sample, prediction in zip(DATASET, predict(), strict=True):
        np.testing.assert_allclose(prediction.boxes, sample.boxes, atol=sample.height / 96)
        np.testing.assert_array_equal(prediction.labels, sample.labels)


def test_evaluation_sees_what_predict_gives_on_any_number_of_devices(monkeypatch):
    dataset = rectangles([(150, 200), (200, 150), (100, 125), (60, 200), (151, 199)])
    network = build_model(load_config(TINY), COLOURS)  # unlike the stand-in, it sees the padding
    detector = Detector(
        network, COLOURS, resize=RESIZE, decode=DecodeConfig(score_threshold=0, max_detections=3)
    )
    wanted = detector.predict([sample.image for sample in dataset[2:]], min_score=0)
    assert all(len(found.scores) for found in wanted)
    assert_same(predict(dataset[2:], detector), wanted)
    on_two = predict(dataset)
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
    assert_same(predict(dataset), on_two)


def test_evaluate_matches_classes_by_name():
    assert evaluate(make_detector(), DATASET).metrics["AP50"] == pytest.approx(1)
    swapped = evaluate(make_detector(("green", "red", "blue")), DATASET)
    assert swapped.ap_per_class == {"red": 0, "green": 0, "blue": pytest.approx(1, abs=0.1)}
    with pytest.raises(InputError, match="takes a Detector"):
        evaluate(make_detector().model, DATASET)


def test_an_unreadable_image_is_an_error_and_no_lower_ap():
    def broken():
        raise InputError("it is damaged")

    samples = list(DATASET)
    samples[3] = dataclasses.replace(samples[3], read_image=broken)
    with pytest.raises(InputError, match=r"1 of the 5 images .* '3\.png': it is damaged"):
        evaluate(make_detector(), dataclasses.replace(DATASET, samples=samples))


def test_the_cap_follows_the_detector_and_the_data(caplog):
    detector = make_detector()
    assert evaluate(detector, DATASET[:1]).max_detections == 100 and not caplog.text
    dense = dataclasses.replace(DATASET, samples=[make_sample(150, 200, [(0, 0, 9, 9)] * 130)])
    assert evaluate(detector, dense).max_detections == 130 and not caplog.text
    detector.decode = DecodeConfig(max_detections=300)
    assert evaluate(detector, DATASET[:1]).max_detections == 300
