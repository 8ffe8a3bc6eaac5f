import dataclasses

import jax
import numpy as np
import pytest

from autoassign_jax import DataConfig, InputError
from autoassign_jax.guard import OutOfMemoryWarning
from autoassign_jax.inference import runner
from autoassign_jax.inference.evaluation import predict_dataset
from tests.guard.shortage import exhaust
from tests.inference.finder import make_detector, rectangles

DATASET = rectangles([(150, 200), (75, 100), (300, 400), (151, 199), (90, 120)])


def predict(dataset=DATASET, detector=None, **options):
    return predict_dataset(detector or make_detector(), dataset, DataConfig(), **options)


def assert_same(got, wanted):
    jax.tree.map(np.testing.assert_array_equal, got, wanted)


def test_every_image_is_predicted_once_in_its_own_pixels():
    steps = []
    predictions = predict(advance=steps.append)
    assert list(predictions) == [0, 1, 2, 3, 4] and steps == [2, 2, 1]
    for sample, prediction in zip(DATASET, predictions.values(), strict=True):
        np.testing.assert_allclose(prediction.boxes, sample.boxes, atol=sample.height / 96)
        np.testing.assert_array_equal(prediction.labels, sample.labels)


def test_devices_and_hosts_do_not_change_the_results(monkeypatch):
    wanted = predict()
    shares = [predict(host_index=host, host_count=7) for host in range(7)]
    assert sum(map(len, shares)) == len(DATASET)
    assert_same({index: found for share in shares for index, found in share.items()}, wanted)
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
    assert_same(predict(), wanted)


def test_an_unreadable_image_is_reported_and_has_no_detections(caplog):
    def broken():
        raise InputError("it is damaged")

    samples = list(DATASET)
    samples[3] = dataclasses.replace(samples[3], read_image=broken)
    detector, unreadable = make_detector(), []
    detector.model.gain.set_value(np.float32(1))  # so that it sees things in a blank
    predictions = predict(
        dataclasses.replace(DATASET, samples=samples), detector, on_unreadable=unreadable.append
    )
    assert [len(found.scores) for found in predictions.values()] == [3, 3, 3, 0, 3]
    assert unreadable == [samples[3]]
    assert "'3.png'" in caplog.text and "1 of 5 images could not be read" in caplog.text


@pytest.mark.parametrize(
    ("per_device", "fits", "remedy"),
    [
        (2, lambda images: len(images) <= 2, "in pieces of 2"),
        (1, lambda images: len(images.devices()) == 1, "on the CPU"),
    ],
)
def test_a_shortage_of_memory_changes_no_result(monkeypatch, per_device, fits, remedy):
    wanted, detect = predict(), runner._detect
    monkeypatch.setattr(runner, "images_per_device", lambda: per_device)
    monkeypatch.setattr(runner, "_detect", lambda *given: detect(*given) if fits(given[1]) else exhaust())
    with pytest.warns(OutOfMemoryWarning) as warnings:
        assert_same(predict(), wanted)
    assert [remedy in str(warning.message) for warning in warnings].count(True) == 1
