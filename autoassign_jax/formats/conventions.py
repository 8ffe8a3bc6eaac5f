"""From the four numbers that a reader yields for a box to its corners in pixels."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import numpy as np
from jaxtyping import Float, Int

from autoassign_jax.config.data import BoxFormat
from autoassign_jax.data.problems import Problems
from autoassign_jax.formats.rows import ImageRow

Numbers = Float[np.ndarray, "boxes 4"]
Sizes = Int[np.ndarray, "boxes 4"]
"""The width and the height of each box's image, twice."""

_LARGEST_FRACTION = 1.5
"""No data set has all its boxes within the first pixels, but fractions may reach past the edge."""
_TOLERANCE = 2
"""Pixels that a box may reach past the edge and still fit."""
_MOST_MISFITS = 0.1
_REMEDY = (
    "Say which with --box-format (--data.box-format in training): xyxy is two corners, xywh the top left "
    "corner and the size, and cxcywh the centre and the size."
)


def pixel_corners(
    rows: Sequence[ImageRow],
    counts: Int[np.ndarray, " images"],
    numbers: Numbers,
    sizes: Sizes,
    box_format: BoxFormat | None,
    problems: Problems,
) -> Numbers:
    """x1, y1, x2 and y2. What a file leaves open is settled for the file as a whole."""
    in_fractions = np.array([row.in_fractions for row in rows], bool).repeat(counts)
    corners = numbers * np.where(in_fractions[:, None], sizes, 1)

    open_files: dict[tuple[Path, BoxFormat | None], list[int]] = collections.defaultdict(list)
    for row, count, stop in zip(rows, counts.tolist(), counts.cumsum().tolist(), strict=True):
        if row.in_fractions is None and count:
            open_files[row.file, row.assumed_format] += range(stop - count, stop)
    for (file, assumed), own in open_files.items():
        if corners[own].max() <= _LARGEST_FRACTION:
            corners[own] *= sizes[own]
        if assumed and not box_format:
            _check_assumption(corners[own], sizes[own], assumed, file, problems)
        if assumed:
            corners[own] = _to_corners(corners[own], box_format or assumed)

    if box_format and rows and not any(row.assumed_format for row in rows):
        message = f"The file says what its boxes' numbers are, so the box format {box_format} is not used."
        problems.warn("unused box format", rows[0].file, "", message)
    return corners


def _to_corners(numbers: Numbers, box_format: BoxFormat) -> Numbers:
    first, second = numbers[:, :2], numbers[:, 2:]
    if box_format == "xywh":
        return np.hstack([first, first + second])
    if box_format == "cxcywh":
        return np.hstack([first - second / 2, first + second / 2])
    return numbers


def _check_assumption(
    numbers: Numbers, sizes: Sizes, assumed: BoxFormat, file: Path, problems: Problems
) -> None:
    """Report it if the boxes fit their images as well in another format, or better."""
    misfits = {name: _misfit_share(_to_corners(numbers, name), sizes) for name in get_args(BoxFormat)}
    own = misfits.pop(assumed)
    best = min(misfits.values())
    rivals = " or ".join(name for name, share in misfits.items() if share == best)
    if own > _MOST_MISFITS and best < own / 2:
        message = f"As {assumed}, {own:.0%} of its boxes do not fit their images. They look like {rivals}."
        problems.error("unclear box format", file, "", f"{message} {_REMEDY}")
    elif best <= own:
        message = f"Its boxes were read as {assumed}, but could be {rivals}."
        problems.warn("unclear box format", file, "", f"{message} {_REMEDY}")


def _misfit_share(corners: Numbers, sizes: Sizes) -> float:
    is_outside = ((corners < -_TOLERANCE) | (corners > sizes + _TOLERANCE)).any(axis=1)
    is_reversed = (corners[:, 2:] < corners[:, :2]).any(axis=1)
    return float((is_outside | is_reversed).mean())
