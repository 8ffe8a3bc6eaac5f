"""Box voting (Gidaris and Komodakis, 2015): the candidates that NMS dropped help to place those it kept."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from autoassign_jax.boxes import iou

SCORE_POWER = 2
"""A candidate's vote counts by its score to this power."""
_KEPT_AT_ONCE = 1000
"""In a crowd, the overlaps of all kept boxes with all candidates would not fit in memory."""


def voted_boxes(
    boxes: Float[Array, "4 candidates"],
    scores: Float[Array, " candidates"],
    labels: Int[Array, " candidates"],
    kept: Int[Array, " kept"],
    *,
    min_iou: float,
) -> Float[Array, "kept 4"]:
    """For each kept box, the weighted mean of the boxes of its class that overlap it by more than `min_iou`.

    A score of -inf marks a slot without a candidate.
    """
    if len(kept) > _KEPT_AT_ONCE:
        return jax.lax.map(
            lambda one: voted_boxes(boxes, scores, labels, one[None], min_iou=min_iou)[0],
            kept,
            batch_size=_KEPT_AT_ONCE,
        )
    boxes = jnp.where((scores > -jnp.inf)[None], boxes, 0)
    own = boxes.T[kept]
    is_voter = (iou(own.T[:, :, None], boxes[:, None]) > min_iou) & (labels[kept][:, None] == labels[None])
    weights = jnp.where(is_voter, scores[None] ** SCORE_POWER, 0)
    total = weights.sum(axis=1, keepdims=True)
    return jnp.where(total > 0, jnp.matmul(weights, boxes.T, precision="highest") / total, own)
