# MOVED
# ruff: noqa
from autoassign_jax.formats.unused import further_training_splits, report_unused
