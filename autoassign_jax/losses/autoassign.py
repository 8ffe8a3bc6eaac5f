"""The loss of AutoAssign (Zhu et al., 2020): first its equations for one box, then their sums over a batch.

Probabilities are kept as logarithms, so that logits of any size give finite losses and gradients.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from autoassign_jax.config.fields import without_auto
from autoassign_jax.config.method import LossConfig
from autoassign_jax.errors import require
from autoassign_jax.geometry import Box, Corners, Grid, Mask, PerPoint, Points, giou_loss, iou
from autoassign_jax.losses.point_outputs import PointOutputs, at_points, check_targets, log_miss
from autoassign_jax.ops.box_loops import PerClass, max_over_boxes, paint_boxes, real_boxes, sum_over_boxes
from autoassign_jax.ops.layers import log_sigmoid
from autoassign_jax.structures import CenterPrior, HeadOutputs, Losses, Normalizers, Scalar, Targets

LOG_ZERO = -1e30
"""The logarithm of a weight of 0. Unlike -inf, it gives no NaN in a difference or a gradient."""


class Positives(NamedTuple):
    """How a box sees each point: log P+ and log w+."""

    log_confidence: PerPoint
    log_weights: PerPoint


def center_prior(points: Points, box: Box, prior: CenterPrior, config: LossConfig) -> tuple[PerPoint, Mask]:
    """Centre weighting: log G, and which points the box holds. `prior` is that of the box's class.

    G = exp(-sum over x and y of ((point - centre) / stride - mean)^2 / (2 sigma^2)) inside, and 0 outside.
    """

    def log_gaussian(sigma: Float[Array, "2"]) -> PerPoint:
        x, y = points.offsets_from_centre(box)
        x, y = (x - prior.mean[0]) / sigma[0], (y - prior.mean[1]) / sigma[1]
        return -(x * x + y * y) / 2

    inside = points.inside(box)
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
    log_class = log_sigmoid(outputs.cls_logits[0]) + log_sigmoid(outputs.objectness_logits)
    if config.box_loss:
        box_loss = config.box_loss(jnp.stack(outputs.boxes, axis=1), box)
        _check_result(box_loss, log_prior.shape, "box_loss")
    else:
        box_loss = giou_loss(outputs.boxes, box)
    log_location = -config.box_weight * box_loss
    log_confidence = log_class + log_location
    deciding = {"both": log_confidence, "class": log_class, "location": log_location}[config.confidence]
    log_weights = config.confidence_gain * jnp.exp(deciding) + log_prior
    log_total = jnp.maximum(jax.nn.logsumexp(log_weights), math.log(config.epsilon))
    return Positives(log_confidence, log_weights - log_total)


def positive_term(box: Positives, config: LossConfig) -> Scalar:
    """What a box costs: -log(sum of w+ * P+)."""
    if config.positive_term:
        return _check_result(config.positive_term(box.log_confidence, box.log_weights), (), "positive_term")
    return -jnp.maximum(jax.nn.logsumexp(box.log_weights + box.log_confidence), config.log_floor)


def best_iou(predicted: Corners, boxes: Targets) -> PerPoint:
    """Each predicted box's best IoU with any real box, of any class, whether that holds the point or not."""
    return max_over_boxes(lambda box: iou(predicted, box), jnp.zeros_like(predicted[0]), boxes)


def negative_weights(ious: PerPoint, inside: Mask, config: LossConfig) -> PerPoint:
    """w- = 1 - f(IoU) inside the box, where f = 1 / (1 - IoU) is rescaled to [0, 1] over the box's points."""
    f = 1 / jnp.maximum(1 - ious, config.epsilon)
    low, high = f.min(where=inside, initial=1 / config.epsilon), f.max(where=inside, initial=0)
    return jnp.where(inside, 1 - (f - low + config.epsilon) / (high - low + config.epsilon), 1)


def negative_term(scores: PerClass, weights: PerClass, config: LossConfig) -> PerClass:
    """What each class at each point costs as background: -z^gamma * log(1 - z), with z = w- * score."""
    if config.negative_term:
        return _check_result(config.negative_term(scores, weights), scores.shape, "negative_term")
    z = jnp.maximum(scores * weights, config.epsilon)
    return -(z**config.focal_gamma) * log_miss(z, config.log_floor)


@functools.partial(jax.jit, static_argnames="config")
def autoassign_loss(
    outputs: HeadOutputs,
    prior: CenterPrior,
    targets: Targets,
    config: LossConfig = LossConfig(),
    *,
    normalizers: Normalizers | None = None,
) -> Losses:
    """AutoAssign's loss for a batch. It is pure and jitted, has first derivatives, and computes in float32.

    Args:
        outputs: The network's maps.
        prior: The centre prior of each class, usually `model.prior`.
        targets: The true boxes.
        config: The constants of the loss. It is static under `jit`.
        normalizers: For gradient accumulation, the `loss_normalizers` of the whole batch. The losses and
            gradients of its parts then add up to those of the whole.

    Returns:
        The positive, negative and centre terms, whose `total` is what training minimises.
    """
    check_shapes(outputs, prior, targets)
    points, prior, config = outputs.points, in_float32(prior), without_auto(config)

    def per_image(image: tuple[PointOutputs, Targets]) -> tuple[Scalar, PerClass, Scalar]:
        found, truth = image
        boxes = real_boxes(truth, config.boxes_per_chunk)
        return (
            _positive_sum(found, prior, points, boxes, config),
            _negative_weights(found, prior, points, boxes, config),
            _prior_mass(prior, points, boxes, config),
        )

    found = at_points(outputs)
    pos, weights, mass = jax.lax.map(per_image, (found, targets))
    neg = jax.vmap(functools.partial(negative_term, config=config))(found.scores, weights)
    counts = jnp.count_nonzero(targets.valid, axis=1).astype(jnp.float32)
    center = jnp.where(mass > 0, counts / jnp.maximum(mass, config.epsilon), 0)
    if normalizers is None:
        normalizers = _normalizers(targets, mass)
    total = Normalizers(*(jax.lax.stop_gradient(jnp.maximum(jnp.float32(x), 1)) for x in normalizers))
    return Losses(
        pos=config.pos_weight * pos.sum() / total.boxes,
        neg=config.neg_weight * neg.sum() / total.prior_mass,
        center=config.center_weight * center.sum() / total.images,
    )


def _positive_sum(
    outputs: PointOutputs, prior: CenterPrior, points: Points, boxes: Targets, config: LossConfig
) -> Scalar:
    """The positive terms of one image's boxes, added up."""

    def term(of_class: tuple[Array, CenterPrior], shared: Any, box: Box) -> Scalar:
        logits, prior = of_class
        log_prior, _ = center_prior(points, box, prior, config)
        return positive_term(positives(PointOutputs(logits[None], *shared), box, log_prior, config), config)

    shared = outputs.objectness_logits, outputs.boxes
    return sum_over_boxes(term, (outputs.cls_logits, prior), shared, boxes)


def _negative_weights(
    outputs: PointOutputs, prior: CenterPrior, points: Points, boxes: Targets, config: LossConfig
) -> PerClass:
    """w- for each class and point of one image. Of two boxes of one class, the later decides."""
    predicted, prior = jax.lax.stop_gradient((outputs.boxes, prior))
    ious = best_iou(predicted, boxes)

    def box_weights(box: Box, label: Int[Array, ""]) -> tuple[PerPoint, Mask]:
        _, inside = center_prior(points, box, prior.of_class(label), config)
        return negative_weights(ious, inside, config), inside

    return paint_boxes(box_weights, jnp.ones_like(outputs.cls_logits), boxes)


def _prior_mass(prior: CenterPrior, points: Points, boxes: Targets, config: LossConfig) -> Scalar:
    """G, added up over one image's boxes and points."""

    def term(prior: CenterPrior, _: None, box: Box) -> Scalar:
        return jnp.exp(center_prior(points, box, prior, config)[0]).sum()

    return sum_over_boxes(term, prior, None, boxes)


def loss_normalizers(
    prior: CenterPrior,
    targets: Targets,
    image_shape: Sequence[int],
    config: LossConfig = LossConfig(),
    *,
    grid: Grid,
) -> Normalizers:
    """What the loss of a batch is divided by. It is known before the network runs, so a batch can be split.

    Args:
        prior: The centre prior of each class.
        targets: The true boxes of the whole batch.
        image_shape: The padded height and width of its images.
        config: The constants of the loss.
        grid: Where the points lie, which is `model.grid`.

    Returns:
        The `normalizers` to pass to the loss of each part of the batch.
    """
    return _normalizers_of(prior, targets, tuple(image_shape), without_auto(config), grid)


@functools.partial(jax.jit, static_argnames=("image_shape", "config", "grid"))
def _normalizers_of(
    prior: CenterPrior, targets: Targets, image_shape: tuple[int, ...], config: LossConfig, grid: Grid
) -> Normalizers:
    points = grid.points(grid.shapes(image_shape))

    def mass(image: Targets) -> Scalar:
        return _prior_mass(in_float32(prior), points, real_boxes(image, config.boxes_per_chunk), config)

    return _normalizers(targets, jax.lax.map(mass, targets))


def _normalizers(targets: Targets, mass: Float[Array, " batch"]) -> Normalizers:
    boxes = jnp.count_nonzero(targets.valid).astype(jnp.float32)
    return Normalizers(boxes=boxes, prior_mass=mass.sum(), images=jnp.float32(len(mass)))


def in_float32(prior: CenterPrior) -> CenterPrior:
    return CenterPrior(*(x.astype(jnp.float32) for x in prior))


def check_shapes(outputs: HeadOutputs, prior: CenterPrior, targets: Targets) -> None:
    """Refuse inputs that would otherwise broadcast, or be indexed out of range, in silence."""
    classes = outputs.cls_logits[0].shape[-1]
    require(
        prior.mean.shape == prior.sigma.shape == (classes, 2),
        f"The outputs have {classes} classes, so the prior's mean and sigma must be ({classes}, 2), "
        f"not {prior.mean.shape} and {prior.sigma.shape}.",
    )
    check_targets(outputs, targets)


def _check_result(result: Array, shape: tuple[int, ...], field: str) -> Array:
    """Of any other shape, the result of a user's function would broadcast in silence."""
    require(
        jnp.shape(result) == shape, f"loss.{field} must return the shape {shape}, not {jnp.shape(result)}."
    )
    return result
