"""Regions in which nothing is scored, by the rule of VisDrone's evaluation toolkit."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float

from autoassign_jax.data.dataset import Dataset, Sample

IGNORED_SHARE = 0.5
"""A label or a detection of any class is dropped if the regions together cover so much of it."""


def is_ignored(boxes: Float[np.ndarray, "boxes 4"], sample: Sample) -> Bool[np.ndarray, " boxes"]:
    """Regions may overlap, so their edges cut the image into cells, each of which counts once."""
    regions = np.array(sample.ignored_regions, float).reshape(-1, 4)
    covers, spans = [], []
    for axis in (0, 1):
        edges = np.unique(regions[:, axis::2])
        starts, ends = edges[None, :-1], edges[None, 1:]
        covers.append((regions[:, [axis]] <= starts) & (regions[:, [axis + 2]] >= ends))
        spans.append((np.minimum(boxes[:, [axis + 2]], ends) - np.maximum(boxes[:, [axis]], starts)).clip(0))
    is_covered = covers[0].T @ covers[1]
    covered = ((spans[0] @ is_covered) * spans[1]).sum(axis=1)
    return (covered > 0) & (covered >= IGNORED_SHARE * (boxes[:, 2:] - boxes[:, :2]).prod(axis=1))


def without_ignored_labels(dataset: Dataset) -> Dataset:
    def scored(sample: Sample) -> Sample:
        kept = ~is_ignored(sample.boxes, sample)
        columns = {name: getattr(sample, name)[kept] for name in ("boxes", "labels", "crowd", "areas")}
        return dataclasses.replace(sample, **columns, origin=None)

    return dataclasses.replace(dataset, samples=[scored(x) if x.ignored_regions else x for x in dataset])
