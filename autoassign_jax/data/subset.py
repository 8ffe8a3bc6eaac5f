"""Which classes, boxes and images training uses."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from autoassign_jax.config.data import DataConfig
from autoassign_jax.data.dataset import Dataset, Sample
from autoassign_jax.data.problems import printable
from autoassign_jax.errors import require

MIN_BOX_SIDE = 0.999
"""One pixel, less the rounding of boxes that were stored as fractions of the image."""


def is_target(sample: Sample) -> Bool[np.ndarray, " boxes"]:
    """The boxes that mmdetection trains on: no crowd, a pixel or more each way, and touching the image."""
    low, high = sample.boxes[:, :2], sample.boxes[:, 2:]
    usable = (high - low >= MIN_BOX_SIDE) & (high > 0) & (low < (sample.width, sample.height))
    return usable[:, 0] & usable[:, 1] & (sample.areas > 0) & ~sample.crowd


def has_targets(dataset: Dataset) -> bool:
    return any(is_target(sample).any() for sample in dataset)


def is_labelled(sample: Sample) -> bool:
    """Whether the sample's boxes, even if there are none, say what it shows."""
    return bool(len(sample.labels)) or not sample.is_unlabelled


def is_background(sample: Sample) -> bool:
    """Whether the labels say that there is no object. In a federated set they say so of some classes only."""
    return not (len(sample.labels) or sample.is_unlabelled or sample.absent_labels is not None)


def training_subset(dataset: Dataset, config: DataConfig, notes: list[str]) -> Dataset:
    """The images to train on. What is left out goes into `notes`, or if that is all, into an `InputError`."""
    kept, left_out = [], collections.defaultdict(list)
    for index, sample in enumerate(dataset):
        if min(sample.height, sample.width) < config.min_image_size:
            left_out[f"with a side under {config.min_image_size} pixels (data.min_image_size)"].append(sample)
        elif is_target(sample).any() or (is_background(sample) and config.keep_empty_images):
            kept.append(index)
        elif is_background(sample):
            left_out["without boxes (data.keep_empty_images is off)"].append(sample)
        else:
            left_out["unlabelled, or without a usable box"].append(sample)
    reasons = "; ".join(
        f"{len(samples):,} {reason}, such as {printable(samples[0].name)}"
        for reason, samples in left_out.items()
    )
    require(kept, f"There is no image to train on: the training set has {reasons or 'no images'}.")
    if reasons:
        notes.append(f"Training on {len(kept):,} of {len(dataset):,} images, leaving out {reasons}.")
    return dataset.select(kept)


def with_classes(dataset: Dataset, names: Sequence[str]) -> Dataset:
    """`dataset` with the boxes of these classes alone. The classes keep their order and their ids."""
    unknown = [name for name in names if name not in dataset.class_names]
    require(
        not unknown,
        f"data.classes names {', '.join(map(repr, unknown))}, which the data set does not have. Its classes "
        f"are {', '.join(map(repr, dataset.class_names))}.",
    )
    kept = [label for label, name in enumerate(dataset.class_names) if name in names]
    return dataclasses.replace(
        dataset,
        samples=[_with_labels(sample, kept) for sample in dataset],
        class_names=tuple(dataset.class_names[label] for label in kept),
        category_ids=tuple(dataset.category_ids[label] for label in kept),
    )


def _with_labels(sample: Sample, kept: list[int]) -> Sample:
    def renumbered(labels: Sequence[int]) -> tuple[int, ...]:
        return tuple(kept.index(label) for label in labels if label in kept)

    rows, origin = np.flatnonzero(np.isin(sample.labels, kept)), sample.origin
    return dataclasses.replace(
        sample,
        boxes=sample.boxes[rows],
        labels=np.searchsorted(kept, sample.labels[rows]).astype(sample.labels.dtype),
        crowd=sample.crowd[rows],
        areas=sample.areas[rows],
        origin=origin and dataclasses.replace(origin, entries=[origin.entries[row] for row in rows.tolist()]),
        absent_labels=sample.absent_labels and renumbered(sample.absent_labels),
        partial_labels=renumbered(sample.partial_labels),
    )
