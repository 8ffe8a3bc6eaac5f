"""Score and time the fast and the large model in each runtime, for the table of docs/deployment.md.

python -m benchmarks.deployment --data path/to/chess runs/finetune runs/finetune_auto
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import autoassign_jax as aa
from benchmarks import pages
from benchmarks.runtimes import RUNTIMES, Run

HEADER = "Model", "Runtime", "AP", "Milliseconds a frame", "File (MB)"
TURNS, FRAMES_PER_TURN = 5, 10
PAUSE_SECONDS = 0.3
"""A runtime's threads spin for a while after its last call, on the cores that the next one needs."""


def exported(run: Path, folder: Path, precision: str) -> Path:
    path = folder / f"{precision}.onnx"
    flags = "--format", "onnx", "--precision", precision, "--out", path
    subprocess.run([sys.executable, "-m", "autoassign_jax", "export", run, *flags], check=True)
    return path


def running_in(path: Path, run: Run) -> aa.Detector:
    """The file's detector, with another runtime in onnxruntime's place."""
    detector = aa.Detector.load(path)
    detector._session.run = run  # type: ignore[attr-defined]
    return detector


def variants(run: Path, folder: Path) -> Iterator[tuple[str, aa.Detector, Path]]:
    """Each way to run a model, with the file that holds its weights."""
    yield "JAX", aa.Detector.load(run), next(run.glob("model/*.safetensors"))
    path = exported(run, folder, "float32")
    for name, runtime in RUNTIMES.items():
        yield name, running_in(path, runtime(path)), path
    path = exported(run, folder, "int8")
    yield "onnxruntime, int8 file", aa.Detector.load(path), path


def milliseconds(calls: list[Callable[[], object]]) -> list[float]:
    """The median of each call. They take turns, so that a busy machine slows all alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(TURNS):
        for call, own in zip(calls, times, strict=True):
            time.sleep(PAUSE_SECONDS)
            call()
            for _ in range(FRAMES_PER_TURN):
                started = time.perf_counter()
                call()
                own.append(1000 * (time.perf_counter() - started))
    return list(map(statistics.median, times))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=Path)
    parser.add_argument("fast", type=Path, help="a run of the finetune config")
    parser.add_argument("large", type=Path, help="a run of finetune_auto")
    given = parser.parse_args()
    val = aa.open_dataset(given.data, split="val")
    with tempfile.TemporaryDirectory() as work:
        models = {"Fast": given.fast, "Large": given.large}
        ways = [(model, *way) for model, run in models.items() for way in variants(run, Path(work, model))]
        frame = val[0].image
        times = milliseconds([lambda x=detector: x.predict(frame) for _, _, detector, _ in ways])
        rows = [
            (
                *(model, runtime),
                f"{aa.evaluate(detector, val).metrics['AP']:.3f}",
                f"{each:.0f}",
                f"{file.stat().st_size / 1e6:.1f}",
            )
            for (model, runtime, detector, file), each in zip(ways, times, strict=True)
        ]
    pages.publish(
        "deployment.md", "deployment", f"On {pages.machine()}:\n\n{pages.markdown_table(HEADER, rows)}"
    )
