"""Picking the detections that are wanted, by their scores, sizes or classes."""

import difflib
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from autoassign_jax.errors import InputError, require
from autoassign_jax.structures import Prediction

DEFAULT_MIN_SCORE = 0.3
"""The least score worth showing, where no data says better."""
_NAMES_SHOWN = 10


def checked_count(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise InputError(f"{name} must be a whole number above 0, not {value!r}.")
    return int(value)


def checked_min_score(value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    require(is_number and 0 <= value <= 1, f"min_score must be a number from 0 to 1, not {value!r}.")
    return float(value)


def wanted_classes(class_names: Sequence[str], classes: Sequence[str] | None) -> Bool[np.ndarray, " classes"]:
    """Which of a model's classes are among `classes`. With None, all are."""
    if classes is None:
        return np.ones(len(class_names), bool)
    names = [classes] if isinstance(classes, str) else list(classes)
    require(names, "The list of classes to look for is empty. Leave it out to look for all.")
    for name in names:
        similar = difflib.get_close_matches(str(name), class_names) or class_names[:_NAMES_SHOWN]
        require(
            name in class_names,
            f"The model has no class named {name!r}. Its classes include {', '.join(map(repr, similar))}.",
        )
    return np.array([name in names for name in class_names])


def no_detections() -> Prediction:
    return Prediction(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int32))


def selected(prediction: Prediction, rows: np.ndarray | np.bool | slice) -> Prediction:
    return Prediction(*(field[rows] for field in prediction))


def at_least(prediction: Prediction, min_score: float) -> Prediction:
    """The detections that score `min_score` or more."""
    return selected(prediction, prediction.scores >= np.float64(min_score))


def longer_than(prediction: Prediction, side: float) -> Prediction:
    return selected(prediction, lengths(prediction.boxes) > side)


def lengths(boxes: Float[np.ndarray, "boxes 4"]) -> Float[np.ndarray, " boxes"]:
    return (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
