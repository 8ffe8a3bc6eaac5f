"""Train the quickstart with each of the paper's switches, and write the table of docs/ablations.md.

python -m benchmarks.ablations
"""

import tempfile
from pathlib import Path

from benchmarks import pages, runs

COMMON = "--config quickstart --steps 200 --runtime.no-report"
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
    rows = []
    for name, flags in VARIANTS.items():
        with tempfile.TemporaryDirectory() as work:
            metrics = runs.train(Path(work), *COMMON.split(), *flags.split()).metrics
        rows.append(
            (name, flags and f"`{flags}`", *(f"{metrics[key]:.3f}" for key in ("AP", "AP50", "AP75")))
        )
    header = "Variant", "Flags", "AP", "AP50", "AP75"
    pages.publish("ablations.md", "ablations", pages.markdown_table(header, rows))
