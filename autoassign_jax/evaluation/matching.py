"""Which detection overlaps which object, over a whole data set. The analysis of errors starts from this."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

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

    def where(self, keep: np.ndarray) -> "Pairs":
        return Pairs(*(field[keep] for field in self))

    def one_to_one(self) -> "Pairs":
        """Each pair in turn, unless an earlier one has taken its detection or its object."""
        detections, objects, kept = set(), set(), []
        for place, (one, other) in enumerate(
            zip(self.detections.tolist(), self.objects.tolist(), strict=True)
        ):
            if one not in detections and other not in objects:
                detections.add(one)
                objects.add(other)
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
    objects = _joined([(s.boxes[~s.crowd], s.labels[~s.crowd]) for s in dataset])
    detections = _joined([(p.boxes, p.labels) for p in predictions])
    scores = np.concatenate([p.scores for p in predictions], dtype=float)
    parts = zip(*_overlaps(objects, detections, len(dataset)), strict=True)
    rows, columns, ious = map(np.concatenate, parts)
    pairs = Pairs(rows, columns, ious, detections.labels[rows] == objects.labels[columns])
    pairs = pairs.where(np.lexsort((-ious, rows)))

    hits = pairs.where(pairs.same_class & (pairs.ious >= MATCH_IOU)).one_to_one()
    is_hit, found_at = np.zeros(len(scores), bool), np.full(len(objects.labels), -np.inf)
    is_hit[hits.detections], found_at[hits.objects] = True, scores[hits.detections]
    is_excused = np.concatenate(list(map(_excused, dataset, predictions)))
    return Matches(objects, detections, scores, pairs, is_hit, is_excused, found_at)


def _joined(images: Sequence[tuple[np.ndarray, np.ndarray]]) -> Boxes:
    corners, labels = map(np.concatenate, zip(*images, strict=True))
    return Boxes(
        np.repeat(np.arange(len(images)), [len(own) for own, _ in images]), corners, labels.astype(int)
    )


def _overlaps(objects: Boxes, detections: Boxes, images: int) -> Iterator[tuple[np.ndarray, ...]]:
    yield np.zeros(0, int), np.zeros(0, int), np.zeros(0)
    first_row, first_column = (
        np.searchsorted(x.images, np.arange(images + 1)) for x in (detections, objects)
    )
    for image in np.unique(objects.images).tolist():
        found = detections.corners[first_row[image] : first_row[image + 1]]
        truth = objects.corners[first_column[image] : first_column[image + 1]]
        rows, columns, ious = overlaps(found, truth, BACKGROUND_IOU)
        yield first_row[image] + rows, first_column[image] + columns, ious


def overlaps(
    found: Float[np.ndarray, "found 4"], truth: Float[np.ndarray, "truth 4"], min_iou: float
) -> tuple[np.ndarray, ...]:
    """The places of each detection and object that overlap by `min_iou` or more, and their IoU."""
    parts = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    for start in range(0, len(found), _ROWS_AT_ONCE):
        ious = _ious(found[start : start + _ROWS_AT_ONCE], truth, crowd=False)
        rows, columns = np.nonzero(ious >= min_iou)
        parts.append((start + rows, columns, ious[rows, columns]))
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def _excused(sample: Sample, prediction: Prediction) -> Bool[np.ndarray, " detections"]:
    excused = np.isin(prediction.labels, sample.partial_labels)
    if len(excused) and sample.crowd.any():
        inside = _ious(prediction.boxes, sample.boxes[sample.crowd], crowd=True) >= MATCH_IOU
        excused |= (inside & (prediction.labels[:, None] == sample.labels[sample.crowd])).any(axis=1)
    return excused


def _ious(found: np.ndarray, truth: np.ndarray, *, crowd: bool) -> Float[np.ndarray, "found truth"]:
    sized = (np.hstack([b[:, :2], b[:, 2:] - b[:, :2]], dtype=float) for b in (found, truth))
    return np.asarray(mask.iou(*sized, [int(crowd)] * len(truth)))
