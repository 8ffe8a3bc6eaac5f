"""Greedy non-maximum suppression, with fixed shapes so that it runs inside `jit`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from autoassign_jax.boxes import iou


def nms(
    boxes: Float[Array, "4 candidates"],
    scores: Float[Array, " candidates"],
    labels: Int[Array, " candidates"],
    *,
    iou_threshold: float,
    max_kept: int,
) -> Int[Array, " max_kept"]:
    """The indices of the best boxes that no better kept box of their label overlaps, filled up with -1.

    A score of -inf marks a slot without a candidate. Of equal scores, the first wins.

    Each round keeps the best box left and strikes out what it overlaps. That takes `max_kept` rows of
    the IoU matrix, and neither the whole matrix nor a sort.
    """
    places, rounds = jnp.arange(len(scores)), jnp.arange(max_kept)

    def keep_best(number: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        left, kept = state
        best = jnp.argmax(left)
        overlaps = (iou(boxes[:, best], boxes) > iou_threshold) & (labels == labels[best])
        kept = jnp.where((rounds == number) & (left[best] > -jnp.inf), best, kept)
        return jnp.where(overlaps | (places == best), -jnp.inf, left), kept

    # Not `scan`, whose stacked outputs jax2onnx gets wrong under `vmap`.
    return jax.lax.fori_loop(0, max_kept, keep_best, (scores, jnp.full(max_kept, -1, places.dtype)))[1]
