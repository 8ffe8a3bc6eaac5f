# TEMPORARY
# ruff: noqa
import copy
import dataclasses

from autoassign_jax.inference.detector import Detector as SavedModel
from autoassign_jax.inference.selection import DEFAULT_MIN_SCORE, checked_min_score
from autoassign_jax.weights.folder import Training


def adjusted(detector, *, tile):
    other = copy.copy(detector)
    if tile is not None:
        other.decode = dataclasses.replace(detector.decode, tile=tile)
    return other
