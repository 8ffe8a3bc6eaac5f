"""A result in lower precision is returned only if it is close to the plain call's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from autoassign_jax import OutOfMemoryError
from autoassign_jax.guard import chunks
from tests.guard.shortage import (
    expects_fallbacks,
    host,
    in_bfloat16,
    normal,
    on_host,
    only_if,
    unchecked,
    unchunked,
)

pytestmark = expects_fallbacks
# Their pairwise matrices take 4 MiB, so that the witness must round them too.
X, Y = normal(1024, 16), normal(1024, 16, seed=1)
MASKS = (normal(1024, 2048) > 0).astype("float32")
WEIGHTS = [normal(16, 512) / 4, normal(512, 512) / 22, normal(512, 4) / 22]


@pytest.fixture(params=["in loops", "with noise"])
def witness(request, monkeypatch):
    """The test also runs as if no operation had a rule, so that the witness must round its large arrays."""
    if request.param == "with noise":
        monkeypatch.setattr(chunks, "cuts_of", lambda operation: None)


def error_of(got, want):
    """The measure of `tolerance`, for the worst output."""
    errors = []
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        one, other = np.asarray(one, float), np.asarray(other, float)
        errors.append(np.linalg.norm(one - other) / np.linalg.norm(other - other.mean() * (other.size > 1)))
    return np.max(errors)


def limited(fn):
    return only_if(lambda given: in_bfloat16(given) or on_host(given), fn)


def mlp(weights, x):
    return jnp.tanh(jnp.tanh(x @ weights[0]) @ weights[1]) @ weights[2]


def squares(a, b):
    return (a * a).sum(1)[:, None] + (b * b).sum(1)[None] - 2 * a @ b.T


HARMLESS = {
    "a Gram matrix": (lambda x: x @ x.T, [X]),
    "attention": (lambda q, k, v: jax.nn.softmax(q @ k.T / 4) @ v, [X, Y, X[::-1]]),
    "an MLP": (mlp, [WEIGHTS, X]),
    "its gradient": (jax.value_and_grad(lambda w, x: ((mlp(w, x) - x[:, :4]) ** 2).mean()), [WEIGHTS, X]),
    "a residual block": (lambda w, x: x + jnp.tanh(x @ w) @ w.T, [WEIGHTS[0] / 2, X]),
}
HARMED = {
    "neighbours": (lambda a, b: squares(a, b).argmin(1), [X, Y]),
    "distances far from the origin": (lambda a, b: squares(a, b).min(1), [X + 30, Y + 30]),
    "one bad row among good ones": (
        lambda a, b: squares(a, b).min(1),
        [X.at[777].add(300), Y.at[5].add(300)],
    ),
    "counts of pixels": (lambda m: (m @ m.T).max(1), [MASKS]),
    "counts of pixels, made inside": (
        lambda x: (lambda m: m @ m.T)((x > 0).astype(x.dtype)).min(1),
        [MASKS - 0.3],
    ),
    "a count as a float": (lambda a, b: (squares(a, b) < 30).sum(1, dtype=a.dtype), [X, Y]),
    "a sum that stops growing": (
        lambda x: jax.ops.segment_sum(x.ravel(), jnp.arange(x.size) % 4, 4),
        [abs(X)],
    ),
    "positions that become floats": (lambda x: x * jnp.sin(jnp.arange(len(x), dtype=x.dtype))[:, None], [X]),
    "a signal on a large offset": (lambda a, b: jax.nn.softmax(a @ b.T / 8 + 1000) @ b, [X, Y]),
    "a difference of large means": (lambda a, b: (a @ b.T + 300).mean(1) - (a @ a.T + 300).mean(1), [X, Y]),
    "a tiny error, squared": (lambda a, b: ((a @ b.T - (1.001 * a) @ b.T) ** 2).mean(), [X, Y]),
    "noise in the input's dtype": (lambda x: x * jax.random.normal(jax.random.key(0), x.shape, x.dtype), [X]),
    "a new NaN": (lambda x: jnp.log(x - 1), [1.001 + abs(X) / 1000]),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_call_gets_bfloat16(name, witness):
    fn, args = jax.jit(HARMLESS[name][0]), HARMLESS[name][1]
    guarded = unchunked(limited(fn), host=host())
    assert 0 < error_of(guarded(*args), fn(*args)) < 0.02
    assert (guarded.last_report().rung, guarded.last_report().caveat) == ("bfloat16", "")


@pytest.mark.parametrize("name", HARMED)
def test_a_call_that_bfloat16_harms_goes_on_to_the_cpu(name, witness):
    fn, args = jax.jit(HARMED[name][0]), HARMED[name][1]
    guarded = unchunked(limited(fn), host=host())
    np.testing.assert_array_equal(guarded(*args), fn(*args))
    assert guarded.last_report().rung == "cpu"


@pytest.mark.parametrize("name", HARMED)
def test_without_a_tolerance_the_harm_is_done_and_the_report_has_a_caveat(name):
    fn, args = jax.jit(HARMED[name][0]), HARMED[name][1]
    guarded = unchecked(limited(fn), host=host())
    assert not error_of(guarded(*args), fn(*args)) <= (0 if "count" in name else 0.02)
    assert guarded.last_report().caveat == "unchecked: computed in bfloat16"


@pytest.mark.parametrize(("tolerance", "rung"), [(0.001, "cpu"), (0.01, "bfloat16")])
def test_the_tolerance_is_the_users(tolerance, rung, witness):
    guarded = unchunked(limited(lambda x: x @ x.T), host=host(), tolerance=tolerance)
    assert error_of(guarded(X), X @ X.T) <= tolerance
    assert guarded.last_report().rung == rung


def test_a_remembered_fallback_is_checked_on_each_calls_own_data(witness):
    fn = jax.jit(lambda a, b: squares(a, b))
    guarded = unchunked(limited(fn), host=host(), remember=True)
    for offset, rung in [(0, "bfloat16"), (30, "cpu")]:
        assert error_of(guarded(X + offset, Y + offset), fn(X + offset, Y + offset)) < 0.02
        assert guarded.last_report().rung == rung


@pytest.mark.parametrize(
    ("fn", "offset", "rung"),
    [
        (lambda t: jnp.sin(t[:, None] - t[None]).mean(1), 0, "float32"),
        (lambda t: jnp.sin(t[:, None] - t[None]).mean(1), 1.7e9, "cpu"),
        (lambda t: jnp.exp(-200 - (t[:, None] - t[None]) ** 2).sum(1), 0, "cpu"),
        (lambda t: 1 / jnp.exp(200 + t[:, None] * t[None]).sum(1), 0, "cpu"),
    ],
    ids=["harmless", "timestamps", "underflow", "overflow"],
)
def test_float32_needs_evidence_too(fn, offset, rung, witness):
    with jax.enable_x64():
        t = jnp.linspace(0, 3, 1024) + offset
        guarded = unchunked(only_if(lambda given: given[0].dtype != "f8" or on_host(given), fn), host=host())
        assert error_of(guarded(t), fn(t)) < 1e-5
        assert guarded.last_report().rung == rung


def test_a_function_that_cannot_be_traced_has_no_evidence():
    with pytest.raises(OutOfMemoryError, match="bfloat16: its result could not be checked"):
        unchunked(only_if(in_bfloat16, lambda x: x * float(x[0, 0])), cpu=False)(X)
