"""Inputs for the loss, recorded from mmdetection or random, and the call that the tests share."""

import jax
import numpy as np

from autoassign_jax import CenterPrior, Grid, HeadOutputs, LossConfig, Targets, autoassign_loss

FIELDS = ("cls_logits", "box_distances", "objectness_logits")


@jax.jit(static_argnums=2)
def gradients_and_losses(inputs, targets, config=LossConfig(), normalizers=None):
    """`inputs` are the head outputs and the prior."""

    def total(inputs):
        losses = autoassign_loss(*inputs, targets, config, normalizers=normalizers)
        return losses.total, losses

    return jax.grad(total, has_aux=True)(inputs)


def recorded_outputs(case, prefix=""):
    maps = {name: tuple(case[f"{prefix}{name}_{level}"] for level in range(5)) for name in FIELDS}
    return HeadOutputs(**maps, grid=Grid())


def recorded(case, prefix=""):
    """The head outputs and the prior of a golden file, or with prefix "grad_" their gradients."""
    prior = CenterPrior(mean=case[f"{prefix}prior_mean"], sigma=case[f"{prefix}prior_sigma"])
    return recorded_outputs(case, prefix), prior


def recorded_targets(case):
    return Targets(boxes=case["gt_boxes"], labels=case["gt_labels"], valid=case["gt_valid"])


def random_case(seed, *, batch=4, boxes=6, classes=3, size=(64, 96), grid=Grid()):
    rng, strides = np.random.default_rng(seed), grid.strides

    def maps(channels, draw):
        shapes = [(batch, -(-size[0] // stride), -(-size[1] // stride), channels) for stride in strides]
        return tuple(
            draw(shape, stride).astype(np.float32) for shape, stride in zip(shapes, strides, strict=True)
        )

    outputs = HeadOutputs(
        cls_logits=maps(classes, lambda shape, _: rng.normal(-1, 2, shape)),
        box_distances=maps(4, lambda shape, stride: rng.uniform(0.2, 3, shape) * stride),
        objectness_logits=maps(1, lambda shape, _: rng.normal(0, 2, shape)),
        grid=grid,
    )
    prior = CenterPrior(*np.float32([rng.normal(0, 0.3, (classes, 2)), rng.uniform(0.7, 1.5, (classes, 2))]))
    corner = rng.uniform(0, 0.5, (batch, boxes, 2)) * size[::-1]
    extent = rng.uniform(0.2, 0.5, (batch, boxes, 2)) * size[::-1]
    targets = Targets(
        boxes=np.concatenate([corner, corner + extent], -1).astype(np.float32),
        labels=rng.integers(0, classes, (batch, boxes)).astype(np.int32),
        valid=rng.random((batch, boxes)) < 0.7,
    )
    return outputs, prior, targets
