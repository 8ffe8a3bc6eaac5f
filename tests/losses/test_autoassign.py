"""What the loss promises whatever its inputs: transformations, dtypes, padding and parts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from autoassign_jax import InputError, LossConfig, Targets, autoassign_loss, loss_normalizers
from tests.losses.cases import gradients_and_losses, random_case
from tests.losses.plain import plain_loss

SIZE = (70, 90)  # a multiple of no stride
OUTPUTS, PRIOR, TARGETS = random_case(0, size=SIZE)
TARGETS.valid[1] = False


def assert_close(got, want):
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(x, y, rtol=0, atol=1e-5 * np.abs(y).max())


def rows(tree, index):
    return jax.tree.map(lambda x: x[index], tree)


@pytest.fixture(scope="module")
def whole():
    return gradients_and_losses((OUTPUTS, PRIOR), TARGETS)


def test_the_losses_are_the_papers_and_the_total_is_their_sum(whole):
    expected = plain_loss(OUTPUTS, PRIOR, TARGETS)
    np.testing.assert_allclose([*whole[1], whole[1].total], [*expected, expected.sum()], rtol=1e-5)


def test_junk_in_the_padding_and_its_place_change_nothing(whole):
    boxes, labels, valid = (x.copy() for x in TARGETS)
    boxes[~valid], labels[~valid] = [np.nan, -np.inf, np.inf, 1e30], 99
    padding_first = np.arange(len(valid))[:, None], np.argsort(valid, axis=1, kind="stable")
    moved = rows(Targets(boxes, labels, valid), padding_first)
    assert (moved.valid != valid).any()
    jax.tree.map(np.testing.assert_array_equal, gradients_and_losses((OUTPUTS, PRIOR), moved), whole)


@pytest.mark.slow
def test_more_padding_and_another_chunk_size_change_nothing(whole):
    padded = Targets(*(np.concatenate([x, np.zeros_like(x)[:, :5]], axis=1) for x in TARGETS))
    assert_close(gradients_and_losses((OUTPUTS, PRIOR), padded, LossConfig(boxes_per_chunk=1)), whole)


@pytest.mark.slow
def test_under_vmap_the_parts_of_a_batch_add_up_to_the_whole(whole):
    outputs, targets = rows((OUTPUTS, TARGETS), np.array([[0, 1], [2, 3]]))
    own = jax.vmap(lambda targets: loss_normalizers(PRIOR, targets, SIZE, grid=outputs.grid))(targets)
    normalizers = jax.tree.map(np.sum, own)
    assert (normalizers.boxes, normalizers.images) == (TARGETS.valid.sum(), 4)

    def part(outputs, targets):
        return gradients_and_losses((outputs, PRIOR), targets, LossConfig(), normalizers)

    (by_outputs, by_prior), losses = jax.device_get(jax.vmap(part)(outputs, targets))
    by_prior, losses = jax.tree.map(lambda x: x.sum(axis=0), (by_prior, losses))
    assert_close(((jax.tree.map(np.concatenate, by_outputs), by_prior), losses), whole)


def test_bfloat16_inputs_are_worked_on_in_float32():
    rounded = jax.tree.map(lambda x: x.astype(jnp.bfloat16), (OUTPUTS, PRIOR))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        losses = autoassign_loss(*rounded, TARGETS)
    assert {x.dtype.name for x in losses} == {"float32"}
    np.testing.assert_allclose(losses, plain_loss(*rounded, TARGETS), rtol=1e-5)


def test_targets_without_a_slot_leave_only_the_negative_term():
    nothing = rows(TARGETS, np.s_[:, :0])
    losses = autoassign_loss(OUTPUTS, PRIOR, nothing)
    assert losses.pos == losses.center == 0
    np.testing.assert_allclose(losses, plain_loss(OUTPUTS, PRIOR, nothing), rtol=1e-5)


@pytest.mark.parametrize(
    ("prior", "targets", "message"),
    [
        (rows(PRIOR, np.s_[:2]), TARGETS, r"3 classes.* must be \(3, 2\), not \(2, 2\)"),
        (PRIOR._replace(sigma=PRIOR.sigma[:, :1]), TARGETS, r"not \(3, 2\) and \(3, 1\)"),
        (PRIOR, rows(TARGETS, 0), r"For 4 images.* not \(6, 4\), \(6,\), \(6,\)"),
        (PRIOR, rows(TARGETS, np.s_[:1]), r"For 4 images.* not \(1, 6, 4\)"),
        (PRIOR, TARGETS._replace(labels=TARGETS.labels[:, :5]), r"not \(4, 6, 4\), \(4, 5\), \(4, 6\)"),
    ],
)
def test_shapes_that_do_not_fit_are_named(prior, targets, message):
    with pytest.raises(InputError, match=message):
        autoassign_loss(OUTPUTS, prior, targets)
