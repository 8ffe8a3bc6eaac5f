"""What the four numbers of a result's bbox are. COCO's format is only one of several that tools write."""

import logging
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from autoassign_jax.data.dataset import Dataset
from autoassign_jax.evaluation.matching import MATCH_IOU, match
from autoassign_jax.structures import Prediction

logger = logging.getLogger(__name__)

COCO_FORMAT = "xywh"
_FRACTIONS = "-fractions"
_WORDING = {
    "xywh": "the top left corner and the size",
    "xyxy": "two corners",
    "cxcywh": "the centre and the size",
    "yxyx": "two corners with y first",
}
_IMAGES_TRIED = 200
_CLEARLY_BETTER = 2
_LEAST_FIT = 0.05
"""Chance alone gives a wrong reading less."""


def read_as(
    boxes: Float[np.ndarray, "boxes 4"], box_format: str, sizes: Float[np.ndarray, "#boxes 2"]
) -> Float[np.ndarray, "boxes 4"]:
    """The true corners of boxes that were taken for COCO's. `sizes` is their images' width and height."""
    first, second = boxes[:, :2], boxes[:, 2:] - boxes[:, :2]
    match box_format.removesuffix(_FRACTIONS):
        case "xyxy":
            boxes = np.hstack([first, np.maximum(first, second)])
        case "yxyx":
            boxes = np.hstack([first[:, ::-1], np.maximum(first, second)[:, ::-1]])
        case "cxcywh":
            boxes = np.hstack([first - second / 2, first + second / 2])
    return boxes * np.tile(sizes, 2) if box_format.endswith(_FRACTIONS) else boxes


def warn_of_other_format(dataset: Dataset, predictions: Sequence[Prediction]) -> None:
    """Name the format in which the boxes would fit the labels far better, if there is one."""
    counts = np.array([min(len(s.labels), len(p.labels)) for s, p in zip(dataset, predictions, strict=True)])
    places = np.flatnonzero(counts)[:_IMAGES_TRIED].tolist()
    if not places:
        return
    tried = dataset.select(places)

    def fit(box_format: str) -> float:
        """From 0 for no box on an object of any class, to 1 for an exact one on each."""
        read = [
            found._replace(
                boxes=read_as(found.boxes, box_format, np.array([[sample.width, sample.height]], float))
            )
            for sample, found in zip(tried, (predictions[place] for place in places), strict=True)
        ]
        pairs = match(tried, read).pairs
        ious = pairs.where(pairs.ious >= MATCH_IOU).one_to_one().ious
        return float((ious - MATCH_IOU).sum() / (1 - MATCH_IOU) / counts[places].sum())

    needed = max(_CLEARLY_BETTER * fit(COCO_FORMAT), _LEAST_FIT)
    fits = {name + unit: fit(name + unit) for name in _WORDING for unit in ("", _FRACTIONS) if needed < 1}
    best = max(fits, key=fits.__getitem__, default=None)
    if best and fits[best] > needed:
        logger.warning(
            "The results' boxes fit the labels far better as %s, %s. They are scored in COCO's format, which "
            "is %s in pixels. To score them as they fit, pass --results-format %s.",
            _WORDING[best.removesuffix(_FRACTIONS)],
            "normalised to fractions of the image" if best.endswith(_FRACTIONS) else "in pixels",
            *(_WORDING[COCO_FORMAT], best),
        )
