# MOVED
# ruff: noqa
from autoassign_jax.cli.main import tune_process
