# MOVED
# ruff: noqa
from autoassign_jax.ops.process import free_bytes
