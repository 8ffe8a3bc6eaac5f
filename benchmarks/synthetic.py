"""The trainer's own step on a made-up batch. It needs JAX, Flax, optax and NumPy alone."""

import dataclasses
import timeit
from typing import Any

import jax.numpy as jnp
import numpy as np

from autoassign_jax import AutoAssign, Config, ModelConfig, OptimizerConfig, Targets
from autoassign_jax.config.model import Convolution
from autoassign_jax.models.tensors import tensors_of
from autoassign_jax.structures import Batch
from autoassign_jax.training.compiled_step import CompiledStep
from autoassign_jax.training.step import MemoryPlan, StepMetrics
from benchmarks import workload

Shape = tuple[int, int]


def targets(batch: int, count: int, shape: Shape = workload.FULL_SIZE) -> Targets:
    boxes, labels = workload.ground_truth(batch, count, shape)
    return Targets(boxes, labels, np.ones(labels.shape, bool))


def flops_per_image(model: ModelConfig, convolution: Convolution, shape: Shape = workload.FULL_SIZE) -> float:
    """XLA's count for a step on one image. With "xla" it is that of convolutions done the plain way."""
    model = dataclasses.replace(model, convolution=convolution)
    step = CompiledStep(Config(batch_size=1), model, MemoryPlan(micro_batch_size=1, on_cpu=True))
    return step.trace(Batch.abstract(1, shape, workload.TYPICAL_BOXES)).lower().cost_analysis()["flops"]


def peak_flops(side: int, dtype: str) -> float:
    """Operations per second of a product of two square matrices, at best."""
    x = jnp.asarray(np.random.default_rng(0).standard_normal((side, side), np.float32), dtype)
    return 2 * side**3 / min(timeit.repeat(lambda: (x @ x).block_until_ready(), number=1, repeat=10))


class SyntheticTraining:
    """Each call starts one step."""

    def __init__(
        self,
        model: AutoAssign,
        batch_size: int,
        memory: MemoryPlan,
        *,
        shape: Shape = workload.FULL_SIZE,
        optimizer: OptimizerConfig = OptimizerConfig(),
    ) -> None:
        self.step = CompiledStep(Config(batch_size=batch_size, optimizer=optimizer), model.config, memory)
        self.state = self.step.new_state(tensors_of(model))
        sizes = np.tile(np.int32(shape), (batch_size, 1))
        truth = targets(batch_size, workload.TYPICAL_BOXES, shape)
        batch = Batch(workload.images(batch_size, shape), sizes, truth, np.arange(batch_size, dtype=np.int32))
        (self.batch,) = self.step.prefetch([batch])

    def compiled(self) -> Any:
        return self.step.compiled(self.batch)

    def __call__(self) -> StepMetrics:
        self.state, metrics = self.step(self.state, self.batch, workload.FIRST_RATE, 0)
        return metrics
