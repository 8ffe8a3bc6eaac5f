# MOVED
# ruff: noqa
from autoassign_jax.formats.detect import detect
