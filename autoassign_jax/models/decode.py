"""From the head's maps to a fixed number of detections, by mmdetection's rules."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Real

from autoassign_jax.config.fields import without_auto
from autoassign_jax.config.method import DecodeConfig
from autoassign_jax.errors import require
from autoassign_jax.ops.compiler import one_at_a_time
from autoassign_jax.ops.nms import largest, nms, voted_boxes
from autoassign_jax.structures import Detections, HeadOutputs


def decode(
    outputs: HeadOutputs,
    image_sizes: Real[Array | np.ndarray, "*batch 2"],
    config: DecodeConfig = DecodeConfig(),
) -> Detections:
    """Turn the network's outputs into each image's best boxes, after non-maximum suppression (NMS).

    A score is sigmoid(class) * sigmoid(objectness). Whatever holds a NaN is no detection. It is pure, and
    works under `jit` and `vmap`.

    Args:
        outputs: The network's maps, with any number of batch axes.
        image_sizes: Each image's height and width before padding. Boxes are clipped to them.
        config: The thresholds and counts. It is static under `jit`. Its `tile` is not used here.

    Returns:
        `config.max_detections` slots for each image, in float32 and in the pixels of the network's input.
    """
    sizes = jnp.asarray(image_sizes, jnp.float32)
    batch = outputs.cls_logits[0].shape[:-3]
    require(
        sizes.shape == (*batch, 2),
        f"image_sizes must hold each image's height and width, in the shape {(*batch, 2)}, "
        f"not {sizes.shape}.",
    )
    return _decode_batch(outputs, sizes, without_auto(config))


@one_at_a_time
@functools.partial(jax.jit, static_argnames="config")
def _decode_batch(outputs: HeadOutputs, sizes: Float[Array, "*batch 2"], config: DecodeConfig) -> Detections:
    decode_all: Callable[..., Detections] = functools.partial(decode_image, config=config)
    for _ in sizes.shape[:-1]:
        decode_all = jax.vmap(decode_all)
    return decode_all(jax.tree.map(lambda x: x.astype(jnp.float32), outputs), sizes)


def decode_image(
    outputs: HeadOutputs, size: Float[Array, "2"], *, config: DecodeConfig, nms: Callable[..., Array] = nms
) -> Detections:
    """`decode` for one image. An export brings an `nms` of its own."""
    boxes, scores, labels = _candidates(outputs, config)
    height, width = size
    # Before clipping, since not every backend's minimum and maximum pass a NaN on.
    sound = ~jnp.isnan(scores) & ~jnp.isnan(boxes).any(axis=0)
    boxes = jnp.clip(boxes, 0, jnp.stack([width, height, width, height])[:, None])
    scores = jnp.where(sound & (boxes[2] > boxes[0]) & (boxes[3] > boxes[1]), scores, -jnp.inf)

    rivals = jnp.zeros_like(labels) if config.class_agnostic else labels
    kept = nms(boxes, scores, rivals, iou_threshold=config.iou_threshold, max_kept=config.max_detections)
    valid, placed = kept >= 0, boxes.T[kept]
    if config.voting_iou is not None:
        placed = voted_boxes(boxes, scores, labels, kept, min_iou=config.voting_iou)
    return Detections(
        boxes=jnp.where(valid[:, None], placed, 0),
        scores=jnp.where(valid, scores[kept], 0),
        labels=jnp.where(valid, labels[kept], 0),
        valid=valid,
    )


def _candidates(
    outputs: HeadOutputs, config: DecodeConfig
) -> tuple[Float[Array, "4 candidates"], Float[Array, " candidates"], Int[Array, " candidates"]]:
    """The boxes, scores and labels of each level's best candidates. Under the threshold, -inf."""
    points, by_score = outputs.points, config.threshold_on == "score"
    tables = jax.tree.map(lambda level: level.reshape(-1, level.shape[-1]), outputs)
    levels, first_point = [], 0
    for logits, objectness in zip(tables.cls_logits, tables.objectness_logits, strict=True):
        ranking = jax.nn.sigmoid(logits) * jax.nn.sigmoid(objectness) if by_score else logits
        values, rows, labels = largest(ranking, config.candidates_per_level)
        levels.append((values, first_point + rows, labels))
        first_point += len(logits)
    values, chosen, labels = map(jnp.concatenate, zip(*levels, strict=True))

    if by_score:
        scores = thresholded = values
    else:
        thresholded = jax.nn.sigmoid(values)
        scores = thresholded * jax.nn.sigmoid(jnp.concatenate(tables.objectness_logits)[chosen, 0])
    x, y = jnp.asarray(points.x)[chosen], jnp.asarray(points.y)[chosen]
    left, top, right, bottom = jnp.concatenate(tables.box_distances)[chosen].T
    boxes = jnp.stack([x - left, y - top, x + right, y + bottom])
    return boxes, jnp.where(thresholded > config.score_threshold, scores, -jnp.inf), labels
