"""Train one small detector here and in mmdetection, with three seeds, for docs/performance.md.

python -m benchmarks.learning --mmdet-python path/to/venv/bin/python --data path/to/bccd
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks import pages, runs
from benchmarks.workers import ROOT

Result = tuple[float, float]
"""AP, and the seconds of the whole command."""


def theirs(python: str, data: Path, seed: int) -> Result:
    command = [python, "-m", "benchmarks.reference.train", "--data", str(data), "--seed", str(seed)]
    command += ["--backbone", "timm/resnet18.a1_in1k", "--optimizer", "adamw"]
    started = time.perf_counter()
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)["AP"], time.perf_counter() - started


def ours(data: Path, seed: int) -> Result:
    with tempfile.TemporaryDirectory() as work:
        flags = "--config", ROOT / "benchmarks/small_config.py", "--data", data, "--seed", seed
        run = runs.train(Path(work, "run"), *flags, environment={"JAX_COMPILATION_CACHE_DIR": work})
    return run.metrics["AP"], run.seconds


def row(name: str, results: tuple[Result, ...]) -> tuple[str, ...]:
    aps, seconds = zip(*results, strict=True)
    each = ", ".join(f"{ap:.3f}" for ap in aps)
    return name, each, f"{statistics.mean(aps):.3f}", f"{statistics.mean(seconds):.0f} s"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mmdet-python", required=True, help="has benchmarks/reference/requirements.txt")
    parser.add_argument("--data", required=True, type=Path, help="has train.json, val.json and images/")
    arguments = parser.parse_args()
    data = arguments.data.absolute()
    turns = [(theirs(arguments.mmdet_python, data, seed), ours(data, seed)) for seed in range(3)]
    rows = map(row, ("mmdetection", "autoassign-jax"), zip(*turns, strict=True))
    header = "", "AP of seeds 0, 1, 2", "Mean", "Time of a run"
    pages.publish("performance.md", "learning", pages.markdown_table(header, rows))
