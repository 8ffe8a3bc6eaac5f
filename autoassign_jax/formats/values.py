"""From what an annotation holds to a name, a number or a box. Each refuses what it cannot be sure of."""

import math
import re
import reprlib
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from autoassign_jax.config.data import BoxFormat
from autoassign_jax.data.pixels import require_within_limit
from autoassign_jax.data.problems import MAX_COORDINATE
from autoassign_jax.errors import InputError, require

NO_BREAK_SPACE = "\xa0"
"""What text that was copied from a web page has in place of some spaces."""
# 1,234 could be a thousand and more; 0,123 and 12,5 cannot.
_DECIMAL_COMMA = re.compile(r"[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))([eE][-+]?\d+)?")

Corners = tuple[float, float, float, float]
"""x1, y1, x2 and y2."""
Fields = dict[str, Any]
"""A JSON object, with its keys in lower case."""


def as_text(value: object) -> str:
    """A name or another single value as text, stripped. An absent one is empty."""
    if isinstance(value, list | dict):
        raise InputError(f"{reprlib.repr(value)} stands where a single value belongs.")
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value).strip()


def class_name(value: object) -> str:
    """A class name with plain inner spaces and composed accents, so that equal names compare equal."""
    text = as_text(value).replace(NO_BREAK_SPACE, " ")
    require(text, "It needs a class name.")
    return unicodedata.normalize("NFC", text)


def number(value: object) -> float:
    """A coordinate or size, from a number or its text."""
    if type(value) is float and -MAX_COORDINATE <= value <= MAX_COORDINATE:  # millions of times in COCO
        return value
    result = math.nan
    if type(value) in (float, int, str):
        try:
            result = float(value)  # type: ignore[arg-type]
        except (ValueError, OverflowError):
            if isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value.strip()):
                result = float(value.replace(",", "."))
    if value is None:
        raise InputError("A value is absent, null or NaN, which is not a plain number.")
    if not abs(result) <= MAX_COORDINATE:
        raise InputError(f"{reprlib.repr(value)} is not a plain number within {MAX_COORDINATE:,.0f} of zero.")
    return result


def flag(value: object) -> bool:
    """A yes-or-no field in any of its spellings. An absent one is no."""
    word = as_text(value).lower()
    if word in ("0", "0.0", "false", "no", "none", "", "unspecified"):
        return False
    require(word in ("1", "1.0", "true", "yes"), f"{reprlib.repr(value)} is neither 0 nor 1.")
    return True


def stated_size(height: object, width: object) -> tuple[int, int] | None:
    """The size that an annotation states, or None where it is absent or zero."""
    rows, columns = (0 if value in (None, "") else round(number(value)) for value in (height, width))
    if rows <= 0 or columns <= 0:
        return None
    require_within_limit(rows, columns)
    return rows, columns


def as_fields(value: object) -> Fields:
    """A JSON object, whatever the letter case of its keys."""
    if not isinstance(value, dict):
        raise InputError(f"{reprlib.repr(value)} stands where an object in braces belongs.")
    return {key.lower(): item for key, item in value.items()}


def as_list(value: object) -> list[Any]:
    """A JSON list. Null is an empty one."""
    if not isinstance(value, list | None):
        raise InputError(f"{reprlib.repr(value)} stands where a list belongs.")
    return value or []


def first_of(fields: Fields, *keys: str) -> Any:
    """The value of the first of `keys` that is there."""
    for key in keys:
        if key in fields:
            return fields[key]
    raise InputError(f"It needs {' or '.join(map(repr, keys))}.")


def to_corners(numbers: Float[np.ndarray, "boxes 4"], box_format: BoxFormat) -> Float[np.ndarray, "boxes 4"]:
    """Boxes that are written in `box_format`, as x1, y1, x2 and y2."""
    first, second = numbers[:, :2], numbers[:, 2:]
    if box_format == "xywh":
        return np.hstack([first, first + second])
    if box_format == "cxcywh":
        return np.hstack([first - second / 2, first + second / 2])
    return numbers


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
