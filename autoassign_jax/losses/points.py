"""All pyramid levels as one list of points. That axis comes last, so that the arithmetic runs along it."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from autoassign_jax.ops.barriers import cpu_barrier
from autoassign_jax.structures import STRIDES, HeadOutputs

LevelShapes = Sequence[tuple[int, ...]]


class Points(NamedTuple):
    """Where the network predicts, in pixels: (column, row) * stride, with no half-stride offset."""

    x: Float[np.ndarray, " points"]
    y: Float[np.ndarray, " points"]
    stride: Float[np.ndarray, " points"]


class PointOutputs(NamedTuple):
    """The head's outputs at every point, in float32."""

    cls_logits: Float[Array, "*batch classes points"]
    objectness_logits: Float[Array, "*batch points"]
    boxes: tuple[Float[Array, "*batch points"], ...]
    """x1, y1, x2 and y2. As rows of one array, each would get a gradient that is padded to all four."""


def grid_points(shapes: LevelShapes) -> Points:
    """The points of levels of these heights and widths, row by row."""
    levels = []
    for shape, stride in zip(shapes, STRIDES, strict=True):
        y, x = np.indices(shape, np.float32).reshape(2, -1) * stride
        levels.append([x, y, np.full_like(x, stride)])
    return Points(*np.concatenate(levels, axis=1))


def level_shapes(outputs: HeadOutputs) -> LevelShapes:
    return [level.shape[1:3] for level in outputs.cls_logits]


def at_points(outputs: HeadOutputs, points: Points) -> PointOutputs:
    """Join the levels, and turn each point's distances into a box."""

    def join(levels: Sequence[Array]) -> Float[Array, "batch channels points"]:
        rows = [x.reshape(len(x), x.shape[1] * x.shape[2], x.shape[3]).swapaxes(1, 2) for x in levels]
        return jnp.concatenate(rows, axis=2, dtype=jnp.float32)

    x, y = points.x[None], points.y[None]
    left, top, right, bottom = jnp.unstack(join(outputs.box_distances), axis=1)
    return PointOutputs(
        cls_logits=cpu_barrier(join(outputs.cls_logits)),  # arithmetic fused into a transpose is slow
        objectness_logits=join(outputs.objectness_logits)[:, 0],
        boxes=(x - left, y - top, x + right, y + bottom),
    )


def to_levels(values: Float[Array, "boxes points"], shapes: LevelShapes) -> tuple[Array, ...]:
    """Back from the list of points to one (boxes, height, width) array per level."""
    parts = jnp.split(values, np.cumsum([height * width for height, width in shapes])[:-1], axis=1)
    return tuple(part.reshape(len(part), *shape) for part, shape in zip(parts, shapes, strict=True))
