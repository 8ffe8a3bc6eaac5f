# MOVED
# ruff: noqa
from autoassign_jax.formats.splits import STANDARD, Catalog, split_of_name
