"""The loss against mmdetection's values and gradients."""

from pathlib import Path

import jax
import numpy as np
import pytest

from autoassign_jax import LossConfig
from tests.losses.cases import gradients_and_losses, recorded, recorded_targets
from tests.losses.plain import plain_loss

GOLDEN = Path(__file__).parents[1] / "golden"
SUBSET = sorted(GOLDEN.glob("loss_*.npz"))


def check(path, gradients_and_losses=gradients_and_losses):
    case = np.load(path)
    config = LossConfig(force_topk=bool(case["force_topk"]))
    grads, losses = gradients_and_losses(recorded(case), recorded_targets(case), config)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((losses, grads))), path.name
    if case["values_trusted"]:
        expected = [case[f"loss_{name}"] for name in losses._fields]
        np.testing.assert_allclose(losses, expected, rtol=1e-5, atol=1e-8, err_msg=path.name)
    if case["grads_trusted"]:
        for got, want in zip(jax.tree.leaves(grads), jax.tree.leaves(recorded(case, "grad_")), strict=True):
            np.testing.assert_allclose(
                got, want, rtol=0, atol=1e-4 * abs(want).max() + 1e-9, err_msg=path.name
            )


@pytest.mark.parametrize("path", SUBSET, ids=lambda path: path.stem)
def test_values_and_gradients_match_mmdetection(path):
    check(path)


@pytest.mark.slow
def test_every_recorded_case_matches_mmdetection(shared):
    paths = sorted(shared("golden").glob("loss_*.npz"))
    assert paths
    for path in paths:
        check(path)


@pytest.mark.parametrize("name", ["typical", "learned_prior", "same_class_overlap"])
def test_the_plain_loss_that_other_tests_trust_matches_mmdetection(name):
    case = np.load(GOLDEN / f"loss_{name}.npz")
    expected = [case[f"loss_{term}"] for term in ("pos", "neg", "center")]
    np.testing.assert_allclose(plain_loss(*recorded(case), recorded_targets(case)), expected, rtol=1e-5)
