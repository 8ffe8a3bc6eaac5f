"""Why boxes are loose: what accounts for the gap between AP50 and the AP over all IoU thresholds.

A hit adds its precision to the AP of its class at each threshold that its IoU reaches. The gap is shared out
among the hits by what they would add at the thresholds that they miss.
"""

import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from autoassign_jax.data.dataset import Dataset, areas
from autoassign_jax.evaluation.matching import Boxes, Matches, overlaps

THRESHOLDS = np.linspace(0.5, 0.95, 10)
SMALL_AREA = 32**2
"""COCO's limit for small objects."""
_BORDER = 2
"""An object that comes within so many pixels of the image's edge counts as cut off."""
_OVERLAP_IOU = 0.05
_MIN_HITS_FOR_OFFSET = 10
"""The median error of fewer boxes says little about the model."""
_MOST_EXAMPLES = 3
EDGES = ("left", "top", "right", "bottom")

Corners = Float[np.ndarray, "hits 4"]
PerHit = Float[np.ndarray, " hits"]


class Cause(NamedTuple):
    """A part of the gap, and the hits that it comes from."""

    ap_lost: float
    hits: int
    median_iou: float | None


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Tightness:
    """How well the hits fit their objects. A figure is None, or NaN, where there is no hit to measure on."""

    causes: dict[str, Cause]
    """The "offset" that a class's boxes share, and what is left without it for each kind of object."""
    median_iou: float | None
    edge_error: float | None
    """The median distance of an edge from its label's, in pixels."""
    edge_share: float | None
    """The same as a share of the object's width or height."""
    class_ious: Float[np.ndarray, " classes"]
    class_offsets: Float[np.ndarray, "classes 4"]
    """By how much of the object's size each edge usually lies outside the label's. It is 0 for few hits."""
    loosest: list[tuple[int, int]]
    """The detection and the object of the hits that cost most."""

    def as_record(self) -> dict[str, Any]:
        return {
            "ap_lost": {name: cause.ap_lost for name, cause in self.causes.items()},
            "median_iou": self.median_iou,
            "edge_error": self.edge_error,
        }


def tightness_of(dataset: Dataset, matches: Matches, gap: float) -> Tightness:
    """`gap` is AP50 less the AP."""
    hits, classes = matches.hits, range(len(dataset.class_names))
    found, true = matches.detections.corners[hits.detections], matches.objects.corners[hits.objects]
    labels = matches.objects.labels[hits.objects]
    outwards = np.tile(true[:, 2:] - true[:, :2], 2) * (-1, -1, 1, 1)
    errors = (found - true) / outwards

    class_ious, offsets = np.full(len(classes), np.nan), np.zeros((len(classes), len(EDGES)))
    weights = _weights(matches)
    lost = weights * _missed_share(hits.ious)
    left = lost.copy()
    for label in np.unique(labels):
        own = labels == label
        class_ious[label] = np.median(hits.ious[own])
        if own.sum() >= _MIN_HITS_FOR_OFFSET:
            offset = np.median(errors[own], axis=0)
            corrected = weights[own] * _missed_share(_ious(found[own] - offset * outwards[own], true[own]))
            if corrected.sum() < lost[own].sum():
                offsets[label], left[own] = offset, corrected

    scale = gap / lost.sum() if lost.any() else 0.0
    is_offset = offsets[labels].any(axis=1)
    causes = {"offset": Cause(float(scale * (lost - left).sum()), int(is_offset.sum()), None)}
    for kind, is_of_kind in _kinds(dataset, matches.objects).items():
        own = is_of_kind[hits.objects]
        causes[kind] = Cause(float(scale * left[own].sum()), int(own.sum()), _median(hits.ious[own]))
    # Among the confident hits, since those are the boxes that users see.
    costs = _missed_share(hits.ious) * matches.scores[hits.detections]
    costliest = [at for at in np.argsort(-costs, kind="stable")[:_MOST_EXAMPLES] if costs[at] > 0]
    return Tightness(
        causes=causes,
        median_iou=_median(hits.ious),
        edge_error=_median(abs(found - true)),
        edge_share=_median(abs(errors)),
        class_ious=class_ious,
        class_offsets=offsets,
        loosest=[(int(hits.detections[at]), int(hits.objects[at])) for at in costliest],
    )


def _weights(matches: Matches) -> PerHit:
    """What each hit adds to its class's AP50: the precision at its rank, over the number of objects."""
    weights, labels = np.zeros(len(matches.scores)), matches.detections.labels
    ranked = np.lexsort((-matches.scores, labels))
    ranked = ranked[(matches.is_hit | matches.is_false)[ranked]]
    for label, objects in zip(*np.unique(matches.objects.labels, return_counts=True), strict=True):
        own = ranked[slice(*np.searchsorted(labels[ranked], [label, label + 1]))]
        weights[own] = matches.is_hit[own].cumsum() / np.arange(1, len(own) + 1) / objects
    return weights[matches.hits.detections]


def _kinds(dataset: Dataset, objects: Boxes) -> dict[str, Bool[np.ndarray, " objects"]]:
    """Each object is of the first kind that applies."""
    images, corners, _ = objects
    sizes: Int[np.ndarray, "objects 2"] = np.array([(x.width, x.height) for x in dataset])[images]
    neighbours = np.zeros(len(corners), int)
    starts = np.searchsorted(images, np.arange(len(dataset) + 1))
    for start, end in itertools.pairwise(starts):
        rows, columns, _ = overlaps(corners[start:end], corners[start:end], _OVERLAP_IOU)
        neighbours[start + rows[rows != columns]] += 1
    applies = {
        "small": areas(corners) <= SMALL_AREA,
        "overlapping": neighbours > 0,
        "cut_off": ((corners[:, :2] <= _BORDER) | (corners[:, 2:] >= sizes - _BORDER)).any(axis=1),
        "other": np.ones(len(corners), bool),
    }
    first = np.argmax(list(applies.values()), axis=0)
    return {kind: first == place for place, kind in enumerate(applies)}


def _missed_share(ious: PerHit) -> PerHit:
    return (ious[:, None] < THRESHOLDS).mean(axis=1)


def _ious(one: Corners, other: Corners) -> PerHit:
    shared = (
        (np.minimum(one[:, 2:], other[:, 2:]) - np.maximum(one[:, :2], other[:, :2])).clip(0).prod(axis=1)
    )
    return shared / (areas(one) + areas(other) - shared)


def _median(values: np.ndarray) -> float | None:
    return float(np.median(values)) if values.size else None
