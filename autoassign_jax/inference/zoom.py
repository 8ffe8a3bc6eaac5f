"""Searching an image in tiles unasked, if it holds objects that vanish when it is shrunk.

Its size cannot tell a wide scene from a close-up in more pixels. So the network first looks at a few windows,
and the image is tiled only if those show a small object that the coarser view has missed.
"""

from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Int, UInt8

from autoassign_jax.data.overlap import areas
from autoassign_jax.inference.detail import Detail, windows_around
from autoassign_jax.inference.scale import View, finer_views
from autoassign_jax.inference.selection import at_least, longer_than, no_detections, selected
from autoassign_jax.inference.tiles import MARGIN, OVERLAP, cut_edges, tile_windows
from autoassign_jax.inference.views import SMALL_SIDE, joined, outside, refined
from autoassign_jax.models.saved import DEFAULT_MIN_SCORE, SavedModel
from autoassign_jax.structures import Prediction

PROBES = 2
"""So many windows are chosen by the image's detail at each scale, and one more by the detections."""
TINY_SIDE = 19
"""An object that had fewer of the network's pixels is worth a closer look, even if it was found."""
WIDE_SCENE = 0.5
"""With fewer new objects than this share of the known ones, an image is a close-up that has a few specks."""
_HINTS_WORTH_A_LOOK = 3
"""The small detections of a window must add up to so many sure ones."""
_MOST_HINTS = 100
_STEPS_PER_TILE = 8
"""The windows around the pieces on seams lie on so fine a grid, and pieces of one object share a window."""

Windows = Int[np.ndarray, "_windows 4"]
Detect = Callable[[Windows], list[Prediction]]
"""The detections in each window of the image, in the window's own pixels."""


def zoom_in(
    saved: SavedModel, image: UInt8[np.ndarray, "height width 3"], whole: Prediction, detect: Detect
) -> tuple[Prediction, int | None]:
    """The detections of the whole image joined with those of any tiles, and the smallest tiles' side."""
    height, width, _ = image.shape
    sure = max(saved.min_score, DEFAULT_MIN_SCORE)  # a low threshold would make evidence of any speck
    class_agnostic = saved.decode.class_agnostic
    found, tile = whole, None
    for view in finer_views(saved, height, width):
        search = _Search(image, view, detect, sure=sure, class_agnostic=class_agnostic)
        known = longer_than(at_least(found, sure), TINY_SIDE * view.coarse_pixel)
        if not any(len(search.new_in(seen, known).scores) for seen in search.probed(found, known)):
            continue
        fine, tile = search.everywhere(), view.long_side
        new = search.new_in(fine, known)
        if len(new.scores) < WIDE_SCENE * len(known.scores):
            found = joined(found, new, sure=sure, class_agnostic=class_agnostic)
        else:
            found = refined(found, fine, view, sure=sure, class_agnostic=class_agnostic)
        found = selected(found, np.argsort(-found.scores, kind="stable"))
    return found, tile


class _Search:
    """An image at one scale."""

    def __init__(
        self,
        image: UInt8[np.ndarray, "_ _ 3"],
        view: View,
        detect: Detect,
        *,
        sure: float,
        class_agnostic: bool,
    ) -> None:
        self._view, self._detect, self._sure, self._class_agnostic = view, detect, sure, class_agnostic
        self._tiles = tile_windows(image.shape[0], image.shape[1], view.long_side, view.short_side)
        self._sides, self._size = self._tiles[0, 2:], self._tiles[-1, 2:]
        self._detail = Detail.of(image, view.scale)

    def probed(self, coarse: Prediction, known: Prediction) -> list[Prediction]:
        """What the windows with the starkest specks hold, and that with the most small detections."""
        windows = self._detail.likeliest_windows(self._sides, known.boxes, PROBES)
        hints = self._small(coarse)
        centres = hints.boxes.reshape(-1, 2, 2).mean(axis=1)
        around = windows_around(centres[:_MOST_HINTS], self._sides, self._size)
        weights = ((around[:, None, :2] < centres) & (centres < around[:, None, 2:])).all(
            axis=2
        ) @ hints.scores
        if weights.max(initial=0) >= _HINTS_WORTH_A_LOOK * self._sure:
            windows = np.unique(np.vstack([windows, around[weights.argmax()]]), axis=0)
        return [whole for whole, _ in self._seen_in(windows)]

    def new_in(self, seen: Prediction, known: Prediction) -> Prediction:
        """The objects that were too small for the coarser view."""
        return self._small(outside(at_least(seen, self._sure), known))

    def _small(self, found: Prediction) -> Prediction:
        return selected(found, areas(found.boxes) < (SMALL_SIDE * self._view.coarse_pixel) ** 2)

    def everywhere(self) -> Prediction:
        """What the tiles hold. A piece on a seam is no detection, but gets a window of its own."""
        found, pieces = no_detections(), []
        for whole, cut in self._seen_in(self._tiles[[not self._detail.is_blank(x) for x in self._tiles]]):
            found = self._joined(found, whole)
            # Of a shorter piece, a neighbour sees the whole object.
            pieces.append(longer_than(at_least(cut, self._sure), (OVERLAP - 2 * MARGIN) * self._sides.min()))
        known = at_least(found, self._sure)
        boxes = np.concatenate([np.zeros((0, 4)), *(outside(cut, known).boxes for cut in pieces)])
        step = self._sides / _STEPS_PER_TILE
        centres = np.round(boxes.reshape(-1, 2, 2).mean(axis=1) / step) * step
        for whole, _ in self._seen_in(np.unique(windows_around(centres, self._sides, self._size), axis=0)):
            found = self._joined(found, whole)
        return found

    def _seen_in(self, windows: Windows) -> Iterator[tuple[Prediction, Prediction]]:
        """For each window, what it holds whole and what it cuts, in the image's pixels."""
        for window, seen in zip(windows, self._detect(windows), strict=True):
            seen = seen._replace(boxes=seen.boxes + np.tile(window[:2], 2).astype(np.float32))
            is_cut = cut_edges(seen.boxes, window, self._size).any(axis=1)
            yield selected(seen, ~is_cut), selected(seen, is_cut)

    def _joined(self, one: Prediction, other: Prediction) -> Prediction:
        return joined(one, other, sure=self._sure, class_agnostic=self._class_agnostic)
