"""Trains twice in one process: freely, then under a memory cap that the micro-batch really exceeds."""

import logging
import resource
import sys
from pathlib import Path

import jax
import psutil

from autoassign_jax import train
from autoassign_jax.training.run import open_run
from tests.training.runs import Trainer


def main(data, folder):
    jax.config.update("jax_platforms", "cpu")
    logging.basicConfig(stream=sys.stdout)
    fields = {
        "batch_size": 16,
        "runtime.micro_batch_size": 16,
        "model.channels": 32,
        "data.resize.long_side": 1024,
        "data.resize.short_side": 1024,
        "data.max_val_images": 1,
        "data.workers": 0,
        "schedule.epochs": 2,
    }
    free, capped = (
        Trainer(Path(data), None).config(Path(folder, name), **fields) for name in ("free", "capped")
    )
    train(free)
    with open_run(capped) as run:
        need = run.first_stepper().compiled(run.plan.shapes[0], run.plan.max_boxes).memory_analysis()
    cap = psutil.Process().memory_info().data + need.temp_size_in_bytes * 19 // 20
    resource.setrlimit(resource.RLIMIT_DATA, (cap, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    train(capped)


if __name__ == "__main__":
    main(*sys.argv[1:])
