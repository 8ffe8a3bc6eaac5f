# MOVED
# ruff: noqa
from autoassign_jax.data.prefetch import usable_cores, worker_count
