"""Picking some of a prediction's detections, by their scores or sizes."""

import numpy as np
from jaxtyping import Float

from autoassign_jax.structures import Prediction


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
