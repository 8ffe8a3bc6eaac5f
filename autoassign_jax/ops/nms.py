"""Greedy non-maximum suppression, with fixed shapes so that it runs inside `jit`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from autoassign_jax.boxes import iou


def nms(
    boxes: Float[Array, "4 candidates"],
    scores: Float[Array, " candidates"],
    labels: Int[Array, " candidates"],
    *,
    iou_threshold: float,
    max_kept: int,
) -> tuple[Int[Array, " max_kept"], Bool[Array, " max_kept"]]:
    """The indices of the best boxes that no better kept box of their label overlaps, and which are real.

    A score of -inf marks a slot without a candidate. Of equal scores, the first wins.

    Each round keeps the best box left and strikes out what it overlaps. That takes `max_kept` rows of
    the IoU matrix, and neither the whole matrix nor a sort.
    """
    places = jnp.arange(len(scores))

    def keep_best(left: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        best = jnp.argmax(left)
        overlaps = (iou(boxes[:, best], boxes) > iou_threshold) & (labels == labels[best])
        return jnp.where(overlaps | (places == best), -jnp.inf, left), (best, left[best] > -jnp.inf)

    return jax.lax.scan(keep_best, scores, length=max_kept)[1]
