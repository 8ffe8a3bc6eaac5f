# MOVED
# ruff: noqa
from autoassign_jax.data.checks import scan_images
