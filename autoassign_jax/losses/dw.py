"""The loss of DW (Li, He, Li and Zhang, 2022): a dual weighting of each point, as positive and as negative.

It trains AutoAssign's head. Its weights pass no gradient, and its centre prior is fixed.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from autoassign_jax.geometry import Box, Corners, Mask, PerPoint, Points, giou_loss, iou
from autoassign_jax.losses.point_outputs import PointOutputs, at_points, check_targets, log_miss
from autoassign_jax.ops.box_loops import PerClass, paint_boxes, real_boxes, sum_over_boxes
from autoassign_jax.ops.layers import log_sigmoid
from autoassign_jax.structures import HeadOutputs, Normalizers, Scalar, Targets

EPSILON = 1e-12
LOG_FLOOR = -100.0
BOXES_PER_CHUNK = 4


class Constants(NamedTuple):
    """The paper's values, which `dw_loss` describes."""

    pos_weight: float = 0.25
    neg_weight: float = 1.0
    box_weight: float = 5.0
    gain: float = 5.0
    total_gain: float = 3.0
    sigma: float = 1.11
    min_iou: float = 0.5
    focal_gamma: float = 2.0

    @classmethod
    def among(cls, keywords: Mapping[str, Any]) -> Self:
        """The constants among some keywords of `dw_loss`, and the paper's for the rest."""
        return cls(**{name: value for name, value in keywords.items() if name in cls._fields})


PAPER = Constants()


class DWLosses(NamedTuple):
    """The class, location and negative terms, with their weights applied."""

    pos: Scalar
    loc: Scalar
    neg: Scalar

    @property
    def total(self) -> Scalar:
        """What training minimises."""
        return self.pos + self.loc + self.neg


class Positives(NamedTuple):
    """How a box sees each point. `prior` and `weights` are 0 outside it."""

    class_loss: PerPoint
    box_loss: PerPoint
    prior: PerPoint
    consistency: PerPoint
    weights: PerPoint


def positives(outputs: PointOutputs, box: Box, points: Points, constants: Constants) -> Positives:
    """The positive weights. `outputs` has the logits of the box's class only.

    t = score * exp(-5 (1 - GIoU))                          the consistency of class and location
    G = exp(-|(point - centre) / stride|^2 / (2 sigma^2))
    w = exp(5 t) t G / sum of exp(3 t) t G                  the gains differ, so it does not sum to 1
    """
    class_loss = -log_sigmoid(outputs.cls_logits[0]) - log_sigmoid(outputs.objectness_logits)
    box_loss = constants.box_weight * giou_loss(outputs.boxes, box)
    t = jax.lax.stop_gradient(jnp.exp(-class_loss - box_loss))
    x, y = points.offsets_from_centre(box)
    prior = jnp.where(points.inside(box), jnp.exp(-(x * x + y * y) / (2 * constants.sigma**2)), 0)
    total = (jnp.exp(constants.total_gain * t) * t * prior).sum()
    weights = jnp.exp(constants.gain * t) * t * prior / jnp.maximum(total, EPSILON)
    return Positives(class_loss, box_loss, prior, t, weights)


def negative_weights(predicted: Corners, box: Box, inside: Mask, constants: Constants) -> PerPoint:
    """u, the chance that a point is a negative: 1 under an IoU of 0.5, and 0 for the box's best point.

    h = (1 - IoU^2) / (1 - 0.5^2), rescaled to [0, 1] over the box's points.
    """
    ious = iou(predicted, box)
    h = (1 - ious**2) / (1 - constants.min_iou**2)
    low, high = h.min(where=inside, initial=1), jnp.minimum(h.max(where=inside, initial=0), 1)
    rescaled = (h - low + EPSILON) / (high - low + EPSILON)
    return jnp.where(inside & (ious >= constants.min_iou), rescaled, 1)


def dw_loss(
    outputs: HeadOutputs,
    targets: Targets,
    *,
    normalizers: Normalizers | None = None,
    axis_name: str | None = None,
    pos_weight: float = PAPER.pos_weight,
    neg_weight: float = PAPER.neg_weight,
    box_weight: float = PAPER.box_weight,
    gain: float = PAPER.gain,
    total_gain: float = PAPER.total_gain,
    sigma: float = PAPER.sigma,
    min_iou: float = PAPER.min_iou,
    focal_gamma: float = PAPER.focal_gamma,
) -> DWLosses:
    """The loss of DW, a second method for the same head. It is pure, jitted and differentiable.

    The points lie where the outputs' grid says. In the paper that is the middle of their cells, as in a
    model with `ModelConfig(point_offset=0.5)`.

    The negative term's divisor depends on the predictions. With gradient accumulation, `pos` and `loc`
    therefore add up exactly, while `neg` becomes the mean of the micro-batches' own ratios.

    Args:
        outputs: The network's maps.
        targets: The true boxes.
        normalizers: For gradient accumulation, the `loss_normalizers` of the whole batch.
        axis_name: With `normalizers`, the mapped axis of the devices that share the negative divisor.
        pos_weight: The weight of the class and location terms.
        neg_weight: The weight of the negative term.
        box_weight: The factor of 1 - GIoU, in the location term and in the consistency.
        gain: A point's weight grows as exp(gain * consistency).
        total_gain: The same in the sum that a box's weights are divided by.
        sigma: The width of the centre prior, in strides.
        min_iou: A point whose box overlaps the truth by less is wholly negative.
        focal_gamma: The power of the score in the negative term.

    Returns:
        A named tuple of `pos`, `loc` and `neg`, whose `total` is what training minimises.
    """
    check_targets(outputs, targets)
    constants = Constants(pos_weight, neg_weight, box_weight, gain, total_gain, sigma, min_iou, focal_gamma)
    return _loss(outputs, targets, normalizers, constants, axis_name)


@functools.partial(jax.jit, static_argnames=("constants", "axis_name"))
def _loss(
    outputs: HeadOutputs,
    targets: Targets,
    normalizers: Normalizers | None,
    constants: Constants,
    axis_name: str | None,
) -> DWLosses:
    points, found = outputs.points, at_points(outputs)
    pos, loc, u = jax.lax.map(
        lambda image: _image_sums(image[0], image[1], points, constants), (found, targets)
    )
    scores = jnp.maximum(found.scores, EPSILON)
    neg = -u * scores**constants.focal_gamma * log_miss(scores, LOG_FLOOR)

    boxes = jnp.count_nonzero(targets.valid) if normalizers is None else normalizers.boxes
    images, positive_mass = jnp.float32(len(u)), (1 - u).sum()
    if axis_name is not None:
        images, positive_mass = jax.lax.psum((images, positive_mass), axis_name)
    share_of_batch = 1 if normalizers is None else images / normalizers.images
    per_box = constants.pos_weight / jnp.maximum(jnp.float32(boxes), 1)
    return DWLosses(
        pos=per_box * pos.sum(),
        loc=per_box * loc.sum(),
        neg=constants.neg_weight * share_of_batch * neg.sum() / jnp.maximum(positive_mass, 1),
    )


def _image_sums(
    outputs: PointOutputs, targets: Targets, points: Points, constants: Constants
) -> tuple[Scalar, Scalar, PerClass]:
    """One image's weighted class and location losses, and u for each class and point."""
    boxes, predicted = real_boxes(targets, BOXES_PER_CHUNK), jax.lax.stop_gradient(outputs.boxes)

    def weighted_sum(loss_name: str) -> Scalar:
        def term(logits: PerPoint, shared: Any, box: Box) -> Scalar:
            seen = positives(PointOutputs(logits[None], *shared), box, points, constants)
            return (seen.weights * getattr(seen, loss_name)).sum()

        return sum_over_boxes(term, outputs.cls_logits, (outputs.objectness_logits, outputs.boxes), boxes)

    def box_weights(box: Box, _: Array) -> tuple[PerPoint, Mask]:
        inside = points.inside(box)
        return negative_weights(predicted, box, inside, constants), inside

    u = paint_boxes(box_weights, jnp.ones_like(outputs.cls_logits), boxes)
    return weighted_sum("class_loss"), weighted_sum("box_loss"), u
