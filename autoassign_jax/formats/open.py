"""Opening a data set, whatever its format: one split, or the pair that training needs."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from autoassign_jax.config.data import BoxFormat, DataConfig
from autoassign_jax.data.dataset import Dataset, relabelled
from autoassign_jax.data.problems import Problems, printable, raise_errors, summarize
from autoassign_jax.errors import InputError, require
from autoassign_jax.formats.detect import detect
from autoassign_jax.formats.splits import Catalog, split_of_name
from autoassign_jax.formats.unused import further_training_splits, report_unused

logger = logging.getLogger(__name__)


def open_dataset(
    path: str | Path,
    *,
    split: str | None = None,
    images: str | Path | None = None,
    box_format: BoxFormat | None = None,
) -> Dataset:
    """Open one split of a labelled data set, to look at, to train on or to evaluate on.

    The format, the splits, the image folder and the classes are detected. It reads COCO JSON, Pascal VOC,
    YOLO, LabelMe, CVAT, Label Studio, Create ML, CSV, Hugging Face's metadata.jsonl, VisDrone, and COCO
    in TFDS's format. Nothing is written into the data set's folder.

    Args:
        path: A TFDS directory, or the folder or annotation file that a labelling tool exported.
        split: The split's name, such as "val". By default, the training split or the only one, with any
            labelled folders beside it that belong to no split.
        images: The image folder, where it cannot be found from `path`.
        box_format: What the four numbers of a box are, where a CSV or metadata.jsonl file does not say:
            two corners ("xyxy"), the top left corner and the size ("xywh"), or the centre and the size
            ("cxcywh").

    Returns:
        The samples as annotated: nothing is filtered or clipped, and pixels are read only when asked for.
        Lesser problems are logged, and listed in its `problems`.

    Raises:
        InputError: The annotations cannot be read, or there is no such split.

    Example:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> Path("pets").mkdir()
        >>> Image.new("RGB", (200, 100)).save("pets/photo.jpg")
        >>> _ = Path("pets/classes.txt").write_text("cat")
        >>> _ = Path("pets/photo.txt").write_text("0 0.5 0.5 0.5 0.5")
        >>> dataset = open_dataset("pets")
        >>> dataset.class_names, dataset[0].boxes.tolist(), dataset[0].image.shape
        (('cat',), [[50.0, 25.0, 150.0, 75.0]], (100, 200, 3))
    """
    catalog = detect(path, images, box_format)
    name = catalog.training_split() if split is None else catalog.find(split)
    dataset = _read(catalog, name)
    if split is None:
        dataset = _with_further_folders(dataset, catalog, [name])
    for paragraph in summarize(dataset.problems):
        logger.warning("%s", paragraph)
    return dataset


class Splits(NamedTuple):
    """What training reads."""

    train: Dataset
    val: Dataset | None
    test: Dataset | None
    """Only to keep its images out of training."""
    problems: Problems
    """Those of the data set as a whole."""


def open_splits(config: DataConfig) -> Splits:
    """What training reads at `config.path`. Its problems name the images that are left unused."""
    catalog = detect(config.path or "", config.images, config.box_format)
    splits = training_splits(catalog, config)
    if not config.train_split:
        report_unused(catalog, [splits.train, splits.val or splits.train], splits.problems)
    return splits


def training_splits(catalog: Catalog, config: DataConfig) -> Splits:
    """The splits in use. Unless the config names the training split, labelled folders beside it join it."""
    splits, names = named_splits(catalog, config)
    if config.train_split:
        return splits
    require(
        split_of_name(names[0]) != "test",
        f"{catalog.path} holds only a test split, which is not trained on. Give the training split, or "
        f"train on this one with --data.train-split {names[0]}.",
    )
    train = _with_further_folders(splits.train, catalog, names)
    val = train if splits.val is splits.train else splits.val
    tests = [name for name in catalog.of_kind("test") if name not in names and catalog.root]
    test = None
    with contextlib.suppress(InputError):  # a test split need not have labels that can be read
        test = catalog.splits[tests[0]]() if tests else None
    return Splits(train, val, test, splits.problems)


def named_splits(catalog: Catalog, config: DataConfig) -> tuple[Splits, list[str]]:
    """The training split and the validation split if there is one, and their names."""
    val_name = catalog.find(config.val_split) if config.val_split else None
    train_name = (
        catalog.find(config.train_split) if config.train_split else catalog.training_split(besides=val_name)
    )
    others = [name for name in catalog.of_kind("val") if name != train_name]
    if val_name is None and others:
        val_name = catalog.only(others, "validate on")
    train = _read(catalog, train_name)
    require(len(train), f"The split {train_name!r} of {catalog.path} has no images.")
    if val_name is None:
        return Splits(train, None, None, Problems()), [train_name]
    val = train if val_name == train_name else _read(catalog, val_name)
    require(val or not config.val_split, f"The split {val_name!r} of {catalog.path} has no images.")
    return Splits(train, val or None, None, Problems()), [train_name, val_name]


def _with_further_folders(train: Dataset, catalog: Catalog, used: Sequence[str]) -> Dataset:
    """`train` and the labelled folders that belong to no split."""
    for name, further in further_training_splits(catalog, used).items():
        logger.info("The %d images of the split %r are training images too.", len(further), name)
        train, further = share_classes(train, further)
        first_id = 1 + max(
            (sample.image_id for sample in train if isinstance(sample.image_id, int)), default=0
        )
        added = [dataclasses.replace(sample, image_id=key) for key, sample in enumerate(further, first_id)]
        train = dataclasses.replace(
            train, samples=[*train, *added], problems=train.problems + further.problems
        )
    return train


def share_classes(train: Dataset, val: Dataset) -> tuple[Dataset, Dataset]:
    """Both with the classes of `train`, then those that only `val` has. Classes are matched by name."""
    if (train.class_names, train.category_ids) == (val.class_names, val.category_ids):
        return train, val
    ids = dict(zip(train.class_names, train.category_ids, strict=True))
    spare = max((i for i in (*train.category_ids, *val.category_ids) if isinstance(i, int)), default=0)
    for name, category in zip(val.class_names, val.category_ids, strict=True):
        if name not in ids and category in train.category_ids:
            spare += 1
            ids[name] = spare
        ids.setdefault(name, category)
    label_of = {name: label for label, name in enumerate(ids)}
    labels = np.array([label_of[name] for name in val.class_names], np.int32)
    samples = [relabelled(sample, labels) for sample in val]
    logger.info("The splits list their classes differently: they are matched by name, with the training ids.")
    train = dataclasses.replace(train, class_names=tuple(ids), category_ids=tuple(ids.values()))
    return train, dataclasses.replace(train, samples=samples, problems=val.problems)


def _read(catalog: Catalog, split: str) -> Dataset:
    dataset = catalog.splits[split]()
    raise_errors(dataset.problems)
    logger.info(
        "Read %s from %s, split %r: %d images, %d classes.",
        *(catalog.format, printable(str(catalog.path)), split, len(dataset), len(dataset.class_names)),
    )
    return dataset
