"""What `autoassign eval` gives: tables with a column for each model, JSON, and the report."""

import collections
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from autoassign_jax.cli.main import print_table
from autoassign_jax.data.dataset import Dataset
from autoassign_jax.errors import InputError
from autoassign_jax.evaluation.metrics import Evaluation

logger = logging.getLogger(__name__)

_MOST_CONFUSIONS = 10


class Outcome(NamedTuple):
    """How one model or results file did."""

    model: Path
    evaluation: Evaluation
    unreadable: list[str]
    """The names of the images that could not be read."""


def print_json(outcomes: Sequence[Outcome], split: str, *, with_errors: bool) -> None:
    """One object, or for several models a list of them. docs/evaluation.md has the keys."""
    records = []
    for model, evaluation, unreadable in outcomes:
        record: dict[str, object] = {"model": str(model)} if len(outcomes) > 1 else {}
        record |= evaluation.metrics
        record |= {
            "ap_per_class": evaluation.ap_per_class,
            "max_detections": evaluation.max_detections,
            "split": split,
            "images": len(evaluation.predictions),
            "unreadable": unreadable,
        }
        if with_errors:
            record["errors"] = evaluation.errors
        records.append(record)
    print(json.dumps(records if len(records) > 1 else records[0]))


def print_text(outcomes: Sequence[Outcome], *, with_errors: bool) -> None:
    """With one model the columns have no heading."""
    headings = ["", *(str(outcome.model) for outcome in outcomes)] if len(outcomes) > 1 else None

    def print_figures(columns: Sequence[Mapping[str, float | None]]) -> None:
        rows = [[name, *(_figure(column[name]) for column in columns)] for name in columns[0]]
        print_table(rows, headings=headings)

    evaluations = [outcome.evaluation for outcome in outcomes]
    print_figures([each.metrics for each in evaluations])
    caps = " and ".join(dict.fromkeys(f"{each.max_detections:,}" for each in evaluations))
    print(f"Up to {caps} detections count in an image.")
    print("\nAP per class")
    print_figures([each.ap_per_class for each in evaluations])
    if not with_errors:
        return
    print("\nAP50 lost to each kind of error")
    print_figures([each.errors["ap50_lost"] for each in evaluations])
    print("\nAP lost to loose boxes")
    print_figures([each.errors["loose_boxes"]["ap_lost"] for each in evaluations])
    thresholds = " and ".join(f"{each.errors['min_score']:.3g}" for each in evaluations)
    for key in ("precision", "recall"):
        print(f"\n{key.capitalize()} at the score {thresholds}")
        print_figures([each.errors[key] for each in evaluations])
    confusions = _commonest_confusions(evaluations)
    if confusions:
        print("\nThe commonest confusions (labelled -> detected)")
        print_table(confusions, headings=headings)


def _figure(value: float | None) -> str:
    return "-" if value is None or value < 0 else f"{value:.3f}"


def _commonest_confusions(evaluations: Sequence[Evaluation]) -> list[list[str]]:
    columns = [collections.Counter[str]() for _ in evaluations]
    for counts, evaluation in zip(columns, evaluations, strict=True):
        for cell in evaluation.errors["confusion"]:
            if cell["true"] != cell["predicted"]:
                sides = (
                    "(background)" if cell[side] is None else cell[side] for side in ("true", "predicted")
                )
                counts[" -> ".join(sides)] = cell["count"]
    commonest = sum(columns, collections.Counter[str]()).most_common(_MOST_CONFUSIONS)
    return [[pair, *(str(counts[pair]) for counts in columns)] for pair, _ in commonest]


def save_report(path: Path, dataset: Dataset, outcomes: Sequence[Outcome]) -> None:
    from autoassign_jax.viz.report import Subject, write_report  # matplotlib is slow to import

    names = _shortest_endings([outcome.model for outcome in outcomes])
    subjects = [Subject(name, outcome.evaluation) for name, outcome in zip(names, outcomes, strict=True)]
    note = ", in place of the earlier one" if path.exists() else ""
    try:
        write_report(path, dataset, subjects)
    except OSError as error:
        raise InputError(
            f"Cannot write the report {path}: {error.strerror}. Choose another --report."
        ) from error
    logger.info("Wrote the report %s%s.", path, note)


def _shortest_endings(paths: Sequence[Path]) -> list[str]:
    """Names that tell the models apart without their folders, since a report is passed on."""
    for length in range(1, max(len(path.parts) for path in paths) + 1):
        endings = ["/".join(path.parts[-length:]) for path in paths]
        if len(set(endings)) == len(set(paths)):
            return endings
    return list(map(str, paths))
