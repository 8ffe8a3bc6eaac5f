"""The loss of a batch: the equations, summed over boxes and images, and normalised."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from autoassign_jax.boxes import Corners, iou
from autoassign_jax.config.model import LossConfig
from autoassign_jax.errors import require
from autoassign_jax.losses import equations
from autoassign_jax.losses.loops import fold_chunks, in_chunks, sum_over_boxes
from autoassign_jax.losses.points import PointOutputs, Points, at_points, grid_points, level_shapes
from autoassign_jax.ops.barriers import cpu_barrier
from autoassign_jax.structures import STRIDES, CenterPrior, HeadOutputs, Losses, Targets

Scalar = Float[Array, ""]


class Normalizers(NamedTuple):
    """What the three terms are divided by. Those of the parts of a batch add up to those of the whole."""

    boxes: Scalar
    prior_mass: Scalar
    """The sum of the centre prior over all boxes and points."""
    images: Scalar


@functools.partial(jax.jit, static_argnames="config")
def autoassign_loss(
    outputs: HeadOutputs,
    prior: CenterPrior,
    targets: Targets,
    config: LossConfig = LossConfig(),
    *,
    normalizers: Normalizers | None = None,
) -> Losses:
    """The positive, negative and centre loss of a batch, in float32.

    For a part of a larger batch, pass the `loss_normalizers` of the whole: the losses and gradients of the
    parts then add up to those of the whole.
    """
    check_shapes(outputs, prior, targets)
    points, prior = grid_points(level_shapes(outputs)), _in_float32(prior)

    def per_image(image: tuple[PointOutputs, Targets]) -> tuple[Array, Array, Array]:
        outputs, chunks = image[0], in_chunks(image[1], config.boxes_per_chunk)
        return (
            _positive_sum(outputs, prior, points, chunks, config),
            _negative_weights(outputs, prior, points, chunks, config),
            _prior_mass(prior, points, chunks, config),
        )

    found = at_points(outputs, points)
    pos, weights, mass = jax.lax.map(per_image, (found, targets))
    neg = jax.vmap(functools.partial(equations.negative_term, config=config))(_scores(found), weights)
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


@functools.partial(jax.jit, static_argnames=("image_shape", "config"))
def loss_normalizers(
    prior: CenterPrior, targets: Targets, image_shape: tuple[int, int], config: LossConfig = LossConfig()
) -> Normalizers:
    """The normalisers of a batch of this padded (height, width). They do not depend on the network."""
    points = grid_points([tuple(-(-side // stride) for side in image_shape) for stride in STRIDES])

    def mass(image: Targets) -> Scalar:
        return _prior_mass(_in_float32(prior), points, in_chunks(image, config.boxes_per_chunk), config)

    return _normalizers(targets, jax.lax.map(mass, targets))


def best_iou(boxes: Corners, chunks: Targets) -> Float[Array, " points"]:
    """Each predicted box's best IoU with any real box, of any class, whether that holds the point or not."""

    def update(best: Array, chunk: Targets) -> Array:
        return functools.reduce(jnp.maximum, [iou(boxes, box) for box in chunk.boxes], best)

    return fold_chunks(update, jnp.zeros_like(boxes[0]), chunks)


def check_shapes(outputs: HeadOutputs, prior: CenterPrior, targets: Targets) -> None:
    """Refuse inputs that would otherwise broadcast, or be indexed out of range, in silence."""
    batch, *_, classes = outputs.cls_logits[0].shape
    require(
        prior.mean.shape == prior.sigma.shape == (classes, 2),
        f"The outputs have {classes} classes, so the prior's mean and sigma must be ({classes}, 2), "
        f"not {prior.mean.shape} and {prior.sigma.shape}.",
    )
    slots = (batch, *targets.valid.shape[-1:])
    require(
        [x.shape for x in targets] == [(*slots, 4), slots, slots],
        f"For {batch} images, the targets' boxes, labels and valid must be ({batch}, G, 4), ({batch}, G) "
        f"and ({batch}, G), not {', '.join(str(x.shape) for x in targets)}.",
    )


def _positive_sum(
    outputs: PointOutputs, prior: CenterPrior, points: Points, chunks: Targets, config: LossConfig
) -> Scalar:
    def term(of_class: tuple[Array, CenterPrior], shared: Any, box: equations.Box) -> Scalar:
        logits, prior = of_class
        log_prior, _ = equations.center_prior(points, box, prior, config)
        positives = equations.positives(PointOutputs(logits[None], *shared), box, log_prior, config)
        return equations.positive_term(positives, config)

    shared = outputs.objectness_logits, outputs.boxes
    return sum_over_boxes(term, (outputs.cls_logits, prior), shared, chunks)


def _scores(outputs: PointOutputs) -> Float[Array, "batch classes points"]:
    objectness = jnp.broadcast_to(
        jax.nn.sigmoid(outputs.objectness_logits)[:, None], outputs.cls_logits.shape
    )
    # The barrier keeps the gradient's arithmetic out of its sum over the classes, where it runs far slower.
    return jax.nn.sigmoid(outputs.cls_logits) * cpu_barrier(objectness)


def _negative_weights(
    outputs: PointOutputs, prior: CenterPrior, points: Points, chunks: Targets, config: LossConfig
) -> Float[Array, "classes points"]:
    boxes, prior = jax.lax.stop_gradient((outputs.boxes, prior))
    ious = best_iou(boxes, chunks)

    def box_weights(box: equations.Box, label: Array) -> tuple[Array, Array]:
        _, inside = equations.center_prior(points, box, jax.tree.map(lambda x: x[label], prior), config)
        return equations.negative_weights(ious, inside, config), inside

    def paint(weights: Array, chunk: Targets) -> Array:
        """Box by box: where two of one class share a point, the later sets its weight."""
        values, inside = jax.vmap(box_weights)(jnp.asarray(chunk.boxes), jnp.asarray(chunk.labels))
        for slot, label in enumerate(chunk.labels):
            row = jnp.where(inside[slot] & chunk.valid[slot], values[slot], weights[label])
            weights = jax.lax.dynamic_update_index_in_dim(weights, row, label, axis=0)
        return weights

    return fold_chunks(paint, jnp.ones_like(outputs.cls_logits), chunks)


def _prior_mass(prior: CenterPrior, points: Points, chunks: Targets, config: LossConfig) -> Scalar:
    def term(prior: CenterPrior, _: None, box: equations.Box) -> Scalar:
        return jnp.exp(equations.center_prior(points, box, prior, config)[0]).sum()

    return sum_over_boxes(term, prior, None, chunks)


def _normalizers(targets: Targets, mass: Float[Array, " batch"]) -> Normalizers:
    boxes = jnp.count_nonzero(targets.valid).astype(jnp.float32)
    return Normalizers(boxes=boxes, prior_mass=mass.sum(), images=jnp.float32(len(mass)))


def _in_float32(prior: CenterPrior) -> CenterPrior:
    return CenterPrior(*(x.astype(jnp.float32) for x in prior))
