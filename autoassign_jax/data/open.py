# MOVED
# ruff: noqa
from autoassign_jax.formats.open import Splits, named_splits, open_dataset, open_splits, share_classes
