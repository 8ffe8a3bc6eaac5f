# MOVED
# ruff: noqa
from autoassign_jax.data.dataset import areas, shared_areas
