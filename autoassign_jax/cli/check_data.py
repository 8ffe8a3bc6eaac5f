"""`autoassign check-data`."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from autoassign_jax.cli.main import print_table
from autoassign_jax.cli.train import DEFAULT_CONFIG
from autoassign_jax.config.data import BoxFormat
from autoassign_jax.data.problems import Problem, printable, summarize
from autoassign_jax.errors import InputError
from autoassign_jax.files import cache_directory

if TYPE_CHECKING:
    from autoassign_jax.data.dataset import Sample
    from autoassign_jax.survey import Survey

logger = logging.getLogger(__name__)

_SHEET_PICTURES = 16
_EXAMPLES = 10


@dataclasses.dataclass(frozen=True)
class Arguments:
    """Show what would be read from a data set, every problem in it, and the settings that training would
    choose for it. Exits with 2 if any problem is an error."""

    path: tyro.conf.Positional[Path]
    """A TFDS directory, a data set's folder or its annotation file."""
    split: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None
    """Check only this split, and choose the settings for it."""
    images: Annotated[Path | None, tyro.conf.arg(metavar="DIR")] = None
    """The image folder, where it cannot be found."""
    box_format: BoxFormat | None = None
    """What the four numbers of a box are, where a CSV or metadata.jsonl file does not say: two corners
    (xyxy), the top left corner and the size (xywh), or the centre and the size (cxcywh)."""
    config: Annotated[str, tyro.conf.arg(metavar="FILE-or-NAME")] = DEFAULT_CONFIG
    """The config that you will train with. It decides which settings are left to the data, which boxes are
    too small, and whether images without boxes are trained on."""
    sheet: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None
    """Where to write the contact sheet. Without it, in the cache folder."""
    all: tyro.conf.FlagCreatePairsOff[bool] = False
    """List every problem, not only the first ten of each kind."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print JSON, with every problem."""


def main(argv: Sequence[str]) -> int:
    """Check a data set, draw its contact sheet, and print the findings."""
    arguments = tyro.cli(Arguments, args=list(argv), prog="autoassign check-data")

    from autoassign_jax.formats.detect import detect
    from autoassign_jax.remote import require_local
    from autoassign_jax.survey import survey
    from autoassign_jax.training.config_files import load_config

    require_local(arguments.sheet, "--sheet")
    config = load_config(arguments.config)
    catalog = detect(arguments.path, arguments.images, arguments.box_format or config.data.box_format)
    found = survey(catalog, arguments.split, config)
    sheet = _draw_sheet(found, arguments.sheet)
    errors = sum(problem.severity == "error" for problem in found.problems)
    if arguments.json:
        problems = list(map(dataclasses.asdict, found.problems))
        print(json.dumps({**found.figures, "contact_sheet": sheet and str(sheet), "problems": problems}))
        if errors:
            logger.error('The data set has errors: %d. They are listed under "problems".', errors)
    else:
        _print_figures(found.figures)
        _print_problems(found.problems, None if arguments.all else _EXAMPLES)
        if sheet:
            print(f"Contact sheet: {printable(str(sheet))}")
    return 2 if errors else 0


def _draw_sheet(found: "Survey", path: Path | None) -> Path | None:
    from autoassign_jax.viz.boxes import contact_sheet, draw_thumbnail, save_picture

    # By name, so that an image in both train and trainval is shown once.
    samples: dict[object, tuple[str, Sample]] = {}
    for split, dataset in found.usable.items():
        for sample in dataset:
            samples.setdefault((sample.name, sample.origin and sample.origin.file), (split, sample))
    if not samples:
        return None
    listed = list(samples.values())
    count = min(_SHEET_PICTURES, len(listed))
    chosen = [listed[position * len(listed) // count] for position in range(count)]
    thumbnails = [
        draw_thumbnail(sample.image, sample.boxes, sample.labels, found.usable[split].class_names)
        for split, sample in chosen
    ]
    picture = contact_sheet(thumbnails, [f"{split}: {sample.name}" for split, sample in chosen])
    digest = hashlib.sha256(ascii(found.figures["path"]).encode()).hexdigest()[:10]
    target = path.expanduser() if path else cache_directory() / "contact-sheets" / f"{digest}.jpg"
    try:
        save_picture(target, picture)
    except InputError as error:
        if path:
            raise
        logger.warning("%s Choose another place with --sheet.", error)
        return None
    return target


def _print_figures(figures: dict[str, Any]) -> None:
    print(f"{figures['format']} in {printable(figures['path'])}\n")
    columns = list(figures["splits"].items())
    if len(columns) > 1:
        columns.append(("total", figures))
    rows = []
    for key in ("images", "images_without_boxes", "boxes"):
        rows.append([key.replace("_", " "), *(f"{counts[key]:,}" for _, counts in columns)])
    for name in figures["class_names"]:
        rows.append([f"  {name}", *(f"{counts['boxes_per_class'].get(name, 0):,}" for _, counts in columns)])
    print_table(rows, headings=["", *(name for name, _ in columns)])
    sides = figures["box_sides"]
    if sides:
        print()
        rows = [[f"  {kind}", *(f"{side:.0f}" for side in row.values())] for kind, row in sides.items()]
        print_table(rows, headings=["box side in pixels", *sides["annotated"]])


def _print_problems(problems: Sequence[Problem], examples: int | None) -> None:
    errors = [problem for problem in problems if problem.severity == "error"]
    warnings = [problem for problem in problems if problem.severity == "warning"]
    for label, own in (("Error", errors), ("Warning", warnings)):
        for paragraph in summarize(own, examples=examples):
            print(f"\n{label}: {paragraph}")
    print(f"\nErrors: {len(errors):,}. Warnings: {len(warnings):,}.")
