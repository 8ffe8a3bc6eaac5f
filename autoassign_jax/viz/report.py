"""The report: a training run or an evaluation on one page that needs no other file.

This module works out what the page shows. Its words and markup are in report.html.jinja.
"""

import base64
import collections
import functools
import io
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from autoassign_jax.data.classes import stray_classes
from autoassign_jax.data.dataset import Dataset, shown_name
from autoassign_jax.data.problems import printable
from autoassign_jax.errors import InputError
from autoassign_jax.evaluation.analysis import Confusion, Suspect
from autoassign_jax.evaluation.metrics import Evaluation, is_federated, what_counts
from autoassign_jax.evaluation.tightness import EDGES, SMALL_AREA
from autoassign_jax.files import write_text
from autoassign_jax.inference.selection import at_least
from autoassign_jax.remote import Place
from autoassign_jax.structures import CenterPrior
from autoassign_jax.viz import figures
from autoassign_jax.viz.boxes import Picture, contact_sheet, draw_thumbnail, save_picture
from autoassign_jax.viz.figures import History

PICTURE = "detections.png"
PAGE = "report.html"

_PICTURED_IMAGES = 9
_EXAMPLES = 4
_JPEG_QUALITY = 88
_MOST_CONFUSED_CLASSES = 20
_OTHER_CLASSES = -1

# What the advice rests on
_WORTH_MENTION = 0.01
"""The least gain in AP that is worth a user's time."""
_FEW_BOXES = 30
_LOOSER_IOU = 0.03
"""A kind of object has looser boxes than the others if its median IoU is lower by this much."""
_SMALL_RATIO = 0.5
"""Small objects are weak if their AP is under this share of that of larger ones."""
_BETTER_F1_SHIFT = 0.05

Context = dict[str, Any]
"""Values for the template."""


class Subject(NamedTuple):
    """A model or a results file, and how it did. A training run also has its prior, history and images."""

    name: str
    evaluation: Evaluation
    prior: CenterPrior | None = None
    history: History = ()
    train: Dataset | None = None


def write_run_report(
    folder: Place,
    dataset: Dataset,
    evaluation: Evaluation,
    *,
    prior: CenterPrior,
    history: History,
    train: Dataset | None = None,
    with_page: bool,
) -> None:
    """Write a picture of the first images with their detections, and the page, into a run's folder."""
    thumbnails, captions = [], []
    for sample, found in zip(dataset[:_PICTURED_IMAGES], evaluation.predictions, strict=False):
        boxes, scores, labels = at_least(found, evaluation.analysis.min_score)
        try:
            thumbnails.append(draw_thumbnail(sample.image, boxes, labels, dataset.class_names, scores))
        except (InputError, OSError):  # lost since it was scored, which need not cost the run its end
            continue
        captions.append(shown_name(sample))
    save_picture(folder / PICTURE, contact_sheet(thumbnails, captions))
    if with_page:
        write_report(
            folder / PAGE, dataset, [Subject(Path(folder).resolve().name, evaluation, prior, history, train)]
        )


def write_report(path: Place, dataset: Dataset, models: Sequence[Subject]) -> None:
    """Write the page, with a section for each model."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("autoassign_jax", "viz"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(fraction=_fraction, thousands="{:,}".format, svg_address=_svg_address)
    page = environment.get_template("report.html.jinja").render(
        models=[_section(dataset, model) for model in models],
        dataset=dataset,
        is_federated=is_federated(dataset),
        colours=figures.COLOURS,
    )
    write_text(path, page)


def _section(dataset: Dataset, model: Subject) -> Context:
    evaluation, analysis = model.evaluation, model.evaluation.analysis
    dataset, predictions = what_counts(dataset, evaluation.predictions, evaluation.max_detections)

    def example(index: int) -> Context:
        draw = functools.partial(
            figures.verdict_picture, dataset, index, predictions[index], analysis.min_score
        )
        counts = {kind: of_image[index] for kind, of_image in analysis.per_image._asdict().items()}
        return {"address": _photo_address(draw), "name": shown_name(dataset[index]), **counts}

    def close_up(suspect: Suspect) -> Context:
        doubted = suspect.labelled or suspect.detected
        assert doubted
        x, y = np.reshape(doubted.box, (2, 2)).mean(axis=0)
        address = _photo_address(functools.partial(figures.suspect_picture, dataset, suspect))
        name = shown_name(dataset[suspect.image])
        return {"address": address, "name": name, "kind": suspect.kind, "x": x, "y": y}

    ranking = analysis.per_image.ranking()
    best = ranking[: min(_EXAMPLES, math.ceil(len(ranking) / 2))]
    worst = ranking[len(best) :][::-1][:_EXAMPLES]
    classes = _classes(evaluation, model.prior)
    return {
        "name": model.name,
        "evaluation": evaluation,
        "analysis": analysis,
        "advice": _advice(dataset, evaluation, classes, model.history),
        "classes": sorted(classes, key=lambda row: math.inf if row["ap"] is None else -row["ap"]),
        "prior_reach": None if model.prior is None else _reach(model.prior),
        "confusion": _confusion_matrix(analysis.confusion, list(evaluation.ap_per_class)),
        "worst": list(map(example, worst)),
        "best": list(map(example, best)),
        "suspects": list(map(close_up, analysis.suspects)),
        "loosest": list(map(close_up, analysis.loosest)),
        "strays": _strays(dataset, model.train, classes),
        "precision_recall": figures.precision_recall(evaluation.precision),
        "training_curves": figures.training_curves(model.history) if model.history else None,
    }


def _classes(evaluation: Evaluation, prior: CenterPrior | None) -> list[Context]:
    counts = evaluation.analysis.per_class
    columns: dict[str, Any] = {
        "name": evaluation.ap_per_class.keys(),
        "ap": evaluation.ap_per_class.values(),
        "boxes": counts.found + counts.missed,
        "false": counts.false,
        "precision": counts.precision(),
        "recall": counts.recall(),
        "iou": evaluation.analysis.tightness.class_ious,
        "curve": evaluation.precision,
    }
    if prior is not None:
        # Only the square of sigma matters, so training is free to leave it negative.
        mean, sigma = np.asarray(prior.mean), np.abs(np.asarray(prior.sigma))
        is_finite = np.isfinite(mean + sigma).all(axis=1)
        columns |= {
            "mean": mean,
            "sigma": sigma,
            "is_finite": is_finite,
            "is_flat": np.isinf(sigma).all(axis=1),
        }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _reach(prior: CenterPrior) -> float:
    """The half side of a square that holds every class's ellipse, in strides."""
    extents = np.abs(np.asarray(prior.mean)) + np.abs(np.asarray(prior.sigma))
    return float(np.ceil(np.nan_to_num(extents, posinf=0).max() + 0.5))


def _confusion_matrix(confusion: Confusion, names: Sequence[str]) -> Context:
    """Of many classes, those with the most errors get a row and a column, and the others share one."""
    errors = collections.Counter[int | None]()
    for (true, predicted), count in confusion.items():
        errors.update(dict.fromkeys((true, predicted), 0 if true == predicted else count))
    used = [label for label, _ in errors.most_common() if label is not None]
    named = sorted(used[:_MOST_CONFUSED_CLASSES])
    has_others = len(used) > len(named)
    labels = [*named, _OTHER_CLASSES, None] if has_others else [*named, None]
    counts = np.zeros((len(labels), len(labels)), int)
    for pair, count in confusion.items():
        row, column = (labels.index(label if label in labels else _OTHER_CLASSES) for label in pair)
        counts[row, column] += count
    return {"names": [names[label] for label in named], "has_others": has_others, "counts": counts.tolist()}


def _advice(
    dataset: Dataset, evaluation: Evaluation, classes: Sequence[Context], history: History
) -> Context:
    """The findings that the template turns into advice. Each list has the worst first."""
    metrics, analysis = evaluation.metrics, evaluation.analysis
    small_boxes = sum(np.count_nonzero(sample.areas <= SMALL_AREA) for sample in dataset)
    larger_ap = max(metrics["APm"], metrics["APl"])
    aps = [ap for ap in (line.get("AP") for line in history) if ap is not None]
    mix_ups = [x for x in evaluation.errors["confusion"] if len({x["true"], x["predicted"], None}) == 3]
    rare = [(row["name"], row["boxes"]) for row in classes if 0 < row["boxes"] < _FEW_BOXES]
    is_shifted = abs(analysis.best_min_score - analysis.min_score) >= _BETTER_F1_SHIFT
    costs = analysis.ap_lost | {"loose": metrics["AP50"] - metrics["AP"]}
    return {
        "costs": _largest_first({kind: ap for kind, ap in costs.items() if ap >= _WORTH_MENTION}),
        "mix_ups": sorted(mix_ups, key=lambda cell: -cell["count"]),
        "false_alarms": _largest_first({row["name"]: row["false"] for row in classes}),
        "missed_shares": _largest_first({row["name"]: 1 - row["recall"] for row in classes}),
        "small_objects_are_weak": small_boxes >= _FEW_BOXES
        and 0 <= metrics["APs"] < _SMALL_RATIO * larger_ap,
        "larger_ap": larger_ap,
        "loose": _looseness(evaluation, classes),
        "aps": aps,
        "ap_is_rising": len(aps) > 1 and aps[-1] >= max(aps[:-1]) + _WORTH_MENTION,
        "ap_has_fallen": len(aps) > 1 and aps[-1] <= max(aps) - 2 * _WORTH_MENTION,
        "has_better_threshold": is_shifted and analysis.per_class.found.any(),
        "rare_classes": sorted(rare, key=lambda item: item[1]),
    }


def _looseness(evaluation: Evaluation, classes: Sequence[Context]) -> Context:
    """What stands out among the loose boxes: an offset, some kinds of object, and some classes."""
    tightness = evaluation.analysis.tightness
    usual = tightness.causes["other"].median_iou or tightness.median_iou or 0
    label, edge = np.unravel_index(abs(tightness.class_offsets).argmax(), tightness.class_offsets.shape)
    offset = {
        "name": classes[int(label)]["name"],
        "edge": EDGES[edge],
        "share": tightness.class_offsets[label, edge],
    }
    worth = {kind: cause for kind, cause in tightness.causes.items() if cause.ap_lost >= _WORTH_MENTION}
    limit = (tightness.median_iou or 0) - _LOOSER_IOU
    return {
        "offset": offset if "offset" in worth else None,
        "usual_iou": usual,
        "kinds": [kind for kind, x in worth.items() if x.median_iou and x.median_iou <= usual - _LOOSER_IOU],
        "classes": sorted(((x["name"], x["iou"]) for x in classes if x["iou"] <= limit), key=lambda x: x[1]),
    }


def _strays(dataset: Dataset, train: Dataset | None, classes: Sequence[Context]) -> list[Context]:
    """Without the training set, a class whose one box the model finds is taken to be merely rare here."""
    strays = stray_classes(dataset) if train is None else stray_classes(train, dataset)
    found = {row["name"] for row in classes if train is None and row["recall"] > 0}
    return [{"name": name, "file": shown_name(x)} for name, x in sorted(strays.items()) if name not in found]


def _largest_first(values: Mapping[str, float]) -> list[tuple[str, float]]:
    """The items whose value is above 0."""
    return sorted((item for item in values.items() if item[1] > 0), key=lambda item: -item[1])


def _photo_address(draw: Callable[[], Picture]) -> str | None:
    """None if the image cannot be read. The reason names a local folder, and the page is passed on."""
    try:
        picture = Image.fromarray(draw())
    except (InputError, OSError):
        return None
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=_JPEG_QUALITY, subsampling=0)
    return _data_address(file, "image/jpeg")


def _svg_address(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None})
    return _data_address(file, "image/svg+xml")


def _data_address(file: io.BytesIO, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _fraction(value: float | None) -> str:
    return "\N{EN DASH}" if value is None or math.isnan(value) or value < 0 else f"{value:.3f}"


def _printable_text(value: object) -> object:
    """Autoescaping leaves control characters and the undecodable bytes of a file's name as they are."""
    is_text = isinstance(value, str) and not hasattr(value, "__html__")
    return printable(str(value)) if is_text else value
