# MOVED
# ruff: noqa
from autoassign_jax.data.coco_categories import COCO_CATEGORIES
