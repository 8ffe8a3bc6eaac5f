import functools

import numpy as np
import pytest

from autoassign_jax import InputError, LossConfig, assign, dw_loss
from tests.losses.cases import random_case
from tests.losses.plain import at_points, plain_loss

OUTPUTS, PRIOR, TARGETS = random_case(2, batch=2)
TARGETS.valid[:] = [[1, 0, 1, 1, 1, 1], [0, 1, 1, 1, 1, 1]]


def joined(levels):
    return np.hstack([np.asarray(x, float).reshape(len(x), -1) for x in levels])


def test_the_loss_can_be_rebuilt_from_the_maps():
    pos, neg, masses = 0, 0, []
    for image in range(2):
        assignment = assign(OUTPUTS, PRIOR, TARGETS, LossConfig(confidence_gain=9), image=image)
        prior, confidence, positive, negative = map(joined, assignment[2:])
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
    for levels in assignment[2:]:
        assert [x.shape for x in levels] == [(5, *x.shape[1:3]) for x in OUTPUTS.cls_logits]
    points, boxes = at_points(OUTPUTS, 1)[0][None], TARGETS.boxes[1, 1:, None]
    inside = ((points > boxes[..., :2]) & (points < boxes[..., 2:])).all(axis=2)
    prior, confidence, positive, negative = map(joined, assignment[2:])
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
