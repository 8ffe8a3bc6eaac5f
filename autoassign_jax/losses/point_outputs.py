"""The head's outputs with all levels in one list of points, which is how the methods see them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from autoassign_jax.errors import require
from autoassign_jax.ops.box_loops import join_levels, times_each_row
from autoassign_jax.structures import HeadOutputs, Targets


class PointOutputs(NamedTuple):
    """The head's outputs at every point, in float32. The points are the last axis, which is the fastest."""

    cls_logits: Float[Array, "*batch classes points"]
    objectness_logits: Float[Array, "*batch points"]
    boxes: tuple[Float[Array, "*batch points"], ...]
    """x1, y1, x2 and y2."""

    @property
    def scores(self) -> Float[Array, "batch classes points"]:
        """sigmoid(class) * sigmoid(objectness)"""
        return times_each_row(jax.nn.sigmoid(self.cls_logits), jax.nn.sigmoid(self.objectness_logits))


def at_points(outputs: HeadOutputs) -> PointOutputs:
    """Join the levels, and turn each point's distances into a box."""
    points = outputs.points
    x, y = points.x[None], points.y[None]
    left, top, right, bottom = jnp.unstack(join_levels(outputs.box_distances), axis=1)
    return PointOutputs(
        cls_logits=join_levels(outputs.cls_logits, stored=True),
        objectness_logits=join_levels(outputs.objectness_logits)[:, 0],
        boxes=(x - left, y - top, x + right, y + bottom),
    )


def log_miss(probabilities: Float[Array, "*shape"], floor: float) -> Float[Array, "*shape"]:
    """log(1 - p), which is `floor`, with a finite gradient, where p is 1."""
    is_below_one = probabilities < 1
    return jnp.where(is_below_one, jnp.log1p(-jnp.where(is_below_one, probabilities, 0)), floor)


def check_targets(outputs: HeadOutputs, targets: Targets) -> None:
    """Refuse targets that would otherwise broadcast in silence."""
    batch = len(outputs.cls_logits[0])
    slots = (batch, *targets.valid.shape[-1:])
    require(
        [x.shape for x in targets] == [(*slots, 4), slots, slots],
        f"For {batch} images, the targets' boxes, labels and valid must be ({batch}, G, 4), ({batch}, G) "
        f"and ({batch}, G), not {', '.join(str(x.shape) for x in targets)}.",
    )
