"""Cutting crowded images into parts that score the same.

The evaluator holds the IoU of every detection with every object of its image, which takes gigabytes for
thousands of them. Boxes that cannot match, even by way of others, may as well lie in different images.
"""

import collections
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from autoassign_jax.evaluation.matching import overlaps

OBJECTS_PER_PART = 100
_LINKING_IOU = 0.49
"""Just under the least IoU of a match, whatever the rounding."""

Rows = list[dict[str, Any]]
"""Boxes of one class as the evaluator takes them, image after image."""


def is_crowded(truth: Rows) -> bool:
    return max(collections.Counter(row["image_id"] for row in truth).values()) > OBJECTS_PER_PART


def in_parts(truth: Rows, found: Rows, cap: int) -> tuple[Rows, Rows, list[int]]:
    """The objects and the best `cap` detections with a part as their image, and the image of each part."""
    by_image = collections.defaultdict[int, tuple[Rows, Rows, Rows]](lambda: ([], [], []))
    for row in truth:
        by_image[row["image_id"]][row["iscrowd"]].append(row)
    # Ranks for scores, since the evaluator would break ties by the order of the parts.
    for rank, row in enumerate(sorted(found, key=lambda row: -row["score"])):
        by_image[row["image_id"]][2].append(row | {"score": len(found) - rank})

    new_truth: Rows = []
    new_found: Rows = []
    images: list[int] = []
    for image, (objects, crowds, detections) in by_image.items():
        parts = (len(images) + _parts(objects, detections[:cap])).tolist()
        count = max(parts, default=len(images)) + 1 - len(images)
        new_truth += [row | {"image_id": part} for row, part in zip(objects, parts, strict=False)]
        new_found += [
            row | {"image_id": x} for row, x in zip(detections, parts[len(objects) :], strict=False)
        ]
        # A crowd excuses any number of detections, so each part gets a copy.
        new_truth += [row | {"image_id": len(images) + part} for part in range(count) for row in crowds]
        images += [image] * count
    return [row | {"id": number} for number, row in enumerate(new_truth, 1)], new_found, images


def _parts(objects: Rows, detections: Rows) -> Int[np.ndarray, " boxes"]:
    """The part of each object, and then of each detection."""
    count = len(objects) + len(detections)
    if len(objects) <= OBJECTS_PER_PART:
        return np.zeros(count, int)
    rows, columns, _ = overlaps(_corners(detections), _corners(objects), _LINKING_IOU)
    links = coo_array((np.ones(len(rows), bool), (len(objects) + rows, columns)), shape=(count, count))
    groups, group = connected_components(links, directed=False)
    sizes = np.bincount(group[: len(objects)], minlength=groups)
    return ((sizes.cumsum() - sizes) // OBJECTS_PER_PART)[group]


def _corners(rows: Rows) -> Float[np.ndarray, "rows 4"]:
    boxes = np.reshape([row["bbox"] for row in rows], (-1, 4))
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
