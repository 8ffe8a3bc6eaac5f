# MOVED
# ruff: noqa
from autoassign_jax.guard import OutOfMemoryError
from autoassign_jax.guard import Fallback as Rung
from autoassign_jax.guard import run_with_fallbacks as climb
