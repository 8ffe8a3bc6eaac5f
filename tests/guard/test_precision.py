"""What the fallbacks of lower precision cast and restore. test_evidence.py has their check."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from autoassign_jax import OutOfMemoryError
from tests.guard.shortage import (
    exhaust,
    expects_fallbacks,
    host,
    in_bfloat16,
    never,
    on_host,
    only_if,
    rungs_tried,
    unchecked,
)

pytestmark = expects_fallbacks


def given_in_bfloat16(*args, guard=unchecked, **kwargs):
    seen = []
    guard(only_if(in_bfloat16, lambda *args, **kwargs: seen.append((args, kwargs))))(*args, **kwargs)
    return seen[-1]


def test_only_floating_arrays_are_cast():
    cast = [jnp.ones(2), np.ones(2), jnp.ones(2, "float16"), jnp.full(2, 1.0)]
    kept = [jnp.ones(2, dtype) for dtype in ("int32", "bool", "complex64", "float8_e4m3fn")]
    kept += [jax.random.key(0), 0.1, jnp.asarray(0.1), np.float32(0.1), np.array(["text"]), print]
    (new_cast,), named = given_in_bfloat16({"deep": [cast]}, kept=kept)
    assert [x.dtype for x in new_cast["deep"][0]] == [jnp.bfloat16] * 4
    assert named["kept"] is kept


def test_chosen_arguments_keep_their_precision_however_they_are_passed():
    def fn(x, boxes, *, masks):
        return only_if(in_bfloat16, lambda *given: [str(a.dtype) for a in given])(x, boxes, masks)

    x = jnp.ones(2)
    for keep in ("boxes", 1):
        guarded = unchecked(fn, keep_precision=keep)
        assert guarded(x, x, masks=x) == guarded(x, boxes=x, masks=x) == ["bfloat16", "float32", "bfloat16"]
    partial = unchecked(functools.partial(fn, x, masks=x), keep_precision=["masks"])
    assert partial(x) == ["bfloat16", "bfloat16", "float32"]


@pytest.mark.parametrize("dtype", ["int32", "bfloat16", "float16"])
def test_the_fallback_is_skipped_when_nothing_would_shrink(dtype):
    with pytest.raises(OutOfMemoryError) as caught:
        unchecked(only_if(never, jnp.sum))(jnp.ones(2, dtype))
    assert rungs_tried(caught.value) == ["plain", "retry", "cpu"]


def test_each_output_gets_the_dtype_of_the_plain_call():
    def fn(half, x):
        return half * 2, x * 2, x.astype("bfloat16"), x > 0, x.argmax(), x

    x = jnp.full(2, 1.001, "float32")
    result = unchecked(only_if(in_bfloat16, fn))(jnp.ones(2, "float16"), x)
    assert [str(y.dtype) for y in result] == ["float16", "float32", "bfloat16", "bool", "int32", "float32"]
    assert result[-1] is x


def test_float64_is_restored():
    with jax.enable_x64():
        guarded = unchecked(only_if(in_bfloat16, lambda a, b: (a + 1, b + 1)))
        assert [y.dtype for y in guarded(jnp.ones(2, "float64"), jnp.ones(2, "float32"))] == ["f8", "f4"]


def in_float32(given):
    return given[0].dtype != "float64"


@pytest.mark.parametrize("traceable", [True, False])
def test_float64_tries_float32_before_bfloat16(traceable):
    def fn(x, y):
        return jnp.cos(x) * (1 if traceable else float(y[0])) + y

    with jax.enable_x64():
        x, y = jnp.linspace(0, 300, 7), jnp.ones(7, "float32")
        guarded = unchecked(only_if(in_float32, fn))
        np.testing.assert_allclose(guarded(x, y), fn(x, y), atol=1e-6, strict=True)
        assert (guarded.last_report().rung, rungs_tried(guarded.last_report())) == (
            "float32",
            ["plain", "retry"],
        )


@pytest.mark.parametrize(
    ("options", "rungs"),
    [({}, ["float32", "bfloat16"]), ({"bfloat16": False}, []), ({"keep_precision": 0}, [])],
)
def test_what_rules_out_bfloat16_rules_out_float32(options, rungs):
    with jax.enable_x64(), pytest.raises(OutOfMemoryError) as caught:
        unchecked(only_if(never, jnp.sum), **options)(jnp.ones(2, "float64"))
    assert rungs_tried(caught.value) == ["plain", "retry", *rungs, "cpu"]


def test_float32_is_skipped_when_jax_computes_in_it_anyway():
    with pytest.raises(OutOfMemoryError) as caught:
        unchecked(only_if(never, jnp.sum))(np.ones(2, "float64"))
    assert rungs_tried(caught.value) == ["plain", "retry", "bfloat16", "cpu"]


def test_an_untraceable_function_gets_the_widest_input_dtype():
    def fn(x):
        return (x + 1, np.asarray(x), x.argmax(), np.asarray(x)[0], float(x[0])) if x[0] > 0 else None

    result = unchecked(only_if(in_bfloat16, fn))(jnp.ones(2))
    assert [y.dtype for y in result[:4]] == ["float32", "float32", "int32", "float32"]
    assert isinstance(result[1], np.ndarray)


def test_restoration_can_be_switched_off():
    assert unchecked(only_if(in_bfloat16, jnp.sum), restore_dtype=False)(jnp.ones(2)).dtype == jnp.bfloat16


@pytest.mark.parametrize("fn", [jnp.linalg.cholesky, lambda x: jax.lax.add(x, jnp.eye(2)), jnp.fft.rfft])
def test_a_function_that_refuses_bfloat16_goes_on_to_the_cpu(fn):
    guarded = unchecked(only_if(lambda given: in_bfloat16(given) or on_host(given), fn), host=host())
    np.testing.assert_array_equal(guarded(jnp.eye(2) * 1.001), fn(jnp.eye(2) * 1.001))
    assert rungs_tried(guarded.last_report()) == ["plain", "retry", "bfloat16"]


def test_a_cast_or_a_restoration_that_runs_out_of_memory_goes_on_to_the_cpu():
    class Huge(np.ndarray):
        def astype(self, dtype):
            exhaust()

    def fn(x):
        return np.asarray(x).view(Huge)

    for x in (np.ones(2).view(Huge), np.ones(2)):
        guarded = unchecked(only_if(lambda given: in_bfloat16(given) or on_host(given), fn), host=host())
        assert guarded(x).dtype == np.float64
        assert str(2**50) in guarded.last_report().failures[-1].error
        assert guarded.last_report().rung == "cpu"
