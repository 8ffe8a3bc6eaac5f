# MOVED
# ruff: noqa
from autoassign_jax.training.compiled_step import fitted
from autoassign_jax.training.compiled_step import preferred_plan
from autoassign_jax.training.compiled_step import recovering
