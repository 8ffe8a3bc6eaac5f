"""Which detection overlaps which object, over a whole data set. The analysis of errors starts from this."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from faster_coco_eval.core import mask
from jaxtyping import Bool, Float, Int

from autoassign_jax.data.dataset import Dataset, Sample
from autoassign_jax.structures import Prediction

MATCH_IOU = 0.5
BACKGROUND_IOU = 0.1
"""A detection that overlaps no object by more than this is on the background."""
_ROWS_AT_ONCE = 1000
"""A tiled image may have so many detections and objects that their whole IoU matrix would not fit."""

Corners = Float[np.ndarray, "_ 4"]


class Boxes(NamedTuple):
    """The objects or the detections of all images, image after image."""

    images: Int[np.ndarray, " boxes"]
    corners: Float[np.ndarray, "boxes 4"]
    labels: Int[np.ndarray, " boxes"]


class Pairs(NamedTuple):
    """Detections and objects that overlap by `BACKGROUND_IOU` or more: by detection, then best first."""

    detections: Int[np.ndarray, " pairs"]
    objects: Int[np.ndarray, " pairs"]
    ious: Float[np.ndarray, " pairs"]
    same_class: Bool[np.ndarray, " pairs"]

    def where(self, keep: np.ndarray) -> Self:
        return type(self)(*(field[keep] for field in self))

    def one_to_one(self) -> Self:
        """Each pair in turn, unless an earlier one has taken its detection or its object."""
        taken_detections, taken_objects, kept = set(), set(), []
        pairs = zip(self.detections.tolist(), self.objects.tolist(), strict=True)
        for place, (detection, target) in enumerate(pairs):
            if detection not in taken_detections and target not in taken_objects:
                taken_detections.add(detection)
                taken_objects.add(target)
                kept.append(place)
        return self.where(np.array(kept, int))

    def closest(self, detections: int) -> tuple[Float[np.ndarray, " n"], Int[np.ndarray, " n"]]:
        """For each of so many detections, its highest IoU and that object; or 0 and -1."""
        ious, objects = np.zeros(detections), np.full(detections, -1)
        present, first = np.unique(self.detections, return_index=True)
        ious[present], objects[present] = self.ious[first], self.objects[first]
        return ious, objects


class Matches(NamedTuple):
    """Detections matched to objects as COCO does at IoU 0.5. Crowds are no objects."""

    objects: Boxes
    detections: Boxes
    scores: Float[np.ndarray, " detections"]
    pairs: Pairs
    hits: Pairs
    is_hit: Bool[np.ndarray, " detections"]
    is_excused: Bool[np.ndarray, " detections"]
    """It lies in a crowd of its class, or only some objects of its class are labelled there."""
    found_at: Float[np.ndarray, " objects"]
    """The score of the detection that found the object, or -inf."""

    @property
    def is_false(self) -> Bool[np.ndarray, " detections"]:
        return ~self.is_hit & ~self.is_excused


def match(dataset: Dataset, predictions: Sequence[Prediction]) -> Matches:
    """Match a prediction for each image, whose detections come best first."""
    objects = _joined([s.boxes[~s.crowd] for s in dataset], [s.labels[~s.crowd] for s in dataset])
    detections = _joined([p.boxes for p in predictions], [p.labels for p in predictions])
    scores = np.concatenate([p.scores for p in predictions], dtype=float)
    pairs = _pairs(detections, objects, len(dataset))

    hits = pairs.where(pairs.same_class & (pairs.ious >= MATCH_IOU)).one_to_one()
    is_hit = np.zeros(len(scores), bool)
    is_hit[hits.detections] = True
    found_at = np.full(len(objects.labels), -np.inf)
    found_at[hits.objects] = scores[hits.detections]
    is_excused = np.concatenate(list(map(_is_excused, dataset, predictions)))
    return Matches(objects, detections, scores, pairs, hits, is_hit, is_excused, found_at)


def overlaps(found: Corners, truth: Corners, min_iou: float) -> tuple[np.ndarray, ...]:
    """The places of each detection and object that overlap by `min_iou` or more, and their IoU."""
    parts = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    for start in range(0, len(found) if len(truth) else 0, _ROWS_AT_ONCE):
        ious = _ious(found[start : start + _ROWS_AT_ONCE], truth, crowd=False)
        rows, columns = np.nonzero(ious >= min_iou)
        parts.append((start + rows, columns, ious[rows, columns]))
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def coco_boxes(corners: Corners) -> Float[np.ndarray, "_ 4"]:
    """x, y, width and height."""
    corners = corners.astype(float)
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def _joined(corners: Sequence[Corners], labels: Sequence[np.ndarray]) -> Boxes:
    images = np.repeat(np.arange(len(labels)), list(map(len, labels)))
    return Boxes(images, np.concatenate(corners), np.concatenate(labels).astype(int))


def _pairs(detections: Boxes, objects: Boxes, images: int) -> Pairs:
    first_row = np.searchsorted(detections.images, np.arange(images + 1))
    first_column = np.searchsorted(objects.images, np.arange(images + 1))
    parts = []
    for image in range(images):
        found = detections.corners[first_row[image] : first_row[image + 1]]
        truth = objects.corners[first_column[image] : first_column[image + 1]]
        rows, columns, ious = overlaps(found, truth, BACKGROUND_IOU)
        parts.append((first_row[image] + rows, first_column[image] + columns, ious))
    rows, columns, ious = map(np.concatenate, zip(*parts, strict=True))
    pairs = Pairs(rows, columns, ious, detections.labels[rows] == objects.labels[columns])
    return pairs.where(np.lexsort((-ious, rows)))


def _is_excused(sample: Sample, prediction: Prediction) -> Bool[np.ndarray, " detections"]:
    is_excused = np.isin(prediction.labels, sample.partial_labels)
    if len(is_excused) and sample.crowd.any():
        is_inside = _ious(prediction.boxes, sample.boxes[sample.crowd], crowd=True) >= MATCH_IOU
        is_same_class = prediction.labels[:, None] == sample.labels[sample.crowd]
        is_excused |= (is_inside & is_same_class).any(axis=1)
    return is_excused


def _ious(found: Corners, truth: Corners, *, crowd: bool) -> Float[np.ndarray, "found truth"]:
    """With a crowd, the intersection is divided by the detection's area alone."""
    return np.asarray(mask.iou(coco_boxes(found), coco_boxes(truth), [int(crowd)] * len(truth)))
