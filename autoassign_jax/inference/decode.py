"""From the head's maps to a fixed number of detections, by mmdetection's rules."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Real

from autoassign_jax.config.model import DecodeConfig
from autoassign_jax.errors import require
from autoassign_jax.losses.points import grid_points
from autoassign_jax.ops.nms import nms
from autoassign_jax.structures import Detections, HeadOutputs


def decode(
    outputs: HeadOutputs,
    image_sizes: Real[Array | np.ndarray, "*batch 2"],
    config: DecodeConfig = DecodeConfig(),
) -> Detections:
    """Each image's best detections after NMS, in float32 and in the pixels of the network's input.

    A score is sigmoid(class) * sigmoid(objectness). Whatever holds a NaN is no detection.

    Args:
        outputs: The network's maps, with any number of batch axes.
        image_sizes: Each image's height and width before padding. Boxes are clipped to them.
        config: The thresholds and counts. It is static under `jit`.
    """
    sizes = jnp.asarray(image_sizes, jnp.float32)
    batch = outputs.cls_logits[0].shape[:-3]
    require(
        sizes.shape == (*batch, 2),
        f"image_sizes must hold each image's height and width, in the shape {(*batch, 2)}, "
        f"not {sizes.shape}.",
    )
    return _decode_batch(outputs, sizes, config)


@functools.partial(jax.jit, static_argnums=2)
def _decode_batch(outputs: HeadOutputs, sizes: Float[Array, "*batch 2"], config: DecodeConfig) -> Detections:
    decode_all: Callable[..., Detections] = functools.partial(_decode_image, config=config)
    for _ in sizes.shape[:-1]:
        decode_all = jax.vmap(decode_all)
    return decode_all(jax.tree.map(lambda x: x.astype(jnp.float32), outputs), sizes)


def _decode_image(outputs: HeadOutputs, size: Float[Array, "2"], *, config: DecodeConfig) -> Detections:
    boxes, scores, labels = _candidates(outputs, config)
    height, width = size
    # Before clipping, since not every backend's minimum and maximum pass a NaN on.
    sound = ~jnp.isnan(scores) & ~jnp.isnan(boxes).any(axis=0)
    boxes = jnp.clip(boxes, 0, jnp.stack([width, height, width, height])[:, None])
    scores = jnp.where(sound & (boxes[2] > boxes[0]) & (boxes[3] > boxes[1]), scores, -jnp.inf)

    kept = nms(boxes, scores, labels, iou_threshold=config.iou_threshold, max_kept=config.max_detections)
    valid = kept >= 0
    return Detections(
        boxes=jnp.where(valid[:, None], boxes.T[kept], 0),
        scores=jnp.where(valid, scores[kept], 0),
        labels=jnp.where(valid, labels[kept], 0),
        valid=valid,
    )


def _candidates(
    outputs: HeadOutputs, config: DecodeConfig
) -> tuple[Float[Array, "4 candidates"], Float[Array, " candidates"], Int[Array, " candidates"]]:
    """The boxes, scores and labels of each level's most probable classes; under the threshold, -inf."""
    grid = grid_points([level.shape[:2] for level in outputs.cls_logits])
    tables = jax.tree.map(lambda level: level.reshape(-1, level.shape[-1]), outputs)
    levels, first_point = [], 0
    for table in tables.cls_logits:
        logits, rows, labels = _largest(table, config.candidates_per_level)
        levels.append((logits, first_point + rows, labels))
        first_point += len(table)
    logits, points, labels = map(jnp.concatenate, zip(*levels, strict=True))

    probabilities = jax.nn.sigmoid(logits)
    scores = probabilities * jax.nn.sigmoid(jnp.concatenate(tables.objectness_logits)[points, 0])
    x, y = jnp.asarray(grid.x)[points], jnp.asarray(grid.y)[points]
    left, top, right, bottom = jnp.concatenate(tables.box_distances)[points].T
    boxes = jnp.stack([x - left, y - top, x + right, y + bottom])
    return boxes, jnp.where(probabilities > config.score_threshold, scores, -jnp.inf), labels


def _largest(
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
    row, column = jnp.divmod(places, columns)
    return values, row if rows is None else rows[row], column
