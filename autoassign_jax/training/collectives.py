# MOVED
# ruff: noqa
from autoassign_jax.training.hosts import from_leader, gather, is_leader
