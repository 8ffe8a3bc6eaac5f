# MOVED
# ruff: noqa
from autoassign_jax.config.method import DecodeConfig, MIN_TILE
