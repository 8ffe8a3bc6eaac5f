"""Any strides: the loss and decoding follow them, and refuse maps that do not fit."""

import pickle

import jax
import numpy as np
import pytest
from flax import nnx

import autoassign_jax as aa
from autoassign_jax.points import Grid
from tests.losses.cases import random_case
from tests.losses.plain import plain_loss

SIZES = np.array([[64, 96]] * 4)
CALLS = {
    "loss": lambda outputs, prior, targets, **grid: aa.autoassign_loss(outputs, prior, targets, **grid),
    "dw": lambda outputs, prior, targets, **grid: aa.dw_loss(outputs, targets, **grid),
    "assign": lambda outputs, prior, targets, **grid: aa.assign(outputs, prior, targets, **grid),
    "decode": lambda outputs, prior, targets, **grid: aa.decode(outputs, SIZES, **grid),
}


@pytest.mark.parametrize("grid", [Grid((4, 8, 16, 32, 64)), Grid((4, 16), 0.5)])
def test_the_loss_follows_the_grid_whether_it_is_stated_or_remembered(grid):
    outputs, prior, targets = random_case(3, strides=grid.strides)
    stated = {"strides": list(grid.strides), "point_offset": grid.offset}
    losses = aa.autoassign_loss(outputs, prior, targets, **stated)
    np.testing.assert_allclose(losses, plain_loss(outputs, prior, targets, grid=grid), rtol=1e-5)

    remembered = pickle.loads(pickle.dumps(jax.tree.map(np.copy, aa.HeadOutputs(*map(grid.levels, outputs)))))
    normalizers = aa.loss_normalizers(prior, targets, (64, 96), **stated)
    np.testing.assert_allclose(
        aa.autoassign_loss(remembered, prior, targets, normalizers=normalizers), losses, 1e-6
    )


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("strides", [(8, 16, 32), (4, 8, 16, 32, 64, 128), (4, 16, 32, 64, 128)])
def test_maps_that_do_not_fit_the_strides_are_refused(call, strides):
    with pytest.raises(aa.InputError, match=r"do not fit the strides \(8, 16, 32, 64, 128\).*strides="):
        call(*random_case(0, strides=strides))


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_strides_that_contradict_the_models_are_refused(call):
    grid = Grid((4, 8, 16, 32, 64))
    outputs, prior, targets = random_case(0, strides=grid.strides)
    with pytest.raises(aa.InputError, match=r"model with the strides \(4, 8"):
        call(aa.HeadOutputs(*map(grid.levels, outputs)), prior, targets, strides=(8, 16, 32, 64, 128))


def test_maps_too_coarse_to_cover_their_images_are_refused():
    with pytest.raises(aa.InputError, match="do not cover images of 64 x 96"):
        aa.decode(random_case(0, strides=(16, 32, 64, 128, 256))[0], SIZES)


@pytest.mark.parametrize("strides", [(), (2, 4), (16, 8), (8, 8), (8, 12)])
def test_strides_that_make_no_pyramid_are_refused(strides):
    with pytest.raises(aa.InputError, match=r"model\.strides must be whole numbers from 4 up"):
        aa.ModelConfig(strides=strides)


@pytest.mark.parametrize("strides", [(8, 16, 32, 64, 128), (8, 16, 32)])
@pytest.mark.parametrize("offset", [0.0, 0.5])
def test_dw_learns_the_boxes_that_decode_gives(strides, offset):
    config = aa.ModelConfig(num_classes=1, strides=strides, point_offset=offset, channels=4, norm_groups=1)
    maps = [np.zeros((1, 128 // stride, 128 // stride, 4), np.float32) for stride in strides]
    outputs = jax.eval_shape(aa.Head(config, rngs=nnx.Rngs(0)), maps)
    logits, distances, objectness = jax.tree.map(lambda x: np.full(x.shape, -20, np.float32), outputs)
    logits[0][0, 5, 5], distances[0][0, 5, 5], objectness[0][0, 5, 5] = 20, 3, 20
    outputs = aa.HeadOutputs(logits, jax.tree.map(np.abs, distances), objectness)
    box = np.asarray(aa.decode(outputs, np.array([[128, 128]])).boxes)[:, :1]
    np.testing.assert_array_equal(box[0, 0], 8 * (5 + offset) + np.array([-3, -3, 3, 3]))
    losses = aa.dw_loss(outputs, aa.Targets(box, np.array([[0]]), np.array([[True]])))
    assert losses.loc == 0 and losses.pos > 0
