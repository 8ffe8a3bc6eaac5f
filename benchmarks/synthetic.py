"""The trainer's own step on a made-up batch. It needs JAX, Flax, optax and NumPy alone."""

import numpy as np

from autoassign_jax import AutoAssign, Config, Targets
from autoassign_jax.structures import Batch
from autoassign_jax.training.step import MemoryPlan, StepMetrics
from autoassign_jax.training.stepper import Stepper
from autoassign_jax.weights.tensors import tensors_of
from benchmarks import workload


def targets(batch: int, count: int) -> Targets:
    boxes, labels = workload.ground_truth(batch, count)
    return Targets(boxes, labels, np.ones(labels.shape, bool))


class SyntheticTraining:
    """Each call starts one step."""

    def __init__(self, model: AutoAssign, batch_size: int, memory: MemoryPlan) -> None:
        self.stepper = Stepper(Config(batch_size=batch_size), model.config, memory)
        self.state = self.stepper.new_state(tensors_of(model))
        sizes = np.tile(np.int32([workload.HEIGHT, workload.WIDTH]), (batch_size, 1))
        truth = targets(batch_size, workload.TYPICAL_BOXES)
        batch = Batch(workload.images(batch_size), sizes, truth, np.arange(batch_size, dtype=np.int32))
        (self.batch,) = self.stepper.prefetch([batch])

    def compiled(self) -> object:
        return self.stepper.compiled((workload.HEIGHT, workload.WIDTH), workload.TYPICAL_BOXES)

    def __call__(self) -> StepMetrics:
        self.state, metrics = self.stepper(self.state, self.batch, workload.FIRST_RATE, 0)
        return metrics
