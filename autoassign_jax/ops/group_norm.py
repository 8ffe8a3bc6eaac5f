"""Group normalisation, with a gradient that reads the feature map only twice."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Map = Float[Array, "batch h w channels"]
PerChannel = Float[Array, " channels"]
PerImage = Float[Array, "batch channels"]
Saved = tuple[Map, PerChannel, PerImage, PerImage]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def group_norm(x: Map, scale: PerChannel, bias: PerChannel, groups: int, epsilon: float) -> Map:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, over each image's groups of channels."""
    return _forward(x, scale, bias, groups, epsilon)[0]


@functools.partial(jax.jit, static_argnums=(3, 4))
def _forward(x: Map, scale: PerChannel, bias: PerChannel, groups: int, epsilon: float) -> tuple[Map, Saved]:
    wide = x.astype(scale.dtype)
    mean = _group_mean(_pixel_sum(wide), x, groups)
    variance = _group_mean(_pixel_sum(wide * wide), x, groups) - mean * mean
    inverse_std = jax.lax.rsqrt(jnp.maximum(variance, 0) + epsilon)
    factor = inverse_std * scale[None]
    y = wide * _spread(factor) + _spread(bias[None] - mean * factor)
    return y.astype(x.dtype), (x, scale, mean, inverse_std)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(groups: int, _: float, saved: Saved, grad: Map) -> tuple[Map, PerChannel, PerChannel]:
    x, scale, mean, inverse_std = saved
    wide, grad = x.astype(scale.dtype), grad.astype(scale.dtype)
    bias_grad = _pixel_sum(grad)
    scale_grad = (_pixel_sum(grad * wide) - mean * bias_grad) * inverse_std
    slope = -_group_mean(scale_grad * scale[None], x, groups) * inverse_std**2
    offset = -_group_mean(bias_grad * scale[None], x, groups) * inverse_std - slope * mean
    x_grad = grad * _spread(inverse_std * scale[None]) + wide * _spread(slope) + _spread(offset)
    return x_grad.astype(x.dtype), scale_grad.sum(0), bias_grad.sum(0)


group_norm.defvjp(_forward, _backward)


def _pixel_sum(x: Map) -> PerImage:
    return x.reshape(len(x), -1, x.shape[-1]).sum(1)


def _group_mean(sums: PerImage, x: Map, groups: int) -> PerImage:
    """From each channel's sum over the pixels of `x`, the mean of its group."""
    means = sums.reshape(len(sums), groups, -1).mean(-1) / (x.shape[1] * x.shape[2])
    return jnp.repeat(means, sums.shape[1] // groups, axis=1)


def _spread(values: PerImage) -> Float[Array, "batch 1 1 channels"]:
    return values[:, None, None]
