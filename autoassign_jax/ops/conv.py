"""Convolution, by the fastest method for the platform.

XLA's CPU convolution is quick forwards, but its gradients are several times slower than matrix products
that compute the same. On a CPU, 3x3 layers therefore run as Winograd transforms, and the gradients of the
others as products with their patches. Its depthwise convolution is slow both ways, and becomes a sum of
shifted maps. GPUs and TPUs get XLA's own convolution throughout.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from autoassign_jax.config.model import Convolution
from autoassign_jax.ops import winograd
from autoassign_jax.ops.compiler import barrier
from autoassign_jax.ops.layers import Map
from autoassign_jax.ops.winograd import Maps, windows

Kernel = Float[Array, "size size inputs outputs"]


@dataclasses.dataclass(frozen=True)
class TunedConvolution:
    """The `conv_general_dilated` of an `nnx.Conv`. What `conv2d` does not cover goes to XLA's own."""

    method: Convolution

    def __call__(self, x: Map, kernel: Array, strides: Sequence[int], padding: Any, **options: Any) -> Map:
        def native(x: Map, kernel: Array) -> Map:
            return jax.lax.conv_general_dilated(x, kernel, strides, padding, **options)

        groups = options["feature_group_count"]
        if _is_plain(kernel.shape, strides, padding, (*options["lhs_dilation"], *options["rhs_dilation"])):
            if groups == 1:
                return conv2d([x], kernel, stride=strides[0], method=self.method)[0]
            if groups == x.shape[-1] == kernel.shape[-1] and self.method != "xla":
                return _on_platform(
                    functools.partial(_depthwise, stride=strides[0]), native, self.method, x, kernel
                )
        return native(x, kernel)


def on_levels(convs: Sequence[nnx.Conv], levels: Sequence[Map], *, dtype: Any = None) -> list[list[Map]]:
    """`[[conv(x).astype(dtype) for x in levels] for conv in convs]`, as one convolution where that works."""
    first = convs[0]
    if not all(_can_join(conv, first) for conv in convs):
        outputs = [[conv(x) for x in levels] for conv in convs]
        return jax.tree.map(lambda x: x.astype(dtype or x.dtype), outputs)
    kernel = jnp.concatenate([conv.kernel[...] for conv in convs], axis=-1)
    bias = jnp.concatenate([conv.bias[...] for conv in convs if conv.bias is not None])
    inputs = [x.astype(first.dtype or x.dtype) for x in levels]
    joined = conv2d(inputs, kernel, method=first.conv_general_dilated.method)  # type: ignore[attr-defined]
    joined = [x.astype(dtype or x.dtype) for x in joined]
    joined = [x + bias.astype(x.dtype)[None, None, None] for x in joined]
    ends = np.cumsum([conv.out_features for conv in convs]).tolist()
    return [[x[..., start:end] for x in joined] for start, end in zip([0, *ends], ends, strict=False)]


def _can_join(conv: nnx.Conv, first: nnx.Conv) -> bool:
    if not isinstance(getattr(conv, "conv_general_dilated", None), TunedConvolution):
        return False
    factors = conv.strides, conv.input_dilation, conv.kernel_dilation, conv.feature_group_count
    is_alike = conv.kernel_size == first.kernel_size and conv.use_bias
    return is_alike and _is_plain(conv.kernel_shape, (1, 1), conv.padding, factors)


def _is_plain(kernel_shape: Sequence[int], strides: Sequence[int], padding: Any, factors: Sequence) -> bool:
    """Whether a convolution is square, odd, and padded by half its size, with all `factors` 1."""
    size = kernel_shape[0]
    is_square = len(kernel_shape) == 4 and kernel_shape[1] == size and strides[0] == strides[1]
    is_centred = size % 2 == 1 and padding in (size // 2, [(size // 2, size // 2)] * 2)
    return is_square and is_centred and all(factor == 1 for factor in factors)


def conv2d(
    maps: Sequence[Float[Array, "batch _h _w inputs"]],
    kernel: Kernel,
    *,
    stride: int = 1,
    method: Convolution = "auto",
) -> list[Float[Array, "batch _h _w outputs"]]:
    """Convolve each map with one square kernel of odd size, padding by size // 2 on every side.

    Maps that share a kernel, like the levels of a pyramid, go through one large matrix product.
    """
    if method == "xla":
        return _native(list(maps), kernel, stride)
    return _conv(list(maps), kernel, stride, method)


def _native(maps: Maps, kernel: Kernel, stride: int) -> Maps:
    padding, layout = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
    kernel = kernel.astype(maps[0].dtype)
    return [
        jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layout)
        for x in maps
    ]


def _by_patches(maps: Maps, kernel: Kernel, stride: int) -> Maps:
    size, outputs = len(kernel), []
    for x in maps:
        shape = (len(x), -(-x.shape[1] // stride), -(-x.shape[2] // stride), kernel.shape[-1])
        if size == 1:
            patches = jax.lax.slice(x, (0, 0, 0, 0), x.shape, (1, stride, stride, 1))
        else:
            patches = windows([x], size=size, step=stride, margin=size // 2, window_major=True)
        matrix = kernel.reshape(-1, shape[-1])
        outputs.append((patches.reshape(-1, len(matrix)) @ matrix).reshape(shape))
    return outputs


@functools.partial(jax.jit, static_argnames="stride")
def _depthwise(x: Map, kernel: Float[Array, "size size 1 channels"], *, stride: int) -> Map:
    (batch, height, width, channels), size = x.shape, len(kernel)
    padded = jnp.pad(x, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)])

    def term(row: int, column: int) -> Map:
        start, end = (0, row, column, 0), (batch, row + height, column + width, channels)
        return jax.lax.slice(padded, start, end, (1, stride, stride, 1)) * kernel[None, None, row, column]

    return functools.reduce(jnp.add, itertools.starmap(term, np.ndindex(size, size)))


def _cpu_forward(maps: Maps, kernel: Kernel, stride: int) -> Maps:
    if tiling := winograd.tiling_for(maps, kernel, stride):
        return winograd.forward(maps, kernel, tiling)
    return (_by_patches if len(kernel) == 1 else _native)(maps, kernel, stride)


def _cpu_backward(maps: Maps, kernel: Kernel, grads: Maps, stride: int) -> tuple[Maps, Kernel]:
    # Without the barrier, XLA puts the kernel's gradient off to the end, and holds its inputs till then.
    if tiling := winograd.tiling_for(maps, kernel, stride):
        return barrier(winograd.backward(maps, kernel, grads, tiling))
    return barrier(_transposed(_by_patches, maps, kernel, grads, stride))


def _transposed(conv: Callable[..., Maps], maps: Maps, kernel: Kernel, grads: Maps, stride: int) -> Any:
    return jax.vjp(lambda x, k: conv(x, k, stride), maps, kernel)[1](grads)


def _on_platform(cpu: Callable[..., Any], native: Callable[..., Any], method: str, *arguments: Any) -> Any:
    def in_float32(*arguments: Any) -> Any:  # CPUs gain nothing from less, and Winograd needs the digits
        wide = jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, "float32")), arguments)
        result = cpu(*barrier(wide))
        return jax.tree.map(lambda x, like: x.astype(like.dtype), result, jax.eval_shape(native, *arguments))

    if method == "matmul":
        return in_float32(*arguments)
    return jax.lax.platform_dependent(*arguments, cpu=in_float32, default=native)


# Jitted, so that layers of one shape are traced once.
@functools.partial(jax.jit, static_argnums=(2, 3))
def _forward(maps: Maps, kernel: Kernel, stride: int, method: str) -> Maps:
    cpu, native = (functools.partial(f, stride=stride) for f in (_cpu_forward, _native))
    return _on_platform(cpu, native, method, maps, kernel)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(stride: int, method: str, inputs: tuple[Maps, Kernel], grads: Maps) -> tuple[Maps, Kernel]:
    cpu = functools.partial(_cpu_backward, stride=stride)
    return _on_platform(cpu, functools.partial(_transposed, _native, stride=stride), method, *inputs, grads)


_conv = jax.custom_vjp(_forward, nondiff_argnums=(2, 3))
_conv.defvjp(lambda maps, kernel, *static: (_forward(maps, kernel, *static), (maps, kernel)), _backward)
