"""Means and sums over pieces: gradient accumulation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import example, given, settings
from hypothesis import strategies as st

from autoassign_jax.guard import OutOfMemoryError, oom_guard
from tests.guard.shortage import at_most, expects_fallbacks, only_if, rows, split_only

pytestmark = expects_fallbacks
PARAMS = {"w": jnp.asarray(rows(3)), "b": jnp.ones((1, 3))}


def gradient_of(reduce):
    def loss(x, params):
        errors = jnp.sum(jnp.tanh(x @ params["w"] + params["b"]) ** 2, axis=1)
        return reduce(errors), {"errors": errors, "count": jnp.sum(x[:, 0] > 0)}

    return jax.jit(jax.value_and_grad(loss, argnums=1, has_aux=True))


GRADIENTS = {"mean": gradient_of(jnp.mean), "sum": gradient_of(jnp.sum)}


def assert_close(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(one, other, rtol=0, atol=2e-6 * np.abs(other).max(), strict=True)


@pytest.mark.slow
@settings(max_examples=12)
@given(length=st.integers(2, 70), limit=st.integers(1, 40), how=st.sampled_from(["mean", "sum"]))
@example(length=17, limit=16, how="mean")
@example(length=7, limit=1, how="mean")
def test_an_accumulated_gradient_equals_the_plain_one(length, limit, how):
    fn, x = GRADIENTS[how], rows(length)
    out_axes = ((how, {"errors": 0, "count": "sum"}), how)
    guarded = oom_guard(only_if(at_most(min(limit, length - 1)), fn), split=(0,), out_axes=out_axes)
    assert_close(guarded(x, PARAMS), fn(x, PARAMS))
    assert guarded.last_report().rung == "split"


def test_the_gradient_of_an_nnx_module_is_accumulated():
    model = nnx.MultiHeadAttention(1, 3, decode=False, rngs=nnx.Rngs(0))  # its key bias has no gradient
    fn = nnx.jit(nnx.value_and_grad(lambda x, model: jnp.mean(model(x) ** 2), argnums=1))
    x = rows(24).reshape(6, 4, 3)
    got = oom_guard(only_if(at_most(4), fn), split=0, out_axes="mean", **split_only)(x, model)
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(fn(x, model)), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-6, strict=True)


def test_a_gradient_in_mixed_precision_is_not_mistaken_for_rows_that_interact():
    fn = jax.jit(jax.grad(lambda x, w: jnp.mean(x.astype("bfloat16") @ w.astype("bfloat16"), dtype="f4"), 1))
    guarded = oom_guard(only_if(at_most(4), fn), split=(0,), out_axes="mean", **split_only)
    np.testing.assert_allclose(guarded(rows(6), PARAMS["w"]), fn(rows(6), PARAMS["w"]), atol=2e-3)


def test_sums_keep_their_types_and_a_long_one_in_bfloat16_keeps_growing():
    def totals(x):
        return jnp.sum(x), np.asarray(x, "float64").sum(keepdims=True), len(x), float(len(x)), "label"

    x = np.ones(600, jnp.bfloat16)
    got = oom_guard(only_if(at_most(2), totals), split=0, out_axes="sum", **split_only)(x)
    for one, other in zip(got, totals(x), strict=True):
        np.testing.assert_array_equal(one, other, strict=True)
        assert type(one) is type(other)


def test_only_the_running_total_is_held_while_a_piece_runs():
    held = []

    def total(x):
        held.append(sum(array.shape == (13, 11) for array in jax.live_arrays()))
        return jnp.full((13, 11), x.sum())

    oom_guard(only_if(at_most(2), total), split=0, out_axes="sum", **split_only)(np.arange(16.0))
    assert max(held) == 1


@pytest.mark.parametrize("limit", [4, 32])
def test_a_mean_whose_terms_cancel_is_not_mistaken_for_rows_that_interact(limit):
    x = np.linspace(-0.37, 0.37, 101, dtype="float32")
    guarded = oom_guard(only_if(at_most(limit), jnp.mean), split=0, out_axes="mean", **split_only)
    assert abs(guarded(x)) < 1e-7


def step_with(optimiser):
    def step(x, params, opt_state):
        updates, opt_state = optimiser.update(GRADIENTS["mean"](x, params)[1], opt_state)
        return optax.apply_updates(params, updates), opt_state

    return step


def test_a_step_that_is_linear_in_the_gradient_is_averaged_and_may_donate_its_state():
    sgd, x = optax.sgd(0.01, momentum=0.9), rows(6)
    step = jax.jit(step_with(sgd), donate_argnums=(1, 2))
    guarded = oom_guard(only_if(at_most(4), step), split=(0,), out_axes="mean", **split_only)
    got = guarded(x, jax.tree.map(jnp.copy, PARAMS), sgd.init(PARAMS))
    assert_close(got, step_with(sgd)(x, PARAMS, sgd.init(PARAMS)))


def test_a_step_that_is_not_linear_in_the_gradient_is_refused_however_small_its_update():
    signs = optax.chain(optax.scale_by_sign(), optax.scale(-5e-5))
    step = jax.jit(step_with(signs))
    with pytest.raises(OutOfMemoryError, match="sign takes a sum over them"):
        oom_guard(only_if(at_most(4), step), split=(0,), out_axes="mean", **split_only)(
            rows(6), PARAMS, signs.init(PARAMS)
        )


@pytest.mark.parametrize(
    ("fn", "how", "reason"),
    [
        (np.sum, "mean", "not the mean of its pieces"),
        (np.mean, "sum", "not the sum of its pieces"),
        (np.max, "mean", "reduce_max works across them"),
        (lambda x: np.asarray(x).max(), "mean", "not the mean of its pieces"),
        (lambda x: np.asarray(x).sum(), "mean", "not the mean of its pieces"),
        (lambda x: np.sqrt(np.mean((x + 9) ** 2)), "mean", "not the mean of its pieces"),
        (lambda x: (x * (x > 0)).sum() / max(1, (x > 0).sum()), "mean", "equal weights"),
        (lambda x: np.sum(x > 0), "mean", "differs from piece to piece"),
        (lambda x: ((9 * x[:, 0]).astype(int).sum() // len(x)) * 1.0, "mean", "takes a sum over them"),
        (jnp.sin, "mean", "join to shape"),
    ],
    ids=[
        "sum",
        "mean",
        "max",
        "NumPy's max",
        "NumPy's sum",
        "root",
        "masked mean",
        "integers",
        "a rounded mean",
        "rows",
    ],
)
def test_what_is_not_that_mean_or_sum_is_refused(fn, how, reason):
    with pytest.raises(OutOfMemoryError, match=reason):
        oom_guard(only_if(at_most(4), fn), split=0, out_axes=how, **split_only)(rows(9))
