"""Which of a data set's classes each class of a model, or of a results file, is."""

import logging
import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from autoassign_jax.data.dataset import Dataset
from autoassign_jax.errors import require

logger = logging.getLogger(__name__)

_PLACEHOLDER = re.compile(r"(class[ _]?)?\d+")
_MOST_LISTED = 6

Labels = Int[np.ndarray, " classes"]
"""The data set's label for each predicted class, or -1 where it has none."""


def labels_by_name(names: Sequence[str], ids: Sequence[int | str], dataset: Dataset) -> Labels:
    """Unrelated data sets share ids, so those decide only if one side's names are mere numbers."""
    is_unnamed = any(all(map(_PLACEHOLDER.fullmatch, side)) for side in (names, dataset.class_names))
    if is_unnamed and set(names).isdisjoint(dataset.class_names):
        return labels_by_id(names, ids, dataset)
    # Where a name is listed twice, its id decides, and then the number of boxes.
    classes = zip(dataset.class_names, dataset.category_ids, strict=True)
    exact = {pair: label for label, pair in enumerate(classes)}
    fewest_first = np.argsort(_box_counts(dataset), kind="stable").tolist()
    by_name = {dataset.class_names[label]: label for label in fewest_first}
    labels = [exact.get((name, key), by_name.get(name, -1)) for name, key in zip(names, ids, strict=True)]
    require(
        max(labels) >= 0,
        f"The predicted classes ({_listed(names)}) share no name with the data set's "
        f"({_listed(dataset.class_names)}). Evaluate on data with the model's classes, or pass "
        "--match-ids if they are the same classes under other names.",
    )
    _warn_of_unmatched(names, labels, dataset)
    return np.array(labels, np.int32)


def labels_by_id(names: Sequence[str], ids: Sequence[int | str], dataset: Dataset) -> Labels:
    """Ids that only overlap, as 0, 1, 2 and 1, 2, 3 do, are more likely shifted than shared, and refused."""
    by_id = {key: label for label, key in enumerate(dataset.category_ids)}
    labels = [by_id.get(key, -1) for key in ids]
    used = np.flatnonzero(_box_counts(dataset)).tolist()
    require(
        max(labels) >= 0 and (min(labels) >= 0 or set(used) <= set(labels)),
        f"The classes cannot be matched by id: the predictions have the ids {_listed(ids)}, and the data "
        f"set has {_listed(dataset.category_ids)}. Give the classes the same names on both sides.",
    )
    logger.info("Classes are matched by id.")
    _warn_of_unmatched(names, labels, dataset)
    return np.array(labels, np.int32)


def _warn_of_unmatched(names: Sequence[str], labels: Sequence[int], dataset: Dataset) -> None:
    extra = [name for name, label in zip(names, labels, strict=True) if label < 0]
    if extra:
        logger.warning("The data set lacks these classes, whose detections are ignored: %s.", _listed(extra))
    used = np.flatnonzero(_box_counts(dataset))
    missed = [dataset.class_names[label] for label in np.setdiff1d(used, labels)]
    if missed:
        logger.warning("These classes are never predicted, so their AP is 0: %s.", _listed(missed))


def _box_counts(dataset: Dataset) -> Int[np.ndarray, " classes"]:
    labels = [label for sample in dataset for label in sample.labels]
    return np.bincount(labels, minlength=len(dataset.class_names))


def _listed(values: Sequence[int | str]) -> str:
    rest = len(values) - _MOST_LISTED
    return ", ".join(map(repr, values[:_MOST_LISTED])) + (f" and {rest:,} more" if rest > 0 else "")
