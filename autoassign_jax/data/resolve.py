"""Choosing the fields of a config that are "auto" from the training set."""

import jax

from autoassign_jax.config.training import Config
from autoassign_jax.data.dataset import Dataset
from autoassign_jax.data.recipe import Recipe


def resolve(config: Config, dataset: Dataset) -> Config:
    """The config with the settings that `train` would choose for this training set."""
    recipe = Recipe(config)
    recipe.fit_to_devices(jax.device_count())
    recipe.fit_to_data(dataset)
    recipe.log()
    return recipe.config
