"""Pieces of a batch, their means and sums, and the size of piece that is remembered."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from autoassign_jax import GuardReport, OutOfMemoryError, oom_guard
from tests.guard.shortage import (
    assert_close,
    at_most,
    exhaust,
    expects_fallbacks,
    only_if,
    rows,
    rungs_tried,
    split_only,
)

pytestmark = expects_fallbacks


@pytest.mark.parametrize("split", [(None, 0, 0), [None, 0, -2], {"images": 0, 2: 0}])
def test_uneven_pieces_of_numpy_arguments_join_to_the_plain_result(split):
    @jax.jit
    def predict(params, images, sizes):
        return {"scores": images * params["w"], "area": sizes.prod(1)}

    def fn(params, images, sizes):
        return only_if(at_most(2), lambda images: predict(params, images, sizes))(images)

    params, images, sizes = (
        {"w": jnp.full(3, 0.3)},
        np.arange(21, dtype="uint8").reshape(7, 3),
        np.eye(7, 2) + 2,
    )
    guarded = oom_guard(fn, split=split)
    result = guarded(params, images, sizes=sizes)
    jax.tree.map(np.testing.assert_array_equal, result, predict(params, images, sizes))
    assert (guarded.last_report().rung, rungs_tried(guarded.last_report())) == (
        "split",
        ["plain", "retry", "split"],
    )


@pytest.mark.parametrize(
    "kind", [dict, collections.OrderedDict, lambda **x: collections.defaultdict(list, x)]
)
def test_axes_can_differ_within_an_argument_and_within_the_result(kind):
    def fn(batch, scale):
        return batch["rows"][:, None] * batch["pair"][1], batch["pair"][0] * scale, scale + 1, "label"

    batch = kind(rows=jnp.arange(5.0), pair=(np.arange(10.0).reshape(2, 5), jnp.ones(3)))
    limited = only_if(lambda given: all(5 not in x.shape for x in given), fn)
    guarded = oom_guard(
        limited, split=({"pair": (1, None), "rows": 0}, 0), out_axes=(0, -1, None, 0), **split_only
    )
    for got, want in zip(guarded(batch, np.array(2.0)), fn(batch, np.array(2.0)), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
        assert type(got) is type(want)


def test_arrays_of_text_are_split_and_joined_with_the_rest():
    def label(x, names):
        return x * 2, np.char.upper(names), np.full(len(x), "same")

    guarded = oom_guard(only_if(at_most(2), label), split=0, **split_only)
    result = guarded(jnp.arange(3), np.array(["a", "b", "c"]))
    assert [part.tolist() for part in result] == [[0, 2, 4], ["A", "B", "C"], ["same"] * 3]


def test_keys_and_rows_without_entries_pass_the_check():
    keys = jax.random.split(jax.random.key(0), 3)
    guarded = oom_guard(only_if(at_most(2), lambda *args: args), split=0, **split_only)
    same_keys, empty = guarded(keys, jnp.zeros((3, 0)))
    assert (same_keys == keys).all() and empty.shape == (3, 0)


def test_a_batch_of_random_keys_is_split():
    keys, draw = jax.random.split(jax.random.key(0), 4), jax.vmap(jax.random.normal)
    np.testing.assert_array_equal(oom_guard(only_if(at_most(1), draw), split=0)(keys), draw(keys))


@pytest.mark.parametrize(
    ("fn", "options", "reason"),
    [
        (jnp.sum, {}, "does not have the batch on axis 0"),
        (list, {}, "structure of its result"),
        (len, {}, "does not have the batch on axis 0"),
        (lambda x: x.sum(0), {}, r"join to shape \(4,\), not to \(2,\)"),
        (lambda x: x @ x.T, {}, r"join to shape \(4, 2\), not to \(4, 4\)"),
        (jnp.sum, {"out_axes": None}, "differs from piece to piece"),
        (lambda x: x[x > 2], {"out_axes": None}, "differs from piece to piece"),
        (jnp.sin, {"out_axes": (0, 0)}, "do not match"),
        (jnp.sin, {"split": 2}, "has no axis 2"),
        (jnp.sin, {"split": (None,)}, "axes of one length"),
        (lambda x: x.reshape(4, 2), {}, "cannot reshape"),
    ],
)
def test_a_split_that_would_be_wrong_is_refused_once_with_the_reason(fn, options, reason):
    with pytest.raises(OutOfMemoryError, match=reason) as caught:
        oom_guard(only_if(at_most(2), fn), **{"split": 0, **options}, **split_only)(
            jnp.arange(8.0).reshape(4, 2)
        )
    assert rungs_tried(caught.value) == ["plain", "split"]


def test_splitting_ends_when_it_is_the_joined_result_that_does_not_fit(monkeypatch):
    monkeypatch.setattr(jnp, "concatenate", lambda *args: exhaust())
    with pytest.raises(OutOfMemoryError, match="no room to join") as caught:
        oom_guard(only_if(at_most(4), jnp.sin), split=0, **split_only)(jnp.ones(8))
    assert rungs_tried(caught.value) == ["plain", "split"]


PARAMS = {"w": jnp.asarray(rows(3)), "b": jnp.ones((1, 3))}


def gradient_of(reduce):
    def loss(x, params):
        errors = jnp.sum(jnp.tanh(x @ params["w"] + params["b"]) ** 2, axis=1)
        return reduce(errors), {"errors": errors, "count": jnp.sum(x[:, 0] > 0)}

    return jax.jit(jax.value_and_grad(loss, argnums=1, has_aux=True))


GRADIENTS = {"mean": gradient_of(jnp.mean), "sum": gradient_of(jnp.sum)}


@pytest.mark.slow
@settings(max_examples=12)
@given(length=st.integers(2, 70), limit=st.integers(1, 40), how=st.sampled_from(["mean", "sum"]))
@example(length=17, limit=16, how="mean")
@example(length=7, limit=1, how="mean")
def test_an_accumulated_gradient_equals_the_plain_one(length, limit, how):
    fn, x = GRADIENTS[how], rows(length)
    out_axes = ((how, {"errors": 0, "count": "sum"}), how)
    guarded = oom_guard(only_if(at_most(min(limit, length - 1)), fn), split=(0,), out_axes=out_axes)
    assert_close(guarded(x, PARAMS), fn(x, PARAMS), 2e-6)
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
    assert_close(got, step_with(sgd)(x, PARAMS, sgd.init(PARAMS)), 2e-6)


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


LENGTHS = [100, 37, 250, 64, 21, 129]


@pytest.mark.parametrize("pairwise", [False, True])
def test_other_lengths_cause_no_failed_attempt_and_few_sizes_of_piece(pairwise):
    sizes = []

    def products(a, b):
        sizes.extend([] if isinstance(a, jax.core.Tracer) else [len(a)])
        return (a[:, None] * b).sum(-1)

    guarded = oom_guard(only_if(at_most(20), products), split=(0, None), remember=True)
    guarded(rows(90), rows(90 if pairwise else 64))
    for length in LENGTHS:
        a, b = rows(length), rows(length if pairwise else 64)
        want = products(a, b)
        sizes.clear()
        np.testing.assert_array_equal(guarded(a, b), want)
        assert guarded.last_report() == GuardReport("split")
        assert sum(sizes) == length  # each row runs once
        assert set(sizes) <= {16, 8, 4, 2, 1}


def test_a_short_batch_and_rows_of_another_shape_are_not_split():
    guarded = oom_guard(only_if(lambda given: given[0].size <= 12, np.sin), split=0, remember=True)
    guarded(rows(9))
    for x in (rows(4), rows(9)[:, :1]):
        guarded(x)
        assert guarded.last_report() == GuardReport("plain")


def test_the_piece_size_shrinks_with_the_memory():
    limits = [8]
    guarded = oom_guard(only_if(lambda given: len(given[0]) <= limits[-1], np.sin), split=0, remember=True)
    guarded(rows(16))
    limits.append(4)
    for failed in (["split"], []):
        guarded(rows(20))
        assert (guarded.last_report().rung, rungs_tried(guarded.last_report())) == ("split", failed)


@pytest.mark.parametrize("read", [np.asarray, jnp.asarray], ids=["untraceable", "traceable"])
def test_a_remembered_split_is_checked_for_each_batch(read):
    def fn(x, shift):
        return read(x) - shift * read(x).mean(0) if shift else read(x) * 2

    guarded = oom_guard(only_if(at_most(6), fn), split=0, remember=True, **split_only)
    guarded(rows(8), 0.0)
    np.testing.assert_array_equal(guarded(rows(6), 1.0), fn(rows(6), 1.0))
    assert (guarded.last_report().rung, rungs_tried(guarded.last_report())) == ("plain", ["split"])
    with pytest.raises(OutOfMemoryError, match="rows interact"):
        guarded(rows(8), 1.0)


def test_a_sharded_call_is_compiled_for_its_shardings_only_once(monkeypatch):
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    x = jax.device_put(rows(8), NamedSharding(mesh, P("data")))
    guarded = oom_guard(only_if(at_most(4), jax.jit(lambda x: x * 2)), split=0, remember=True)
    guarded(x)
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda self: pytest.fail("compiled again"))
    assert guarded(x).sharding.is_equivalent_to(x.sharding, 2)
