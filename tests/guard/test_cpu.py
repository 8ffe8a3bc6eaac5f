import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from autoassign_jax import OutOfMemoryError
from tests.guard.shortage import (
    at_most,
    exhaust,
    expects_fallbacks,
    host,
    in_bfloat16,
    never,
    on_host,
    only_if,
    unchunked,
)

pytestmark = expects_fallbacks


def two_devices(axis_type=AxisType.Auto):
    return jax.make_mesh((2,), ("data",), axis_types=(axis_type,), devices=jax.devices("cpu"))


def assert_same(result, plain):
    for got, want in zip(result, plain, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
        assert got.sharding.is_equivalent_to(want.sharding, want.ndim)
        assert got.committed == want.committed


@pytest.mark.parametrize("committed", [False, True])
def test_the_cpu_fallback_gives_full_precision_on_the_original_device(committed):
    def fn(x):
        return x * 3 + jnp.arange(4), x.sum()

    x = jax.device_put(np.float32([1.001, 2, 3, 4]), jax.devices()[0] if committed else None)
    guarded = unchunked(only_if(on_host, fn), host=host())
    assert_same(guarded(x), fn(x))
    assert guarded.last_report().rung == "cpu"


@pytest.mark.parametrize("fits", [on_host, in_bfloat16, at_most(2)], ids=["cpu", "bfloat16", "split"])
@pytest.mark.parametrize("active", [False, True])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_outputs_get_the_sharding_of_the_plain_call(fits, active, axis_type):
    @jax.jit
    def fn(x, w):
        y = x * 2
        if active and axis_type == AxisType.Auto:
            y = jax.lax.with_sharding_constraint(y, P(None, "data"))
        return y, x.T, x.sum(1), w + 1

    mesh = two_devices(axis_type)
    x = jax.device_put(np.arange(12, dtype="float32").reshape(6, 2), NamedSharding(mesh, P("data")))
    w = jnp.ones(3)
    guarded = unchunked(only_if(fits, fn), host=host(), split=(0,), out_axes=(0, 1, 0, None))
    with jax.set_mesh(mesh) if active else contextlib.nullcontext():
        assert_same(guarded(x, w), fn(x, w))


@pytest.mark.parametrize("active", [False, True])
def test_an_untraceable_functions_outputs_follow_its_inputs(active):
    def fn(x):
        return x * float(x.max()), x.sum()

    x = jax.device_put(np.ones(4, "float32"), NamedSharding(two_devices(), P("data")))
    with jax.set_mesh(two_devices()) if active else contextlib.nullcontext():
        assert_same(unchunked(only_if(on_host, fn), host=host())(x), fn(x))


def test_if_the_plain_call_cannot_even_be_compiled_outputs_follow_the_inputs(monkeypatch):
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda self: exhaust())
    x = jax.device_put(np.ones(4, "float32"), NamedSharding(two_devices(), P("data")))
    assert_same(unchunked(only_if(on_host, lambda x: [x * 2]), host=host())(x), [x * 2])


def test_a_function_without_array_arguments_runs_on_the_host():
    weights = jnp.ones(2)
    assert_same(unchunked(only_if(on_host, lambda: [weights * 2]), host=host())(), [weights * 2])


def test_restoration_can_be_switched_off():
    guarded = unchunked(only_if(on_host, jnp.sum), host=host(), restore_device=False)
    assert guarded(jnp.ones(2)).devices() == {host()}


def test_work_that_is_tied_to_its_device_is_explained():
    weights = jax.device_put(jnp.ones(2), jax.devices()[0])
    for fn in (lambda x: x + weights, jax.jit(jnp.sin, out_shardings=NamedSharding(two_devices(), P()))):
        with pytest.raises(OutOfMemoryError, match="cpu: it is tied to its device"):
            unchunked(only_if(on_host, fn), host=host())(jnp.ones(2))


def test_shard_map_is_not_run_on_fewer_devices():
    fn = jax.shard_map(lambda x: x - x.mean(), in_specs=P("data"), out_specs=P("data"))
    with jax.set_mesh(two_devices()), pytest.raises(OutOfMemoryError, match="shard_map"):
        unchunked(only_if(on_host, fn), host=host())(jax.device_put(np.arange(4), P("data")))


def test_a_missing_cpu_backend_is_explained(monkeypatch):
    local_devices = jax.local_devices
    monkeypatch.setattr(jax, "local_devices", lambda backend: local_devices(backend="absent"))
    with pytest.raises(OutOfMemoryError, match="JAX_PLATFORMS"):
        unchunked(only_if(never, jnp.sum))(jnp.ones(2))


def test_an_operation_without_a_cpu_kernel_is_listed_and_a_real_fault_is_raised():
    primitive = jax.extend.core.Primitive("gpu_only")
    primitive.def_abstract_eval(lambda x: x)
    with pytest.raises(OutOfMemoryError, match=r"cpu: NotImplementedError.*gpu_only"):
        unchunked(only_if(on_host, jax.jit(primitive.bind)), host=host())(jnp.ones(2))
    with pytest.raises(ValueError, match="axis 3"):
        unchunked(only_if(on_host, lambda x: x.sum(3)), host=host())(jnp.ones(2))
