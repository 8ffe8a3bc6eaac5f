"""Time predictions with a small model on a CPU, and write their table in docs/performance.md.

python -m benchmarks.everyday --torch-python path/to/python --data path/to/aquarium
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import pages, runs, workload
from benchmarks.compare import OURS, speed
from benchmarks.workers import alternate

Row = tuple[str, ...]
THEIRS = "-m", "benchmarks.reference.everyday_jobs"
SHORT_RUN = "--config finetune --steps 40 --runtime.evaluations 1 --data.max-val-images 1 --runtime.no-report"
CALLS_PER_ROUND = 10


def prediction_rows(torch_python: str, model: Path, rounds: int) -> Iterator[Row]:
    exported = model.with_suffix(".onnx")
    export = "export", model, "--format", "onnx", "--out", exported, "--size", *workload.FRAME
    subprocess.run([sys.executable, "-m", "autoassign_jax", *map(str, export)], check=True)
    frame = [sys.executable, *THEIRS, "frame", exported], [*OURS, "frame", model]
    features = [torch_python, *THEIRS, "features"], [*OURS, "features"]
    for work, beside, commands in (
        ("`Detector.predict` with a `finetune` model, one frame of 384 x 512", "onnxruntime", frame),
        ("DINOv2-S features of one image of 448 x 448", "PyTorch's `transformers`", features),
    ):
        yield work, beside, *speed(work, *alternate(commands, rounds=CALLS_PER_ROUND * rounds))[1:]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch-python", required=True, help="has benchmarks/reference/requirements.txt")
    parser.add_argument("--data", required=True, type=Path)
    parser.add_argument("--rounds", type=int, default=3, help=f"of {CALLS_PER_ROUND} calls on each side")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        run = Path(work, "run")
        runs.train(run, *SHORT_RUN.split(), "--data", given.data.absolute())
        rows = list(prediction_rows(given.torch_python, run, given.rounds))
    table = pages.markdown_table(("Work", "Beside", "Theirs", "Ours", "Result"), rows)
    pages.publish("performance.md", "everyday", f"On {pages.machine()}:\n\n{table}")
