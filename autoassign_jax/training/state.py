# MOVED
# ruff: noqa
from autoassign_jax.training.step import TrainState
from autoassign_jax.training.step import Weights
from autoassign_jax.training.step import from_stored
from autoassign_jax.training.step import stored_weights
from autoassign_jax.training.step import to_stored
