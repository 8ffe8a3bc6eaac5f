"""Which images a run trains on, and which it validates on, so that its AP is honest."""

import dataclasses
import hashlib
import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from autoassign_jax.config.data import DataConfig
from autoassign_jax.config.fields import without_auto
from autoassign_jax.config.training import Config
from autoassign_jax.data.checks import (
    check_boxes,
    check_classes,
    readable_images,
    scan_images,
    training_subset,
)
from autoassign_jax.data.classes import classes_in_use
from autoassign_jax.data.dataset import Dataset, has_targets, is_labelled, path_of
from autoassign_jax.data.holdout import Side, check_copies, hold_out
from autoassign_jax.data.problems import Problems, raise_errors, summarize
from autoassign_jax.data.scenes import generate_scenes
from autoassign_jax.errors import require
from autoassign_jax.formats.open import Splits, open_splits, share_classes
from autoassign_jax.formats.tfds.prepare import ensure_coco, has_local_coco
from autoassign_jax.remote import is_url

logger = logging.getLogger(__name__)

TRAINING_SCENES, VALIDATION_SCENES = 2048, 128
SELECTION = 2
"""The version of these rules. A run keeps the one that it began with, and migrations.py has the earlier."""


class RunData(NamedTuple):
    """The images of one run."""

    train: Dataset
    val: Dataset
    digest: str
    sides: dict[str, Side]
    """By fingerprint, the side of each image of this run, and of the runs that it goes on from."""
    problems: Problems
    notes: list[str]
    """What was done to choose them, for the log."""
    selection: int = SELECTION
    is_corrected: bool = False
    """Whether the run began on these very files, which were then read wrongly."""


def load_splits(config: DataConfig, train: Dataset | None, val: Dataset | None) -> Splits:
    """The readable images, with the classes in use. Sets that are given take the place of the config's."""
    train, val, test, problems = given_splits(config, train, val, _open)
    is_one_set = val is train
    if val is not None:
        train, val = share_classes(train, val)
        train, val = train[: config.max_train_images], val[: config.max_val_images]

    def usable(dataset: Dataset, name: str) -> Dataset:
        return readable_images(classes_in_use(dataset, config), problems, name=name)

    if val is not None and is_one_set and len(val) == len(train):
        train = val = usable(train, "the training set")
    else:
        train = usable(train, "the training set")
        val = None if val is None else usable(val, "the validation set")
    raise_errors(problems)
    return Splits(train, val, test and scan_images(test, Problems()), problems)


def given_splits(
    config: DataConfig, train: Dataset | None, val: Dataset | None, read: Callable[[DataConfig], Splits]
) -> Splits:
    """The sets that are given, and else those that the config names, which `read` opens."""
    for name, given in (("train_data", train), ("val_data", val)):
        require(
            given is None or (isinstance(given, Dataset) and len(given)),
            f"{name} must be a Dataset with images in it, as open_dataset and Dataset.from_arrays give.",
        )
    if train is not None:
        return Splits(train, val, None, Problems())
    if config.path is None and config.default == "scenes":
        train = generate_scenes(config.max_train_images or TRAINING_SCENES, seed=1)
        val = val or generate_scenes(config.max_val_images or VALIDATION_SCENES, seed=2)
        return Splits(train, val, None, Problems())
    splits = read(config)
    return splits._replace(val=val or splits.val)


def data_path(config: DataConfig) -> str:
    """Where the config's data lies. COCO is fetched if it is the default and not there yet."""
    require(
        config.path or config.default == "coco",
        "This config has no data of its own. Give yours: --data PATH.",
    )
    return config.path or str(ensure_coco())


def _open(config: DataConfig) -> Splits:
    return open_splits(dataclasses.replace(config, path=data_path(config)))


def is_fetched(config: DataConfig) -> bool:
    """Whether loading this data may begin with a long download."""
    if config.path is None:
        return config.default == "coco" and not has_local_coco()
    return is_url(config.path)


def select_images(splits: Splits, config: Config, earlier: Mapping[str, Side]) -> RunData:
    """Split the images so that the AP is honest. `earlier` has the sides that an earlier run gave them."""
    train, val, test, _ = splits
    problems, notes = Problems(splits.problems), []
    if not has_targets(train):
        check_boxes(train, without_auto(config), problems, name="the training set", is_training=True)
        raise_errors(problems)
    if test is not None:
        train = _apart(train, test, problems, "test") or train
    if val is not None and val is not splits.train:
        apart = _apart(train, val, problems, "val")
        if apart:
            train = apart
        else:
            notes.append("The validation split holds the very images of the training split.")
            val = None
    if val is None:
        train, val = _held_out(train, config, earlier, notes)
    is_validated_on_itself = val is train or val is splits.train
    if is_validated_on_itself:
        val = splits.val or val
        message = "No other labelled images are there, so the AP says nothing about new images."
        problems.warn("training images are evaluated", "the validation set", "", message)
    else:
        for sample in val:
            if sample.look and earlier.get(sample.look.fingerprint) == "train":
                message = "The weights that this run starts from were trained on it, which flatters the AP."
                problems.warn("validation image of earlier training", path_of(sample), "", message)
    trained_earlier = {key: side for key, side in earlier.items() if side == "train"}
    sides = {**earlier, **sides_of(train, val), **trained_earlier}
    train, val = train[: config.data.max_train_images], val[: config.data.max_val_images]
    used = training_subset(train, config.data, notes)
    return RunData(used, val, data_digest(used, val), sides, problems, notes)


def _apart(train: Dataset, other: Dataset, problems: Problems, name: str) -> Dataset | None:
    """`train` without the images of another split, or None if that is no other split at all."""
    found = Problems()
    apart = check_copies(train, other, found, names=("train", name))
    if apart is not train and not any(len(sample.labels) for sample in apart):
        return None
    problems += found
    return apart


def _held_out(
    dataset: Dataset, config: Config, earlier: Mapping[str, Side], notes: list[str]
) -> tuple[Dataset, Dataset]:
    labelled = [at for at, sample in enumerate(dataset) if is_labelled(sample)]
    positions = hold_out(dataset.select(labelled), config.data.val_fraction, config.seed, earlier)
    held = {labelled[at] for at in positions}
    if not held:
        return dataset, dataset
    notes.append(
        f"There is no validation split: {len(held):,} of the {len(dataset):,} images are held out for it, "
        f"with seed {config.seed}. --data.val-split names another split to use."
    )
    return dataset.select(at for at in range(len(dataset)) if at not in held), dataset.select(sorted(held))


def report_on(data: RunData, config: Config) -> None:
    """Check the boxes for this config. Errors raise `InputError`, and the rest is logged."""
    problems = Problems(data.problems)
    check_boxes(data.train, config, problems, name="the training set", is_training=True)
    check_boxes(data.val, config, problems, name="the validation set", is_training=False)
    check_classes(data.train, data.val, problems)
    raise_errors(problems)
    for note in data.notes:
        logger.info("%s", note)
    for paragraph in summarize(problems):
        logger.warning("%s", paragraph)


def sides_of(train: Dataset, val: Dataset) -> dict[str, Side]:
    sets: dict[Side, Dataset] = {"val": val, "train": train}
    return {sample.look.fingerprint: side for side in sets for sample in sets[side] if sample.look}


def data_digest(*datasets: Dataset) -> str:
    """A hash of the classes, image sizes and boxes, which does not change when the files move."""
    digest = hashlib.sha256()
    for dataset in datasets:
        digest.update(ascii([len(dataset), *dataset.class_names, *dataset.category_ids]).encode())
        for sample in dataset:
            numbers = [sample.height, sample.width], sample.boxes.ravel(), sample.labels, sample.crowd
            digest.update(np.concatenate(numbers, dtype="<f8").tobytes())
    return digest.hexdigest()
