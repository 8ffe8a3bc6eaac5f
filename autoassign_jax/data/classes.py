"""The classes of a data set: renaming and merging them, choosing among them, and spotting a stray one."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from autoassign_jax.config.data import DataConfig
from autoassign_jax.data.dataset import Dataset, Sample, relabelled
from autoassign_jax.errors import require

USUAL_BOXES = 10
"""A class with a single box stands out only if half of the others have at least so many."""


def classes_in_use(dataset: Dataset, config: DataConfig) -> Dataset:
    """`dataset` as it was read, after `config.rename` and then `config.classes`."""
    return with_classes(renamed(dataset, config.rename), config.classes)


def renamed(dataset: Dataset, pairs: Sequence[str]) -> Dataset:
    """`dataset` with new names for its classes, all at once. `pairs` is old, new, old, new and so on.

    Classes that come to share a name are merged. They get the place and the id of the one that had the name
    already, or else of the first.
    """
    if not pairs:
        return dataset
    _require_known(pairs[::2], dataset, "data.rename")
    new_names = dict(zip(pairs[::2], pairs[1::2], strict=True))
    names = [new_names.get(name, name) for name in dataset.class_names]
    keepers: dict[str, int] = {}
    for label in sorted(range(len(names)), key=lambda label: names[label] != dataset.class_names[label]):
        keepers.setdefault(names[label], label)
    # Two classes of one name stay apart unless they are renamed.
    joins = [keepers[name] if name in new_names.values() else label for label, name in enumerate(names)]
    kept, new_labels = np.unique(joins, return_inverse=True)
    return _with_labels(dataset, new_labels, kept.tolist(), names)


def with_classes(dataset: Dataset, names: Sequence[str]) -> Dataset:
    """`dataset` with the boxes of these classes alone, or of all if none is named.

    The classes keep their order and their ids.
    """
    if not names or set(names) == set(dataset.class_names):
        return dataset
    _require_known(names, dataset, "data.classes")
    kept = [label for label, name in enumerate(dataset.class_names) if name in names]
    new_labels = np.full(len(dataset.class_names), -1)
    new_labels[kept] = range(len(kept))
    return _with_labels(dataset, new_labels, kept, dataset.class_names)


def _with_labels(dataset: Dataset, new_labels: np.ndarray, kept: list[int], names: Sequence[str]) -> Dataset:
    new_labels = new_labels.astype(np.int32)
    return dataclasses.replace(
        dataset,
        samples=[relabelled(sample, new_labels) for sample in dataset],
        class_names=tuple(names[label] for label in kept),
        category_ids=tuple(dataset.category_ids[label] for label in kept),
    )


def _require_known(names: Sequence[str], dataset: Dataset, field: str) -> None:
    unknown = [name for name in names if name not in dataset.class_names]
    require(
        not unknown,
        f"{field} names {', '.join(map(repr, unknown))}, which the data set does not have. Its classes "
        f"are {', '.join(map(repr, dataset.class_names))}.",
    )


def boxes_per_class(dataset: Dataset) -> dict[str, int]:
    """The number of annotated boxes of each class that has any."""
    counts = np.bincount(np.concatenate([np.zeros(0, int), *(sample.labels for sample in dataset)]))
    return {dataset.class_names[label]: int(counts[label]) for label in np.flatnonzero(counts)}


def stray_classes(*datasets: Dataset) -> dict[str, Sample]:
    """The classes with one box in all these sets, which is likely a mislabel, and the image of that box."""
    counts = collections.Counter[str]()
    for dataset in {id(dataset): dataset for dataset in datasets}.values():
        counts.update(boxes_per_class(dataset))
    single = {name for name, count in counts.items() if count == 1}
    if not single or 2 * sum(count >= USUAL_BOXES for count in counts.values()) < max(len(counts) - 1, 1):
        return {}
    return {
        dataset.class_names[label]: sample
        for dataset in datasets
        for sample in dataset
        for label in sample.labels.tolist()
        if dataset.class_names[label] in single
    }
