"""The weights inside a loss: as arrays to build another loss on, and as maps to look at."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from autoassign_jax.config.fields import without_auto
from autoassign_jax.config.functions import unwrapped
from autoassign_jax.config.method import LossConfig
from autoassign_jax.errors import require
from autoassign_jax.geometry import Box, Grid, PerPoint, Points, assumed_grid
from autoassign_jax.losses import autoassign, dw
from autoassign_jax.losses.point_outputs import PointOutputs, at_points
from autoassign_jax.ops.box_loops import real_boxes
from autoassign_jax.structures import CenterPrior, HeadOutputs, Targets

Maps = tuple[Float[Array, "boxes _h _w"], ...]

STAND_IN_BOX = (0.0, 0.0, 1.0, 1.0)
"""Replaces whatever an empty slot holds, so that no NaN of its own reaches a gradient."""
OF_NO_BOX = (0, 0, 0, 1)
"""The `Weights` of an empty slot."""


class Weights(NamedTuple):
    """How each box weighs each point. `Assignment` describes the fields."""

    center_prior: Float[Array, "*boxes points"]
    confidence: Float[Array, "*boxes points"]
    positive_weights: Float[Array, "*boxes points"]
    negative_weights: Float[Array, "*boxes points"]


@functools.partial(jax.jit, static_argnames="config")
def assignment_weights(
    outputs: HeadOutputs, prior: CenterPrior, targets: Targets, config: LossConfig = LossConfig()
) -> Weights:
    """The weights of the label assignment for a whole batch, under `jit` and `grad`, to build a loss on.

    They come from the loss's own equations, and pass a gradient where the loss does. AutoAssign's negative
    weights pass none, and nor do any of DW's.

    Args:
        outputs: The network's maps.
        prior: The centre prior of each class.
        targets: The true boxes.
        config: The constants of the loss. With `method=dw_loss` the weights are DW's, and else AutoAssign's.

    Returns:
        A named tuple of `center_prior`, `confidence`, `positive_weights` and `negative_weights`, as in
        `Assignment`. Each is a (batch, box slots, points) array, in the order of `outputs.points`. An empty
        slot holds no point: its negative weights are 1, and the rest 0.
    """
    autoassign.check_shapes(outputs, prior, targets)
    points, prior, config = outputs.points, autoassign.in_float32(prior), without_auto(config)
    method, _, keywords = unwrapped(config.method)

    @jax.checkpoint  # so that the gradient holds the intermediate values of one image at a time
    def per_image(image: tuple[PointOutputs, Targets]) -> Weights:
        found, truth = image
        predicted = jax.lax.stop_gradient(found.boxes)
        ious = autoassign.best_iou(predicted, real_boxes(truth, config.boxes_per_chunk))

        def per_box(slot: Targets) -> Weights:
            box = jnp.where(slot.valid, slot.boxes.astype(jnp.float32), jnp.array(STAND_IN_BOX))
            label = jnp.where(slot.valid, slot.labels, 0)
            seen = found._replace(cls_logits=found.cls_logits[label][None])
            if method is dw.dw_loss:
                weights = _dw_weights(seen, box, points, dw.Constants.among(keywords))
            else:
                weights = _autoassign_weights(seen, box, points, prior.of_class(label), ious, config)
            return Weights(
                *(jnp.where(slot.valid, x, empty) for x, empty in zip(weights, OF_NO_BOX, strict=True))
            )

        return jax.vmap(per_box)(truth)

    return jax.lax.map(per_image, (at_points(outputs), targets))


def _autoassign_weights(
    outputs: PointOutputs, box: Box, points: Points, prior: CenterPrior, ious: PerPoint, config: LossConfig
) -> Weights:
    log_prior, inside = autoassign.center_prior(points, box, prior, config)
    log_confidence, log_weights = autoassign.positives(outputs, box, log_prior, config)
    return Weights(
        center_prior=jnp.exp(log_prior),
        confidence=jnp.where(inside, jnp.exp(log_confidence), 0),
        positive_weights=jnp.exp(log_weights),
        negative_weights=autoassign.negative_weights(ious, inside, config),
    )


def _dw_weights(outputs: PointOutputs, box: Box, points: Points, constants: dw.Constants) -> Weights:
    outputs, inside = jax.lax.stop_gradient(outputs), points.inside(box)
    seen = dw.positives(outputs, box, points, constants)
    return Weights(
        center_prior=seen.prior,
        confidence=jnp.where(inside, seen.consistency, 0),
        positive_weights=seen.weights,
        negative_weights=dw.negative_weights(outputs.boxes, box, inside, constants),
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Assignment:
    """How each box of one image weighs each point, as a (boxes, height, width) map for each level.

    Attributes:
        boxes: The image's valid boxes.
        labels: Their classes.
        center_prior: G. It is 0 outside the box, as are the confidence and the positive weights.
        confidence: P+, the joint confidence in the class and the location, which DW calls the consistency.
        positive_weights: w+. With AutoAssign, a box's weights sum to 1 over all levels.
        negative_weights: w- for the box's class, which is 1 outside. Where boxes of one class overlap, the
            loss takes the last one's.
        grid: Where the points of the maps lie. It is static under `jit`.
    """

    boxes: Float[Array, "boxes 4"]
    labels: Int[Array, " boxes"]
    center_prior: Maps
    confidence: Maps
    positive_weights: Maps
    negative_weights: Maps
    grid: Grid = dataclasses.field(default_factory=assumed_grid, kw_only=True, metadata={"static": True})


def assign(
    outputs: HeadOutputs,
    prior: CenterPrior,
    targets: Targets,
    config: LossConfig = LossConfig(),
    *,
    image: int = 0,
) -> Assignment:
    """The label assignment of one image's valid boxes, as maps to look at. It does not run under `jit`.

    Args:
        outputs: The network's maps for a batch.
        prior: The centre prior of each class.
        targets: The true boxes of the batch.
        config: The constants of the loss. With `method=dw_loss`, the weights are DW's.
        image: Which image of the batch to take.

    Returns:
        The weights that `assignment_weights` gives, without the empty slots.
    """
    autoassign.check_shapes(outputs, prior, targets)
    require(0 <= image < len(targets.valid), f"A batch of {len(targets.valid)} has no image {image}.")
    require(
        unwrapped(config.method)[0] in (None, autoassign.autoassign_loss, dw.dw_loss),
        "assign knows the weights of AutoAssign and of DW, but not those of this loss.method.",
    )
    valid = np.asarray(targets.valid[image], bool)
    real = Targets(*(np.asarray(x[image])[None, valid] for x in targets))
    return _as_maps(jax.tree.map(lambda x: x[image : image + 1], outputs), prior, real, config)


@functools.partial(jax.jit, static_argnames="config")
def _as_maps(outputs: HeadOutputs, prior: CenterPrior, targets: Targets, config: LossConfig) -> Assignment:
    shapes = outputs.level_shapes
    ends = np.cumsum([height * width for height, width in shapes])

    def maps(values: Float[Array, "1 boxes points"]) -> Maps:
        levels = jnp.split(values[0], ends[:-1], axis=1)
        return tuple(x.reshape(len(x), *shape) for x, shape in zip(levels, shapes, strict=True))

    boxes, labels = jnp.asarray(targets.boxes[0], jnp.float32), jnp.asarray(targets.labels[0])
    weights = assignment_weights(outputs, prior, targets, config)
    return Assignment(boxes, labels, *map(maps, weights), grid=outputs.grid)
