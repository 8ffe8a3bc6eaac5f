"""Fine-tune on four real data sets and two made here, for docs/finetune.md and docs/ablations.md.

python -m benchmarks.finetune --data path/to/sets --work path/to/runs [ROW ...]

All rows take about five hours on two cores. Name some to run only those: the tables keep their other rows.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import finetune_sets, pages, runs

TURNS = "--data.augment.vertical-flip-probability 0.5 --data.augment.quarter-turn-probability 0.5"


class Row(NamedTuple):
    data: str
    change: str = ""
    """What differs from `finetune_auto`, in words. A row without a change is timed."""
    flags: str = ""


ROWS = {
    "aquarium": Row("aquarium"),
    "bccd": Row("bccd"),
    "nuclei": Row("nuclei"),
    "aerial_cars": Row("aerial_cars"),
    "aquarium_20": Row("aquarium_20"),
    "scenes_10000": Row("scenes_10000"),
    "seed-1": Row("aquarium", "A second seed", "--seed 1"),
    "seed-2": Row("aquarium", "A third seed", "--seed 2"),
    "no-dinov2": Row(
        "aquarium",
        "A frozen ResNet-18 in place of DINOv2",
        "--seed 1 --backbone timm/resnet18.a1_in1k --model.backbone.frozen-stages 4",
    ),
    "no-pretrained-detail": Row(
        "aquarium",
        "Random weights in the ResNet's two stages",
        "--seed 1 --model.backbone.vit.detail-weights None --model.backbone.depth 18",
    ),
    "no-muon": Row(
        "aquarium",
        "AdamW in place of Muon",
        "--seed 1 --optimizer.name adamw --optimizer.learning-rate 1.5e-3",
    ),
    "no-mosaic": Row("aquarium", "No mosaic", "--seed 1 --data.augment.mosaic-probability 0"),
    "no-last-stretch": Row("aquarium", "Mosaics to the last step", "--seed 1 --data.augment.mosaic-until 1"),
    "no-zoom": Row("aquarium", "No zoom", "--seed 1 --data.augment.scale-range 1 1"),
    "no-ema": Row("aquarium", "No EMA", "--seed 1 --optimizer.average-decay None"),
    "longer": Row("aquarium", "Four times the steps", "--seed 1 --steps 4400"),
    "turns": Row("aerial_cars", "Vertical flips and quarter turns", TURNS),
    "no-tiles": Row("aerial_cars", "The same, with no tiles", f"{TURNS} --decode.tile 0"),
}
MADE_SETS = {"aquarium_20": finetune_sets.write_few_photos, "scenes_10000": finetune_sets.write_many_scenes}


@contextlib.contextmanager
def folder_of(name: str, data: Path) -> Iterator[Path]:
    """A data set's folder in `data`, or a temporary one for a set that is made here."""
    if name not in MADE_SETS:
        yield data / name
        return
    with tempfile.TemporaryDirectory() as scratch:
        MADE_SETS[name](Path(scratch, name), data)
        yield Path(scratch, name)


def measure(out: Path, data: Path, flags: str) -> dict[str, Any]:
    """One whole command, from an empty compilation cache."""
    shutil.rmtree(out, ignore_errors=True)  # an interrupted run would resume, and so seem quicker
    with tempfile.TemporaryDirectory() as cache:
        started = time.perf_counter()
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
        process = subprocess.Popen(runs.command(out, "--data", data, *flags.split()), env=environment)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The run in {out} failed.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 2**10)
    cost = {"minutes": (time.perf_counter() - started) / 60, "gib": peak / 2**30}
    return json.loads((out / "eval.json").read_text()) | cost


def publish(name: str, result: dict[str, Any]) -> None:
    """Put a row's result into its table, which keeps its other rows."""
    car = result["ap_per_class"].get("car")
    scores = (
        f"{result['AP']:.3f}" + (f" (`car` {car:.3f})" if car is not None else ""),
        f"{result['AP50']:.3f}",
    )
    if ROWS[name].change:
        page, section = "ablations.md", "variants"
        header, cells = ("Data set", "Change", "Flags", "AP", "AP50"), scores
    else:
        page, section = "finetune.md", "finetune"
        header = "Data set", "AP", "AP50", "Minutes", "Peak GiB"
        cells = *scores, f"{result['minutes']:.1f}", f"{result['gib']:.1f}"
    width = len(header) - len(cells)
    table = {row[:width]: row[width:] for row in pages.published_rows(page, section)}
    table[_label(ROWS[name])] = cells
    rows = [label + table[label] for label in map(_label, ROWS.values()) if label in table]
    pages.publish(page, section, pages.markdown_table(header, rows))


def _label(row: Row) -> tuple[str, ...]:
    return (f"`{row.data}`", row.change, f"`{row.flags}`") if row.change else (f"`{row.data}`",)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=Path, help="has a folder for each data set")
    parser.add_argument("--work", required=True, type=Path)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    arguments = parser.parse_args()
    for name in arguments.rows or ROWS:
        with folder_of(ROWS[name].data, arguments.data) as folder:
            publish(name, measure(arguments.work / name, folder, ROWS[name].flags))
