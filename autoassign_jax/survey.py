"""What `check-data` finds in a whole data set: its counts, box sizes, problems, and the settings for it."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from autoassign_jax.config.data import DataConfig
from autoassign_jax.config.fields import AUTO, without_auto
from autoassign_jax.config.records import flatten, to_record
from autoassign_jax.config.training import Config
from autoassign_jax.data.checks import (
    TOO_MANY_UNREADABLE,
    BoxTable,
    check_boxes,
    check_classes,
    readable_images,
    scan_images,
)
from autoassign_jax.data.classes import boxes_per_class, classes_in_use
from autoassign_jax.data.dataset import Dataset, is_background, path_of
from autoassign_jax.data.holdout import check_copies
from autoassign_jax.data.problems import Problem, Problems
from autoassign_jax.data.resolve import CHOSEN_FOR_BACKBONE, open_fields, resolve_for
from autoassign_jax.errors import InputError
from autoassign_jax.formats.open import training_splits
from autoassign_jax.formats.splits import STANDARD, Catalog, split_of_name
from autoassign_jax.formats.unused import further_training_splits, report_unused
from autoassign_jax.splits import load_splits, select_images

_PERCENTILES = {"min": 0, "p10": 10, "median": 50, "p90": 90, "max": 100}
_NOT_FROM_DATA = ("batch_size", *CHOSEN_FOR_BACKBONE, "schedule.epochs")
"""The devices decide the first. In place of the epochs, the steps are chosen."""


@dataclasses.dataclass(frozen=True)
class Survey:
    """What `check-data` found."""

    figures: dict[str, Any]
    """Ready for JSON."""
    problems: list[Problem]
    usable: dict[str, Dataset]
    """Each split's samples whose images can be read."""


def survey(catalog: Catalog, split: str | None, config: Config) -> Survey:
    """Read and check the split called `split`, or all of them, as training with `config` would."""
    names = sorted(catalog.splits, key=_rank) if split is None else [catalog.find(split)]
    datasets = {name: catalog.splits[name]() for name in names}
    by_split = {name: Problems() for name in names}
    usable = {name: readable_images(datasets[name], by_split[name], name=_title(name)) for name in names}

    open_names = [name for name in open_fields(config) if name not in _NOT_FROM_DATA]
    if open_names:
        train = (
            classes_in_use(usable[names[0]], config.data) if split else _training_set(catalog, usable, config)
        )
        config = resolve_for(_for_one_device(config), train)
    config = without_auto(config)

    problems = Problems()
    for name, own in by_split.items():
        problems += own
        if all(problem.kind != TOO_MANY_UNREADABLE for problem in own):
            is_training = len(catalog.splits) == 1 or split_of_name(name) == "train"
            check_boxes(usable[name], config, problems, name=_title(name), is_training=is_training)
    if split is None:
        _check_together(catalog, usable, problems)
    for name, dataset in usable.items():
        _report_images_without_boxes(dataset, split_of_name(name), config.data, problems)

    distinct = _without_overlap(datasets)
    fields = dict(flatten(to_record(config)))
    figures = {
        "path": str(catalog.path),
        "format": catalog.format,
        **_counts(distinct),
        "class_names": list(dict.fromkeys(name for each in datasets.values() for name in each.class_names)),
        "splits": {name: _counts([dataset]) for name, dataset in datasets.items()},
        "box_sides": _box_sides(distinct, config),
        "chosen": {name: fields[name] for name in open_names},
    }
    return Survey(figures, list(dict.fromkeys(problems)), usable)


def _rank(split: str) -> int:
    kind = split_of_name(split)
    return STANDARD.index(kind) if kind in STANDARD else len(STANDARD)


def _title(split: str) -> str:
    return f"the split {split!r}"


def _training_set(catalog: Catalog, usable: Mapping[str, Dataset], config: Config) -> Dataset:
    """The images that `train` would use. Where it would refuse, or ask which, the first split stands in."""
    try:
        train, val, test, _ = training_splits(catalog, config.data)
        scanned_test = test and scan_images(test, Problems())
        splits = load_splits(config.data, train, val)._replace(test=scanned_test)
        return select_images(splits, config, {}).train
    except InputError:
        return classes_in_use(next(iter(usable.values())), config.data)


def _for_one_device(config: Config) -> Config:
    """To count the devices would start JAX, which takes an accelerator's memory."""
    if config.batch_size != AUTO:
        return config
    return dataclasses.replace(config, batch_size=config.min_images_per_step)


def _check_together(catalog: Catalog, usable: Mapping[str, Dataset], problems: Problems) -> None:
    """Report the images that several splits hold, the classes that one lacks, and what none holds."""
    for pair in itertools.combinations(usable, 2):
        _check_apart(pair, usable, problems)
    used = list(usable)
    with contextlib.suppress(InputError):  # training will ask which split to use
        train = catalog.training_split()
        used = [train, *catalog.of_kind("val")]
        for val in catalog.of_kind("val"):
            check_classes(usable[train], usable[val], problems)
    further = further_training_splits(catalog, used).values()
    report_unused(catalog, [*(catalog.splits[name]() for name in used), *further], problems)


def _check_apart(pair: tuple[str, str], splits: Mapping[str, Dataset], problems: Problems) -> None:
    """Some splits are made of others, as trainval is, or are two lists of the same files."""
    kinds = [split_of_name(name) for name in pair]
    first, second = (splits[name] for name in pair)
    if "trainval" in kinds and "test" not in kinds:
        return
    if None in kinds or kinds[0] == kinds[1]:
        shared = set(map(path_of, first))
        second = second.select(at for at, sample in enumerate(second) if path_of(sample) not in shared)
    check_copies(first, second, problems, names=pair, is_training=kinds[0] in ("train", "trainval"))


def _report_images_without_boxes(
    dataset: Dataset, kind: str | None, config: DataConfig, problems: Problems
) -> None:
    for sample in dataset:
        if len(sample.labels):
            continue
        if kind in ("val", "test"):
            fate = "It is used in evaluation, where every detection in it counts as false."
        elif not is_background(sample):
            fate = "It is not used in training, since it may show objects that have no box."
        elif config.keep_empty_images:
            fate = "It is used in training, as background."
        else:
            fate = "It is not used in training. To train on it as background, set --data.keep-empty-images."
        problems.warn("image without boxes", path_of(sample), "", fate)


def _without_overlap(datasets: dict[str, Dataset]) -> list[Dataset]:
    """The splits, where an extra one such as trainval keeps only the images that no earlier one has."""
    distinct, seen = [], set()
    for name, dataset in datasets.items():
        paths = list(map(path_of, dataset))
        is_extra = split_of_name(name) not in STANDARD
        distinct.append(dataset.select(i for i, path in enumerate(paths) if not (is_extra and path in seen)))
        seen.update(paths)
    return distinct


def _counts(datasets: Sequence[Dataset]) -> dict[str, Any]:
    per_class: collections.Counter[str] = collections.Counter()
    for dataset in datasets:
        per_class.update(boxes_per_class(dataset))
    return {
        "images": sum(map(len, datasets)),
        "images_without_boxes": sum(not len(sample.labels) for dataset in datasets for sample in dataset),
        "boxes": per_class.total(),
        "boxes_per_class": dict(per_class),
    }


def _box_sides(datasets: Sequence[Dataset], config: Config) -> dict[str, dict[str, float]]:
    """Percentiles of the square root of the boxes' areas, in the files' pixels and in the network's."""
    tables = [BoxTable.of(dataset, config.data.resize, config.decode.tile) for dataset in datasets]
    annotated = np.concatenate([table.annotated for table in tables])
    resized = np.concatenate([table.resized for table in tables])
    if not len(annotated):
        return {}
    return {"annotated": _percentiles(annotated), "resized": _percentiles(resized)}


def _percentiles(boxes: Float[np.ndarray, "boxes 4"]) -> dict[str, float]:
    sides = np.sqrt(np.maximum(boxes[:, 2:] - boxes[:, :2], 0).prod(axis=1))
    values = np.percentile(sides, list(_PERCENTILES.values())).round(1).tolist()
    return dict(zip(_PERCENTILES, values, strict=True))
