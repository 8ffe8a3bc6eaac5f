"""`autoassign check-data`."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from autoassign_jax.cli.train import DEFAULT_CONFIG
from autoassign_jax.config.data import BoxFormat
from autoassign_jax.errors import InputError
from autoassign_jax.files import cache_directory

if TYPE_CHECKING:
    from autoassign_jax.data.dataset import Sample
    from autoassign_jax.formats.survey import Survey

logger = logging.getLogger(__name__)

_SHEET_PICTURES = 16
_EXAMPLES = 10


@dataclasses.dataclass(frozen=True)
class Arguments:
    """Show what would be read from a data set, and every problem in it. Exits with 2 if any is an error."""

    path: tyro.conf.Positional[Path]
    """A TFDS directory, a data set's folder or its annotation file."""
    split: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None
    """Check only this split."""
    images: Annotated[Path | None, tyro.conf.arg(metavar="DIR")] = None
    """The image folder, where it cannot be found."""
    box_format: BoxFormat | None = None
    """What the four numbers of a box are, where a CSV or metadata.jsonl file does not say: two corners
    (xyxy), the top left corner and the size (xywh), or the centre and the size (cxcywh)."""
    config: Annotated[str, tyro.conf.arg(metavar="FILE-or-NAME")] = DEFAULT_CONFIG
    """The config that you will train with. It decides which boxes are too small, and whether images
    without boxes are trained on."""
    sheet: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None
    """Where to write the contact sheet. Without it, in the cache folder."""
    all: tyro.conf.FlagCreatePairsOff[bool] = False
    """List every problem, not only the first ten of each kind."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print JSON, with every problem."""


def main(argv: Sequence[str]) -> int:
    """Check a data set, draw its contact sheet, and print the findings."""
    arguments = tyro.cli(Arguments, args=list(argv), prog="autoassign check-data")

    from autoassign_jax.config.files import load_config
    from autoassign_jax.data.problems import printable, summarize
    from autoassign_jax.formats.detect import detect
    from autoassign_jax.formats.survey import survey

    config = load_config(arguments.config)
    catalog = detect(arguments.path, arguments.images, arguments.box_format or config.data.box_format)
    found = survey(catalog, arguments.split, config)
    sheet = _draw_sheet(found, arguments.sheet)
    errors = sum(problem.severity == "error" for problem in found.problems)
    if arguments.json:
        problems = list(map(dataclasses.asdict, found.problems))
        print(json.dumps({**found.figures, "contact_sheet": sheet and str(sheet), "problems": problems}))
    else:
        _print_figures(found.figures)
        for severity in ("error", "warning"):
            own = [problem for problem in found.problems if problem.severity == severity]
            for paragraph in summarize(own, examples=None if arguments.all else _EXAMPLES):
                print(f"\n{severity.capitalize()}: {paragraph}")
        print(f"\nErrors: {errors:,}. Warnings: {len(found.problems) - errors:,}.")
        if sheet:
            print(f"Contact sheet: {printable(str(sheet))}")
    if errors and arguments.json:
        logger.error('The data set has errors: %d. They are listed under "problems".', errors)
    return 2 if errors else 0


def _draw_sheet(found: "Survey", path: Path | None) -> Path | None:
    from autoassign_jax.remote import require_local
    from autoassign_jax.viz.boxes import save_picture
    from autoassign_jax.viz.contact_sheet import contact_sheet, sample_tile

    require_local(path, "--sheet")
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
    tiles = [sample_tile(sample, found.usable[split].class_names) for split, sample in chosen]
    picture = contact_sheet(tiles, [f"{split}: {sample.name}" for split, sample in chosen])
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
    from autoassign_jax.data.problems import printable

    print(f"{figures['format']} in {printable(figures['path'])}\n")
    columns = [*figures["splits"].items(), *([("total", figures)] if len(figures["splits"]) > 1 else [])]
    rows = [["", *(name for name, _ in columns)]]
    for key in ("images", "images_without_boxes", "boxes"):
        rows.append([key.replace("_", " "), *(f"{counts[key]:,}" for _, counts in columns)])
    for name in figures["class_names"]:
        rows.append([f"  {name}", *(f"{counts['boxes_per_class'].get(name, 0):,}" for _, counts in columns)])
    _print_table(rows)
    sides = figures["box_sides"]
    if sides:
        print()
        rows = [[f"  {view}", *(f"{side:.0f}" for side in row.values())] for view, row in sides.items()]
        _print_table([["box side in pixels", *sides["annotated"]], *rows])


def _print_table(rows: list[list[str]]) -> None:
    from rich.cells import cell_len

    from autoassign_jax.data.problems import printable

    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        print(row[0] + gaps[0], *(gap + cell for gap, cell in zip(gaps[1:], row[1:], strict=True)), sep="   ")
