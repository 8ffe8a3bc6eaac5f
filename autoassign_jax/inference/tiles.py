"""A large image as overlapping tiles, and their detections joined into those of the image.

An object on a seam is seen by several tiles, by some of them only in part. Two detections are the same
object if they agree within the area that both tiles see.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from autoassign_jax.data.overlap import areas, shared_areas
from autoassign_jax.inference.selection import longer_than
from autoassign_jax.structures import Prediction

OVERLAP = 0.25
"""The least share of a tile that its neighbour sees too."""
MARGIN = 0.015
"""A box that ends within this share of a tile from a seam counts as cut by it."""
SAME_IOU = 0.5
_TINY = 1e-9


class _Views(NamedTuple):
    """All detections, tile after tile and then those of the whole image, in the image's pixels."""

    boxes: Float[np.ndarray, "views 4"]
    scores: Float[np.ndarray, " views"]
    labels: Int[np.ndarray, " views"]
    is_cut: Bool[np.ndarray, " views"]
    window: Int[np.ndarray, " views"]
    """The place of its tile in `tile_windows`."""


def tile_windows(
    height: int, width: int, side: int | None, short_side: int | None = None
) -> Int[np.ndarray, "tiles 4"]:
    """x1, y1, x2, y2 of each tile, row by row. There are none if one tile would hold the image.

    With `short_side`, tiles are no squares, and lie the same way round as the image.
    """
    if not side or max(height, width) <= side:
        return np.zeros((0, 4), int)
    tall, wide = (short_side or side, side) if width >= height else (side, short_side or side)
    rows, columns = _spans(height, tall), _spans(width, wide)
    return np.array([(left, top, right, bottom) for top, bottom in rows for left, right in columns])


def _spans(length: int, side: int) -> list[tuple[int, int]]:
    side = min(side, length)
    count = 1 + math.ceil((length - side) / (side * (1 - OVERLAP)))
    return [(start, start + side) for start in np.linspace(0, length - side, count).round().astype(int)]


def cut_edges(
    boxes: Float[np.ndarray, "boxes 4"], window: Int[np.ndarray, "4"], size: Int[np.ndarray, "2"]
) -> Bool[np.ndarray, "boxes 4"]:
    """Which edges of each box lie on a seam of its tile. `size` is the image's width and height."""
    margin = MARGIN * (window[2:] - window[:2]).max()
    cut_low = (window[:2] > 0) & (boxes[:, :2] < window[:2] + margin)
    cut_high = (window[2:] < size) & (boxes[:, 2:] > window[2:] - margin)
    return np.hstack([cut_low, cut_high])


def merge_tiles(
    whole: Prediction,
    tiles: Sequence[Prediction],
    windows: Int[np.ndarray, "tiles 4"],
    *,
    class_agnostic: bool = False,
) -> Prediction:
    """One detection for each object, from those of the whole image and of each tile in its own pixels."""
    views = _gather(longer_than(whole, windows[0, 2:].max()), tiles, windows)
    windows = np.vstack([windows, [0, 0, *windows[-1, 2:]]])
    kinds = np.zeros_like(views.labels) if class_agnostic else views.labels
    members = np.split(np.arange(len(kinds)), np.searchsorted(views.window, np.arange(1, len(windows))))
    is_free = np.ones(len(kinds), bool)

    def claim_views_of(best: int) -> list[int]:
        """Take all views of the object that `best` shows, and give the best one from each window."""
        group, is_open = [best], np.arange(len(windows)) != views.window[best]
        for view in group:  # it grows: a piece leads on to the pieces in the tiles beyond
            if view != best and not views.is_cut[view]:
                continue
            box = views.boxes[view]
            touches = (windows[:, :2] < box[2:]).all(axis=1) & (windows[:, 2:] > box[:2]).all(axis=1)
            for window in np.flatnonzero(is_open & touches):
                others = members[window]
                others = others[is_free[others] & (kinds[others] == kinds[best])]
                both = windows[[window, views.window[view]]]
                same = others[_iou_within(both, box, views.boxes[others]) > SAME_IOU]
                if len(same):
                    is_free[same], is_open[window] = False, False
                    group.append(same[0])
        return group

    kept, boxes = [], []
    for best in np.argsort(-views.scores, kind="stable").tolist():
        if is_free[best]:
            is_free[best] = False
            kept.append(best)
            boxes.append(_box_of(views, claim_views_of(best), whole_window=len(windows) - 1))
    return Prediction(np.array(boxes, np.float32).reshape(-1, 4), views.scores[kept], views.labels[kept])


def _gather(whole: Prediction, tiles: Sequence[Prediction], windows: Int[np.ndarray, "tiles 4"]) -> _Views:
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
    return _Views(*map(np.concatenate, zip(*parts, strict=True)))


def _iou_within(
    windows: Int[np.ndarray, "2 4"], box: Float[np.ndarray, "4"], others: Float[np.ndarray, "others 4"]
) -> Float[np.ndarray, " others"]:
    """The IoU of the boxes' parts that lie in both windows."""
    low, high = windows[:, :2].max(axis=0), windows[:, 2:].min(axis=0)
    one, many = (x.reshape(-1, 2, 2).clip(low, high).reshape(-1, 4) for x in (box, others))
    shared = shared_areas(one, many)[0]
    return shared / np.maximum(areas(one) + areas(many) - shared, _TINY)


def _box_of(views: _Views, group: list[int], *, whole_window: int) -> Float[np.ndarray, "4"]:
    """The mean box of the tiles that see all of the object, or the whole image's, or the pieces joined."""
    uncut = [view for view in group if not views.is_cut[view]]
    voters = [view for view in uncut if views.window[view] != whole_window] or uncut
    if voters:
        return np.average(views.boxes[voters], axis=0, weights=views.scores[voters] + _TINY)
    pieces = views.boxes[group]
    return np.concatenate([pieces[:, :2].min(axis=0), pieces[:, 2:].max(axis=0)])
