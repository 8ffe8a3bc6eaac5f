# MOVED
# ruff: noqa
from autoassign_jax.guard import is_out_of_memory
