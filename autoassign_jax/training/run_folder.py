# MOVED
# ruff: noqa
from autoassign_jax.training.store import run_of, stored_sides
