"""Searching an image in tiles unasked, if it holds objects that vanish when it is shrunk.

Its size cannot tell a wide scene from a close-up in more pixels. So the network first looks at a few windows,
and the image is tiled only if those show a small object that the coarser scale has missed. All boxes here are
in the image's pixels.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Float, Int

from autoassign_jax.config.data import ResizeConfig
from autoassign_jax.config.method import MIN_TILE
from autoassign_jax.data.dataset import Dataset, areas, shared_areas
from autoassign_jax.data.pixels import Pixels
from autoassign_jax.data.resize import batch_shape, resized_size, scale_in_prediction, scaled_size
from autoassign_jax.inference.selection import at_least, lengths, longer_than, no_detections, selected
from autoassign_jax.inference.tiles import MARGIN, OVERLAP, SAME_IOU, Windows, cut_edges, ious, tile_windows
from autoassign_jax.structures import Prediction

FAR = 1.5
"""An image that is shrunk so many times more than those in training may have lost objects."""
MOST_ZOOM = 3.2
"""A network knows its objects over about this range of sizes, so no two scales lie further apart."""
NARROWEST = 0.74
"""In a tile that is narrower than 4:3, too many objects lie on a seam."""
ODD_SHARE = 0.1
"""So many of the largest images of a data set are taken for exceptions."""

SMALL_SIDE = 32
"""An object that has more of the network's pixels than this is seen well enough."""
TINY_SIDE = 19
"""An object that had fewer of the network's pixels is worth a closer look, even if it was found."""
WIDE_SCENE = 0.5
"""With fewer new objects than this share of the known ones, an image is a close-up that has a few specks."""
INSIDE = 0.7
"""A box lies inside another if that covers so much of it."""
TOO_CLOSE = 0.5
"""An object that spans more of a tile than this is judged better at the coarser scale."""
GROUP = 3
"""A box around so many better ones, with one of its own class among them, is taken for a mere group."""

PROBES = 2
"""So many windows are chosen by the image's detail at each scale, and one more by the detections."""
HINTS_WORTH_A_LOOK = 3
"""The small detections of a window must add up to so many sure ones."""
MOST_HINTS = 100
STEPS_PER_TILE = 8
"""The windows around the pieces on seams lie on so fine a grid, and pieces of one object share a window."""

CELL = 8
"""Detail is measured in cells with this side in the network's pixels, over which noise averages out."""
SURROUNDINGS = 15
"""The side in cells of a median filter, which removes small objects and keeps the edges of large ones."""
BLANK = 2
"""The contrast in grey levels that rounding and compression leave on an even surface."""
EXPLAINED = 0.1
"""The weight of the contrast within an object that is already found."""

Detect = Callable[[Windows], list[Prediction]]
"""The detections in each window of the image, in the window's own pixels."""


class Zoom(NamedTuple):
    """Tiles with these sides, which are resized by `scale`."""

    long_side: int
    short_side: int
    scale: float
    coarse_pixel: float
    """How many of the image's pixels make one of the network's at the scale before this."""


def usual_scale(dataset: Dataset, resize: ResizeConfig, tile: int | None) -> float:
    """The factor by which a data set's larger images are resized."""
    scales = [scale_in_prediction((sample.height, sample.width), resize, tile) for sample in dataset]
    return float(np.quantile(scales, ODD_SHARE, method="higher"))


def usual_shape(dataset: Dataset, resize: ResizeConfig, tile: int | None) -> tuple[int, int]:
    """The least padded height and width that holds each of a data set's resized images, and their tiles."""
    sizes = {(sample.height, sample.width) for sample in dataset}
    sizes |= {(min(height, tile), min(width, tile)) for height, width in sizes if tile}
    heights, widths = zip(*(batch_shape(resized_size(*size, resize), resize) for size in sizes), strict=True)
    return max(heights), max(widths)


def zooms_for(height: int, width: int, resize: ResizeConfig, trained_scale: float) -> list[Zoom]:
    """The steps from the whole image to the scale of training. There are none if the two are close."""
    whole = scale_in_prediction((height, width), resize, None)
    finest = min(trained_scale, resize.long_side / MIN_TILE)
    if finest < FAR * whole:
        return []
    steps = math.ceil(math.log(finest / whole, MOST_ZOOM))
    factor = (finest / whole) ** (1 / steps)
    # Tiles of the image's own proportions need no compilation of their own.
    short, long = sorted(resized_size(height, width, resize))
    short = short if short >= NARROWEST * long else min(resize.short_side, long)
    scales = [whole * factor**step for step in range(1, steps + 1)]
    return [Zoom(round(long / x), max(1, round(short / x)), x, factor / x) for x in scales]


def zoom_in(
    image: Pixels, whole: Prediction, zooms: Sequence[Zoom], detect: Detect, joiner: "Joiner"
) -> tuple[Prediction, int | None]:
    """The detections of the whole image joined with those of any tiles, and the smallest tiles' side."""
    found, tile = whole, None
    for zoom in zooms:
        search = _Search(image, zoom, detect, joiner)
        known = longer_than(at_least(found, joiner.sure), TINY_SIDE * zoom.coarse_pixel)
        if not any(len(search.new_in(seen, known).scores) for seen in search.probed(found, known)):
            continue
        fine, tile = search.everywhere(), zoom.long_side
        new = search.new_in(fine, known)
        is_close_up = len(new.scores) < WIDE_SCENE * len(known.scores)
        found = joiner.joined(found, new) if is_close_up else joiner.refined(found, fine, zoom)
        found = selected(found, np.argsort(-found.scores, kind="stable"))
    return found, tile


class _Search:
    """An image at one scale."""

    def __init__(self, image: Pixels, zoom: Zoom, detect: Detect, joiner: "Joiner") -> None:
        self._zoom, self._detect, self._joiner, self._sure = zoom, detect, joiner, joiner.sure
        height, width, _ = image.shape
        self._tiles = tile_windows(height, width, zoom.long_side, zoom.short_side)
        self._sides, self._size = self._tiles[0, 2:], np.array([width, height])
        # By how many grey levels each cell differs from its surroundings. It costs no pass of the network.
        rows, columns = scaled_size((height, width), zoom.scale / CELL)
        cells = cv2.resize(image, (columns, rows), interpolation=cv2.INTER_AREA)
        self._contrast = cv2.absdiff(cells, cv2.medianBlur(cells, SURROUNDINGS)).max(axis=2)

    def probed(self, coarse: Prediction, known: Prediction) -> list[Prediction]:
        """What the windows with the starkest specks hold, and that with the most small detections."""
        windows = self._around_specks(known)
        hints = self._small(coarse)
        centres = _centres(hints.boxes)
        around = self._around(centres[:MOST_HINTS])
        holds = ((around[:, None, :2] < centres) & (centres < around[:, None, 2:])).all(axis=2)
        weights = holds @ hints.scores
        if weights.max(initial=0) >= HINTS_WORTH_A_LOOK * self._sure:
            windows = np.unique(np.vstack([windows, around[weights.argmax()]]), axis=0)
        return [whole for whole, _ in self._seen_in(windows)]

    def new_in(self, seen: Prediction, known: Prediction) -> Prediction:
        """The objects that were too small for the coarser scale."""
        return self._small(_outside(at_least(seen, self._sure), known))

    def everywhere(self) -> Prediction:
        """What the tiles hold. A piece on a seam is no detection, but gets a window of its own."""
        has_detail = [self._contrast[self._cells(tile)].max() > BLANK for tile in self._tiles]
        found, pieces = no_detections(), []
        for whole, cut in self._seen_in(self._tiles[has_detail]):
            found = self._joiner.joined(found, whole)
            # Of a shorter piece, a neighbour sees the whole object.
            pieces.append(longer_than(at_least(cut, self._sure), (OVERLAP - 2 * MARGIN) * self._sides.min()))
        known = at_least(found, self._sure)
        boxes = np.concatenate([np.zeros((0, 4)), *(_outside(cut, known).boxes for cut in pieces)])
        step = self._sides / STEPS_PER_TILE
        windows = self._around(np.round(_centres(boxes) / step) * step)
        for whole, _ in self._seen_in(np.unique(windows, axis=0)):
            found = self._joiner.joined(found, whole)
        return found

    def _seen_in(self, windows: Windows) -> Iterator[tuple[Prediction, Prediction]]:
        """For each window, what it holds whole and what it cuts."""
        for window, seen in zip(windows, self._detect(windows), strict=True):
            seen = seen._replace(boxes=seen.boxes + np.tile(window[:2], 2).astype(np.float32))
            is_cut = cut_edges(seen.boxes, window, self._size).any(axis=1)
            yield selected(seen, ~is_cut), selected(seen, is_cut)

    def _small(self, found: Prediction) -> Prediction:
        return selected(found, areas(found.boxes) < (SMALL_SIDE * self._zoom.coarse_pixel) ** 2)

    def _around_specks(self, known: Prediction) -> Windows:
        """Windows around the starkest specks that the known objects leave unexplained."""
        weights = np.ones(self._contrast.shape, np.float32)
        for box in known.boxes:
            weights[self._cells(box)] = EXPLAINED
        left = weights * self._contrast
        windows: list[np.ndarray] = []
        while len(windows) < PROBES and left.max() > BLANK:
            cell = np.array(np.unravel_index(left.argmax(), left.shape))
            centre = ((cell + 0.5) / left.shape)[::-1] * self._size
            windows.append(self._around(centre[None])[0])
            left[self._cells(windows[-1])] = 0
        return np.array(windows, int).reshape(-1, 4)

    def _around(self, centres: Float[np.ndarray, "windows 2"]) -> Int[np.ndarray, "windows 4"]:
        """Windows of a tile's size, as near these centres as the image allows."""
        corners = np.clip(centres - self._sides / 2, 0, self._size - self._sides).astype(int)
        return np.hstack([corners, corners + self._sides])

    def _cells(self, box: np.ndarray) -> tuple[slice, slice]:
        low, high = box.reshape(2, 2) / self._size * self._contrast.shape[::-1]
        (left, top), (right, bottom) = np.floor(low).astype(int), np.ceil(high).astype(int)
        return slice(top, bottom), slice(left, right)


class Joiner(NamedTuple):
    """Joins the detections of windows that overlap or differ in scale."""

    sure: float
    """A detection with this score is taken for an object."""
    class_agnostic: bool

    def joined(self, one: Prediction, other: Prediction) -> Prediction:
        """The detections of two windows. Where both show one object, the better detection stays.

        If they name it differently, each sure name must be borne out by the other window, or win.
        """
        low, high = other.boxes[:, :2].min(axis=0, initial=np.inf), other.boxes[:, 2:].max(axis=0, initial=0)
        rows = np.flatnonzero(((one.boxes[:, 2:] > low) & (one.boxes[:, :2] < high)).all(axis=1))
        near = selected(one, rows)
        same_place = ious(near.boxes, other.boxes) > SAME_IOU
        same = same_place & (self.class_agnostic | (near.labels[:, None] == other.labels))
        first_sure, second_sure = near.scores[:, None] >= self.sure, other.scores[None] >= self.sure
        first_alone = first_sure & ~(same & second_sure).any(axis=1, keepdims=True)
        second_alone = second_sure & ~(same & first_sure).any(axis=0, keepdims=True)
        first_wins = near.scores[:, None] >= other.scores
        is_kept = np.ones(len(one.scores), bool)
        is_kept[rows] = ~((same | (same_place & first_alone)) & ~first_wins).any(axis=1)
        is_added = ~((same | (same_place & second_alone)) & first_wins).any(axis=0)
        fields = zip(selected(one, is_kept), selected(other, is_added), strict=True)
        return Prediction(*map(np.concatenate, fields))

    def refined(self, coarse: Prediction, fine: Prediction, zoom: Zoom) -> Prediction:
        """The large objects of a coarse scale, and what the tiles of a finer one have found."""
        tile = zoom.long_side
        coarse = longer_than(coarse, min(TOO_CLOSE * tile, SMALL_SIDE * zoom.coarse_pixel))
        found = at_least(fine, self.sure)
        members = _lies_in(found.boxes, coarse.boxes) & (found.scores[:, None] > coarse.scores)
        has_its_like = (members & (found.labels[:, None] == coarse.labels)).any(axis=0)
        coarse = selected(coarse, ~(has_its_like & (members.sum(axis=0) >= GROUP)))

        # Seen too closely, a part of an object passes for one. A small object of another class may be on it.
        known, length = at_least(coarse, self.sure), lengths(fine.boxes)[:, None]
        may_be_part = (fine.labels[:, None] == known.labels) | (length > OVERLAP * tile)
        is_part = may_be_part & _lies_in(fine.boxes, known.boxes)
        is_all_of_it = ious(fine.boxes, known.boxes) > SAME_IOU
        is_needless = np.where(is_all_of_it, length > TOO_CLOSE * tile, is_part)
        return self.joined(selected(fine, ~is_needless.any(axis=1)), coarse)


def _outside(prediction: Prediction, known: Prediction) -> Prediction:
    """The detections that lie inside none of the known ones."""
    return selected(prediction, ~_lies_in(prediction.boxes, known.boxes).any(axis=1))


def _lies_in(boxes: Float[np.ndarray, "n 4"], others: Float[np.ndarray, "m 4"]) -> Bool[np.ndarray, "n m"]:
    return shared_areas(boxes, others) > INSIDE * areas(boxes)[:, None]


def _centres(boxes: Float[np.ndarray, "boxes 4"]) -> Float[np.ndarray, "boxes 2"]:
    return boxes.reshape(-1, 2, 2).mean(axis=1)
