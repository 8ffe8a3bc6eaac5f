"""The progress line, and the warning that the input does not keep up, on a clock of the test's own."""

import dataclasses
import types

import numpy as np
import pytest

import autoassign_jax as aa
from autoassign_jax.training.monitor import Monitor
from autoassign_jax.training.schedule import Schedule
from autoassign_jax.training.step import StepMetrics


def watch(seconds, *, wait=0.0, is_idle=True, filling_steps=0):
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
    with Monitor(
        Schedule.of(config, 1), plan, print, filling_steps=filling_steps, clock=lambda: now
    ) as monitor:
        for step in monitor.timed(batches()):
            now += seconds[step - 1]
            monitor.add(step, StepMetrics(Loss(1), {}, np.float32(1), np.True_))
            monitor.collect()
            monitor.restart_clock()


def test_the_time_left_leaves_out_steps_that_waited_for_the_compiler(capsys):
    watch([80, 400, 20, 20])
    assert capsys.readouterr().err.endswith("Step 4/100: loss 1.000, 0.1 images/s, 0:32:00 left\n")


@pytest.mark.parametrize("filling_steps", [0, 10])
def test_no_time_left_is_guessed_from_the_steps_that_fill_the_feature_cache(capsys, filling_steps):
    watch([400] * filling_steps + [20] * 3, filling_steps=filling_steps)
    lines = capsys.readouterr().err.splitlines()
    assert [line.endswith("features are computed") for line in lines] == [True] * filling_steps + [False] * 3
    assert lines[-1].endswith(
        f"0.1 images/s, 0:{(97 - filling_steps) // 3}:{(97 - filling_steps) % 3 * 20:02} left"
    )


@pytest.mark.parametrize(("wait", "is_idle", "warnings"), [(3, True, 1), (0.1, True, 0), (3, False, 0)])
def test_a_loop_that_waits_for_input_says_so_once(caplog, wait, is_idle, warnings):
    watch([2] * 30, wait=wait, is_idle=is_idle)
    assert caplog.text.count("waits for input") == warnings
