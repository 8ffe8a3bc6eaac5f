"""The equations of AutoAssign (Zhu et al., 2020), each for one box over all points.

Probabilities are kept as logarithms, so that logits of any size give finite losses and gradients.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from autoassign_jax.boxes import giou_loss
from autoassign_jax.config.model import LossConfig
from autoassign_jax.errors import require
from autoassign_jax.losses.points import PointOutputs, Points
from autoassign_jax.structures import CenterPrior

PerPoint = Float[Array, " points"]
Mask = Bool[Array, " points"]
Box = Float[Array, "4"]

LOG_ZERO = -1e30
"""The logarithm of a weight of 0. Unlike -inf, it gives no NaN in a difference or a gradient."""


class Positives(NamedTuple):
    """How a box sees each point, as logarithms."""

    log_confidence: PerPoint
    log_weights: PerPoint


def center_prior(points: Points, box: Box, prior: CenterPrior, config: LossConfig) -> tuple[PerPoint, Mask]:
    """Centre weighting: log G, and which points the box holds. `prior` is that of the box's class.

    G = exp(-sum over x and y of ((point - centre) / stride - mean)^2 / (2 sigma^2)) inside, and 0 outside.
    """

    def log_gaussian(sigma: Float[Array, "2"]) -> PerPoint:
        x = ((points.x - (box[0] + box[2]) / 2) / points.stride - prior.mean[0]) / sigma[0]
        y = ((points.y - (box[1] + box[3]) / 2) / points.stride - prior.mean[1]) / sigma[1]
        return -(x * x + y * y) / 2

    inside = (box[0] < points.x) & (box[1] < points.y) & (box[2] > points.x) & (box[3] > points.y)
    if config.force_topk:
        # An infinitely wide prior ranks no point above another, so the nearest are taken.
        ranks = jax.lax.stop_gradient(log_gaussian(jnp.where(jnp.isinf(prior.sigma), 1, prior.sigma)))
        _, best = jax.lax.top_k(ranks, min(config.topk, len(ranks)))
        inside = jnp.where(inside.any(), inside, jnp.zeros_like(inside).at[best].set(True))
    return jnp.where(inside, log_gaussian(prior.sigma), LOG_ZERO), inside


def positives(outputs: PointOutputs, box: Box, log_prior: PerPoint, config: LossConfig) -> Positives:
    """Confidence weighting, and the positive weights. `outputs` has the logits of the box's class only.

    P+ = sigmoid(class) * sigmoid(objectness) * exp(-lambda * (1 - GIoU))
    w+ = exp(P+ / tau) * G, scaled to sum to 1. The gradient flows through w+ too.
    """
    log_class = _log_sigmoid(outputs.cls_logits[0]) + _log_sigmoid(outputs.objectness_logits)
    if config.box_loss:
        box_loss = _shaped(
            config.box_loss(jnp.stack(outputs.boxes, axis=1), box), log_prior.shape, "box_loss"
        )
    else:
        box_loss = giou_loss(outputs.boxes, box)
    log_location = -config.box_weight * box_loss
    log_confidence = log_class + log_location
    deciding = {"both": log_confidence, "class": log_class, "location": log_location}[config.confidence]
    log_weights = config.confidence_gain * jnp.exp(deciding) + log_prior
    log_total = jnp.maximum(jax.nn.logsumexp(log_weights), math.log(config.epsilon))
    return Positives(log_confidence, log_weights - log_total)


def positive_term(box: Positives, config: LossConfig) -> Float[Array, ""]:
    """What a box costs: -log(sum of w+ * P+)."""
    if config.positive_term:
        return _shaped(config.positive_term(box.log_confidence, box.log_weights), (), "positive_term")
    return -jnp.maximum(jax.nn.logsumexp(box.log_weights + box.log_confidence), config.log_floor)


def negative_weights(best_iou: PerPoint, inside: Mask, config: LossConfig) -> PerPoint:
    """w- = 1 - f(IoU) inside the box, where f = 1 / (1 - IoU) is rescaled to [0, 1] over the box's points.

    `best_iou` is each point's best over all boxes of the image.
    """
    f = 1 / jnp.maximum(1 - best_iou, config.epsilon)
    low, high = f.min(where=inside, initial=1 / config.epsilon), f.max(where=inside, initial=0)
    return jnp.where(inside, 1 - (f - low + config.epsilon) / (high - low + config.epsilon), 1)


def negative_term(
    scores: Float[Array, "classes points"], weights: Float[Array, "classes points"], config: LossConfig
) -> Float[Array, "classes points"]:
    """What each class at each point costs as background: -z^gamma * log(1 - z), with z = w- * score."""
    if config.negative_term:
        return _shaped(config.negative_term(scores, weights), scores.shape, "negative_term")
    z = jnp.maximum(scores * weights, config.epsilon)
    log_miss = jnp.where(z < 1, jnp.log1p(-jnp.where(z < 1, z, 0)), config.log_floor)
    return -(z**config.focal_gamma) * log_miss


def _shaped(result: Array, shape: tuple[int, ...], field: str) -> Array:
    """Of any other shape, the result of a user's function would broadcast in silence."""
    require(
        jnp.shape(result) == shape, f"loss.{field} must return the shape {shape}, not {jnp.shape(result)}."
    )
    return result


@jax.custom_jvp
def _log_sigmoid(x: PerPoint) -> PerPoint:
    return jnp.minimum(x, 0) - jnp.log1p(jnp.exp(-jnp.abs(x)))


_log_sigmoid.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(-x))
