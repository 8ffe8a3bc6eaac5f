"""From the head's maps to a fixed number of detections, by mmdetection's rules."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Real

from autoassign_jax.config.model import DecodeConfig
from autoassign_jax.errors import require
from autoassign_jax.ops.nms import nms
from autoassign_jax.structures import STRIDES, Detections, HeadOutputs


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
    levels = [_candidates(*maps, config) for maps in zip(*outputs, STRIDES, strict=True)]
    boxes, scores, labels = (jnp.concatenate(parts, axis=-1) for parts in zip(*levels, strict=True))
    height, width = size
    # Before clipping, since not every backend's minimum and maximum pass a NaN on.
    sound = ~jnp.isnan(scores) & ~jnp.isnan(boxes).any(axis=0)
    boxes = jnp.clip(boxes, 0, jnp.stack([width, height, width, height])[:, None])
    scores = jnp.where(sound & (boxes[2] > boxes[0]) & (boxes[3] > boxes[1]), scores, -jnp.inf)

    kept, valid = nms(
        boxes, scores, labels, iou_threshold=config.iou_threshold, max_kept=config.max_detections
    )
    return Detections(
        boxes=jnp.where(valid[:, None], boxes.T[kept], 0),
        scores=jnp.where(valid, scores[kept], 0),
        labels=jnp.where(valid, labels[kept], 0),
        valid=valid,
    )


def _candidates(
    cls_logits: Float[Array, "h w classes"],
    distances: Float[Array, "h w 4"],
    objectness_logits: Float[Array, "h w 1"],
    stride: int,
    config: DecodeConfig,
) -> tuple[Float[Array, "4 candidates"], Float[Array, " candidates"], Int[Array, " candidates"]]:
    """The boxes, scores and labels of a level's most probable classes; under the threshold, -inf."""
    _, columns, classes = cls_logits.shape
    logits, points, labels = _largest(cls_logits.reshape(-1, classes), config.candidates_per_level)
    probabilities = jax.nn.sigmoid(logits)
    scores = probabilities * jax.nn.sigmoid(objectness_logits.reshape(-1)[points])

    x, y = ((index * stride).astype(jnp.float32) for index in (points % columns, points // columns))
    left, top, right, bottom = distances.reshape(-1, 4)[points].T
    boxes = jnp.stack([x - left, y - top, x + right, y + bottom])
    return boxes, jnp.where(probabilities > config.score_threshold, scores, -jnp.inf), labels


def _largest(
    table: Float[Array, "rows columns"], count: int
) -> tuple[Float[Array, " count"], Int[Array, " count"], Int[Array, " count"]]:
    """The largest entries, with their rows and columns. Of equal ones the first wins; NaN counts as -inf."""
    table = jnp.where(jnp.isnan(table), -jnp.inf, table)
    rows, columns = jnp.arange(len(table)), table.shape[1]
    if len(table) > count and columns > 1:
        # The largest entries all lie in the rows with the largest maxima, so only those need a search.
        rows = jnp.sort(jax.lax.top_k(table.max(axis=1), count)[1])
        table = table[rows]
    values, places = jax.lax.top_k(table.reshape(-1), min(count, table.size))
    return values, rows[places // columns], places % columns
