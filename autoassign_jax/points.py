# MOVED
# ruff: noqa
from autoassign_jax.geometry import Grid
