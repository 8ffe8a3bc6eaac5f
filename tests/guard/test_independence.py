"""A split is given up when rows interact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from autoassign_jax import OutOfMemoryError, OutOfMemoryWarning, oom_guard
from tests.guard.shortage import at_most, expects_fallbacks, host, on_host, only_if, rows, split_only

pytestmark = expects_fallbacks


def attention(x):
    weights = np.exp(x @ x.T / 4)
    return weights / weights.sum(1, keepdims=True) @ x


INTERACTING = {
    "attention": attention,
    "faint attention": lambda x: x + attention(x) / 1000,
    "centring": lambda x: x - x.mean(0),
    "cumsum": lambda x: x.cumsum(0),
    "cumsum from the end": lambda x: x[::-1].cumsum(0)[::-1],
    "sort": lambda x: np.sort(x, 0),
    "descending sort": lambda x: -np.sort(-x, 0),
    "argsort": lambda x: np.argsort(x, 0),
    "position": lambda x: x + np.arange(len(x))[:, None],
    "length": lambda x: x / len(x),
}
RISING = np.arange(120, dtype="float32").reshape(40, 3) / 40
BATCHES = {
    "random": rows(40),
    "sorted": RISING,
    "sorted backwards": RISING[::-1],
    "sorted within pieces": np.roll(RISING, 8, axis=0),
    "padding first": np.concatenate([np.zeros((36, 3), "float32"), rows(4)]),
    "one-hot": np.eye(3, dtype="float32")[np.repeat([0, 2, 1], [20, 10, 10])],
    "one row that is not zero": np.where(np.arange(40)[:, None] == 21, np.float32([1, 2, 3]), 0),
}


@pytest.mark.parametrize("name", INTERACTING)
def test_rows_that_interact_in_numpy_are_found_whatever_the_data_and_the_piece_size(name):
    for limit in (2, 5, 32):
        for x in BATCHES.values():
            with pytest.raises(OutOfMemoryError, match="split: the rows interact"):
                fn = only_if(at_most(limit), lambda x: INTERACTING[name](np.asarray(x)))
                oom_guard(fn, split=0, **split_only)(x)


@pytest.mark.parametrize(("reduce", "out_axes"), [(np.asarray, 0), (lambda y: np.mean(y**2), "mean")])
def test_attention_is_found_even_if_most_rows_attend_only_to_themselves(reduce, out_axes):
    def sharp(x):
        logits = x @ x.T
        weights = np.exp(logits - logits.max(1, keepdims=True))
        return reduce(weights / weights.sum(1, keepdims=True) @ x)

    x = np.random.default_rng(0).normal(size=(40, 64)).astype("float32")
    x[7] = x[30] / 2
    with pytest.raises(OutOfMemoryError, match="rows interact"):
        oom_guard(only_if(at_most(2), sharp), split=0, out_axes=out_axes, **split_only)(x)


def test_a_sort_is_found_even_if_the_largest_and_the_smallest_row_tie():
    x = np.float32([[0, 9], [2, 1], [0, -9], [1, -2]])
    with pytest.raises(OutOfMemoryError, match="rows interact"):
        by_key = only_if(at_most(2), lambda x: x[np.argsort(x[:, 0], kind="stable")])
        oom_guard(by_key, split=0, **split_only)(x)


def test_the_guard_says_so_and_goes_on_to_the_next_fallback():
    fn = jax.jit(lambda x: jax.nn.softmax(x.T @ x) @ x.T)
    limited = only_if(lambda given: given[0].shape[1] <= 4 or on_host(given), fn)
    guarded = oom_guard(limited, split=1, out_axes=0, host=host(), chunks=False, bfloat16=False)
    with pytest.warns(OutOfMemoryWarning) as seen:
        np.testing.assert_array_equal(guarded(jnp.asarray(rows(8).T)), fn(rows(8).T))
    assert "the rows interact" in str(seen[-1].message)


def test_rows_that_interact_inside_a_loss_are_found():
    fn = jax.grad(lambda x, w: jnp.mean(((x - x.mean(0)) @ w) ** 2), argnums=1)
    with pytest.raises(OutOfMemoryError, match="rows interact"):
        oom_guard(only_if(at_most(4), jax.jit(fn)), split=(0,), out_axes="mean", **split_only)(
            rows(8), rows(3)
        )


def test_rows_that_interact_across_devices_are_found_with_one_row_on_each():
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    x = jax.device_put(rows(8), NamedSharding(mesh, P("data")))
    with pytest.raises(OutOfMemoryError, match="rows interact"):
        oom_guard(only_if(at_most(2), jax.jit(lambda x: x - x.mean(0))), split=0, **split_only)(x)


@pytest.mark.parametrize("limit", [2, 32])
def test_rounding_and_values_that_are_not_finite_do_not_fail_the_check(limit):
    @jax.jit
    def distances(a, b):
        squares = (a**2).sum(1)[:, None] + (b**2).sum(1)[None] - 2 * a @ b.T
        return jnp.sqrt(jnp.maximum(squares, 0)), squares.argmin(1), jnp.log(a), a.astype("bfloat16") @ b.T

    x = np.random.default_rng(0).normal(size=(34, 200)).astype("float32")
    guarded = oom_guard(only_if(at_most(limit), distances), split=(0, None), **split_only)
    assert guarded(x, x)[1].tolist() == list(range(34))
    assert guarded.last_report().caveat == ""


def nearest_other(a, b):
    return (((a[:, None] - b[None]) ** 2).sum(-1) + 1e9 * jnp.eye(len(a), len(b))).argmin(1)


def duplicates(x, _):
    return (x[:, None] == x[None]).all(-1).sum(1)


TRACED = {
    "leave-one-out neighbours": nearest_other,
    "a diagonal that is set": lambda a, b: (a @ b.T).at[jnp.arange(len(a)), jnp.arange(len(a))].set(0).max(1),
    "a table of positions": lambda a, b: a + b[jnp.arange(len(a))],
    "duplicates that are far apart": duplicates,
    "a faint share of the mean": lambda x, _: x + 1e-9 * x.mean(0),
    "the number of rows": lambda x, _: x / len(x),
    "one key for all rows": lambda x, _: x + jax.random.normal(jax.random.key(0), x.shape),
    "a scan over the rows": lambda x, _: jax.lax.scan(lambda c, row: (jnp.maximum(c, row),) * 2, x[0], x)[1],
    "a loop that mixes the rows": lambda x, _: jax.lax.fori_loop(0, 2, lambda _, x: x - x.mean(0), x),
    "a branch for long batches": lambda x, _: x - x.mean(0) if len(x) > 32 else x,
    "a factor for long batches": lambda x, _: x * (3.0 if len(x) > 32 else 1.0),
}


@pytest.mark.parametrize("limit", [1, 16])
@pytest.mark.parametrize("name", TRACED)
def test_the_trace_shows_what_no_sample_of_the_rows_would(name, limit):
    x = jnp.asarray(rows(64)).at[60].set(rows(64)[0])
    with pytest.raises(
        OutOfMemoryError, match=r"split: .*(rows interact|join to shape|depends on the length)"
    ):
        oom_guard(only_if(at_most(limit), jax.jit(TRACED[name])), split=(0, None), **split_only)(x, x)


def test_chunks_take_over_from_a_split_that_would_be_wrong():
    guarded, x = oom_guard(only_if(at_most(16), nearest_other), split=(0, None)), jnp.asarray(rows(64))
    np.testing.assert_array_equal(guarded(x, x), nearest_other(x, x))
    assert guarded.last_report().rung == "chunks"


def recurrent(x):
    return jax.lax.scan(lambda h, column: (jnp.tanh(h + column),) * 2, x[:, 0], x.T)[0]


INDEPENDENT = {
    "a softmax": jax.nn.softmax,
    "a recurrent network": recurrent,
    "a map over the rows": lambda x: jax.lax.map(jnp.sort, x),
    "a loop for each row": jax.vmap(
        lambda row: jax.lax.while_loop(lambda r: r.sum() < 9, lambda r: r + 1, row)
    ),
}


@pytest.mark.parametrize("limit", [1, 16])
@pytest.mark.parametrize("name", INDEPENDENT)
def test_rows_that_the_trace_shows_to_be_independent_run_once(name, limit):
    counts, fn, x = [], jax.jit(INDEPENDENT[name]), jnp.asarray(rows(21))

    def counted(x):
        counts.extend([] if isinstance(x, jax.core.Tracer) else [len(x)])
        return fn(x)

    got = oom_guard(only_if(at_most(limit), counted), split=0, **split_only)(x)
    np.testing.assert_allclose(got, fn(x), rtol=1e-6)
    assert sum(counts) == len(x)


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, x: recurrent(x * w).mean(),
        lambda w, x: jax.nn.log_softmax(x * w)[jnp.arange(len(x)), x.argmax(1)].mean(),
    ],
    ids=["through a scan", "picked by position"],
)
def test_a_gradient_that_the_trace_leaves_open_is_split_after_a_second_run(loss):
    fn, args = jax.jit(jax.grad(lambda x, w: loss(w, x), 1)), (jnp.asarray(rows(21)), jnp.ones(3))
    got = oom_guard(only_if(at_most(8), fn), split=(0,), out_axes="mean", **split_only)(*args)
    np.testing.assert_allclose(got, fn(*args), rtol=1e-5)


def test_single_rows_of_a_function_that_cannot_be_traced_are_refused():
    with pytest.raises(OutOfMemoryError, match="nor pieces of one row can show"):
        oom_guard(only_if(at_most(1), lambda x: x - np.asarray(x).mean(0)), split=0, **split_only)(rows(5))
