"""DW's loss against its authors' values and gradients, and what splitting a batch does to it."""

import dataclasses
import functools
from pathlib import Path

import jax
import numpy as np
import pytest

from autoassign_jax import Grid, dw_loss, loss_normalizers
from tests.losses.cases import FIELDS, recorded, recorded_targets

GOLDEN = Path(__file__).parents[1] / "golden"
PAPER_GRID = Grid(offset=0.5)


def paper_loss(outputs, targets, **options):
    return dw_loss(dataclasses.replace(outputs, grid=PAPER_GRID), targets, **options)


@jax.jit
def gradients_and_losses(outputs, targets):
    def total(outputs):
        losses = paper_loss(outputs, targets)
        return losses.total, losses

    return jax.grad(total, has_aux=True)(outputs)


def check(path):
    inputs, want = np.load(path.parents[1] / f"loss_{path.name}"), np.load(path)
    grads, losses = gradients_and_losses(recorded(inputs)[0], recorded_targets(inputs))
    expected = [want[f"loss_{name}"] for name in ("pos", "loc", "neg")]
    np.testing.assert_allclose(losses, expected, rtol=1e-5, atol=1e-8, err_msg=path.name)
    for name in FIELDS:
        for level, got in enumerate(getattr(grads, name)):
            wanted = want[f"grad_{name}_{level}"]
            limit = 1e-4 * abs(wanted).max() + 1e-9
            np.testing.assert_allclose(got, wanted, rtol=0, atol=limit, err_msg=f"{path.name} {name} {level}")


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("dw/*.npz")), ids=lambda path: path.stem)
def test_values_and_gradients_match_the_reference(path):
    check(path)


@pytest.mark.slow
def test_every_recorded_case_matches_the_reference(shared):
    paths = sorted(shared("golden/dw").glob("*.npz"))
    assert paths
    for path in paths:
        check(path)


def test_saturated_logits_give_finite_losses_and_gradients():
    case = np.load(GOLDEN / "loss_logits_pm100.npz")
    results = gradients_and_losses(recorded(case)[0], recorded_targets(case))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(results))


def test_devices_give_the_whole_loss_and_micro_batches_the_mean_of_their_negative_terms():
    case = np.load(GOLDEN / "loss_typical.npz")
    (outputs, prior), targets = recorded(case), recorded_targets(case)
    whole = gradients_and_losses(outputs, targets)[1]
    parts = jax.tree.map(lambda x: x[:, None], (outputs, targets))
    part_loss = functools.partial(
        paper_loss, normalizers=loss_normalizers(prior, targets, (64, 64), grid=PAPER_GRID)
    )

    on_devices = jax.vmap(functools.partial(part_loss, axis_name="devices"), axis_name="devices")(*parts)
    np.testing.assert_allclose(np.sum(on_devices, axis=1), whole, rtol=1e-5)

    pos, loc, neg = np.sum(jax.vmap(part_loss)(*parts), axis=1)
    np.testing.assert_allclose(
        [pos, loc, neg], [*whole[:2], jax.vmap(paper_loss)(*parts).neg.mean()], rtol=1e-5
    )
    assert abs(neg / whole.neg - 1) > 1e-3
