"""Real allocation failures on demand. The first device plays the accelerator, the second the host."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from autoassign_jax import oom_guard

expects_fallbacks = pytest.mark.filterwarnings("ignore::autoassign_jax.OutOfMemoryWarning")
split_only = {"retry": False, "chunks": False, "bfloat16": False, "cpu": False}

# An imitated shortage never stops a trace, so the tests of the later fallbacks do without chunks.
unchunked = functools.partial(oom_guard, chunks=False)
unchecked = functools.partial(oom_guard, chunks=False, tolerance=None)


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), "float32")


def assert_close(got, want, tolerance=1e-5):
    """The same structure and types, and each array within `tolerance` of its largest entry."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        if jnp.issubdtype(other.dtype, jax.dtypes.prng_key):
            one, other = jax.random.key_data(one), jax.random.key_data(other)
        one, other = np.asarray(one), np.asarray(other)
        if not jnp.issubdtype(other.dtype, jnp.inexact):
            np.testing.assert_array_equal(one, other, strict=True)
            continue
        scale = np.abs(other[np.isfinite(other)]).max(initial=0)
        np.testing.assert_allclose(one, other, rtol=0, atol=tolerance * float(scale), strict=True)


def rows(count):
    return np.random.default_rng(count).normal(size=(count, 3)).astype("float32")


def host():
    return jax.devices("cpu")[1]


def exhaust():
    """Ask XLA for 1 PiB."""
    jnp.zeros(2**48).block_until_ready()


@jax.jit
def poisoned(x):
    """`x` plus something that needs 1 PiB. Called eagerly, it fails only when it is waited for."""
    return x + jnp.sort(x.ravel()[0] + jnp.arange(2**48, dtype=x.dtype))[0]


def arrays(tree):
    return [leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "shape")]


def only_if(fits, fn):
    """`fn`, but out of memory unless `fits(the arrays it was given)`. Tracing always fits."""

    def limited(*args, **kwargs):
        given = arrays((args, kwargs))
        if not any(isinstance(x, jax.core.Tracer) for x in given) and not fits(given):
            exhaust()
        return fn(*args, **kwargs)

    return limited


def in_bfloat16(given):
    return any(x.dtype == jnp.bfloat16 for x in given)


def on_host(given):
    on_device = [x for x in given if isinstance(x, jax.Array)]
    return jnp.zeros(()).devices() == {host()} and all(x.devices() == {host()} for x in on_device)


def at_most(rows):
    return lambda given: given[0].shape[0] <= rows


def never(given):
    return False


def rungs_tried(error_or_report):
    return [failure.rung for failure in error_or_report.failures]
