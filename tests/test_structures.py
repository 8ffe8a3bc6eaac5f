"""The outputs carry their grid: the losses and decoding follow it, and refuse maps that do not fit."""

import dataclasses
import pickle

import jax
import numpy as np
import pytest
from flax import nnx

import autoassign_jax as aa
from tests.losses.cases import FIELDS, random_case
from tests.losses.plain import at_points, plain_loss

SIZES = np.array([[64, 96]] * 4)
CALLS = {
    "loss": aa.autoassign_loss,
    "dw": lambda outputs, prior, targets: aa.dw_loss(outputs, targets),
    "assign": aa.assign,
    "weights": aa.assignment_weights,
    "decode": lambda outputs, prior, targets: aa.decode(outputs, SIZES),
    "boxes": lambda outputs, prior, targets: outputs.boxes,
}


@pytest.mark.parametrize("grid", [aa.Grid((4, 8, 16, 32, 64)), aa.Grid([4, 16], 0.5)])
def test_the_loss_follows_the_grid_through_copies_and_rebuilt_fields(grid):
    outputs, prior, targets = random_case(3, grid=grid)
    expected = plain_loss(outputs, prior, targets, grid=(grid.strides, grid.offset))
    rebuilt = dataclasses.replace(
        outputs, **{name: [x + 0 for x in getattr(outputs, name)] for name in FIELDS}
    )
    copied = pickle.loads(pickle.dumps(jax.tree.map(np.copy, rebuilt)))
    normalizers = aa.loss_normalizers(prior, targets, (64, 96), grid=grid)
    losses = aa.autoassign_loss(copied, prior, targets, normalizers=normalizers)
    np.testing.assert_allclose(losses, expected, rtol=1e-5)


def test_the_points_come_with_their_boxes_and_scores_under_jit_and_vmap():
    outputs, _, _ = random_case(0, grid=aa.Grid((4, 16), 0.5))
    points, strides, scores, boxes = at_points(outputs, 2, (4, 16), 0.5)
    np.testing.assert_array_equal(np.transpose(outputs.points), np.hstack([points, strides]))
    for transform in (jax.jit, lambda function: jax.jit(jax.vmap(function))):
        got_scores, got_boxes = transform(lambda outputs: (outputs.scores, outputs.boxes))(outputs)
        np.testing.assert_allclose(got_scores[2], scores, rtol=1e-5)
        np.testing.assert_allclose(got_boxes[2], boxes, rtol=0, atol=1e-5)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("strides", [(8, 16, 32), (4, 8, 16, 32, 64, 128), (4, 16, 32, 64, 128)])
def test_maps_that_do_not_fit_their_grid_are_refused(call, strides):
    outputs, prior, targets = random_case(0, grid=aa.Grid(strides))
    with pytest.raises(aa.InputError, match=r"do not fit the strides \(8, 16, 32, 64, 128\).*grid="):
        call(dataclasses.replace(outputs, grid=aa.Grid()), prior, targets)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_fields_whose_levels_differ_are_refused(call):
    outputs, prior, targets = random_case(0)
    transposed = tuple(x.swapaxes(1, 2) for x in outputs.box_distances)
    with pytest.raises(aa.InputError, match="levels of other sizes"):
        call(dataclasses.replace(outputs, box_distances=transposed), prior, targets)


def test_outputs_built_by_keywords_get_autoassigns_grid_but_not_in_silence(recwarn):
    outputs, _, _ = jax.tree.map(np.copy, random_case(0))
    assert not recwarn
    with pytest.warns(UserWarning, match="Pass grid=model.grid") as caught:
        rebuilt = aa.HeadOutputs(**{name: getattr(outputs, name) for name in FIELDS})
    assert rebuilt.grid == aa.Grid((8, 16, 32, 64, 128), 0) and caught[0].filename == __file__


def test_the_normalisers_assume_no_grid():
    with pytest.raises(TypeError, match="grid"):
        aa.loss_normalizers(*random_case(0)[1:], (64, 96))


@pytest.mark.parametrize("strides", [(), (2, 4), (16, 8), (8, 8), (8, 12)])
def test_strides_that_make_no_pyramid_are_refused(strides):
    with pytest.raises(aa.InputError, match=r"model\.strides must be whole numbers from 4 up"):
        aa.ModelConfig(strides=strides)
    with pytest.raises(aa.InputError, match=r"Grid\.strides must be whole numbers from 4 up"):
        aa.Grid(strides)


@pytest.mark.parametrize(("strides", "offset"), [((8, 16, 32, 64, 128), 0.5), ((8, 16, 32), 0.0)])
def test_dw_learns_the_boxes_that_decode_gives(strides, offset):
    config = aa.ModelConfig(num_classes=1, strides=strides, point_offset=offset, channels=4, norm_groups=1)
    maps = [np.zeros((1, 128 // stride, 128 // stride, 4), np.float32) for stride in strides]
    outputs = jax.eval_shape(aa.Head(config, rngs=nnx.Rngs(0)), maps)
    outputs = jax.tree.map(lambda x: np.full(x.shape, -20, np.float32), outputs)
    logits, distances, objectness = (getattr(outputs, name) for name in FIELDS)
    logits[0][0, 5, 5], distances[0][0, 5, 5], objectness[0][0, 5, 5] = 20, 3, 20
    outputs = dataclasses.replace(outputs, box_distances=jax.tree.map(np.abs, distances))
    box = np.asarray(aa.decode(outputs, np.array([[128, 128]])).boxes)[:, :1]
    np.testing.assert_array_equal(box[0, 0], 8 * (5 + offset) + np.array([-3, -3, 3, 3]))
    losses = aa.dw_loss(outputs, aa.Targets(box, np.array([[0]]), np.array([[True]])))
    assert losses.loc == 0 and losses.pos > 0
