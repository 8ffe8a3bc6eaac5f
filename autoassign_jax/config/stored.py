# MOVED
# ruff: noqa
from autoassign_jax.config.training import CODE_FIELDS
