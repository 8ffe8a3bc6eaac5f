"""An ONNX file has one input shape, and prediction pads each image to a shape of its own.

Padding enters convolutions, attention and GroupNorm's statistics. The file therefore masks all that lies
beyond the shape that prediction would choose, and so gives the same detections.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from autoassign_jax.config.data import ResizeConfig
from autoassign_jax.data.resize import Shape, batch_shapes
from autoassign_jax.structures import HeadOutputs

EXCLUDED = -1e4
"""Added to a logit, it leaves a probability of 0, and stays within float16."""

Mask = Float[Array, "batch 1 rows columns"]


def cells_within(sides: Float[Array, "batch 2"], cells: Sequence[int], *, stride: int) -> Mask:
    """1 for the cells of a map that begin within each height and width, and 0 for the rest."""
    y, x = (stride * np.arange(count, dtype=np.float32)[None] for count in cells)
    rows, columns = (y < sides[:, :1]).astype(jnp.float32), (x < sides[:, 1:]).astype(jnp.float32)
    return rows[:, None, :, None] * columns[:, None, None, :]


@dataclasses.dataclass(frozen=True, eq=False)
class Extent:
    """The part of each input that counts.

    Attributes:
        shape: The input's height and width.
        choices: Each height and width that the part can have.
        sides: Those that it has.
        masks: The part on the map of each usual stride, by that map's shape.
    """

    shape: Shape
    choices: Sequence[Shape]
    sides: Float[Array, "batch 2"]
    masks: dict[Shape, Mask]

    @classmethod
    def of(cls, sizes: Float[Array, "batch 2"], shape: Shape, resize: ResizeConfig) -> Self:
        """As `batch_shape` chooses it. An image that fits none of those shapes has the whole input."""
        choices, sides = [shape], jnp.broadcast_to(np.array(shape, np.float32), sizes.shape)
        for height, width in reversed(batch_shapes(resize)):
            choices.append((min(height, shape[0]), min(width, shape[1])))
            fits = (sizes[:, :1] <= height) & (sizes[:, 1:] <= width)
            sides = jnp.where(fits, np.array([choices[-1]], np.float32), sides)
        masks = {}
        for power in reversed(range(max(shape).bit_length())):
            cells = math.ceil(shape[0] / 2**power), math.ceil(shape[1] / 2**power)
            masks[cells] = cells_within(sides, cells, stride=2**power)
        return cls(shape, choices, sides, masks)

    def mask(self, rows: int, columns: int) -> Mask:
        """The cells of a map that count. At an unusual stride, all do."""
        return self.masks.get((rows, columns), jnp.ones((len(self.sides), 1, rows, columns)))

    def logits(self, rows: int, columns: int) -> Float[Array, "batch rows columns 1"]:
        """What to add to a map's logits."""
        return EXCLUDED * (1 - self.mask(rows, columns).reshape(-1, rows, columns, 1))

    def without_padding(self, outputs: HeadOutputs) -> HeadOutputs:
        """The points beyond it find nothing."""
        logits = tuple(x + self.logits(*x.shape[1:3]) for x in outputs.cls_logits)
        return dataclasses.replace(outputs, cls_logits=logits)
