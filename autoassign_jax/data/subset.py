# MOVED
# ruff: noqa
from autoassign_jax.data.checks import training_subset
from autoassign_jax.data.dataset import MIN_BOX_SIDE, has_targets, is_background, is_labelled, is_target, with_classes
