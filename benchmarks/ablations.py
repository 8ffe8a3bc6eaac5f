"""Train a small detector with each of the paper's switches, and write the table of docs/ablations.md.

python -m benchmarks.ablations --data path/to/bccd
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks import pages, runs
from benchmarks.workers import ROOT

VARIANTS = {
    "The full method": "",
    "The same, with another seed": "--seed 1",
    "One centre prior for all classes": "--model.center-prior shared",
    "A fixed centre prior": "--model.center-prior fixed",
    "No centre prior": "--model.center-prior none",
    "Confidence from the class alone": "--loss.confidence class",
    "Confidence from the location alone": "--loss.confidence location",
    "No objectness": "--model.no-objectness",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=Path)
    common, rows = ("--config", ROOT / "benchmarks/small_config.py", "--data", parser.parse_args().data), []
    for name, flags in VARIANTS.items():
        with tempfile.TemporaryDirectory() as work:
            metrics = runs.train(Path(work), *common, *flags.split()).metrics
        rows.append(
            (name, flags and f"`{flags}`", *(f"{metrics[key]:.3f}" for key in ("AP", "AP50", "AP75")))
        )
    header = "Variant", "Flags", "AP", "AP50", "AP75"
    pages.publish("ablations.md", "ablations", pages.markdown_table(header, rows))
