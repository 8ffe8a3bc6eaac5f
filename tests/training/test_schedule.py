import numpy as np
import pytest

from autoassign_jax import Config, load_config
from autoassign_jax.config.records import with_fields
from autoassign_jax.training.schedule import Schedule
from tests.weights.detectors import GOLDEN

COCO_EPOCH = 7330


def schedule_of(steps_per_epoch=COCO_EPOCH, **fields):
    dotted = {f"schedule.{name}": value for name, value in fields.items()}
    return Schedule.of(with_fields(load_config("autoassign_1x"), dotted), steps_per_epoch)


def test_the_recipe_warms_up_as_mmdetection_does():
    official = np.load(GOLDEN / "tiny_pytorch_steps.npz")["official_learning_rates"]
    np.testing.assert_allclose(list(map(schedule_of().learning_rate, range(1002))), official, rtol=1e-9)


@pytest.mark.parametrize("epoch", [100, 3333, COCO_EPOCH])
def test_the_recipe_drops_after_epochs_8_and_11(epoch):
    schedule = schedule_of(epoch, warmup_steps=10)
    rates = [schedule.learning_rate(step) for step in (8 * epoch - 1, 8 * epoch, 11 * epoch - 1, 11 * epoch)]
    np.testing.assert_allclose(rates, [1e-2, 1e-3, 1e-3, 1e-4])
    assert schedule.total_steps == 12 * epoch


@pytest.mark.parametrize(("steps", "warmup"), [(4, 50), (1000, 50), (43_980, 500), (200_000, 1000)])
def test_a_number_of_steps_rescales_the_warm_up_down_to_50(steps, warmup):
    assert (schedule_of(steps=steps).total_steps, schedule_of(steps=steps).warmup_steps) == (steps, warmup)


@pytest.mark.parametrize(("epoch", "total"), [(2, 600), (100, 1200), (COCO_EPOCH, 5000)])
def test_the_length_stays_between_its_bounds(epoch, total):
    assert schedule_of(epoch, min_steps=600, max_steps=5000).total_steps == total


def test_the_cosine_halves_midway():
    assert schedule_of(1000, decay="cosine").learning_rate(6000) == pytest.approx(0.005)


@pytest.mark.parametrize(("fields", "ends"), [({}, range(10, 121, 10)), ({"epochs": 48}, range(40, 481, 40))])
def test_evaluations_are_spread_over_the_epochs(fields, ends):
    schedule = schedule_of(10, **fields)
    assert list(filter(schedule.evaluates_after, range(1, schedule.total_steps + 1))) == list(ends)


def test_with_cached_features_evaluations_do_not_wait_for_the_end_of_an_epoch():
    config = with_fields(Config(), {"schedule.steps": 400, "runtime.evaluations": 4})
    schedule = Schedule.of(config, 250, has_cache=True)
    assert list(filter(schedule.evaluates_after, range(1, 401))) == [100, 200, 300, 400]
