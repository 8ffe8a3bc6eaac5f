"""Train the fast model beside its teacher on real data sets, for the second table of docs/deployment.md.

python -m benchmarks.teaching --data path/to/sets --work path/to/runs [ROW ...]

The teachers are the runs that `benchmarks.finetune` has left in --work, and a missing one is trained first.
Name some rows to run only those: the table keeps its other rows.
"""

import json
from pathlib import Path
from typing import NamedTuple

from PIL import Image

import autoassign_jax as aa
from benchmarks import pages
from benchmarks.finetune import measure, run_rows

HEADER = "Data set", "Flags", "AP", "AP50", "Share of the large model's AP", "Minutes"


class Row(NamedTuple):
    data: str
    has_teacher: bool = True
    unlabelled: str | None = None
    """The data set whose training photos are given without their labels."""

    @property
    def label(self) -> tuple[str, ...]:
        more = f", and `{self.unlabelled}`'s training photos as `--unlabelled`" if self.unlabelled else ""
        return f"`{self.data}`", f"`--teacher`{more}" if self.has_teacher else "None"


ROWS = {
    **{name: Row(name) for name in ("chess", "bccd", "aquarium")},
    "no-teacher": Row("aquarium", has_teacher=False),
    "unlabelled": Row("chess_5", unlabelled="chess"),
}


def training_photos(data: Path, folder: Path) -> Path:
    """A folder with the photos alone."""
    folder.mkdir(parents=True, exist_ok=True)
    for sample in aa.open_dataset(data, split="train"):
        Image.fromarray(sample.image).save(folder / f"{Path(sample.name).stem}.png", compress_level=1)
    return folder


def cells_of(name: str, sets: Path, work: Path) -> pages.Cells:
    row = ROWS[name]
    data, teacher = sets / row.data, work / row.data
    if not (teacher / "report.html").exists():
        measure(teacher, data, [])
    flags = ["--config", "finetune"] + ["--teacher", str(teacher)] * row.has_teacher
    if row.unlabelled:
        flags += ["--unlabelled", str(training_photos(sets / row.unlabelled, work / f"{name}-photos"))]
    result = measure(work / f"fast-{name}", data, flags)
    share = result["AP"] / json.loads((teacher / "eval.json").read_text())["AP"]
    return f"{result['AP']:.3f}", f"{result['AP50']:.3f}", f"{share:.0%}", f"{result['minutes']:.1f}"


if __name__ == "__main__":
    labels = {name: row.label for name, row in ROWS.items()}
    run_rows(__doc__, pages.Table("deployment.md", "teaching", HEADER, labels), cells_of)
