# MOVED
# ruff: noqa
from autoassign_jax.formats.tfds.prepare import ensure_coco, has_local_coco
