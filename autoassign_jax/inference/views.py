"""Joining the detections of views that overlap or differ in scale. All boxes are in the image's pixels."""

import numpy as np
from jaxtyping import Bool, Float

from autoassign_jax.boxes import MIN_AREA
from autoassign_jax.data.overlap import areas, shared_areas
from autoassign_jax.inference.scale import View
from autoassign_jax.inference.selection import at_least, lengths, longer_than, selected
from autoassign_jax.inference.tiles import OVERLAP, SAME_IOU
from autoassign_jax.structures import Prediction

INSIDE = 0.7
"""A box lies inside another if that covers so much of it."""
SMALL_SIDE = 32
"""An object that has more of the network's pixels than this is seen well enough."""
TOO_CLOSE = 0.5
"""An object that spans more of a tile than this is judged better from the coarser view."""
GROUP = 3
"""A box around so many better ones, with one of its own class among them, is taken for a mere group."""


def joined(one: Prediction, other: Prediction, *, sure: float, class_agnostic: bool) -> Prediction:
    """The detections of two views. Where both show one object, the better detection stays.

    If they name it differently, each name that scores `sure` must be borne out by the other view, or win.
    """
    low, high = other.boxes[:, :2].min(axis=0, initial=np.inf), other.boxes[:, 2:].max(axis=0, initial=0)
    rows = np.flatnonzero(((one.boxes[:, 2:] > low) & (one.boxes[:, :2] < high)).all(axis=1))
    near = selected(one, rows)
    same_place = _ious(near.boxes, other.boxes) > SAME_IOU
    same = same_place & (class_agnostic | (near.labels[:, None] == other.labels))
    first_sure, second_sure = near.scores[:, None] >= sure, other.scores[None] >= sure
    first_alone = first_sure & ~(same & second_sure).any(axis=1, keepdims=True)
    second_alone = second_sure & ~(same & first_sure).any(axis=0, keepdims=True)
    first_wins = near.scores[:, None] >= other.scores
    is_kept = np.ones(len(one.scores), bool)
    is_kept[rows] = ~((same | (same_place & first_alone)) & ~first_wins).any(axis=1)
    is_added = ~((same | (same_place & second_alone)) & first_wins).any(axis=0)
    return Prediction(
        *map(np.concatenate, zip(selected(one, is_kept), selected(other, is_added), strict=True))
    )


def refined(
    coarse: Prediction, fine: Prediction, view: View, *, sure: float, class_agnostic: bool
) -> Prediction:
    """The large objects of a coarse view, and what the tiles of a finer one have found."""
    tile = view.long_side
    coarse = longer_than(coarse, min(TOO_CLOSE * tile, SMALL_SIDE * view.coarse_pixel))
    found = at_least(fine, sure)
    members = _lies_in(found.boxes, coarse.boxes) & (found.scores[:, None] > coarse.scores)
    has_its_like = (members & (found.labels[:, None] == coarse.labels)).any(axis=0)
    coarse = selected(coarse, ~(has_its_like & (members.sum(axis=0) >= GROUP)))

    # Seen too closely, a part of an object passes for an object. A small one of another class may be on it.
    known, length = at_least(coarse, sure), lengths(fine.boxes)[:, None]
    may_be_part = (fine.labels[:, None] == known.labels) | (length > OVERLAP * tile)
    is_all_of_it = _ious(fine.boxes, known.boxes) > SAME_IOU
    is_needless = np.where(
        is_all_of_it, length > TOO_CLOSE * tile, may_be_part & _lies_in(fine.boxes, known.boxes)
    )
    return joined(selected(fine, ~is_needless.any(axis=1)), coarse, sure=sure, class_agnostic=class_agnostic)


def outside(prediction: Prediction, known: Prediction) -> Prediction:
    """The detections that lie inside none of the known ones."""
    return selected(prediction, ~_lies_in(prediction.boxes, known.boxes).any(axis=1))


def _lies_in(boxes: Float[np.ndarray, "n 4"], others: Float[np.ndarray, "m 4"]) -> Bool[np.ndarray, "n m"]:
    return shared_areas(boxes, others) > INSIDE * areas(boxes)[:, None]


def _ious(boxes: Float[np.ndarray, "n 4"], others: Float[np.ndarray, "m 4"]) -> Float[np.ndarray, "n m"]:
    shared = shared_areas(boxes, others)
    return shared / np.maximum(areas(boxes)[:, None] + areas(others) - shared, MIN_AREA)
