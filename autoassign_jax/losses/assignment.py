"""The weights inside the loss, laid out as maps to look at."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from autoassign_jax.config.model import LossConfig
from autoassign_jax.errors import require
from autoassign_jax.losses import equations
from autoassign_jax.losses.loops import in_chunks
from autoassign_jax.losses.loss import best_iou, check_shapes
from autoassign_jax.losses.points import at_points, grid_points, level_shapes, to_levels
from autoassign_jax.structures import CenterPrior, HeadOutputs, Targets

Levels = tuple[Float[Array, "boxes _h _w"], ...]


class Assignment(NamedTuple):
    """How each box of one image weighs each point: one (boxes, height, width) array per level, P3 to P7."""

    boxes: Float[Array, "boxes 4"]
    labels: Int[Array, " boxes"]
    center_prior: Levels
    """G. It is 0 outside the box, as are the confidence and the positive weights."""
    confidence: Levels
    """P+, the joint confidence in the class and the location."""
    positive_weights: Levels
    """w+. A box's weights sum to 1 over all levels."""
    negative_weights: Levels
    """w- for the box's class; 1 outside. Where boxes of one class overlap, the loss takes the last one's."""


def assign(
    outputs: HeadOutputs,
    prior: CenterPrior,
    targets: Targets,
    config: LossConfig = LossConfig(),
    *,
    image: int = 0,
) -> Assignment:
    """What `autoassign_loss` assigns to the valid boxes of the batch's image number `image`."""
    check_shapes(outputs, prior, targets)
    require(0 <= image < len(targets.valid), f"A batch of {len(targets.valid)} has no image {image}.")
    valid = np.asarray(targets.valid[image], bool)
    real = Targets(*(np.asarray(x[image])[valid] for x in targets))
    return _assign(jax.tree.map(lambda x: x[image : image + 1], outputs), prior, real, config)


@jax.jit(static_argnames="config")
def _assign(outputs: HeadOutputs, prior: CenterPrior, targets: Targets, config: LossConfig) -> Assignment:
    shapes = level_shapes(outputs)
    points = grid_points(shapes)
    image = jax.tree.map(lambda x: x[0], at_points(outputs, points))
    ious = best_iou(image.boxes, in_chunks(targets, config.boxes_per_chunk))

    def one_box(box: equations.Box, label: Array) -> tuple[Array, ...]:
        of_class = jax.tree.map(lambda x: x[label], prior)
        log_prior, inside = equations.center_prior(points, box, of_class, config)
        seen = image._replace(cls_logits=image.cls_logits[label][None])
        log_confidence, log_weights = equations.positives(seen, box, log_prior, config)
        confidence = jnp.where(inside, jnp.exp(log_confidence), 0)
        negative = equations.negative_weights(ious, inside, config)
        return jnp.exp(log_prior), confidence, jnp.exp(log_weights), negative

    boxes, labels = jnp.asarray(targets.boxes, jnp.float32), jnp.asarray(targets.labels)
    return Assignment(boxes, labels, *(to_levels(x, shapes) for x in jax.vmap(one_box)(boxes, labels)))
