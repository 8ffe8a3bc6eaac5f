"""Recognising the copies of an image.

Two images are *near-copies* if their thumbnails correlate and they have the same objects in the same places,
also after a mirror or a quarter turn. The boxes count because all photos of a fixed camera look alike. Each
image is compared with a few candidates that a hash proposes, so the time is linear in the images. A copy that
was cropped, or rotated by another angle, is found only by Roboflow's file names.
"""

import collections
import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float, Int, UInt, UInt8

from autoassign_jax.data.dataset import THUMBNAIL, Sample, areas, shared_areas
from autoassign_jax.data.file_names import base_name, image_stem, without_upload_prefix


class Likeness(NamedTuple):
    """How alike two images must be."""

    look: float
    """The correlation of their thumbnails."""
    iou: float
    boxes: float
    """The share of their boxes that have a partner of the same class at that IoU."""


NEAR_COPY = Likeness(look=0.93, iou=0.7, boxes=0.95)
SAME_MOMENT = Likeness(look=0.85, iou=0.5, boxes=0.7)
"""Photos of a burst, or close frames of a video."""

LAYOUT = 8
"""The side of the grid on which the boxes' centres are counted."""
ORDERS, NEIGHBOURS, MAX_DIFFERING_BITS = 8, 2, 0.2
"""Images are sorted by so many random hashes, and each is compared with its neighbours in those orders."""
COMPARED_BOXES = 200
COLOUR_LIKENESS = 0.96
COMPARED_SIDE, MAX_GREY_DIFFERENCE = 64, 24
"""Saving a picture again, or at another size, changes no cell of so fine a grid by more than this."""
SCENE_SIDE, SCENE_CHANGE = 128, 12
"""A frame shows something new if a cell of so fine a grid has changed by more than this, of 255. The mean of
a cell hides a sensor's noise, but not a small object that has moved."""

_ROBOFLOW_ENDING = re.compile(r"(_(jpe?g|png|bmp|webp))?\.rf\.[0-9a-f]{32}.*", re.IGNORECASE)
_ORIENTATIONS = [(turns, is_mirrored) for is_mirrored in (False, True) for turns in range(4)]


def _oriented(grid: np.ndarray, turns: int, is_mirrored: bool) -> np.ndarray:
    return np.rot90(grid[:, ::-1] if is_mirrored else grid, turns)


_CELLS = np.arange(THUMBNAIL**2).reshape(THUMBNAIL, THUMBNAIL)
_ORIENTED_CELLS = np.stack([_oriented(_CELLS, *way).ravel() for way in _ORIENTATIONS])
"""The order of a thumbnail's cells in each orientation, so that one product compares all eight."""


def source_name(sample: Sample) -> str:
    """The name of the photo that a file was made from, without what Roboflow and Label Studio add to it."""
    return _ROBOFLOW_ENDING.sub("", image_stem(without_upload_prefix(base_name(sample.name))))


def roboflow_source(sample: Sample) -> str | None:
    """What all of Roboflow's augmented copies of one photo share."""
    return source_name(sample) if _ROBOFLOW_ENDING.search(sample.name) else None


def copies_among(sample: Sample, others: Sequence[Sample]) -> tuple[list[Sample], Sample | None]:
    """The near-copies of `sample` among `others`, and the first that differs only in how it was saved.

    Among millions of pairs, some grey thumbnails agree by chance, so the images are decoded to be sure.
    """
    miniatures = functools.cache(_miniatures)
    copies = []
    for other in others:
        if _is_identical(sample, other):
            return [other], other
        if not are_alike(sample, other, NEAR_COPY):
            continue
        (own_colours, own_greys), (colours, greys) = miniatures(sample), miniatures(other)
        if any((own_colours * _oriented(colours, *way)).sum() >= COLOUR_LIKENESS for way in _ORIENTATIONS):
            copies.append(other)
            if abs(own_greys - greys).max() <= MAX_GREY_DIFFERENCE:
                return copies, other
    return copies, None


def have_twins(samples: Sequence[Sample], among: Sequence[Sample]) -> list[bool]:
    """For each sample, whether another differs from it only in how it was saved, whatever their boxes."""
    thumbnails, miniatures = np.stack([_thumbnail(x).ravel() for x in among]), functools.cache(_miniatures)

    def has_twin(sample: Sample) -> bool:
        correlations = thumbnails @ _thumbnail(sample).ravel()
        closest = [
            among[at] for at in np.argsort(-correlations)[:ORDERS] if correlations[at] >= NEAR_COPY.look
        ]
        return any(
            abs(miniatures(sample)[1] - miniatures(x)[1]).max() <= MAX_GREY_DIFFERENCE for x in closest
        )

    return [has_twin(sample) for sample in samples]


def _miniatures(
    sample: Sample,
) -> tuple[Float[np.ndarray, "coarse coarse 3"], Float[np.ndarray, "fine fine"]]:
    """The standardised colours on a coarse grid, and the grey levels on a fine one."""
    image = sample.image
    coarse, fine = (
        cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA).astype(np.float32)
        for side in (THUMBNAIL, COMPARED_SIDE)
    )
    return _standardised(coarse - coarse.mean(axis=(0, 1))), fine.mean(axis=2)


def _is_identical(first: Sample, second: Sample) -> bool:
    return bool(first.look and second.look and first.look.fingerprint == second.look.fingerprint)


def correlation(first: Sample, second: Sample) -> float:
    """That of the two images' thumbnails."""
    return float((_thumbnail(first) * _thumbnail(second)).sum())


def are_alike(first: Sample, second: Sample, likeness: Likeness) -> bool:
    """Whether one is a copy of the other, in any orientation."""
    if _is_identical(first, second):
        return True
    correlations = _thumbnail(second).ravel()[_ORIENTED_CELLS] @ _thumbnail(first).ravel()
    return any(
        _matched_share(first, second, _ORIENTATIONS[way], likeness.iou) >= likeness.boxes
        for way in np.flatnonzero(correlations >= likeness.look)
    )


def _matched_share(first: Sample, second: Sample, orientation: tuple[int, bool], iou: float) -> float:
    fewest, most = sorted([len(first.boxes), len(second.boxes)])
    if not fewest:
        return float(most == 0)
    turns, is_mirrored = orientation
    x1, y1, x2, y2 = _fractions(second).T
    if is_mirrored:
        x1, x2 = 1 - x2, 1 - x1
    for _ in range(turns):
        x1, y1, x2, y2 = y1, 1 - x2, y2, 1 - x1
    own, other = _fractions(first)[:COMPARED_BOXES], np.stack([x1, y1, x2, y2], axis=1)
    shared = shared_areas(own, other)
    union = areas(own)[:, None] + areas(other) - shared
    is_partner = (shared >= iou * union) & (first.labels[:COMPARED_BOXES, None] == second.labels)
    return float(is_partner.any(axis=1).mean() * fewest / most)


def candidates(samples: Sequence[Sample], among: Sequence[Sample]) -> dict[int, list[int]]:
    """For each of `samples` that may have copies `among` the others, a few positions to look at."""
    found = collections.defaultdict(set)
    first_with = {
        sample.look.fingerprint: at for at, sample in reversed(list(enumerate(among))) if sample.look
    }
    for at, sample in enumerate(samples):
        if sample.look and sample.look.fingerprint in first_with:
            found[at].add(first_with[sample.look.fingerprint])
    own, others = ([at for at, sample in enumerate(side) if sample.look] for side in (samples, among))
    if own and others:
        for rows, columns in _close_hashes([samples[at] for at in own], [among[at] for at in others]):
            for row, column in zip(rows.tolist(), columns.tolist(), strict=True):
                found[own[row]].add(others[column])
    return {at: sorted(found[at]) for at in sorted(found)}


def _close_hashes(
    samples: Sequence[Sample], among: Sequence[Sample]
) -> Iterator[tuple[Int[np.ndarray, " pairs"], Int[np.ndarray, " pairs"]]]:
    """Pairs whose random projections have nearly the same signs (Charikar, 2002)."""
    own, others = _hashes(samples, _ORIENTATIONS[:1]), _hashes(among, _ORIENTATIONS)
    for column in range(ORDERS):
        order = np.argsort(others[:, column], kind="stable")
        places = np.searchsorted(others[order, column], own[:, column])
        for offset in range(-NEIGHBOURS, NEIGHBOURS):
            partners = order[(places + offset).clip(0, len(order) - 1)]
            differing = np.bitwise_count(own ^ others[partners]).sum(axis=1)
            rows = np.flatnonzero(differing <= MAX_DIFFERING_BITS * 32 * ORDERS)
            yield rows, partners[rows] % len(among)


def _hashes(
    samples: Sequence[Sample], orientations: Sequence[tuple[int, bool]]
) -> UInt[np.ndarray, "hashes orders"]:
    """For each orientation in turn, 32 bits for each order of each sample."""
    rng = np.random.default_rng(0)
    looks = np.stack([_thumbnail(sample) for sample in samples], axis=-1)
    layouts = np.stack([_layout(sample) for sample in samples], axis=-1)
    look_planes = rng.standard_normal((THUMBNAIL, THUMBNAIL, 32 * ORDERS), np.float32)
    layout_planes = rng.standard_normal((LAYOUT, LAYOUT, 32 * ORDERS), np.float32)
    over_cells = ([0, 1], [0, 1])
    bits = []
    for way in orientations:
        projections = np.tensordot(_oriented(looks, *way), look_planes, over_cells)
        projections += np.tensordot(_oriented(layouts, *way), layout_planes, over_cells)
        bits.append(np.packbits(projections > 0, axis=1))
    return np.concatenate(bits).view(">u4").astype(np.uint32)


def _thumbnail(sample: Sample) -> Float[np.ndarray, "side side"]:
    """Of mean 0 and length 1, so that brightness and contrast do not count. A blank one resembles nothing."""
    pixels = sample.look.thumbnail if sample.look else bytes(THUMBNAIL**2)
    return _standardised(np.frombuffer(pixels, np.uint8).reshape(THUMBNAIL, THUMBNAIL))


def _layout(sample: Sample) -> Float[np.ndarray, "side side"]:
    boxes = _fractions(sample)
    centres = LAYOUT * (boxes[:, :2] + boxes[:, 2:]) / 2
    across, down = np.exp(-np.square(centres.T[:, None] - (np.arange(LAYOUT)[:, None] + 0.5)))
    return _standardised(down @ across.T)


def _standardised(grid: np.ndarray) -> Float[np.ndarray, "side side ..."]:
    centred = (grid - grid.mean()).astype(np.float32)
    return centred / (np.linalg.norm(centred) + np.float32(1e-6))


def _fractions(sample: Sample) -> Float[np.ndarray, "boxes 4"]:
    return sample.boxes / ((sample.width, sample.height) * 2)


class NewScenes:
    """Tells which frames of a video are not nearly identical to the last that it called new."""

    def __init__(self) -> None:
        self._last: np.ndarray = np.zeros(0)

    def is_new(self, frame: UInt8[np.ndarray, "height width 3"]) -> bool:
        height, width = (min(SCENE_SIDE, max(1, side // 4)) for side in frame.shape[:2])
        cells = cv2.resize(frame, (width, height), interpolation=cv2.INTER_AREA)
        if self._last.shape == cells.shape and cv2.absdiff(cells, self._last).max() <= SCENE_CHANGE:
            return False
        self._last = cells
        return True
