"""The upright box around a shape."""

import math
import reprlib
from collections.abc import Sequence

from autoassign_jax.errors import InputError
from autoassign_jax.formats.text import number

Corners = tuple[float, float, float, float]
"""x1, y1, x2 and y2."""


def around_points(points: object) -> Corners:
    """The box around a list of (x, y) pairs, which are numbers or their text."""
    if not (isinstance(points, list) and points and all(map(_is_pair, points))):
        raise InputError(f"Its points must be pairs of x and y, not {reprlib.repr(points)}.")
    xs, ys = [number(x) for x, _ in points], [number(y) for _, y in points]
    return min(xs), min(ys), max(xs), max(ys)


def _is_pair(point: object) -> bool:
    return isinstance(point, list | tuple) and len(point) == 2


def around_centre(x: float, y: float, width: float, height: float) -> Corners:
    """The box of that size around a centre."""
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def around_rotated(corners: Corners, degrees: float, pivot: Sequence[float] | None = None) -> Corners:
    """The box around a rectangle that is turned clockwise about `pivot`, by default its centre."""
    if not degrees:
        return corners
    x1, y1, x2, y2 = corners
    x, y = pivot or ((x1 + x2) / 2, (y1 + y2) / 2)
    cos, sin = _cos_and_sin(degrees)
    offsets = [(across - x, down - y) for across in (x1, x2) for down in (y1, y2)]
    return around_points([(x + dx * cos - dy * sin, y + dx * sin + dy * cos) for dx, dy in offsets])


def around_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float) -> Corners:
    """The box around an ellipse that is turned about its centre."""
    cos, sin = _cos_and_sin(degrees)
    width = 2 * math.hypot(radius_x * cos, radius_y * sin)
    height = 2 * math.hypot(radius_x * sin, radius_y * cos)
    return around_centre(x, y, width, height)


def _cos_and_sin(degrees: float) -> tuple[float, float]:
    """Rounded, so that a quarter turn is exact."""
    angle = math.radians(degrees)
    return round(math.cos(angle), 14), round(math.sin(angle), 14)
