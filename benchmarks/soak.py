"""Watch the memory of a long run of a small model, with evaluations and checkpoints. It fails if that grows.

python -m benchmarks.soak [--steps 2000]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from autoassign_jax.training.history import read_history
from benchmarks import runs

FLAGS = "--config quickstart --batch-size 2 --data.max-train-images 200 --data.max-val-images 16"
FLAGS += " --runtime.evaluations 20 --runtime.checkpoint-minutes 0.1 --runtime.no-report"
PARTS, ALLOWED_GROWTH = 5, 1.03


def resident_mib(steps: int) -> list[float]:
    """The median RSS in each fifth of the run."""
    samples: list[list[float]] = [[] for _ in range(PARTS)]
    with tempfile.TemporaryDirectory() as work:
        with psutil.Popen(runs.command(Path(work), *FLAGS.split(), "--steps", steps)) as process:
            while process.poll() is None:
                history = read_history(Path(work))
                if history and history[-1]["step"] < steps:
                    samples[history[-1]["step"] * PARTS // steps].append(process.memory_info().rss / 2**20)
                time.sleep(1)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
    return list(map(statistics.median, samples))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    sizes = resident_mib(parser.parse_args().steps)
    print("MiB in each fifth of the run:", *(f"{size:.0f}" for size in sizes))
    sys.exit("Memory grows." if sizes[-1] > ALLOWED_GROWTH * sizes[1] else 0)  # the first fifth compiles
