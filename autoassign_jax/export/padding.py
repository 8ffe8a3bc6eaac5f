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


@dataclasses.dataclass(frozen=True, eq=False)
class Extent:
    """The part of each input that counts.

    Attributes:
        shape: The input's height and width.
        choices: Each height and width that the part can have.
        sides: Those that it has.
    """

    shape: Shape
    choices: Sequence[Shape]
    sides: Float[Array, "batch 2"]

    @classmethod
    def of(cls, sizes: Float[Array, "batch 2"], shape: Shape, resize: ResizeConfig) -> Self:
        """As `batch_shape` chooses it. An image that fits none of those shapes has the whole input."""
        choices, sides = [shape], jnp.broadcast_to(np.array(shape, np.float32), sizes.shape)
        for height, width in reversed(batch_shapes(resize)):
            choices.append((min(height, shape[0]), min(width, shape[1])))
            fits = (sizes[:, :1] <= height) & (sizes[:, 1:] <= width)
            sides = jnp.where(fits, np.array([choices[-1]], np.float32), sides)
        return cls(shape, choices, sides)

    def mask(self, rows: int, columns: int) -> Float[Array, "batch 1 rows columns"]:
        """1 for the cells of a map that count, and 0 for the rest. At an unusual stride, all count."""
        strides = (2**power for power in range(max(self.shape).bit_length()))
        stride = next((s for s in strides if [math.ceil(x / s) for x in self.shape] == [rows, columns]), 0)
        y, x = (
            (stride * np.arange(count, dtype=np.float32)[None] < self.sides[:, axis : axis + 1]).astype(
                jnp.float32
            )
            for axis, count in enumerate((rows, columns))
        )
        return y[:, None, :, None] * x[:, None, None, :]

    def logits(self, rows: int, columns: int) -> Float[Array, "batch rows columns 1"]:
        """What to add to a map's logits."""
        return EXCLUDED * (1 - self.mask(rows, columns).reshape(-1, rows, columns, 1))

    def without_padding(self, outputs: HeadOutputs) -> HeadOutputs:
        """The points beyond it find nothing."""
        logits = tuple(x + self.logits(*x.shape[1:3]) for x in outputs.cls_logits)
        return dataclasses.replace(outputs, cls_logits=logits)
