"""Boxes, and the points at which the network predicts: one for each cell of each pyramid level.

A box is its four coordinates x1, y1, x2, y2. Each may be an array, and the arrays broadcast.
"""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from autoassign_jax.config.model import STRIDES, check_strides

Box = Float[Array, "4"]
Corners = Sequence[Float[Array, "..."]] | Float[Array, "4 ..."]
PerPoint = Float[Array, " points"]
Mask = Bool[Array, " points"]
LevelShapes = Sequence[tuple[int, ...]]

MIN_AREA = 1e-6
"""The least area that anything is divided by."""


def iou(a: Corners, b: Corners) -> Float[Array, "..."]:
    """Intersection over union."""
    intersection, union = _intersection_and_union(a, b)
    return intersection / union


def giou_loss(a: Corners, b: Corners) -> Float[Array, "..."]:
    """1 - GIoU, where GIoU = IoU - (hull - union) / hull and the hull encloses both (Rezatofighi, 2019)."""
    intersection, union = _intersection_and_union(a, b)
    width, height = (jnp.maximum(a[i + 2], b[i + 2]) - jnp.minimum(a[i], b[i]) for i in (0, 1))
    hull = jnp.maximum(width * height, MIN_AREA)
    return 1 - (intersection / union - (hull - union) / hull)


def _intersection_and_union(a: Corners, b: Corners) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    width, height = (jnp.minimum(a[i + 2], b[i + 2]) - jnp.maximum(a[i], b[i]) for i in (0, 1))
    # Unlike `maximum`, `where` passes the whole gradient at exactly 0, as the reference's clamp does.
    intersection = jnp.where(width >= 0, width, 0) * jnp.where(height >= 0, height, 0)
    return intersection, jnp.maximum(_area(a) + _area(b) - intersection, MIN_AREA)


def _area(box: Corners) -> Float[Array, "..."]:
    return (box[2] - box[0]) * (box[3] - box[1])


class Points(NamedTuple):
    """The points of all levels in one list, finest level first and row by row. All three are in pixels."""

    x: Float[np.ndarray, " points"]
    y: Float[np.ndarray, " points"]
    stride: Float[np.ndarray, " points"]

    def inside(self, box: Box) -> Mask:
        """Which points a box holds. One on an edge is outside."""
        return (box[0] < self.x) & (box[1] < self.y) & (box[2] > self.x) & (box[3] > self.y)

    def offsets_from_centre(self, box: Box) -> tuple[PerPoint, PerPoint]:
        """Each point's x and y from the centre of a box, in the strides of its level."""
        x = (self.x - (box[0] + box[2]) / 2) / self.stride
        y = (self.y - (box[1] + box[3]) / 2) / self.stride
        return x, y


@dataclasses.dataclass(frozen=True)
class Grid:
    """Where the network's points lie: at (index + offset) * stride on each pyramid level.

    The sizes of maps cannot tell the strides 4 to 64 from 8 to 128, so a grid travels with the maps. A
    model's is `model.grid`, and `Grid()` is AutoAssign's.

    Attributes:
        strides: The stride of each level, finest first.
        offset: Where a point lies in its cell, in strides. AutoAssign has 0, and DW 0.5.
    """

    strides: tuple[int, ...] = STRIDES
    offset: float = 0.0

    def __post_init__(self) -> None:
        check_strides(self.strides, "Grid.strides")
        object.__setattr__(self, "strides", tuple(map(int, self.strides)))  # static under `jit`, so hashable

    def points(self, shapes: LevelShapes) -> Points:
        """The points of levels of these heights and widths."""
        levels = []
        for shape, stride in zip(shapes, self.strides, strict=True):
            y, x = (np.indices(shape, np.float32).reshape(2, -1) + np.float32(self.offset)) * stride
            levels.append([x, y, np.full_like(x, stride)])
        return Points(*np.concatenate(levels, axis=1))

    def shapes(self, image_shape: Sequence[int]) -> LevelShapes:
        """The height and width of each level for a padded image."""
        return [tuple(math.ceil(side / stride) for side in image_shape) for stride in self.strides]


def assumed_grid() -> Grid:
    """The grid of maps that were put together without one. It may be wrong, and their sizes cannot tell."""
    warnings.warn(
        "Without grid=, these maps are taken to have the strides 8 to 128 and no point offset. Pass "
        "grid=model.grid, or grid=Grid() if that is right. dataclasses.replace keeps the grid of outputs.",
        stacklevel=3,
    )
    return Grid()


def fit_strides(shapes: LevelShapes, strides: Sequence[int]) -> bool:
    """Whether one image size gives these heights and widths, divided by each stride and rounded."""
    if len(shapes) != len(strides):
        return False
    cells, steps = np.array(shapes), np.array(strides)[:, None]
    return bool((((cells - 1) * steps).max(axis=0) < ((cells + 1) * steps).min(axis=0)).all())


def level_name(stride: int) -> str:
    """The paper's name: "p3" has the stride 2^3."""
    return f"p{stride.bit_length() - 1}"
