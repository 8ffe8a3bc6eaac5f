"""Activations, pooling, attention and group norm, in forms that take less time or memory than JAX's own."""

import functools
import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from autoassign_jax.ops.compiler import cpu_barrier

Values = Float[Array, "..."]
Map = Float[Array, "batch _h _w _channels"]
Heads = Float[Array, "batch tokens heads width"]
PerChannel = Float[Array, " channels"]
PerImage = Float[Array, "batch channels"]
Saved = tuple[Map, PerChannel, PerImage, PerImage]
"""What group norm keeps for its gradient: the input, the scale, the mean and 1 / deviation."""


@jax.custom_jvp
def relu(x: Values) -> Values:
    """ReLU whose gradient reads its output, which the next layer keeps anyway, and not its input."""
    return jnp.maximum(x, 0)


@relu.defjvp
def _relu_jvp(primals: tuple[Values], tangents: tuple[Values]) -> tuple[Values, Values]:
    output = cpu_barrier(relu(*primals))  # or XLA keeps the input too, to compute the output again
    return output, jnp.where(output > 0, *tangents, 0)


@jax.custom_jvp
def log_sigmoid(x: Values) -> Values:
    """`jax.nn.log_sigmoid`, with one exponential fewer in its gradient."""
    return jnp.minimum(x, 0) - jnp.log1p(jnp.exp(-jnp.abs(x)))


log_sigmoid.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(-x))


def max_pool(x: Map, *, size: int, stride: int) -> Map:
    """The maximum of each size x size window, padded by size // 2 on every side.

    It takes one axis at a time, which XLA:CPU does several times faster than both at once.
    """
    for window, strides in (((1, 1, size, 1), (1, 1, stride, 1)), ((1, size, 1, 1), (1, stride, 1, 1))):
        padding = [(side // 2, side // 2) for side in window]
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, strides, padding)
    return x


def attention(
    query: Heads, key: Heads, value: Heads, valid: Bool[Array, "batch tokens"] | None = None
) -> Heads:
    """softmax(query key^T / sqrt(width)) value. The weights are normalised last, where they are fewest."""
    query, key, value = (x.swapaxes(1, 2) for x in (query / math.sqrt(query.shape[-1]), key, value))
    logits = (query @ key.swapaxes(2, 3)).astype(jnp.float32)
    if valid is not None:
        logits = jnp.where(valid[:, None, None], logits, -jnp.inf)
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True)))
    attended = (weights.astype(value.dtype) @ value) / weights.sum(axis=-1, keepdims=True)
    return attended.astype(value.dtype).swapaxes(1, 2)


class GroupNorm(nnx.GroupNorm):
    """Flax's group norm for NHWC maps, with a gradient that reads the map only twice. It keeps the dtype."""

    def __call__(self, x: Map) -> Map:  # type: ignore[override]
        assert self.scale is not None and self.bias is not None
        with jax.named_scope("norm"):
            return group_norm(x, self.scale[...], self.bias[...], self.num_groups, self.epsilon)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def group_norm(x: Map, scale: PerChannel, bias: PerChannel, groups: int, epsilon: float) -> Map:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, over each image's groups of channels."""
    return _norm_forward(x, scale, bias, groups, epsilon)[0]


@functools.partial(jax.jit, static_argnums=(3, 4))
def _norm_forward(
    x: Map, scale: PerChannel, bias: PerChannel, groups: int, epsilon: float
) -> tuple[Map, Saved]:
    wide = x.astype(scale.dtype)
    mean = _group_mean(_pixel_sum(wide), x, groups)
    variance = _group_mean(_pixel_sum(wide * wide), x, groups) - mean * mean
    inverse_std = jax.lax.rsqrt(jnp.maximum(variance, 0) + epsilon)
    factor = inverse_std * scale[None]
    y = wide * _spread(factor) + _spread(bias[None] - mean * factor)
    return y.astype(x.dtype), (x, scale, mean, inverse_std)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _norm_backward(groups: int, _: float, saved: Saved, grad: Map) -> tuple[Map, PerChannel, PerChannel]:
    x, scale, mean, inverse_std = saved
    wide, grad = x.astype(scale.dtype), grad.astype(scale.dtype)
    bias_grad = _pixel_sum(grad)
    scale_grad = (_pixel_sum(grad * wide) - mean * bias_grad) * inverse_std
    slope = -_group_mean(scale_grad * scale[None], x, groups) * inverse_std**2
    offset = -_group_mean(bias_grad * scale[None], x, groups) * inverse_std - slope * mean
    x_grad = grad * _spread(inverse_std * scale[None]) + wide * _spread(slope) + _spread(offset)
    return x_grad.astype(x.dtype), scale_grad.sum(0), bias_grad.sum(0)


group_norm.defvjp(_norm_forward, _norm_backward)


def _pixel_sum(x: Map) -> PerImage:
    return x.reshape(len(x), -1, x.shape[-1]).sum(1)


def _group_mean(sums: PerImage, x: Map, groups: int) -> PerImage:
    """From each channel's sum over the pixels of `x`, the mean of its group."""
    means = sums.reshape(len(sums), groups, -1).mean(-1) / (x.shape[1] * x.shape[2])
    return jnp.repeat(means, sums.shape[1] // groups, axis=1)


def _spread(values: PerImage) -> Float[Array, "batch 1 1 channels"]:
    return values[:, None, None]
