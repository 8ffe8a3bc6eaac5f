"""The counts, box sizes and problems of a whole data set, for `check-data`."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from autoassign_jax.config.data import DataConfig
from autoassign_jax.config.training import Config
from autoassign_jax.data.checks import (
    BoxTable,
    boxes_per_class,
    check_boxes,
    check_classes,
    readable_images,
)
from autoassign_jax.data.dataset import Dataset, is_background, path_of
from autoassign_jax.data.holdout import check_copies
from autoassign_jax.data.problems import Problem, Problems
from autoassign_jax.data.recipe import Recipe
from autoassign_jax.errors import InputError
from autoassign_jax.formats.splits import STANDARD, Catalog, split_of_name
from autoassign_jax.formats.unused import further_training_splits, report_unused

_PERCENTILES = {"min": 0, "p10": 10, "median": 50, "p90": 90, "max": 100}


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
    ranks = {kind: rank for rank, kind in enumerate(STANDARD)}
    names = sorted(catalog.splits, key=lambda name: ranks.get(split_of_name(name) or "", len(ranks)))
    datasets = {name: catalog.splits[name]() for name in (names if split is None else [catalog.find(split)])}
    by_split = {name: Problems() for name in datasets}
    usable = {x: readable_images(datasets[x], by_split[x], name=f"the split {x!r}") for x in datasets}
    trained = [name for name in _trained_splits(catalog) if name in usable]
    recipe = Recipe(config)
    recipe.fit_sizes(usable[(trained or list(usable))[0]])
    config = recipe.config
    problems = Problems()
    for name, own in by_split.items():
        problems += own
        if all(problem.kind != "too many unreadable images" for problem in own):
            is_training = len(catalog.splits) == 1 or split_of_name(name) == "train"
            check_boxes(usable[name], config, problems, name=f"the split {name!r}", is_training=is_training)
    for pair in itertools.combinations(usable, 2):
        _check_apart(pair, usable, problems)
    for train, val in itertools.product(trained, catalog.of_kind("val")):
        if val in usable and train != val:
            check_classes(usable[train], usable[val], problems)
    if split is None:
        used = [*trained, *catalog.of_kind("val")] if trained else list(datasets)
        further = further_training_splits(catalog, used).values()
        report_unused(catalog, [*(datasets[name] for name in used), *further], problems)
    for name, dataset in usable.items():
        _report_images_without_boxes(dataset, split_of_name(name), config.data, problems)
    distinct = _without_overlap(datasets)
    figures = {
        "path": str(catalog.path),
        "format": catalog.format,
        **_counts(distinct),
        "class_names": list(dict.fromkeys(name for d in datasets.values() for name in d.class_names)),
        "splits": {name: _counts([dataset]) for name, dataset in datasets.items()},
        "box_sides": _box_sides(distinct, config.data, config.decode.tile),
    }
    return Survey(figures, list(dict.fromkeys(problems)), usable)


def _trained_splits(catalog: Catalog) -> list[str]:
    with contextlib.suppress(InputError):  # training will ask which
        return [catalog.training_split()]
    return []


def _check_apart(pair: tuple[str, str], splits: dict[str, Dataset], problems: Problems) -> None:
    """Some splits are made of others, as trainval is, or are two lists of the same files."""
    kinds, (first, second) = list(map(split_of_name, pair)), (splits[name] for name in pair)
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


def _box_sides(
    datasets: Sequence[Dataset], config: DataConfig, tile: int | None
) -> dict[str, dict[str, float]]:
    """Percentiles of the square root of the boxes' areas, in the files' pixels and in the network's."""
    tables = [BoxTable.of(dataset, config.resize, tile) for dataset in datasets]
    sides = {}
    for view in ("annotated", "resized"):
        boxes = np.concatenate([np.zeros((0, 4)), *(getattr(table, view) for table in tables)])
        lengths = np.sqrt(np.maximum(boxes[:, 2:] - boxes[:, :2], 0).prod(axis=1))
        if len(lengths):
            values = np.percentile(lengths, list(_PERCENTILES.values())).round(1).tolist()
            sides[view] = dict(zip(_PERCENTILES, values, strict=True))
    return sides
