"""The pytrees that the parts of the package hand to each other."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

STRIDES = (8, 16, 32, 64, 128)
"""Pixels between neighbouring points on the pyramid levels P3 to P7."""


class HeadOutputs(NamedTuple):
    """The network's predictions: one NHWC map per level, P3 to P7."""

    cls_logits: tuple[Float[Array, "batch _h _w classes"], ...]
    box_distances: tuple[Float[Array, "batch _h _w 4"], ...]
    """Pixels from the point to the left, top, right and bottom edge."""
    objectness_logits: tuple[Float[Array, "batch _h _w 1"], ...]


class CenterPrior(NamedTuple):
    """Each class's Gaussian over a box, as (x, y), in strides from the box's centre."""

    mean: Float[Array, "classes 2"]
    sigma: Float[Array, "classes 2"]


class Targets(NamedTuple):
    """Ground truth, padded to one length. Slots that are not `valid` are ignored, wherever they are."""

    boxes: Float[Array | np.ndarray, "*batch boxes 4"]
    """x1, y1, x2, y2 in the pixels of the network's input."""
    labels: Int[Array | np.ndarray, "*batch boxes"]
    valid: Bool[Array | np.ndarray, "*batch boxes"]


class Losses(NamedTuple):
    """The three terms of the loss, with their weights applied."""

    pos: Float[Array, ""]
    neg: Float[Array, ""]
    center: Float[Array, ""]

    @property
    def total(self) -> Float[Array, ""]:
        """What training minimises."""
        return self.pos + self.neg + self.center


class Detections(NamedTuple):
    """A fixed number of detections per image, best first. Slots that are not `valid` hold zeros."""

    boxes: Float[Array, "*batch detections 4"]
    """x1, y1, x2, y2 in the pixels of the network's input."""
    scores: Float[Array, "*batch detections"]
    labels: Int[Array, "*batch detections"]
    valid: Bool[Array, "*batch detections"]


class Prediction(NamedTuple):
    """The detections of one image, best first, without padding."""

    boxes: Float[np.ndarray, "detections 4"]
    """x1, y1, x2, y2 in the original image's pixels."""
    scores: Float[np.ndarray, " detections"]
    labels: Int[np.ndarray, " detections"]
    """Indices into the detector's `class_names` and `category_ids`."""


class Batch(NamedTuple):
    """Resized RGB images, padded at the bottom and right to one shape, with their ground truth."""

    images: UInt8[Array | np.ndarray, "batch height width 3"]
    image_sizes: Int[Array | np.ndarray, "batch 2"]
    """Height and width before padding."""
    targets: Targets
    indices: Int[Array | np.ndarray, " batch"]
    """Each image's place in its data set; -1 for a blank that fills an evaluation batch."""
