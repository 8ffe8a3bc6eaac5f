# MOVED
# ruff: noqa
from autoassign_jax.models.vit import PATCH
from autoassign_jax.models.vit import TABLE_SIDE
