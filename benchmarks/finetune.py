"""Fine-tune on real data sets, for the table of docs/finetune.md.

python -m benchmarks.finetune --data path/to/sets --work path/to/runs [ROW ...]

All rows take about an hour on two cores. Name some to run only those: the table keeps its other rows.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import pages, runs

HEADER = "Data set", "Flags", "AP", "AP50", "Minutes", "Peak GiB"


class Row(NamedTuple):
    data: str
    flags: str = ""

    @property
    def label(self) -> tuple[str, ...]:
        return f"`{self.data}`", f"`{self.flags}`" if self.flags else "None"


ROWS = {
    **{name: Row(name) for name in ("chess_5", "chess", "bccd", "nuclei", "aerial_cars", "aquarium")},
    "seed-1": Row("aquarium", "--seed 1"),
    "seed-2": Row("aquarium", "--seed 2"),
    "no-head": Row("aquarium", "--init-head None"),
    "longer": Row("aquarium", "--steps 2160"),
}


def measure(out: Path, data: Path, flags: Sequence[str]) -> dict[str, Any]:
    """One whole command, from an empty compilation cache."""
    shutil.rmtree(out, ignore_errors=True)  # an interrupted run would resume, and so seem quicker
    with tempfile.TemporaryDirectory() as cache:
        started = time.perf_counter()
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
        process = subprocess.Popen(runs.command(out, "--data", data, *flags), env=environment)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The run in {out} failed.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 2**10)
    cost = {"minutes": (time.perf_counter() - started) / 60, "gib": peak / 2**30}
    return json.loads((out / "eval.json").read_text()) | cost


def cells_of(name: str, sets: Path, work: Path) -> pages.Cells:
    result = measure(work / name, sets / ROWS[name].data, ROWS[name].flags.split())
    car = result["ap_per_class"].get("car")
    return (
        f"{result['AP']:.3f}" + (f" (`car` {car:.3f})" if car is not None else ""),
        f"{result['AP50']:.3f}",
        f"{result['minutes']:.1f}",
        f"{result['gib']:.1f}",
    )


def run_rows(
    description: str | None, table: pages.Table, measured: Callable[[str, Path, Path], pages.Cells]
) -> None:
    """Measure the rows that the command line names, and publish each as soon as it is known."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", required=True, type=Path, help="has a folder for each data set")
    parser.add_argument("--work", required=True, type=Path)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(table.labels))
    given = parser.parse_args()
    for name in given.rows or table.labels:
        table.publish_row(name, measured(name, given.data, given.work))


if __name__ == "__main__":
    labels = {name: row.label for name, row in ROWS.items()}
    run_rows(__doc__, pages.Table("finetune.md", "finetune", HEADER, labels), cells_of)
