"""The convolution by matrix products, against XLA's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import example, given, settings
from hypothesis import strategies as st

from autoassign_jax.ops.conv import TunedConvolution, conv2d, on_levels


def plain(maps, kernel, stride):
    padding, layout = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
    return [jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, None, layout) for x in maps]


def values_and_gradients(conv, maps, kernel):
    outputs, backward = jax.vjp(conv, maps, kernel)
    rng = np.random.default_rng(1)
    return outputs, backward([rng.standard_normal(x.shape).astype(x.dtype) for x in outputs])


@pytest.mark.slow
@settings(max_examples=20)
@given(
    shapes=st.lists(st.tuples(st.integers(1, 41), st.integers(1, 41)), min_size=1, max_size=2),
    batch=st.integers(1, 3),
    size=st.sampled_from([3, 1, 3, 7]),
    stride=st.sampled_from([1, 2, 1, 3]),
    channels=st.tuples(st.integers(1, 19), st.integers(1, 19)),
)
@example(shapes=[(25, 42), (13, 21), (1, 2)], batch=2, size=3, stride=1, channels=(256, 5))  # Winograd
@example(shapes=[(11, 15), (1, 3)], batch=2, size=3, stride=1, channels=(256, 5))  # its small tiles
@example(shapes=[(3, 203)], batch=1, size=3, stride=1, channels=(1, 7))
def test_values_and_both_gradients_match(shapes, batch, size, stride, channels):
    rng = np.random.default_rng(0)
    maps = [rng.standard_normal((batch, *shape, channels[0]), np.float32) for shape in shapes]
    kernel = rng.standard_normal((size, size, *channels), np.float32)
    got, want = (
        jax.jit(values_and_gradients, static_argnums=0)(conv, maps, kernel)
        for conv in (lambda *x: conv2d(*x, stride=stride, method="matmul"), lambda *x: plain(*x, stride))
    )
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=2e-5 * abs(b).max(), strict=True)


@pytest.mark.parametrize("method", ["auto", "xla", "matmul"])
def test_bfloat16_maps_stay_so_and_the_kernels_gradient_is_float32(method):
    maps, kernel = [jnp.ones((1, 32, 32, 4), "bfloat16")], jnp.ones((3, 3, 4, 4))
    shapes = jax.eval_shape(lambda: values_and_gradients(lambda *x: conv2d(*x, method=method), maps, kernel))
    assert [x.dtype.name for x in jax.tree.leaves(shapes)] == ["bfloat16", "bfloat16", "float32"]


@pytest.mark.parametrize(
    "options",
    [{}, {"strides": 2}, {"kernel_dilation": 2}, {"feature_group_count": 2}, {"padding": "VALID"}],
    ids=str,
)
def test_several_layers_on_several_levels_equal_flaxs_own_also_where_tuning_does_not_apply(options):
    def layers(**tuning):
        given = {"padding": 1, "bias_init": nnx.initializers.normal(1)} | options | tuning
        return [nnx.Conv(4, outputs, (3, 3), rngs=nnx.Rngs(outputs), **given) for outputs in (2, 6)]

    levels = [np.random.default_rng(0).standard_normal((1, side, side, 4), np.float32) for side in (9, 5)]
    got = jax.jit(on_levels)(layers(conv_general_dilated=TunedConvolution("matmul")), levels)
    want = [[layer(x) for x in levels] for layer in layers()]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), got, want)


@pytest.mark.parametrize(("size", "stride", "shape"), [(3, 1, (7, 10)), (5, 2, (7, 10)), (5, 1, (1, 2))])
def test_a_depthwise_convolution_and_its_gradients_match(size, stride, shape):
    rng = np.random.default_rng(0)
    x, kernel = (rng.standard_normal(each, np.float32) for each in ((2, *shape, 6), (size, size, 1, 6)))
    options = {"lhs_dilation": (1, 1), "rhs_dilation": (1, 1), "feature_group_count": 6}
    options["dimension_numbers"], padding = ("NHWC", "HWIO", "NHWC"), [(size // 2,) * 2] * 2
    got, want = (
        values_and_gradients(lambda *x, f=conv: [f(*x, (stride,) * 2, padding, **options)], x, kernel)
        for conv in (TunedConvolution("matmul"), jax.lax.conv_general_dilated)
    )
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5, strict=True)
