import dataclasses
import os
import subprocess
import sys
import types
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest
from flax import nnx

import autoassign_jax as aa
from autoassign_jax import AutoAssign, BackboneConfig, ModelConfig, OutOfMemoryError, load_config
from autoassign_jax.config.records import with_fields
from autoassign_jax.models.tensors import tensors_of
from autoassign_jax.ops.process import free_bytes
from autoassign_jax.structures import Batch
from autoassign_jax.training.checkpoints import Checkpoints
from autoassign_jax.training.compiled_step import CompiledStep, fitted, recovering
from autoassign_jax.training.step import MemoryPlan
from benchmarks.synthetic import SyntheticTraining
from tests.training.runs import TINY, assert_same_run, lines_of

LARGEST = Batch.abstract(16, (64, 64), 8)


def stepper_of(size, kind=CompiledStep, **fields):
    config = with_fields(load_config(TINY), {"batch_size": 2 * size} | fields)
    return kind(config, config.model, MemoryPlan(micro_batch_size=size))


class OnTwoCpus(CompiledStep):
    """Each device needs 5 bytes for an image, and 10 besides."""

    def needed_bytes(self, batch):
        return 5 * self.memory.micro_batch_size + 10


def on_two_gpus(free_on_second):
    class OnTwoGpus(CompiledStep):
        """Each device needs 10 bytes for an image in float32, and half as much in bfloat16."""

        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            gpus = [
                types.SimpleNamespace(platform="gpu", memory_stats=lambda free=free: {"bytes_limit": free})
                for free in (999, free_on_second)
            ]
            self.platform, self.mesh = "gpu", types.SimpleNamespace(size=2, local_devices=gpus)

        def needed_bytes(self, batch):
            return self.memory.micro_batch_size * (5 if self.memory.bfloat16 else 10)

    return stepper_of(8, OnTwoGpus)


def run_out_of_memory():
    jax.block_until_ready(jax.numpy.ones(2**48, "float32") + 1)


def plans_tried(stepper):
    plans = []
    with pytest.raises(OutOfMemoryError, match=r"data\.resize"):
        recovering(lambda stepper: (plans.append(stepper.memory), run_out_of_memory()), stepper)
    return [dataclasses.astuple(plan) for plan in plans]


def test_exact_remedies_come_before_bfloat16_and_the_cpu(caplog):
    exact = [
        (6, False, False, False),
        (3, False, False, False),
        (1, False, False, False),
        (1, True, False, False),
    ]
    assert plans_tried(stepper_of(6)) == [*exact, (1, True, True, False), (1, True, False, True)]
    assert len(caplog.records) == 5


def test_bfloat16_can_be_ruled_out():
    assert not any(plan[2] for plan in plans_tried(stepper_of(1, **{"runtime.precision_fallback": False})))


@pytest.mark.parametrize(
    ("free", "plan"), [(999, (8, False)), (100, (4, False)), (45, (1, False)), (1, (1, True))]
)
def test_the_first_plan_fits_the_free_memory(monkeypatch, free, plan):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=free))
    assert dataclasses.astuple(fitted(stepper_of(8, OnTwoCpus), LARGEST).memory)[:2] == plan


def test_a_step_that_the_compiler_refuses_is_made_smaller():
    class OnATpu(CompiledStep):
        def needed_bytes(self, batch):
            return run_out_of_memory() if self.memory.micro_batch_size > 2 else 0

    assert fitted(stepper_of(8, OnATpu), LARGEST).memory == MemoryPlan(micro_batch_size=2)


def test_the_step_is_fitted_to_the_fullest_gpu_before_it_runs():
    plans = [fitted(on_two_gpus(free), LARGEST).memory for free in (999, 30, 8)]
    assert [(plan.micro_batch_size, plan.bfloat16) for plan in plans] == [(8, False), (2, False), (1, True)]
    with pytest.raises(aa.TrainingError, match="does not fit on one of the devices"):
        fitted(on_two_gpus(4), LARGEST)


def test_no_second_step_is_started_on_gpus_that_may_be_stuck():
    steps = []
    with pytest.raises(OutOfMemoryError, match="micro-batch-size"):
        recovering(lambda step: (steps.append(step), run_out_of_memory()), on_two_gpus(999))
    assert len(steps) == 1


@pytest.mark.slow
def test_a_run_that_loses_its_state_midway_goes_on_from_the_last_good_one(trainer, reference, tmp_path):
    steps = []

    def fail_once(step, metrics):
        steps.append(step)
        if len(steps) == 10:
            run_out_of_memory()

    run = aa.train(trainer.config(tmp_path / "run"), callbacks=[fail_once]).folder
    assert steps == [*range(1, 11), *range(9, 13)]  # the checkpoint is that of the evaluation after step 8
    assert_same_run(run, reference)
    checkpoints = Checkpoints(run / "checkpoints")
    assert [checkpoints.read(step).progress.memory["micro_batch_size"] for step in (8, 12)] == [2, 1]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
def test_a_run_under_a_real_memory_cap_ends_as_an_uncapped_one(trainer, tmp_path):
    command = [sys.executable, "-m", "tests.training.capped", trainer.data, tmp_path]
    environment = os.environ | {"MALLOC_ARENA_MAX": "1"}
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ran out of memory" in done.stdout and "micro-batches of 4" in done.stdout
    capped, free = (Checkpoints(tmp_path / run / "checkpoints").newest() for run in ("capped", "free"))
    assert capped.progress.memory["micro_batch_size"] < free.progress.memory["micro_batch_size"] == 8
    assert [line["step"] for line in lines_of(tmp_path / "capped")] == [1, 2]
    for name, array in free.arrays.items():
        np.testing.assert_allclose(capped.arrays[name], array, rtol=0, atol=1e-5, err_msg=name)


@pytest.mark.gpu
def test_the_step_recovers_when_a_real_gpu_is_exhausted():
    model = AutoAssign(ModelConfig(backbone=BackboneConfig(weights=None, depth=18)), rngs=nnx.Rngs(0))
    first = SyntheticTraining(model, 16 * jax.device_count(), MemoryPlan(micro_batch_size=16))
    expected, need = float(first().loss), first.compiled().memory_analysis().temp_size_in_bytes

    def step(stepper):
        _, metrics = stepper(stepper.new_state(tensors_of(model)), first.batch, 0.01, 0)
        return float(metrics.loss), stepper.memory

    gpu = jax.devices()[0]
    ballast = jax.numpy.zeros(((free_bytes(gpu) - need * 3 // 4) // 2**20, 2**18), device=gpu)
    try:
        ballast.block_until_ready()
        loss, plan = recovering(step, first.step)
    finally:
        ballast.delete()
    assert plan.micro_batch_size < 16 and not plan.bfloat16 and not plan.on_cpu
    assert loss == pytest.approx(expected, rel=1e-4)
