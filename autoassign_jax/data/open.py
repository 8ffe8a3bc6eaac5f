"""Opening a data set, whatever its format: one split, or the pair that training needs."""

import collections
import dataclasses
import logging
from pathlib import Path

import numpy as np

from autoassign_jax.config.data import DataConfig
from autoassign_jax.data.dataset import Dataset
from autoassign_jax.data.formats.detect import detect
from autoassign_jax.data.formats.splits import Source
from autoassign_jax.data.problems import printable, raise_errors, summarize
from autoassign_jax.errors import require

logger = logging.getLogger(__name__)


def open_dataset(path: str | Path, *, split: str | None = None, images: str | Path | None = None) -> Dataset:
    """One split of a TFDS directory, or of a COCO, Pascal VOC or YOLO folder or annotation file.

    `split` defaults to the training split, or the only one. `images` is the image folder, where it
    cannot be found. Raises `InputError` for annotations that cannot be read, and logs lesser problems.
    """
    source = detect(path, images)
    dataset = _read(source, source.training_split() if split is None else source.find(split))
    for paragraph in summarize(dataset.problems):
        logger.warning("%s", paragraph)
    return dataset


def open_splits(config: DataConfig, *, seed: int) -> tuple[Dataset, Dataset]:
    """The training and the validation set at `config.path`, with the same classes."""
    source = detect(config.path or "", config.images)
    val_name = source.find(config.val_split) if config.val_split else None
    train_name = (
        source.find(config.train_split) if config.train_split else source.training_split(besides=val_name)
    )
    if val_name is None and (others := [name for name in source.of_kind("val") if name != train_name]):
        val_name = source.only(others, "validate on")
    train = _read(source, train_name)
    require(len(train), f"The split {train_name!r} of {source.path} has no images.")
    if val_name == train_name:
        return train, train
    if val_name is not None:
        val = _read(source, val_name)
        if len(val):
            return share_classes(train, val)
        require(not config.val_split, f"The split {val_name!r} of {source.path} has no images.")
    return _hold_out(train, config.val_fraction, seed)


def share_classes(train: Dataset, val: Dataset) -> tuple[Dataset, Dataset]:
    """Both with the classes of `train`, then those that only `val` has. Classes are matched by name."""
    if (train.class_names, train.category_ids) == (val.class_names, val.category_ids):
        return train, val
    ids = dict(zip(train.class_names, train.category_ids, strict=True))
    spare = max((i for i in (*train.category_ids, *val.category_ids) if isinstance(i, int)), default=0)
    for name, category in zip(val.class_names, val.category_ids, strict=True):
        if name not in ids:
            ids[name] = (spare := spare + 1) if category in train.category_ids else category
    label_of = {name: label for label, name in enumerate(ids)}
    labels = np.array([label_of[name] for name in val.class_names], np.int32)
    samples = [dataclasses.replace(sample, labels=labels[sample.labels]) for sample in val]
    logger.info("The splits list their classes differently: they are matched by name, with the training ids.")
    train = dataclasses.replace(train, class_names=tuple(ids), category_ids=tuple(ids.values()))
    return train, dataclasses.replace(train, samples=samples, problems=val.problems)


def _read(source: Source, split: str) -> Dataset:
    dataset = source.splits[split]()
    raise_errors(dataset.problems)
    logger.info(
        "Read %s from %s, split %r: %d images, %d classes.",
        *(source.format, printable(str(source.path)), split, len(dataset), len(dataset.class_names)),
    )
    return dataset


def _hold_out(dataset: Dataset, fraction: float, seed: int) -> tuple[Dataset, Dataset]:
    """A seeded split in which training keeps an image of every class, and both sides get boxes."""
    classes = [set(sample.labels.tolist()) for sample in dataset]
    remaining = collections.Counter(label for labels in classes for label in labels)
    wanted = min(max(1, round(fraction * len(dataset))), len(dataset) - 1)
    order = np.random.default_rng(seed).permutation(len(dataset)).tolist()

    def can_spare(index: int) -> bool:
        return all(remaining[label] > 1 for label in classes[index])

    first = next((index for index in order if classes[index] and can_spare(index)), None)
    if first is None:
        logger.warning(
            "There is no validation split, and too few labelled images to hold any out. The training images "
            "are evaluated, so the AP says nothing about new images."
        )
        return dataset, dataset
    held: set[int] = set()
    for index in dict.fromkeys([first, *order]):
        if len(held) < wanted and can_spare(index):
            held.add(index)
            remaining.subtract(classes[index])
    logger.info(
        "There is no validation split: %d of the %d images are held out for it, with seed %d. "
        "--data.val-split names another split to use.",
        *(len(held), len(dataset), seed),
    )
    return dataset.select(i for i in range(len(dataset)) if i not in held), dataset.select(sorted(held))
