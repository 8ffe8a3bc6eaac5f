# MOVED
# ruff: noqa
from autoassign_jax.formats.survey import Survey, survey
