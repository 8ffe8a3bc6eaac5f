import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from autoassign_jax import InputError, LossConfig, Targets, assign, assignment_weights, dw_loss
from tests.losses.cases import random_case
from tests.losses.plain import at_points, plain_loss, plain_positive_weights

WEIGHTS = ("center_prior", "confidence", "positive_weights", "negative_weights")
OUTPUTS, PRIOR, TARGETS = random_case(2, batch=2)
TARGETS.valid[:] = [[1, 0, 1, 1, 1, 1], [0, 1, 1, 1, 1, 1]]


def joined(levels):
    return np.hstack([np.asarray(x, float).reshape(len(x), -1) for x in levels])


def test_the_loss_can_be_rebuilt_from_the_maps():
    pos, neg, masses = 0, 0, []
    for image in range(2):
        assignment = assign(OUTPUTS, PRIOR, TARGETS, LossConfig(confidence_gain=9), image=image)
        prior, confidence, positive, negative = (joined(getattr(assignment, name)) for name in WEIGHTS)
        pos += -np.log((positive * confidence).sum(axis=1)).sum()
        _, _, scores, _ = at_points(OUTPUTS, image)
        weights = np.ones_like(scores)
        for label, inside, row in zip(np.asarray(assignment.labels), confidence > 0, negative, strict=True):
            weights[inside, label] = row[inside]
        neg += (-((scores * weights) ** 2) * np.log(1 - scores * weights)).sum()
        masses.append(prior.sum())
    rebuilt = 0.25 * pos / 10, 0.75 * neg / sum(masses), 0.75 * np.mean(np.divide(5, masses))
    np.testing.assert_allclose(rebuilt, plain_loss(OUTPUTS, PRIOR, TARGETS, gain=9), rtol=1e-5)


def test_the_maps_are_laid_out_as_the_levels_and_neutral_outside_the_box():
    assignment = assign(OUTPUTS, PRIOR, TARGETS, LossConfig(confidence_gain=9), image=1)
    np.testing.assert_array_equal(assignment.boxes, TARGETS.boxes[1, 1:])
    np.testing.assert_array_equal(assignment.labels, TARGETS.labels[1, 1:])
    for levels in (getattr(assignment, name) for name in WEIGHTS):
        assert [x.shape for x in levels] == [(5, *x.shape[1:3]) for x in OUTPUTS.cls_logits]
    points, boxes = at_points(OUTPUTS, 1)[0][None], TARGETS.boxes[1, 1:, None]
    inside = ((points > boxes[..., :2]) & (points < boxes[..., 2:])).all(axis=2)
    prior, confidence, positive, negative = (joined(getattr(assignment, name)) for name in WEIGHTS)
    for values in (prior, confidence, positive):
        np.testing.assert_array_equal(values > 0, inside)
    assert (negative[~inside] == 1).all()
    np.testing.assert_allclose(positive.sum(axis=1), 1, rtol=1e-5)


def test_force_topk_gives_a_box_without_a_point_its_nearest_even_without_a_prior():
    between_points = TARGETS._replace(boxes=np.broadcast_to(np.float32([25, 41, 27, 43]), (2, 6, 4)))
    flat = PRIOR._replace(mean=0 * PRIOR.mean, sigma=np.inf * PRIOR.sigma)
    assignment = assign(OUTPUTS, flat, between_points, LossConfig(force_topk=True, topk=2))
    # From (26, 42), in strides: P7's (0, 0) is 0.39 away, P3's (24, 40) is 0.35, and P5's (32, 32) is 0.36.
    chosen = [np.argwhere(np.asarray(level)[0]).tolist() for level in assignment.center_prior]
    assert chosen == [[[5, 3]], [], [[1, 1]], [], []]


def test_an_image_without_boxes_has_empty_maps():
    assignment = assign(OUTPUTS, PRIOR, TARGETS._replace(valid=np.zeros_like(TARGETS.valid)))
    assert (assignment.boxes.shape, assignment.positive_weights[0].shape) == ((0, 4), (0, 8, 12))


@pytest.mark.parametrize("image", [-1, 2])
def test_an_image_beyond_the_batch_is_refused(image):
    with pytest.raises(InputError, match=f"A batch of 2 has no image {image}"):
        assign(OUTPUTS, PRIOR, TARGETS, image=image)


def test_dws_positive_term_can_be_rebuilt_from_its_maps():
    method, pos = functools.partial(dw_loss, sigma=2.0), 0
    for image in range(2):
        assignment = assign(OUTPUTS, PRIOR, TARGETS, LossConfig(method=method), image=image)
        scores = at_points(OUTPUTS, image)[2][:, np.asarray(assignment.labels)].T
        pos += -(joined(assignment.positive_weights) * np.log(scores)).sum()
    assert 0.25 * pos / 10 == pytest.approx(float(method(OUTPUTS, TARGETS).pos), rel=1e-5)
    with pytest.raises(InputError, match=r"not those of this loss\.method"):
        assign(OUTPUTS, PRIOR, TARGETS, LossConfig(method=max))


@jax.jit
def entropy_and_gradients(outputs, prior, targets):
    """The penalty of docs/extending.md."""

    def entropy(outputs, prior):
        weights = assignment_weights(outputs, prior, targets).positive_weights
        return -(weights * jnp.log(weights + 1e-12)).sum()

    return jax.value_and_grad(entropy, (0, 1))(outputs, prior)


def test_the_entropy_of_the_weights_has_the_plain_value_and_gradient():
    def plain(outputs, prior):
        return sum(-(w * np.log(w)).sum() for w in plain_positive_weights(outputs, prior, TARGETS))

    inputs = {"outputs": OUTPUTS, "prior": PRIOR}
    value, grads = jax.device_get(entropy_and_gradients(OUTPUTS, PRIOR, TARGETS))
    assert value == pytest.approx(plain(**inputs), rel=1e-5)
    for (name, given), grad in zip(inputs.items(), grads, strict=True):
        ahead, behind = (
            jax.tree.map(lambda x, g, step=step: x + step * np.sign(g, dtype=float), given, grad)
            for step in (1e-5, -1e-5)
        )
        slope = (plain(**inputs | {name: ahead}) - plain(**inputs | {name: behind})) / 2e-5
        assert sum(abs(x).sum() for x in jax.tree.leaves(grad)) == pytest.approx(slope, rel=1e-4), name


def test_a_box_whose_points_are_all_alike_has_the_entropy_of_their_number():
    unsure = dataclasses.replace(OUTPUTS, cls_logits=tuple(np.full_like(x, -99) for x in OUTPUTS.cls_logits))
    flat = PRIOR._replace(sigma=np.inf * PRIOR.sigma)
    one_box = TARGETS._replace(
        boxes=TARGETS.boxes * 0 + np.float32([9, 9, 33, 33]), valid=TARGETS.valid & False
    )
    one_box.valid[1, 3] = True
    value, _ = entropy_and_gradients(unsure, flat, one_box)
    assert value == pytest.approx(np.log(9 + 4 + 1), rel=1e-5)  # at the strides 8, 16 and 32


def test_junk_in_an_empty_slot_reaches_neither_the_weights_nor_their_gradient():
    boxes, labels, valid = (x.copy() for x in TARGETS)
    boxes[~valid], labels[~valid] = [np.nan, -np.inf, np.inf, 1e30], 99
    got, want = (entropy_and_gradients(OUTPUTS, PRIOR, x) for x in (Targets(boxes, labels, valid), TARGETS))
    jax.tree.map(np.testing.assert_array_equal, got, want)
    weights = assignment_weights(OUTPUTS, PRIOR, TARGETS, LossConfig(force_topk=True))
    assert [np.unique(np.asarray(x)[~valid]).tolist() for x in weights] == [[0], [0], [0], [1]]


@pytest.mark.parametrize(("method", "names"), [(None, WEIGHTS[3:]), (dw_loss, WEIGHTS)])
def test_weights_that_the_loss_detaches_pass_no_gradient(method, names):
    def total(*inputs):
        weights = assignment_weights(*inputs, TARGETS, LossConfig(method=method))
        return sum(getattr(weights, name).sum() for name in names)

    grads = jax.jit(jax.grad(total, (0, 1)))(OUTPUTS, PRIOR)
    assert not any(x.any() for x in jax.device_get(jax.tree.leaves(grads)))
