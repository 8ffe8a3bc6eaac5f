# TEMPORARY
# ruff: noqa
# mypy: ignore-errors
import dataclasses
from autoassign_jax.config.fields import without_auto
from autoassign_jax.data.resolve import resolve


class Recipe:
    def __init__(self, config):
        self.config = dataclasses.replace(config, batch_size=2)

    def fit_sizes(self, train):
        self.config = without_auto(resolve(self.config, train))
