import jax
import numpy as np
import pytest

from autoassign_jax.ops.layers import group_norm


def plain(x, scale, bias, groups, epsilon):
    grouped = x.reshape(len(x), -1, groups, x.shape[-1] // groups)
    normal = jax.nn.standardize(grouped, axis=(1, 3), epsilon=epsilon, algorithm="stable")
    return normal.reshape(x.shape) * scale + bias


@pytest.mark.parametrize(("shape", "groups"), [((2, 5, 7, 12), 3), ((1, 1, 2, 8), 1), ((3, 9, 4, 5), 5)])
def test_group_norms_values_and_gradients_match_the_definition(shape, groups):
    rng = np.random.default_rng(0)
    x, grad = rng.normal(2, 3, (2, *shape)).astype(np.float32)
    scale, bias = rng.standard_normal((2, shape[-1]), np.float32)

    @jax.jit(static_argnums=0)
    def results(norm):
        y, backward = jax.vjp(lambda *inputs: norm(*inputs, groups, 1e-5), x, scale, bias)
        return y, *backward(grad)

    for got, want in zip(results(group_norm), results(plain), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * abs(want).max())
