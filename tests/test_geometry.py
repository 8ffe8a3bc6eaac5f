import jax
import numpy as np
import pytest
from pycocotools import mask

from autoassign_jax.geometry import giou_loss, iou

UNIT = (0, 0, 1, 1)


def test_iou_is_that_of_pycocotools_for_every_pair():
    xywh = np.random.default_rng(0).uniform(1, 50, (40, 4)).astype(np.float32)
    corners = np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]).T
    expected = mask.iou(xywh, xywh, [False] * len(xywh))
    assert 0.2 < (expected == 0).mean() < 0.8
    np.testing.assert_allclose(jax.jit(iou)(corners[:, :, None], corners[:, None, :]), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("other", "expected_iou", "expected_giou"),
    [
        pytest.param(UNIT, 1, 1, id="equal"),
        pytest.param((0, 0, 2, 2), 1 / 4, 1 / 4, id="nested"),
        pytest.param((0.5, 0.5, 1.5, 1.5), 1 / 7, 1 / 7 - 2 / 9, id="overlapping"),
        pytest.param((1, 0, 2, 1), 0, 0, id="touching"),
        pytest.param((2, 2, 3, 3), 0, -7 / 9, id="apart on both axes"),
        pytest.param((0.5, 0.5, 0.5, 0.5), 0, 0, id="a point"),
    ],
)
def test_iou_and_giou_have_their_closed_forms_either_way_round(other, expected_iou, expected_giou):
    for a, b in np.float32([(UNIT, other), (other, UNIT)]):
        assert iou(a, b) == pytest.approx(expected_iou, abs=1e-6)
        assert giou_loss(a, b) == pytest.approx(1 - expected_giou, abs=1e-6)


@pytest.fixture(scope="module")
def loss_and_gradient():
    return jax.jit(jax.value_and_grad(giou_loss))


def test_giou_pulls_a_box_towards_one_that_it_does_not_touch(loss_and_gradient):
    # The loss is 2 - union / hull, with a union of 2 and a hull of 4.
    loss, gradient = loss_and_gradient(np.float32([3, 0, 4, 1]), np.float32(UNIT))
    np.testing.assert_allclose([loss, gradient[0], gradient[2]], [1.5, 1 / 4, -1 / 4 + 2 / 16])


def test_two_boxes_of_no_size_give_finite_values_and_gradients(loss_and_gradient):
    point = np.float32([3, 3, 3, 3])
    assert iou(point, point) == 0
    assert np.isfinite(np.hstack(loss_and_gradient(point, point))).all()
