# MOVED
# ruff: noqa
from autoassign_jax.ops.compiler import one_at_a_time
