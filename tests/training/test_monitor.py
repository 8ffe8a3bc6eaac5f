"""The progress line, and the warning that the input does not keep up, on a clock of the test's own."""

import dataclasses
import types

import numpy as np
import pytest

import autoassign_jax as aa
from autoassign_jax.training.monitor import Monitor, watch_features
from autoassign_jax.training.schedule import Schedule
from autoassign_jax.training.step import StepMetrics


def watch(seconds, *, wait=0.0, is_idle=True):
    """A run of 100 steps of 2 images, whose first steps take so many `seconds`, after a `wait` for each."""
    now = 0.0

    class Loss(float):
        def is_ready(self):
            return is_idle

    def batches():
        nonlocal now
        for step in range(1, len(seconds) + 1):
            now += wait
            yield step

    config = dataclasses.replace(aa.Config(), schedule=aa.ScheduleConfig(steps=100))
    plan = types.SimpleNamespace(batch_size=2, config=config.data)
    with Monitor(Schedule.of(config, 1), plan, print, clock=lambda: now) as monitor:
        for step in monitor.timed(batches()):
            now += seconds[step - 1]
            monitor.add(step, StepMetrics(Loss(1), {}, np.float32(1), np.True_))
            monitor.collect()
            monitor.restart_clock()


def test_the_time_left_leaves_out_steps_that_waited_for_the_compiler(capsys):
    watch([80, 400, 20, 20])
    first, *_, last = capsys.readouterr().err.splitlines()
    assert (first, last) == ("Step 1/100: loss 1.000", "Step 4/100: loss 1.000, 0.1 images/s, 0:32:00 left")


def test_the_time_left_for_the_features_follows_the_latest_stretch(capsys):
    now = 0.0

    def work():
        nonlocal now
        for seconds in [60] + [10] * 4:
            now += seconds
            yield 2

    watch_features(work(), 10, clock=lambda: now)
    lines = ["Features 2/10, 0:04:00 left", "Features 6/10, 0:00:20 left", "Features 10/10, 0:00:00 left"]
    assert [line for line in capsys.readouterr().err.splitlines() if line.startswith("Features")] == lines


@pytest.mark.parametrize(("wait", "is_idle", "warnings"), [(3, True, 1), (0.1, True, 0), (3, False, 0)])
def test_a_loop_that_waits_for_input_says_so_once(caplog, wait, is_idle, warnings):
    watch([2] * 30, wait=wait, is_idle=is_idle)
    assert caplog.text.count("waits for input") == warnings
