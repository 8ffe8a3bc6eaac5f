"""COCO's box metrics, and LVIS's rules for a federated data set."""

import collections
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from jaxtyping import Float, Int

from autoassign_jax.data.dataset import Dataset
from autoassign_jax.errors import require
from autoassign_jax.evaluation.analysis import Analysis, analyse, as_record
from autoassign_jax.evaluation.dense import Rows, in_parts, is_crowded
from autoassign_jax.evaluation.ignored import is_ignored, without_ignored_labels
from autoassign_jax.inference.selection import selected
from autoassign_jax.structures import Prediction

logger = logging.getLogger(__name__)

COCO_CAP = 100
"""The most detections of one class that COCO counts in an image."""
LVIS_CAP = 300
"""The most detections of all classes together that LVIS counts in an image."""

_IOUS, _RECALLS, _AREAS = 10, 101, 4
_AT_75 = 5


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


def object_counts(dataset: Dataset) -> Int[np.ndarray, " images"]:
    """How many objects there are to find in each image."""
    return np.array([np.count_nonzero(~sample.crowd) for sample in dataset], int)


def is_federated(dataset: Dataset) -> bool:
    return any(sample.absent_labels is not None for sample in dataset)


def cap_for(dataset: Dataset, predictions: Sequence[Prediction]) -> int:
    """The benchmark's own cap, unless an image holds more objects than that. Then every detection counts."""
    usual = LVIS_CAP if is_federated(dataset) else COCO_CAP
    densest = int(object_counts(dataset).max(initial=0))
    if densest <= usual or is_federated(dataset):
        return usual
    return max(densest, *(len(prediction.scores) for prediction in predictions))


def warn_if_cut(dataset: Dataset, predictions: Sequence[Prediction]) -> None:
    """Say so if results of unknown origin seem to stop at a cap that is too low for the data."""
    lengths = np.array([len(prediction.scores) for prediction in predictions])
    most = lengths.max(initial=0)
    cut = np.count_nonzero((lengths == most) & (object_counts(dataset) > most))
    if cut and most >= COCO_CAP:
        logger.warning(
            "The results stop at %d detections in an image, and %d of those images have more objects. That "
            "lowers the AP. Raise the cap of the tool that made them.",
            *(most, cut),
        )


def counted(dataset: Dataset, predictions: Sequence[Prediction], cap: int) -> list[Prediction]:
    """The predictions less what cannot be judged: in ignored regions, or of classes that nobody sought."""
    result = []
    for sample, prediction in zip(dataset, predictions, strict=True):
        if sample.ignored_regions:
            prediction = selected(prediction, ~is_ignored(prediction.boxes, sample))
        if sample.absent_labels is not None:
            best = np.argsort(-prediction.scores, kind="stable")[:cap]
            is_known = np.isin(prediction.labels[best], [*sample.labels, *sample.absent_labels])
            prediction = selected(prediction, best[is_known])
        result.append(prediction)
    return result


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
    dataset, predictions = without_ignored_labels(dataset), counted(dataset, predictions, cap)
    analysis = analyse(dataset, predictions, min_score)
    # The evaluator breaks ties between scores by image id: so number the images in the order of their ids.
    ids = [sample.image_id for sample in dataset]
    order = sorted(range(len(ids)), key=lambda index: (isinstance(ids[index], str), ids[index]))
    samples, classes = [dataset[index] for index in order], len(dataset.class_names)
    truth = _Table(
        [(s.boxes, s.labels, s.areas, s.crowd.astype(int)) for s in samples], ("area", "iscrowd"), classes
    )
    found = _Table(
        [(p.boxes, p.labels, p.scores) for p in (predictions[i] for i in order)], ("score",), classes
    )

    caps = sorted({1, 10, COCO_CAP, cap})
    curves = np.full((classes, _RECALLS), -1.0)
    aps, recalls = np.full((classes, _IOUS, _AREAS), -1.0), np.full((classes, _IOUS, _AREAS, len(caps)), -1.0)
    # Class by class, because the evaluator keeps a record for every pair of an image and a class.
    for label in np.flatnonzero(truth.counts).tolist():
        partial = {number for number, sample in enumerate(samples) if label in sample.partial_labels}
        precision, recalls[label] = _score_class(truth.rows(label), found.rows(label), partial, caps, cap)
        aps[label], curves[label] = precision.mean(axis=1), precision[0, :, 0]

    at_cap = recalls[..., caps.index(cap)]
    figures = {"AP": aps[..., 0], "AP50": aps[:, 0, 0], "AP75": aps[:, _AT_75, 0]}
    figures |= {f"AP{size}": aps[..., area] for area, size in enumerate("sml", 1)}
    figures |= {f"AR{most}": recalls[..., 0, caps.index(most)] for most in (1, 10, COCO_CAP)}
    figures |= {f"AR{size}": at_cap[..., area] for area, size in enumerate("sml", 1)}
    class_aps = [ap if ap >= 0 else None for ap in aps[..., 0].mean(axis=1).tolist()]
    return Evaluation(
        metrics={name: float(x[x >= 0].mean()) if (x >= 0).any() else -1.0 for name, x in figures.items()},
        ap_per_class=dict(zip(distinct_names(dataset), class_aps, strict=True)),
        max_detections=cap,
        precision=curves,
        errors=as_record(analysis, distinct_names(dataset), dataset),
        analysis=analysis,
    )


def distinct_names(dataset: Dataset) -> list[str]:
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


class _Table:
    """The boxes of all images, as arrays. Only one class at a time becomes the evaluator's dictionaries."""

    def __init__(self, images: Sequence[Sequence[np.ndarray]], names: Sequence[str], classes: int) -> None:
        boxes, labels, *others = map(np.concatenate, zip(*images, strict=True))
        boxes = boxes.astype(np.float64)
        boxes[:, 2:] -= boxes[:, :2]
        self._columns = {
            "image_id": np.repeat(np.arange(len(images)), [len(image[0]) for image in images]),
            "bbox": boxes,
            "area": boxes[:, 2] * boxes[:, 3],
            **dict(zip(names, others, strict=True)),
        }
        self.counts = np.bincount(labels.astype(int), minlength=classes)
        self._places = np.split(np.argsort(labels, kind="stable"), self.counts.cumsum()[:-1])

    def rows(self, label: int) -> Rows:
        values = zip(
            *(column[self._places[label]].tolist() for column in self._columns.values()), strict=True
        )
        # To the evaluator, an id of 0 means "unmatched".
        return [
            dict(zip(self._columns, row, strict=True), id=number, category_id=0)
            for number, row in enumerate(values, 1)
        ]


def _score_class(
    truth: Rows, found: Rows, partial: set[int], caps: list[int], cap: int
) -> tuple[Float[np.ndarray, "ious recalls areas"], Float[np.ndarray, "ious areas caps"]]:
    """The precision at `cap`, and the recall at each of `caps`."""
    if cap <= COCO_CAP or not is_crowded(truth):
        precision, recall = _evaluated(truth, found, partial, caps)
        return precision[..., caps.index(cap)], recall
    _, low_recall = _evaluated(truth, found, partial, caps[:-1])
    truth, found, images = in_parts(truth, found, cap)
    partial = {part for part, image in enumerate(images) if image in partial}
    precision, recall = _evaluated(truth, found, partial, [cap])
    return precision[..., 0], np.concatenate([low_recall, recall], axis=-1)


def _evaluated(
    truth: Rows, found: Rows, partial: set[int], caps: list[int]
) -> tuple[Float[np.ndarray, "ious recalls areas caps"], Float[np.ndarray, "ious areas caps"]]:
    """Precision and recall. In the `partial` images, a detection that matches no box is not held false."""
    images = [
        {"id": key, "neg_category_ids": [0], "not_exhaustive_category_ids": [0] * (key in partial)}
        for key in {row["image_id"] for rows in (truth, found) for row in rows}
    ]
    about = {"images": images, "categories": [{"id": 0, "frequency": "f"}]}
    indexed = (COCO(about | {"annotations": rows}, print_function=_ignore) for rows in (truth, found))
    evaluator = COCOeval_faster(*indexed, "bbox", print_function=_ignore, lvis_style=bool(partial))
    evaluator.params.maxDets = caps
    evaluator.evaluate()
    evaluator.accumulate()
    return np.asarray(evaluator.eval["precision"])[:, :, 0], np.asarray(evaluator.eval["recall"])[:, 0]


def _ignore(*_: object) -> None:
    pass
