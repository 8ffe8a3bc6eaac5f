"""A large image as overlapping tiles, and their detections joined into those of the image.

An object on a seam is seen by several tiles, by some of them only in part. Two detections are the same
object if they agree within the area that both tiles see.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from autoassign_jax.data.dataset import areas, shared_areas
from autoassign_jax.inference.selection import longer_than
from autoassign_jax.structures import Prediction

OVERLAP = 0.25
"""The least share of a tile that its neighbour sees too."""
MARGIN = 0.015
"""A box that ends within this share of a tile from a seam counts as cut by it."""
SAME_IOU = 0.5
"""Two boxes that overlap by more show one object."""
_TINY = 1e-9

Windows = Int[np.ndarray, "_windows 4"]
"""x1, y1, x2, y2 of some parts of an image."""


class _Sightings(NamedTuple):
    """All detections, tile after tile and then those of the whole image, in the image's pixels."""

    boxes: Float[np.ndarray, "sightings 4"]
    scores: Float[np.ndarray, " sightings"]
    labels: Int[np.ndarray, " sightings"]
    is_cut: Bool[np.ndarray, " sightings"]
    window: Int[np.ndarray, " sightings"]
    """The place of its tile in `tile_windows`."""


def tile_windows(height: int, width: int, long_side: int, short_side: int) -> Windows:
    """The tiles row by row, lying the same way round as the image. There are none if one would hold it."""
    if max(height, width) <= long_side:
        return np.zeros((0, 4), int)
    tall, wide = (short_side, long_side) if width >= height else (long_side, short_side)
    rows, columns = _spans(height, tall), _spans(width, wide)
    return np.array([(left, top, right, bottom) for top, bottom in rows for left, right in columns])


def _spans(length: int, side: int) -> list[tuple[int, int]]:
    side = min(side, length)
    count = 1 + math.ceil((length - side) / (side * (1 - OVERLAP)))
    return [(start, start + side) for start in np.linspace(0, length - side, count).round().astype(int)]


def ious(boxes: Float[np.ndarray, "n 4"], others: Float[np.ndarray, "m 4"]) -> Float[np.ndarray, "n m"]:
    shared = shared_areas(boxes, others)
    return shared / np.maximum(areas(boxes)[:, None] + areas(others) - shared, _TINY)


def cut_edges(
    boxes: Float[np.ndarray, "boxes 4"], window: Int[np.ndarray, "4"], size: Int[np.ndarray, "2"]
) -> Bool[np.ndarray, "boxes 4"]:
    """Which edges of each box lie on a seam of its tile. `size` is the image's width and height."""
    margin = MARGIN * (window[2:] - window[:2]).max()
    cut_low = (window[:2] > 0) & (boxes[:, :2] < window[:2] + margin)
    cut_high = (window[2:] < size) & (boxes[:, 2:] > window[2:] - margin)
    return np.hstack([cut_low, cut_high])


def merge_tiles(
    whole: Prediction, tiles: Sequence[Prediction], windows: Windows, *, class_agnostic: bool = False
) -> Prediction:
    """One detection for each object, from those of the whole image and of each tile in its own pixels."""
    seen = _gather(longer_than(whole, windows[0, 2:].max()), tiles, windows)
    windows = np.vstack([windows, [0, 0, *windows[-1, 2:]]])
    kinds = np.zeros_like(seen.labels) if class_agnostic else seen.labels
    members = np.split(np.arange(len(kinds)), np.searchsorted(seen.window, np.arange(1, len(windows))))
    is_free = np.ones(len(kinds), bool)

    def claim_sightings_of(best: int) -> list[int]:
        """Take all sightings of the object that `best` shows, and give the best one from each window."""
        group, is_open = [best], np.arange(len(windows)) != seen.window[best]
        for row in group:  # it grows: a piece leads on to the pieces in the tiles beyond
            if row != best and not seen.is_cut[row]:
                continue
            box = seen.boxes[row]
            touches = (windows[:, :2] < box[2:]).all(axis=1) & (windows[:, 2:] > box[:2]).all(axis=1)
            for window in np.flatnonzero(is_open & touches):
                others = members[window]
                others = others[is_free[others] & (kinds[others] == kinds[best])]
                if not len(others):
                    continue
                both = windows[[window, seen.window[row]]]
                same = others[_iou_within(both, box, seen.boxes[others]) > SAME_IOU]
                if len(same):
                    is_free[same], is_open[window] = False, False
                    group.append(same[0])
        return group

    kept, boxes = [], []
    for best in np.argsort(-seen.scores, kind="stable").tolist():
        if is_free[best]:
            is_free[best] = False
            kept.append(best)
            boxes.append(_box_of(seen, claim_sightings_of(best), whole_window=len(windows) - 1))
    return Prediction(np.array(boxes, np.float32).reshape(-1, 4), seen.scores[kept], seen.labels[kept])


def _gather(whole: Prediction, tiles: Sequence[Prediction], windows: Windows) -> _Sightings:
    """Leave out the pieces of which a neighbour sees more."""
    side = (windows[0, 2:] - windows[0, :2]).max()
    margin, size = MARGIN * side, windows[-1, 2:]
    starts, ends = ([np.unique(windows[:, first + axis]) for axis in (0, 1)] for first in (0, 2))
    parts = []
    for place, (window, (boxes, scores, labels)) in enumerate(zip(windows, tiles, strict=True)):
        boxes = boxes + np.tile(window[:2], 2)
        low, high = boxes[:, :2], boxes[:, 2:]
        cut_low, cut_high = np.hsplit(cut_edges(boxes, window, size), 2)
        next_start = [x[x > window[axis]].min(initial=size[axis]) for axis, x in enumerate(starts)]
        last_end = [x[x < window[2 + axis]].max(initial=0) for axis, x in enumerate(ends)]
        # Twice the margin, so that two tiles never each leave an object to the other.
        in_next, in_last = low - 2 * margin > next_start, high + 2 * margin < last_end
        is_kept = ~((cut_high & in_next) | (cut_low & in_last)).any(axis=1)
        fields = boxes, scores, labels, (cut_low | cut_high).any(axis=1), np.full(len(scores), place)
        parts.append([field[is_kept] for field in fields])
    parts.append([*whole, np.zeros(len(whole.scores), bool), np.full(len(whole.scores), len(windows))])
    return _Sightings(*map(np.concatenate, zip(*parts, strict=True)))


def _iou_within(
    windows: Int[np.ndarray, "2 4"], box: Float[np.ndarray, "4"], others: Float[np.ndarray, "others 4"]
) -> Float[np.ndarray, " others"]:
    """The IoU of the boxes' parts that lie in both windows."""
    low, high = windows[:, :2].max(axis=0), windows[:, 2:].min(axis=0)
    one, many = (x.reshape(-1, 2, 2).clip(low, high).reshape(-1, 4) for x in (box, others))
    return ious(one, many)[0]


def _box_of(seen: _Sightings, group: list[int], *, whole_window: int) -> Float[np.ndarray, "4"]:
    """The mean box of the tiles that see all of the object, or the whole image's, or the pieces joined."""
    uncut = [row for row in group if not seen.is_cut[row]]
    voters = [row for row in uncut if seen.window[row] != whole_window] or uncut
    if voters:
        return np.average(seen.boxes[voters], axis=0, weights=seen.scores[voters] + _TINY)
    pieces = seen.boxes[group]
    return np.concatenate([pieces[:, :2].min(axis=0), pieces[:, 2:].max(axis=0)])
