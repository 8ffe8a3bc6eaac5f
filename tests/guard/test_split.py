import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from autoassign_jax.guard import OutOfMemoryError, oom_guard
from tests.guard.shortage import at_most, exhaust, expects_fallbacks, only_if, rungs_tried, split_only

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
