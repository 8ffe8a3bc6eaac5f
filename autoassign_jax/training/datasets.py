"""The data that a config trains and validates on."""

import dataclasses
import hashlib

import numpy as np

from autoassign_jax.config.data import DataConfig
from autoassign_jax.data.checks import check_for_training
from autoassign_jax.data.dataset import Dataset
from autoassign_jax.data.open import open_splits
from autoassign_jax.data.plan import training_subset
from autoassign_jax.data.scenes import generate_scenes
from autoassign_jax.data.tfds.default import ensure_coco
from autoassign_jax.errors import require

TRAINING_SCENES, VALIDATION_SCENES = 2048, 128


def load_datasets(config: DataConfig, *, seed: int) -> tuple[Dataset, Dataset]:
    """The training and the validation set, checked, and with only the images that each can use."""
    if config.path is None and config.default == "scenes":
        train = generate_scenes(config.max_train_images or TRAINING_SCENES, seed=1)
        return training_subset(train, config), generate_scenes(
            config.max_val_images or VALIDATION_SCENES, seed=2
        )
    if config.path is None:
        require(config.default == "coco", "This config has no data of its own. Give yours: --data PATH.")
        config = dataclasses.replace(config, path=str(ensure_coco()))
    train, val = open_splits(config, seed=seed)
    if config.max_train_images or config.max_val_images:
        train, val = train[: config.max_train_images], val[: config.max_val_images]
    train, val = check_for_training(train, val, config)
    return training_subset(train, config), val


def data_digest(*datasets: Dataset) -> str:
    """A hash of the classes, image sizes and boxes, which does not change when the files move."""
    digest = hashlib.sha256()
    for dataset in datasets:
        digest.update(ascii([len(dataset), *dataset.class_names, *dataset.category_ids]).encode())
        for sample in dataset:
            numbers = [sample.height, sample.width], sample.boxes.ravel(), sample.labels, sample.crowd
            digest.update(np.concatenate(numbers, dtype="<f8").tobytes())
    return digest.hexdigest()
