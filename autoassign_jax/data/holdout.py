"""Keeping validation honest: finding the copies of images, and holding out a split that none of them crosses.

Two images are *near-copies* if their thumbnails correlate and they have the same objects in the same places,
also after a mirror or a quarter turn. The boxes count because all photos of a fixed camera look alike. Each
image is compared with a few candidates that a hash proposes, so the time is linear in the images. A copy that
was cropped, or rotated by another angle, is found only by Roboflow's file names.

For the automatic split, copies of one picture form a *shot*. Shots that follow each other in a video form a
*sequence*, which is cut into *stretches*. Whether a stretch is held out follows from the name of its
sequence's first image and from its place in that sequence, and so does not change when images are added.
"""

import collections
import functools
import hashlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Literal, NamedTuple, Self

import cv2
import numpy as np
from jaxtyping import Float, Int, UInt

from autoassign_jax.data.dataset import THUMBNAIL, Dataset, Sample, areas, file_of, path_of, shared_areas
from autoassign_jax.data.file_names import base_name, image_stem, without_upload_prefix
from autoassign_jax.data.problems import Problems

Side = Literal["train", "val"]
Group = list[int]
"""Positions in the data set."""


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

NEXT_FRAME = 0.7
"""The least correlation of the thumbnails of two files in a row that come from one video."""
STRETCH_LENGTHS = (12, 4, 1)
"""In shots. A shorter one is tried where the longer gives no usable split."""
STRETCH_GROWTH = 0.1
"""A stretch is at least this share of the sequence before it, so that a long video has few seams."""
LEAST_SHARE, MOST_SHARE = 1 / 3, 1.9
"""How far the number of held-out images may stray from what was asked for, as multiples of that."""
_GOLDEN, _SILVER = (math.sqrt(5) - 1) / 2, math.sqrt(2) - 1
"""The multiples of an irrational number spread evenly over [0, 1), so numbered files give an exact share."""

_ROBOFLOW_ENDING = re.compile(r"(_(jpe?g|png|bmp|webp))?\.rf\.[0-9a-f]{32}.*", re.IGNORECASE)
_ORIENTATIONS = [(turns, is_mirrored) for is_mirrored in (False, True) for turns in range(4)]


# The automatic split


def hold_out(dataset: Dataset, fraction: float, seed: int, earlier: Mapping[str, Side]) -> list[int]:
    """The positions of the validation images, or none if no labelled image can be spared.

    Training keeps an image of every class. `earlier` has the sides that an earlier run gave its images, by
    their fingerprints, and they stay there.
    """
    sides = [earlier.get(sample.look.fingerprint) if sample.look else None for sample in dataset]
    sequences = _sequences(dataset)
    draws = _draws([dataset[sequence[0][0]] for sequence in sequences], seed)
    wanted = fraction * len(dataset)
    least = max(1, round(LEAST_SHARE * wanted))
    most = max(1, int(min(MOST_SHARE * wanted, (wanted + len(dataset)) / 2)))
    for length in STRETCH_LENGTHS:
        stretches = sorted(
            ((draw + place * fraction) % 1, stretch)
            for sequence, draw in zip(sequences, draws, strict=True)
            for place, stretch in enumerate(_stretches(sequence, length))
        )
        held = _choose(dataset, stretches, sides, fraction, least, most)
        if len(held) >= least and _has_boxes(dataset, held):
            return held
    held = _choose(dataset, stretches, sides, 0, 1, len(dataset) - 1)
    return held if _has_boxes(dataset, held) else []


def _choose(
    dataset: Dataset,
    stretches: Sequence[tuple[float, Group]],
    sides: Sequence[Side | None],
    fraction: float,
    least: int,
    most: int,
) -> list[int]:
    """The stretches whose draw is under `fraction`, and the next ones while those are too few."""
    held: list[int] = []
    undecided = []
    for draw, stretch in stretches:
        known = {sides[at] for at in stretch} - {None}
        held += [at for at in stretch if sides[at] == "val" or known == {"val"}]
        if not known:
            undecided.append((draw, stretch))
    remaining = _class_counts(dataset, range(len(dataset))) - _class_counts(dataset, held)
    has_boxes = _has_boxes(dataset, held)
    for draw, stretch in undecided:
        own = _class_counts(dataset, stretch)
        brings_first_boxes = bool(own) and not has_boxes
        is_wanted = draw < fraction or len(held) < least or brings_first_boxes
        fits = len(held) + len(stretch) <= most or (brings_first_boxes and len(stretch) <= most)
        if is_wanted and fits and all(remaining[label] > count for label, count in own.items()):
            held += stretch
            remaining -= own
            has_boxes = has_boxes or bool(own)
    return sorted(held)


def _class_counts(dataset: Dataset, positions: Sequence[int]) -> collections.Counter[int]:
    """How many of these images show each class."""
    return collections.Counter(label for at in positions for label in set(dataset[at].labels.tolist()))


def _has_boxes(dataset: Dataset, positions: Sequence[int]) -> bool:
    return any(len(dataset[at].labels) for at in positions)


class _Shot(NamedTuple):
    images: Group
    sequence: list[Group]
    """The images of each shot of its sequence."""


def _sequences(dataset: Dataset) -> list[list[Group]]:
    """The shots of each sequence, in the order of their names. Most sequences are one shot of one image."""
    order = sorted(range(len(dataset)), key=lambda at: _Place.of(dataset[at]))
    samples = [dataset[at] for at in order]
    similar = _candidates(samples, samples)
    sequences: list[list[Group]] = []
    shot_of: list[_Shot] = []
    by_source: dict[str | None, _Shot] = {}
    for rank, sample in enumerate(samples):
        earlier = [shot_of[at] for at in (*similar.get(rank, ()), rank - 1) if 0 <= at < rank]
        # Only a shot's first image is compared, or a slow pan would be one shot from end to end.
        by_first = {dataset[shot.images[0]]: shot for shot in earlier}
        copied = (shot for first, shot in by_first.items() if _are_alike(sample, first, SAME_MOMENT))
        source = _roboflow_source(sample)
        shot = by_source.get(source) or next(copied, None)
        if shot is None:
            is_next_frame = rank > 0 and _follows(sample, samples[rank - 1])
            if not is_next_frame:
                sequences.append([])
            shot = _Shot([], shot_of[-1].sequence if is_next_frame else sequences[-1])
            shot.sequence.append(shot.images)
        shot.images.append(order[rank])
        shot_of.append(shot)
        if source:
            by_source.setdefault(source, shot)
    return sequences


class _Place(NamedTuple):
    """It sorts images by folder and name, with frame 9 before frame 10."""

    folder: str
    parts: list[tuple[str, int]]
    """The name, as pieces of text and the number after each."""
    name: str

    @classmethod
    def of(cls, sample: Sample) -> Self:
        path = PurePath(path_of(sample))
        parts = re.findall(r"([^0-9]*)([0-9]{0,18})", _source_name(sample))
        return cls(str(path.parent), [(text, int(digits or -1)) for text, digits in parts], path.name)


def _follows(sample: Sample, previous: Sample) -> bool:
    """Whether two files in a row are frames of one video."""
    own, other = _Place.of(sample), _Place.of(previous)
    is_numbered_alike = [text for text, _ in own.parts] == [text for text, _ in other.parts]
    if own.folder != other.folder or not is_numbered_alike:
        return False
    return float((_thumbnail(sample) * _thumbnail(previous)).sum()) >= NEXT_FRAME


def _stretches(sequence: Sequence[Group], length: int) -> list[Group]:
    stretches, start = [], 0
    while start < len(sequence):
        stop = start + max(length, round(STRETCH_GROWTH * start))
        stretches.append([at for shot in sequence[start:stop] for at in shot])
        start = stop
    return stretches


def _draws(firsts: Sequence[Sample], seed: int) -> list[float]:
    """A number in [0, 1) for each image, from its name. Namesakes in several folders get different ones."""
    draws, namesakes = [], collections.Counter[str]()
    for name in map(_source_name, firsts):
        numbered = re.fullmatch(r"(.*?)([0-9]{1,9})([^0-9]*)", name, re.DOTALL)
        text, number = (numbered[1] + numbered[3], int(numbered[2])) if numbered else (name, 0)
        start = int.from_bytes(hashlib.sha256(ascii((seed, text)).encode()).digest()[:6]) / 2**48
        draws.append((start + number * _GOLDEN + namesakes[name] * _SILVER) % 1)
        namesakes[name] += 1
    return draws


# Copies in two splits


def check_copies(
    first: Dataset, second: Dataset, problems: Problems, *, names: tuple[str, str], is_training: bool = True
) -> Dataset:
    """`first` without the images that `second` has too. These, and near-copies, are added to `problems`."""
    fate = "Training leaves it out." if is_training else "That flatters the AP."
    by_source = {_roboflow_source(sample): sample for sample in second}
    similar = _candidates(first, second)
    kept = []
    for at, sample in enumerate(first):
        copies, twin = _copies(sample, [second[x] for x in similar.get(at, ())])
        if twin is None:
            kept.append(at)
        source = _roboflow_source(sample)
        if source and source in by_source and _has_same_classes(sample, by_source[source]):
            copies.append(by_source[source])  # a crop or a shear, which only its name gives away
        if twin and file_of(sample) and path_of(twin) == path_of(sample):
            entry = f"in {names[0]} and {names[1]}"
            problems.warn("same image in two splits", path_of(sample), entry, f"{fate} Keep it in one split.")
        elif twin:
            entry = f"in {names[1]}, and {path_of(sample)} in {names[0]}"
            message = f"Both are the same picture. {fate} Keep it in one split."
            problems.warn("same image in two splits", path_of(twin), entry, message)
        elif copies:
            entry = f"in {names[0]}, and {', '.join(dict.fromkeys(map(path_of, copies)))} in {names[1]}"
            message = (
                "They show the same objects in the same scene, which flatters the AP. Keep them in one split."
            )
            problems.warn("near-copies in two splits", path_of(sample), entry, message)
    return first if len(kept) == len(first) else first.select(kept)


def _has_same_classes(first: Sample, second: Sample) -> bool:
    """Unrelated uploads to Roboflow often have one name, such as image.jpg."""
    return collections.Counter(first.labels.tolist()) == collections.Counter(second.labels.tolist())


def _copies(sample: Sample, others: Sequence[Sample]) -> tuple[list[Sample], Sample | None]:
    """The near-copies of `sample` among `others`, and the first that differs only in how it was saved.

    Among millions of pairs, some grey thumbnails agree by chance, so the images are decoded to be sure.
    """
    miniatures = functools.cache(_miniatures)
    copies = []
    for other in others:
        if _is_identical(sample, other):
            return [other], other
        if not _are_alike(sample, other, NEAR_COPY):
            continue
        (own_colours, own_greys), (colours, greys) = miniatures(sample), miniatures(other)
        if any((own_colours * _oriented(colours, *way)).sum() >= COLOUR_LIKENESS for way in _ORIENTATIONS):
            copies.append(other)
            if abs(own_greys - greys).max() <= MAX_GREY_DIFFERENCE:
                return copies, other
    return copies, None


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


# How alike two images are


def _source_name(sample: Sample) -> str:
    """The name of the photo that a file was made from, without what Roboflow and Label Studio add to it."""
    return _ROBOFLOW_ENDING.sub("", image_stem(without_upload_prefix(base_name(sample.name))))


def _roboflow_source(sample: Sample) -> str | None:
    """What all of Roboflow's augmented copies of one photo share."""
    return _source_name(sample) if _ROBOFLOW_ENDING.search(sample.name) else None


def _is_identical(first: Sample, second: Sample) -> bool:
    return bool(first.look and second.look and first.look.fingerprint == second.look.fingerprint)


def _are_alike(first: Sample, second: Sample, likeness: Likeness) -> bool:
    """Whether one is a copy of the other, in any orientation."""
    if _is_identical(first, second):
        return True
    own, other = _thumbnail(first), _thumbnail(second)
    return any(
        (own * _oriented(other, *orientation)).sum() >= likeness.look
        and _matched_share(first, second, orientation, likeness.iou) >= likeness.boxes
        for orientation in _ORIENTATIONS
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


def _candidates(samples: Sequence[Sample], among: Sequence[Sample]) -> dict[int, list[int]]:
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


def _oriented(grid: np.ndarray, turns: int, is_mirrored: bool) -> np.ndarray:
    return np.rot90(grid[:, ::-1] if is_mirrored else grid, turns)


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
