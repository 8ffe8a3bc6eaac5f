# MOVED
# ruff: noqa
from autoassign_jax.data.resize import batch_shape
