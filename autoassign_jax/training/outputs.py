# MOVED
# ruff: noqa
from autoassign_jax.training.run import TrainResult
