# MOVED
# ruff: noqa
from autoassign_jax.geometry import MIN_AREA
from autoassign_jax.geometry import iou
from autoassign_jax.geometry import giou_loss
