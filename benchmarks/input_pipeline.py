"""Images per second and core of the training input pipeline, with the transforms of `autoassign_1x`.

python benchmarks/input_pipeline.py path/to/coco [--split train] [--workers N ...]

With --workers, it prints the images per second of wall time for each number of threads.
"""

import argparse
import contextlib
import dataclasses
import itertools
import time
from pathlib import Path

from autoassign_jax import batches, load_config, open_dataset


def images_per_second(
    data_path: str | Path, *, split: str = "train", steps: int = 40, workers: int | None = None
) -> float:
    """Images read, transformed and batched per second: of CPU time, or with `workers` of wall time."""
    config = load_config("autoassign_1x")
    config = dataclasses.replace(config, data=dataclasses.replace(config.data, workers=workers))
    clock = time.perf_counter if workers else time.process_time
    dataset = open_dataset(data_path, split=split)
    with contextlib.closing(batches(dataset, config)) as first:
        next(first)  # warms the caches

    # A fresh pipeline, so that no batch is ready beforehand. What it prefetches in vain counts against it.
    with contextlib.closing(batches(dataset, config)) as timed:
        start = clock()
        images = sum(len(batch.indices) for batch in itertools.islice(timed, steps))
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
