"""Trains twice in one process: freely, then under a memory cap that the micro-batch really exceeds."""

import logging
import resource
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import psutil

from autoassign_jax import build_model, train
from autoassign_jax.ops.compiler import cpu_barrier
from autoassign_jax.structures import Batch
from autoassign_jax.training.compiled_step import CompiledStep
from autoassign_jax.training.step import MemoryPlan
from tests.training.runs import Trainer
from tests.training.tiny import Patches


class Hungry(Patches):
    """Holds 128 MiB for each image, with little arithmetic."""

    def __call__(self, x):
        first, *rest = super().__call__(x)
        spread = cpu_barrier(first[..., None] * jnp.linspace(1, 2, 2**16))
        return [spread[..., 0], *rest]


def main(data, folder):
    jax.config.update("jax_platforms", "cpu")
    logging.basicConfig(stream=sys.stdout, force=True)
    fields = {
        "batch_size": 8,
        "runtime.micro_batch_size": 8,
        "model.backbone.build": Hungry,
        "data.max_val_images": 1,
        "data.workers": 0,
        "schedule.epochs": 1,
    }
    trainer = Trainer(Path(data))
    free, capped = (trainer.config(Path(folder, name), **fields) for name in ("free", "capped"))
    train(free)
    step = CompiledStep(capped, build_model(capped, ["a", "b", "c"]).config, MemoryPlan(micro_batch_size=8))
    need = step.compiled(Batch.abstract(8, (64, 64), 8)).memory_analysis()
    cap = psutil.Process().memory_info().data + need.temp_size_in_bytes * 3 // 4
    resource.setrlimit(resource.RLIMIT_DATA, (cap, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    train(capped)


if __name__ == "__main__":
    main(*sys.argv[1:])
