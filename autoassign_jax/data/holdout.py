"""Keeping validation honest: holding out a split that no copy crosses, and finding copies in given splits.

For the automatic split, copies of one picture form a *shot*. Shots that follow each other in a video form a
*sequence*, which is cut into *stretches*. Whether a stretch is held out follows from the name of its
sequence's first image and from its place in that sequence, and so does not change when images are added.
"""

import collections
import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Literal, NamedTuple, Self

from autoassign_jax.data.copies import (
    SAME_MOMENT,
    are_alike,
    candidates,
    copies_among,
    correlation,
    roboflow_source,
    source_name,
)
from autoassign_jax.data.dataset import Dataset, Sample, file_of, path_of
from autoassign_jax.data.problems import Problems

Side = Literal["train", "val"]
Group = list[int]
"""Positions in the data set."""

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
    similar = candidates(samples, samples)
    sequences: list[list[Group]] = []
    shot_of: list[_Shot] = []
    by_source: dict[str | None, _Shot] = {}
    for rank, sample in enumerate(samples):
        earlier = [shot_of[at] for at in (*similar.get(rank, ()), rank - 1) if 0 <= at < rank]
        # Only a shot's first image is compared, or a slow pan would be one shot from end to end.
        by_first = {dataset[shot.images[0]]: shot for shot in earlier}
        copied = (shot for first, shot in by_first.items() if are_alike(sample, first, SAME_MOMENT))
        source = roboflow_source(sample)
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
        parts = re.findall(r"([^0-9]*)([0-9]{0,18})", source_name(sample))
        return cls(str(path.parent), [(text, int(digits or -1)) for text, digits in parts], path.name)


def _follows(sample: Sample, previous: Sample) -> bool:
    """Whether two files in a row are frames of one video."""
    own, other = _Place.of(sample), _Place.of(previous)
    is_numbered_alike = [text for text, _ in own.parts] == [text for text, _ in other.parts]
    if own.folder != other.folder or not is_numbered_alike:
        return False
    return correlation(sample, previous) >= NEXT_FRAME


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
    for name in map(source_name, firsts):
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
    by_source = {roboflow_source(sample): sample for sample in second}
    similar = candidates(first, second)
    kept = []
    for at, sample in enumerate(first):
        copies, twin = copies_among(sample, [second[x] for x in similar.get(at, ())])
        if twin is None:
            kept.append(at)
        source = roboflow_source(sample)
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
