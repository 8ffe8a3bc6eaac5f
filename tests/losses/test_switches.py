"""The ablation switches, the constants and the replaceable terms, against the plain loss."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from autoassign_jax import AutoAssign, BackboneConfig, CenterPrior, LossConfig, ModelConfig, autoassign_loss
from tests.losses.cases import gradients_and_losses, random_case
from tests.losses.plain import plain_loss
from tests.training.tiny import Patches

OUTPUTS, PRIOR, TARGETS = random_case(1, batch=2)


def small_model(**switches):
    backbone = BackboneConfig(weights=None, build=Patches)
    config = ModelConfig(
        num_classes=3, backbone=backbone, channels=8, tower_depth=1, norm_groups=1, **switches
    )
    return AutoAssign(config, rngs=nnx.Rngs(0))


def slope(function, x, direction, step=1e-5):
    ahead, behind = (jax.tree.map(lambda a, b, s=s: a + s * b, x, direction) for s in (step, -step))
    return (function(ahead) - function(behind)) / (2 * step)


@pytest.mark.parametrize(
    ("confidence", "deciding"),
    [("class", lambda score, _: score), ("location", lambda _, location: location)],
)
def test_one_confidence_alone_decides_the_positive_weights(confidence, deciding):
    expected = plain_loss(OUTPUTS, PRIOR, TARGETS, deciding=deciding)
    assert abs(expected[0] / plain_loss(OUTPUTS, PRIOR, TARGETS)[0] - 1) > 1e-3
    losses = autoassign_loss(OUTPUTS, PRIOR, TARGETS, LossConfig(confidence=confidence, boxes_per_chunk=1))
    np.testing.assert_allclose(losses, expected, rtol=1e-5)


def test_every_constant_of_the_equations_is_the_configs():
    config = LossConfig(
        pos_weight=1, neg_weight=2, center_weight=3, box_weight=2, confidence_gain=7, focal_gamma=1.5
    )
    expected = plain_loss(
        OUTPUTS,
        PRIOR,
        TARGETS,
        term_weights=(1, 2, 3),
        box_weight=2,
        gain=7,
        negative=lambda scores, weights: -((scores * weights) ** 1.5) * np.log(1 - scores * weights),
    )
    np.testing.assert_allclose(autoassign_loss(OUTPUTS, PRIOR, TARGETS, config), expected, rtol=1e-5)


@pytest.mark.slow
def test_replaced_terms_give_their_values_and_gradients():
    def mean_log(log_confidence, log_weights):
        return -(jnp.exp(log_weights) * log_confidence).sum()

    def weighted_square(scores, weights):
        return weights * scores**2

    def relative_square(boxes, box):
        """It is not finite for the empty boxes that fill a chunk."""
        return ((boxes - box[None]) ** 2).mean(axis=1) / (20 * (box[2:] - box[:2]).prod())

    def plain(outputs, prior):
        return plain_loss(
            outputs,
            prior,
            TARGETS,
            positive=lambda confidence, weights: -(weights * np.log(confidence)).sum(),
            negative=weighted_square,
            box_loss=relative_square,
        )

    config = LossConfig(positive_term=mean_log, negative_term=weighted_square, box_loss=relative_square)
    (by_outputs, by_prior), losses = jax.device_get(gradients_and_losses((OUTPUTS, PRIOR), TARGETS, config))
    np.testing.assert_allclose(losses, plain(OUTPUTS, PRIOR), rtol=1e-5)

    # The negative weights and the normalisers are detached, so the distances and the prior have no part in
    # the negative term's gradient.
    for field, terms in (("cls_logits", [0, 1]), ("objectness_logits", [0, 1]), ("box_distances", [0])):
        grads = getattr(by_outputs, field)
        direction = tuple(np.sign(x, dtype=float) for x in grads)
        slopes = slope(
            lambda x, f=field: plain(dataclasses.replace(OUTPUTS, **{f: x}), PRIOR),
            getattr(OUTPUTS, field),
            direction,
        )
        assert sum(np.abs(x).sum() for x in grads) == pytest.approx(slopes[terms].sum(), rel=1e-4), field
    slopes = slope(lambda x: plain(OUTPUTS, x), PRIOR, CenterPrior(*np.sign(by_prior, dtype=float)))
    assert np.abs(by_prior).sum() == pytest.approx(slopes[[0, 2]].sum(), rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "sigma", "learned_rows"),
    [("per_class", 2, 3), ("shared", 2, 1), ("fixed", 2, 0), ("none", np.inf, 0)],
)
def test_each_kind_of_centre_prior_weighs_and_learns_as_it_says(kind, sigma, learned_rows):
    model = small_model(center_prior=kind, initial_prior_mean=0.25, initial_prior_sigma=2)
    prior, pull_back = jax.vjp(lambda model: model.prior, model)
    (by_outputs, by_prior), losses = gradients_and_losses((OUTPUTS, prior), TARGETS)
    expected = plain_loss(OUTPUTS, np.full((3, 2, 2), [0.25, sigma]).transpose(2, 0, 1), TARGETS)
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(by_outputs))

    learned = [x for x in jax.tree.leaves(pull_back(by_prior)) if np.asarray(x).any()]
    wanted = {3: by_prior, 1: np.sum(by_prior, axis=1, keepdims=True), 0: []}[learned_rows]
    assert np.shape(learned) == np.shape(wanted)
    np.testing.assert_allclose(learned, wanted, rtol=1e-5)


def test_without_objectness_a_score_is_the_class_probability():
    model = small_model(objectness=False, convolution="xla")
    outputs = jax.device_get(nnx.jit(AutoAssign.__call__)(model, np.full((2, 64, 96, 3), 200, np.uint8)))
    certain = dataclasses.replace(
        OUTPUTS, objectness_logits=[np.full_like(x, np.inf) for x in OUTPUTS.objectness_logits]
    )
    without = dataclasses.replace(OUTPUTS, objectness_logits=outputs.objectness_logits)
    _, losses = gradients_and_losses((without, PRIOR), TARGETS)
    np.testing.assert_allclose(losses, plain_loss(certain, PRIOR, TARGETS), rtol=1e-5)


@pytest.mark.parametrize("field", ["box_loss", "positive_term", "negative_term"])
def test_a_term_of_the_wrong_shape_is_refused(field):
    with pytest.raises(ValueError, match=f"loss.{field} must return the shape"):
        autoassign_loss(*random_case(0), LossConfig(**{field: lambda first, _: first[..., :1]}))
