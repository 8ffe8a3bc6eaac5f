# MOVED
# ruff: noqa
from autoassign_jax.data.dataset import as_boxes
from autoassign_jax.data.images import ImageLike, as_rgb
