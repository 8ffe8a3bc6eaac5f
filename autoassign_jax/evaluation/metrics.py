"""Scoring predictions against a data set: which boxes count, their AP, and the analysis of their errors."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from autoassign_jax.data.dataset import Dataset, Sample, areas
from autoassign_jax.errors import require
from autoassign_jax.evaluation.analysis import Analysis, analyse
from autoassign_jax.evaluation.average_precision import COCO_CAP, coco_figures
from autoassign_jax.inference.selection import selected
from autoassign_jax.structures import Prediction

LVIS_CAP = 300
"""The most detections of all classes together that LVIS counts in an image."""
IGNORED_SHARE = 0.5
"""As in VisDrone's toolkit, a box of any class is dropped if the ignored regions cover so much of it."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Evaluation:
    """How well detections match a data set's boxes."""

    metrics: dict[str, float]
    """COCO's 12 figures as fractions; -1 where the data set has no box of that size."""
    ap_per_class: dict[str, float | None]
    """AP over IoU 0.5 to 0.95, in the order of `class_names`; None for a class without boxes."""
    max_detections: int
    """The most detections that counted, for each image and class. AR1, AR10 and AR100 have their own caps."""
    precision: Float[np.ndarray, "classes 101"] = dataclasses.field(repr=False)
    """Precision at IoU 0.5 and recall 0, 0.01, ..., 1; -1 for a class without boxes."""
    errors: dict[str, Any] = dataclasses.field(repr=False)
    """The analysis of errors as plain values, by the names of classes and images."""
    analysis: Analysis = dataclasses.field(repr=False)
    """The same by labels and places."""
    predictions: Sequence[Prediction] = dataclasses.field(repr=False)
    """What was scored: a prediction for each image, with the data set's labels."""


def score(
    dataset: Dataset,
    predictions: Sequence[Prediction],
    *,
    max_detections: int | None = None,
    min_score: float | None = None,
) -> Evaluation:
    """Evaluate one prediction for each image as pycocotools does, and analyse its errors at `min_score`.

    By default the cap is `cap_for` the predictions, and the threshold is that of the best F1.
    """
    _check(dataset, predictions)
    cap = max_detections or cap_for(dataset, predictions)
    truth, found = what_counts(dataset, predictions, cap)
    figures = coco_figures(truth, found, cap)
    analysis = analyse(truth, found, min_score, gap=figures.metrics["AP50"] - figures.metrics["AP"])
    names = _distinct_names(dataset)
    class_aps = [ap if ap >= 0 else None for ap in figures.ap_per_class.tolist()]
    return Evaluation(
        metrics=figures.metrics,
        ap_per_class=dict(zip(names, class_aps, strict=True)),
        max_detections=cap,
        precision=figures.precision_at_50,
        errors=analysis.as_record(names, dataset),
        analysis=analysis,
        predictions=predictions,
    )


def object_counts(dataset: Dataset) -> Int[np.ndarray, " images"]:
    """How many objects there are to find in each image."""
    return np.array([np.count_nonzero(~sample.crowd) for sample in dataset], int)


def is_federated(dataset: Dataset) -> bool:
    """Whether each image was searched for only some of the classes, as in LVIS."""
    return any(sample.absent_labels is not None for sample in dataset)


def cap_for(dataset: Dataset, predictions: Sequence[Prediction]) -> int:
    """The benchmark's own cap, unless an image holds more objects than COCO's. Then all detections count."""
    if is_federated(dataset):
        return LVIS_CAP
    most_objects = int(object_counts(dataset).max(initial=0))
    if most_objects <= COCO_CAP:
        return COCO_CAP
    return max(most_objects, *(len(prediction.scores) for prediction in predictions))


def what_counts(
    dataset: Dataset, predictions: Sequence[Prediction], cap: int
) -> tuple[Dataset, list[Prediction]]:
    """Both less what cannot be judged: boxes in ignored regions, and classes that nobody looked for."""
    samples, counted = [], []
    for sample, prediction in zip(dataset, predictions, strict=True):
        if sample.ignored_regions:
            prediction = selected(prediction, ~_is_ignored(prediction.boxes, sample))
            kept = ~_is_ignored(sample.boxes, sample)
            columns = {name: getattr(sample, name)[kept] for name in ("boxes", "labels", "crowd", "areas")}
            sample = dataclasses.replace(sample, **columns, origin=None)
        if sample.absent_labels is not None:
            best = np.argsort(-prediction.scores, kind="stable")[:cap]
            is_known = np.isin(prediction.labels[best], [*sample.labels, *sample.absent_labels])
            prediction = selected(prediction, best[is_known])
        samples.append(sample)
        counted.append(prediction)
    return dataclasses.replace(dataset, samples=samples), counted


def _is_ignored(boxes: Float[np.ndarray, "boxes 4"], sample: Sample) -> Bool[np.ndarray, " boxes"]:
    """Regions may overlap, so their edges cut the image into cells, each of which counts once."""
    regions = np.array(sample.ignored_regions, float).reshape(-1, 4)
    covers, spans = [], []
    for axis in (0, 1):
        edges = np.unique(regions[:, axis::2])
        starts, ends = edges[None, :-1], edges[None, 1:]
        covers.append((regions[:, [axis]] <= starts) & (regions[:, [axis + 2]] >= ends))
        spans.append((np.minimum(boxes[:, [axis + 2]], ends) - np.maximum(boxes[:, [axis]], starts)).clip(0))
    is_covered = covers[0].T @ covers[1]
    covered = ((spans[0] @ is_covered) * spans[1]).sum(axis=1)
    return (covered > 0) & (covered >= IGNORED_SHARE * areas(boxes))


def _distinct_names(dataset: Dataset) -> list[str]:
    """The class names, each with its id where another class has the same name."""
    counts = collections.Counter(dataset.class_names)
    return [
        name if counts[name] == 1 else f"{name} ({key})"
        for name, key in zip(dataset.class_names, dataset.category_ids, strict=True)
    ]


def _check(dataset: Dataset, predictions: Sequence[Prediction]) -> None:
    classes = len(dataset.class_names)
    require(len(dataset) and classes, "The data set to evaluate on has no images or no classes.")
    require(
        len({sample.image_id for sample in dataset}) == len(dataset),
        "Some images of the data set share an id. Give each its own.",
    )
    require(
        len(predictions) == len(dataset),
        f"There are predictions for {len(predictions)} images, but the data set has {len(dataset)}.",
    )
    for sample, prediction in zip(dataset, predictions, strict=True):
        require(
            np.all((prediction.labels >= 0) & (prediction.labels < classes)),
            f"The prediction for {sample.name!r} has a class beyond the data set's {classes}. "
            "Evaluate a model on data with the classes that it was trained on.",
        )
