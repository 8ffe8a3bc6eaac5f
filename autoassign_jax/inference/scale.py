# TEMPORARY
# ruff: noqa
from autoassign_jax.inference.predictor import Predictor
from autoassign_jax.inference.zoom import usual_scale, zooms_for


def finer_views(detector, height, width):
    return detector.decode.tile is None and zooms_for(height, width, detector.resize, detector.training.scale)
