"""COCO's average precision (AP) and recall, from faster-coco-eval, in bounded memory.

The evaluator keeps a record for every pair of an image and a class, so it is given one class at a time. It
also holds the IoU of every detection with every object of its image, which takes gigabytes for thousands of
them, so a crowded image is cut into parts that score the same.
"""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from jaxtyping import Float, Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from autoassign_jax.data.dataset import Dataset
from autoassign_jax.evaluation.matching import coco_boxes, overlaps
from autoassign_jax.structures import Prediction

COCO_CAP = 100
"""The most detections of one class that COCO counts in an image."""

# The axes of the evaluator's arrays, and places on them.
_IOUS, _RECALLS, _AREAS = 10, 101, 4
_AT_50, _AT_75 = 0, 5
_ALL, _SMALL, _MEDIUM, _LARGE = range(_AREAS)

_OBJECTS_PER_PART = 100
_LINKING_IOU = 0.49
"""Just under the least IoU of a match, whatever the rounding."""

Rows = list[dict[str, Any]]
"""Boxes of one class as the evaluator takes them, image after image."""


class Figures(NamedTuple):
    """What pycocotools reports. Where there is no box to measure on, a figure is -1."""

    metrics: dict[str, float]
    ap_per_class: Float[np.ndarray, " classes"]
    precision_at_50: Float[np.ndarray, "classes recalls"]


def coco_figures(dataset: Dataset, predictions: Sequence[Prediction], cap: int) -> Figures:
    """The figures when the best `cap` detections of each class count in an image."""
    # The evaluator breaks ties between scores by image id, so the images are numbered in that order.
    ids = [sample.image_id for sample in dataset]
    order = sorted(range(len(ids)), key=lambda index: (isinstance(ids[index], str), ids[index]))
    dataset, predictions = dataset.select(order), [predictions[index] for index in order]
    classes = len(dataset.class_names)
    truth = _Table(dataset, classes, area=[s.areas for s in dataset], iscrowd=[s.crowd * 1 for s in dataset])
    found = _Table(predictions, classes, score=[p.scores for p in predictions])

    caps = sorted({1, 10, COCO_CAP, cap})
    curves = np.full((classes, _RECALLS), -1.0)
    ap = np.full((classes, _IOUS, _AREAS), -1.0)
    recall = np.full((classes, _IOUS, _AREAS, len(caps)), -1.0)
    for label in np.flatnonzero(truth.counts).tolist():
        partial = {number for number, sample in enumerate(dataset) if label in sample.partial_labels}
        precision, recall[label] = _score_class(truth.rows(label), found.rows(label), partial, caps, cap)
        ap[label] = precision.mean(axis=1)
        curves[label] = precision[_AT_50, :, _ALL]

    figures = {
        "AP": ap[..., _ALL],
        "AP50": ap[:, _AT_50, _ALL],
        "AP75": ap[:, _AT_75, _ALL],
        "APs": ap[..., _SMALL],
        "APm": ap[..., _MEDIUM],
        "APl": ap[..., _LARGE],
        "AR1": recall[..., _ALL, caps.index(1)],
        "AR10": recall[..., _ALL, caps.index(10)],
        "AR100": recall[..., _ALL, caps.index(COCO_CAP)],
        "ARs": recall[..., _SMALL, caps.index(cap)],
        "ARm": recall[..., _MEDIUM, caps.index(cap)],
        "ARl": recall[..., _LARGE, caps.index(cap)],
    }
    metrics = {name: float(x[x >= 0].mean()) if (x >= 0).any() else -1.0 for name, x in figures.items()}
    return Figures(metrics, ap[..., _ALL].mean(axis=1), curves)


class _Table:
    """The boxes of all images, as arrays. Only one class at a time becomes the evaluator's dictionaries."""

    def __init__(self, images: Dataset | Sequence[Prediction], classes: int, **columns: list) -> None:
        boxes = coco_boxes(np.concatenate([image.boxes for image in images]))
        labels = np.concatenate([image.labels for image in images]).astype(int)
        self._columns = {
            "image_id": np.repeat(np.arange(len(images)), [len(image.labels) for image in images]),
            "bbox": boxes,
            "area": boxes[:, 2] * boxes[:, 3],
            **{name: np.concatenate(parts) for name, parts in columns.items()},
        }
        self.counts = np.bincount(labels, minlength=classes)
        self._places = np.split(np.argsort(labels, kind="stable"), self.counts.cumsum()[:-1])

    def rows(self, label: int) -> Rows:
        columns = [column[self._places[label]].tolist() for column in self._columns.values()]
        return [dict(zip(self._columns, row, strict=True)) for row in zip(*columns, strict=True)]


def _score_class(
    truth: Rows, found: Rows, partial: set[int], caps: list[int], cap: int
) -> tuple[Float[np.ndarray, "ious recalls areas"], Float[np.ndarray, "ious areas caps"]]:
    """The precision at `cap`, and the recall at each of `caps`."""
    most_objects = max(collections.Counter(row["image_id"] for row in truth).values())
    if cap <= COCO_CAP or most_objects <= _OBJECTS_PER_PART:
        precision, recall = _evaluate(truth, found, partial, caps)
        return precision[..., caps.index(cap)], recall
    # A cap holds for a whole image, so the lower ones cannot be scored in parts.
    _, low_recall = _evaluate(truth, found, partial, caps[:-1])
    truth, found, images = _in_parts(truth, found, cap)
    partial = {part for part, image in enumerate(images) if image in partial}
    precision, recall = _evaluate(truth, found, partial, [cap])
    return precision[..., 0], np.concatenate([low_recall, recall], axis=-1)


def _evaluate(
    truth: Rows, found: Rows, partial: set[int], caps: list[int]
) -> tuple[Float[np.ndarray, "ious recalls areas caps"], Float[np.ndarray, "ious areas caps"]]:
    """Precision and recall. In the `partial` images, a detection that matches no box is not held false."""
    images = [
        {"id": key, "neg_category_ids": [0], "not_exhaustive_category_ids": [0] if key in partial else []}
        for key in {row["image_id"] for row in truth + found}
    ]

    def silence(*_: object) -> None:
        pass

    def indexed(rows: Rows) -> COCO:
        for number, row in enumerate(rows, 1):  # to the evaluator, an id of 0 means "unmatched"
            row.update(id=number, category_id=0)
        document = {"images": images, "categories": [{"id": 0, "frequency": "f"}], "annotations": rows}
        return COCO(document, print_function=silence)

    evaluator = COCOeval_faster(
        indexed(truth), indexed(found), "bbox", print_function=silence, lvis_style=bool(partial)
    )
    evaluator.params.maxDets = caps
    evaluator.evaluate()
    evaluator.accumulate()
    return np.asarray(evaluator.eval["precision"])[:, :, 0], np.asarray(evaluator.eval["recall"])[:, 0]


def _in_parts(truth: Rows, found: Rows, cap: int) -> tuple[Rows, Rows, list[int]]:
    """The objects and the best `cap` detections with a part as their image, and the image of each part."""
    objects, crowds, detections = (collections.defaultdict[int, Rows](list) for _ in range(3))
    for row in truth:
        (crowds if row["iscrowd"] else objects)[row["image_id"]].append(row)
    # Ranks stand in for scores, since the evaluator would break ties by the order of the parts.
    for rank, row in enumerate(sorted(found, key=lambda row: -row["score"])):
        detections[row["image_id"]].append(row | {"score": len(found) - rank})

    new_truth: Rows = []
    new_found: Rows = []
    images: list[int] = []
    for image in sorted({*objects, *crowds, *detections}):
        counted = detections[image][:cap]
        parts = _parts(objects[image], counted)
        first, count = len(images), int(parts.max(initial=0)) + 1
        of_object, of_detection = np.split(first + parts, [len(objects[image])])
        new_truth += map(_moved, objects[image], of_object.tolist())
        new_found += map(_moved, counted, of_detection.tolist())
        # A crowd excuses any number of detections, so each part gets a copy.
        new_truth += [_moved(row, first + part) for part in range(count) for row in crowds[image]]
        images += [image] * count
    return new_truth, new_found, images


def _parts(objects: Rows, detections: Rows) -> Int[np.ndarray, " boxes"]:
    """The part of each object, and then of each detection. Boxes that might match share a part."""
    count = len(objects) + len(detections)
    if len(objects) <= _OBJECTS_PER_PART:
        return np.zeros(count, int)
    corners = np.array([row["bbox"] for row in objects + detections])
    corners[:, 2:] += corners[:, :2]
    rows, columns, _ = overlaps(corners[len(objects) :], corners[: len(objects)], _LINKING_IOU)
    links = coo_array((np.ones(len(rows), bool), (len(objects) + rows, columns)), shape=(count, count))
    groups, group = connected_components(links, directed=False)
    sizes = np.bincount(group[: len(objects)], minlength=groups)
    return ((sizes.cumsum() - sizes) // _OBJECTS_PER_PART)[group]


def _moved(row: dict[str, Any], image: int) -> dict[str, Any]:
    return row | {"image_id": image}
