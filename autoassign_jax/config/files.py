# MOVED
# ruff: noqa
from autoassign_jax.training.config_files import load_config
