"""Images per second and core of the training input pipeline, with the recipe's transforms.

python benchmarks/input_pipeline.py path/to/coco [--split train] [--workers N ...]

With --workers, it prints the images per second of wall time for each number of threads.
"""

import argparse
import contextlib
import dataclasses
import itertools
import time
from pathlib import Path

from autoassign_jax.config.files import load_config
from autoassign_jax.data.loader import train_batches
from autoassign_jax.data.open import open_dataset
from autoassign_jax.data.plan import BatchPlan
from autoassign_jax.data.subset import training_subset

BATCH_SIZE = 16


def images_per_second(
    data_path: str | Path, *, split: str = "train", steps: int = 40, workers: int | None = None
) -> float:
    """Images read, transformed and batched per second: of CPU time, or with `workers` of wall time."""
    config = dataclasses.replace(load_config("autoassign_1x").data, workers=workers)
    clock = time.perf_counter if workers else time.process_time
    dataset = training_subset(open_dataset(data_path, split=split), config, [])
    plan = BatchPlan(dataset, config, batch_size=BATCH_SIZE, seed=0)
    with contextlib.closing(train_batches(plan, start_step=0)) as batches:
        next(batches)  # warms the caches

    # A fresh pipeline, so that no batch is ready beforehand. What it prefetches in vain counts against it.
    start = clock()
    with contextlib.closing(train_batches(plan, start_step=0)) as batches:
        images = sum(len(batch.indices) for batch in itertools.islice(batches, steps))
    return images / (clock() - start)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a TFDS directory, a data set's folder or its annotation file")
    parser.add_argument("--split", default="train")
    parser.add_argument("--workers", type=int, nargs="+", metavar="N")
    arguments = parser.parse_args()
    for workers in arguments.workers or [None]:
        speed = round(images_per_second(arguments.data, split=arguments.split, workers=workers), 1)
        print(f"{speed} images/s " + (f"with {workers} workers" if workers else "per core"))
