"""The layers that the network is made of. Parameters are float32; activations keep their dtype."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from autoassign_jax.config.model import Convolution
from autoassign_jax.models.initializers import constant
from autoassign_jax.ops.barriers import cpu_barrier
from autoassign_jax.ops.conv import conv2d
from autoassign_jax.ops.group_norm import group_norm

Map = Float[Array, "batch _h _w _channels"]


class Frozen(nnx.Variable):
    """A weight that is saved and loaded, but never trained."""


class NormParam(nnx.Param):
    """The scale or bias of a norm layer: trained, but without weight decay."""


class Conv(nnx.Module):
    """A square convolution, padded by size // 2 on every side, as PyTorch's are."""

    def __init__(
        self,
        kernel: Float[Array, "size size inputs outputs"],
        *,
        stride: int = 1,
        bias: float | None = 0.0,
        method: Convolution,
        frozen: bool = False,
    ) -> None:
        self.kernel = Frozen(kernel) if frozen else nnx.Param(kernel)
        self.bias = None if bias is None else nnx.Param(constant(kernel.shape[-1:], bias))
        self.stride, self.method = stride, method

    def __call__(self, x: Map) -> Map:
        return self.on_levels([x])[0]

    def on_levels(self, maps: Sequence[Map]) -> list[Map]:
        """Convolve several maps, which is faster than one by one."""
        outputs = conv2d(maps, self.kernel[...], stride=self.stride, method=self.method)
        return outputs if self.bias is None else [add_bias(x, self.bias[...]) for x in outputs]


class FrozenBatchNorm(nnx.Module):
    """Batch norm with fixed statistics, scale and bias."""

    def __init__(self, channels: int, *, epsilon: float) -> None:
        self.scale, self.var = (Frozen(constant((channels,), 1)) for _ in range(2))
        self.bias, self.mean = (Frozen(constant((channels,), 0)) for _ in range(2))
        self.epsilon = epsilon

    def __call__(self, x: Map) -> Map:
        factor = self.scale[...] * jax.lax.rsqrt(self.var[...] + self.epsilon)
        shift = self.bias[...] - self.mean[...] * factor
        return (x * factor[None, None, None] + shift[None, None, None]).astype(x.dtype)


class GroupNorm(nnx.Module):
    """Group norm (Wu and He, 2018), with as many of `groups` as divide the channels."""

    def __init__(self, channels: int, *, groups: int, epsilon: float) -> None:
        self.scale = NormParam(constant((channels,), 1))
        self.bias = NormParam(constant((channels,), 0))
        self.groups, self.epsilon = math.gcd(groups, channels), epsilon

    def __call__(self, x: Map) -> Map:
        with jax.named_scope("norm"):
            return group_norm(x, self.scale[...], self.bias[...], self.groups, self.epsilon)


def add_bias(x: Map, bias: Float[Array, " channels"]) -> Map:
    return x + bias.astype(x.dtype)[None, None, None]


@jax.custom_jvp
def relu(x: Map) -> Map:
    """ReLU whose gradient reads its output, which the next layer keeps anyway, and not its input."""
    return jnp.maximum(x, 0)


@relu.defjvp
def _relu_jvp(primals: tuple[Map], tangents: tuple[Map]) -> tuple[Map, Map]:
    output = cpu_barrier(relu(*primals))  # or XLA keeps the input too, to compute the output again
    return output, jnp.where(output > 0, *tangents, 0)
