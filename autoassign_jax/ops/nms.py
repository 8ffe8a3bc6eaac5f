"""Choosing among candidate boxes, with fixed shapes so that it runs inside `jit`: top-k, NMS and voting.

A score of -inf marks a slot without a candidate.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from autoassign_jax.geometry import iou

VOTE_POWER = 2
"""A candidate's vote counts by its score to this power."""
_UNIT = 256
"""In units of so many pixels, the areas of boxes fit float16, in which an export may be run."""
_KEPT_AT_ONCE = 1000
"""In a crowd, the overlaps of all kept boxes with all candidates would not fit in memory."""


def largest(
    table: Float[Array, "rows columns"], count: int
) -> tuple[Float[Array, " count"], Int[Array, " count"], Int[Array, " count"]]:
    """The largest entries, with their rows and columns. Of equal ones the first wins; NaN counts as -inf."""
    table = jnp.where(jnp.isnan(table), -jnp.inf, table)
    rows, columns = None, table.shape[1]
    if len(table) > count and columns > 1:
        # The largest entries all lie in the rows with the largest maxima, so only those need a search.
        rows = jnp.sort(jax.lax.top_k(table.max(axis=1), count)[1])
        table = table[rows]
    values, places = jax.lax.top_k(table.reshape(-1), min(count, table.size))
    row = jax.lax.div(places, jnp.array(columns, places.dtype))  # OpenCV cannot run an exported `//`
    return values, row if rows is None else rows[row], places - row * columns


def nms(
    boxes: Float[Array, "4 candidates"],
    scores: Float[Array, " candidates"],
    labels: Int[Array, " candidates"],
    *,
    iou_threshold: float,
    max_kept: int,
) -> Int[Array, " max_kept"]:
    """The indices of the best boxes that no better kept box of their label overlaps, filled up with -1.

    Of equal scores, the first wins.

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

    return jax.lax.fori_loop(0, max_kept, keep_best, (scores, jnp.full(max_kept, -1, places.dtype)))[1]


def voted_boxes(
    boxes: Float[Array, "4 candidates"],
    scores: Float[Array, " candidates"],
    labels: Int[Array, " candidates"],
    kept: Int[Array, " kept"],
    *,
    min_iou: float,
) -> Float[Array, "kept 4"]:
    """For each kept box, the weighted mean of the boxes of its class that overlap it by more than `min_iou`.

    This is box voting (Gidaris and Komodakis, 2015): what NMS dropped helps to place what it kept.
    """
    if len(kept) > _KEPT_AT_ONCE:
        return jax.lax.map(
            lambda one: voted_boxes(boxes, scores, labels, one[None], min_iou=min_iou)[0],
            kept,
            batch_size=_KEPT_AT_ONCE,
        )
    boxes = jnp.where((scores > -jnp.inf)[None], boxes, 0) / _UNIT
    own = boxes.T[kept]
    is_voter = (iou(own.T[:, :, None], boxes[:, None]) > min_iou) & (labels[kept][:, None] == labels[None])
    weights = jnp.where(is_voter, scores[None] ** VOTE_POWER, 0)
    total = weights.sum(axis=1, keepdims=True)
    return _UNIT * jnp.where(total > 0, jnp.matmul(weights, boxes.T, precision="highest") / total, own)
