"""Telling a box with keypoints from a polygon, where data.yaml does not say which a long line is."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from autoassign_jax.data.corrections import KEYPOINTS
from autoassign_jax.data.problems import Problems
from autoassign_jax.formats.geometry import around_centre

_MARGIN = 0.02
"""How far a keypoint may lie outside its box, and a box outside its image."""
_MOST = 0.7
"""The share of a pose data set's lines that, at the least, keep all their keypoints inside the box."""
_SOME = 0.2
"""The share of telling lines that chance does not give a set of polygons."""


class Evidence(NamedTuple):
    """What one line of more than five numbers looks like."""

    file: Path
    length: int
    has_flags: bool
    """Every third number after the box is a visibility: 0, 1 or 2."""
    is_certain: bool
    """It has flags that no polygon could have."""
    fits: bool
    """Its first four numbers are a box around the other points."""
    is_telling: bool
    """It fits, but its third and fourth number, as a point, do not. A polygon's second corner would."""


def weigh(values: Sequence[float], file: Path) -> Evidence:
    """The evidence in the numbers after a line's class."""
    box, rest = values[:4], values[4:]
    flags = set(rest[2::3]) if len(rest) % 3 == 0 else set()
    has_flags = bool(flags) and flags <= {0, 1, 2}
    is_certain = has_flags and (2 in flags or len(rest) % 2 == 1)
    fits = any(len(rest) % step == 0 and _holds(box, rest[0::step], rest[1::step]) for step in (2, 3))
    is_telling = fits and (has_flags or not _holds(box, box[2:3], box[3:4]))
    return Evidence(file, len(values), has_flags, is_certain, fits, is_telling)


def _holds(box: Sequence[float], xs: Sequence[float], ys: Sequence[float]) -> bool:
    """Whether a centre and a size are a box inside the image, around all the points but those at 0, 0."""
    x1, y1, x2, y2 = around_centre(*box)
    is_box = -_MARGIN <= x1 < x2 <= 1 + _MARGIN and -_MARGIN <= y1 < y2 <= 1 + _MARGIN
    points = ((x, y) for x, y in zip(xs, ys, strict=True) if x or y)
    return is_box and all(
        x1 - _MARGIN <= x <= x2 + _MARGIN and y1 - _MARGIN <= y <= y2 + _MARGIN for x, y in points
    )


def lengths_with_keypoints(lines: Sequence[Evidence], problems: Problems) -> set[int]:
    """The lengths of the lines that hold keypoints. Every object of a pose data set has as many."""
    found = [line for line in lines if line.is_certain] or _by_geometry(lines, problems)
    if found:
        message = (
            "Lines such as its own are read as a box and keypoints. To say so, add `kpt_shape` to data.yaml. "
            "If they are polygons, add `task: segment`."
        )
        problems.warn(KEYPOINTS, found[0].file, "", message)
    return {line.length for line in found}


def _by_geometry(lines: Sequence[Evidence], problems: Problems) -> list[Evidence]:
    """Lines that show the split to hold keypoints, where no visibility flag does. Doubt is reported."""
    if len({line.length for line in lines}) != 1:
        return []
    telling = [line for line in lines if line.is_telling]
    most_fit = sum(line.fits for line in lines) >= _MOST * len(lines)
    many_tell = len(telling) >= max(2, _SOME * len(lines)) or all(line.has_flags for line in lines)
    if telling and most_fit and many_tell:
        return telling
    if not (most_fit or many_tell):
        return []
    message = (
        "Lines such as its own are read as polygons. To say so, add `task: segment` to data.yaml. "
        "If they are a box and keypoints, add `kpt_shape`."
    )
    problems.warn("polygons or keypoints", lines[0].file, "", message)
    return []
