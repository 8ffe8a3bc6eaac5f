import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.guard.shortage import (
    at_most,
    expects_fallbacks,
    host,
    on_host,
    only_if,
    unchunked,
)

Pair = collections.namedtuple("Pair", "left right")
DTYPES = ["float32", "float16", "bfloat16", "float8_e4m3fn", "int32", "uint8", "bool", "complex64"]


@st.composite
def leaves(draw):
    values = np.arange(3).astype(jnp.dtype(draw(st.sampled_from(DTYPES))))
    makers = [
        lambda: jnp.asarray(values),
        lambda: jax.device_put(values, jax.devices()[0]),
        lambda: values,
        lambda: jnp.full(3, 2.0),
        lambda: jax.random.split(jax.random.key(0), 3),
        lambda: None,
        lambda: "text",
    ]
    return draw(st.sampled_from(makers))()


trees = st.recursive(
    leaves(),
    lambda part: (
        st.lists(part, max_size=3)
        | st.dictionaries(st.sampled_from("cab"), part)
        | st.builds(Pair, part, part)
    ),
    max_leaves=5,
)


def compute(x, tree):
    return x * 2, jax.tree.map(lambda leaf: outputs(x, leaf) if is_array(leaf) else leaf, tree)


def is_array(leaf):
    return not isinstance(leaf, str)


@functools.partial(jax.jit, keep_unused=True)
def outputs(x, a):
    if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
        return jax.vmap(jax.random.fold_in, (0, None))(a, 1)
    return {"same": a * a, "half": a.real.astype("float16"), "mixed": a.real.astype("float32") + x}


@pytest.mark.slow
@expects_fallbacks
@pytest.mark.parametrize("rung", ["retry", "split", "bfloat16", "cpu"])
@settings(max_examples=15)
@given(tree=trees)
def test_structure_dtypes_devices_and_values_equal_the_plain_calls(rung, tree):
    # Every output depends on x, so committing it makes all of them committed, as in one program.
    committed = any(getattr(leaf, "committed", False) for leaf in jax.tree.leaves(tree))
    x = jax.device_put(np.arange(3, dtype="float32"), jax.devices()[0] if committed else None)
    second_time = iter([False, True])
    fits = {
        "retry": lambda _: next(second_time),
        "split": at_most(2),
        "bfloat16": lambda arrays: arrays[0].dtype == jnp.bfloat16,
        "cpu": on_host,
    }[rung]
    guarded = unchunked(only_if(fits, compute), split=0 if rung == "split" else None, host=host())
    result, plain = guarded(x, tree=tree), compute(x, tree)
    assert guarded.last_report().rung == rung
    assert jax.tree.structure(result) == jax.tree.structure(plain)
    for got, want in zip(jax.tree.leaves(result), jax.tree.leaves(plain), strict=True):
        if is_array(want):
            assert (jax.typeof(got), got.devices(), got.committed) == (
                jax.typeof(want),
                want.devices(),
                want.committed,
            )
        assert np.all(got == want)  # small integers are exact in every dtype
