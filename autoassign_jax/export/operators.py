"""The network's layers and its NMS as the ONNX operators that runtimes know, and are fast at.

Converted from JAX's primitives, a norm would be a chain of sums that overflow float16, a product an
`Einsum`, and NMS a loop. These stand-ins can be traced and converted, but not run.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.core import Primitive
from jax2onnx.plugins.plugin_system import PrimitiveLeafPlugin, register_primitive
from jaxtyping import Array, ArrayLike, Float, Int

from autoassign_jax.config.model import PixelStatistics
from autoassign_jax.export.padding import Extent, cells_within
from autoassign_jax.models.autoassign import AutoAssign
from autoassign_jax.models.dinov2 import TOKEN_STRIDE, TokenResize, token_shrink
from autoassign_jax.models.layers import (
    ConvNorm,
    Frozen,
    FrozenBatchNorm,
    Images,
    ImageSizes,
    MaxPool,
    Normalization,
)
from autoassign_jax.models.vit import PATCH, Attention, TableResize, bicubic
from autoassign_jax.ops.conv import TunedConvolution
from autoassign_jax.ops.layers import GroupNorm, Heads, Map

_NODES = Primitive("autoassign_onnx_nodes")
_NODES.def_abstract_eval(lambda *_, shape, build: jax.core.ShapedArray(shape, np.float32))


@register_primitive(jaxpr_primitive=_NODES.name)
class _Nodes(PrimitiveLeafPlugin):
    def lower(self, ctx: Any, eqn: Any) -> None:
        (variable,) = eqn.outvars
        wanted = ctx.get_value_for_var(variable, name_hint=ctx.fresh_name("operator"))
        result = eqn.params["build"](ctx, *map(ctx.get_value_for_var, eqn.invars), _outputs=[wanted.name])
        result.type, result.shape = wanted.type, wanted.shape
        ctx.bind_value_for_var(variable, result)


def _operator(name: str, *inputs: ArrayLike, shape: Sequence[int], **attributes: Any) -> Array:
    """One ONNX node, whose result is float32 and has this shape."""

    def build(context: Any, *values: Any, **naming: Any) -> Any:
        return getattr(context.builder, name)(*values, **attributes, **naming)

    return _NODES.bind(*inputs, shape=tuple(shape), build=build)


def _matmul(a: Any, b: Any) -> Array:
    return _operator("MatMul", a, b, shape=jax.eval_shape(jnp.matmul, a, b).shape)


def _windowed(
    name: str, x: Map, *weights: ArrayLike, extent: Extent, outputs: int, size: int, stride: int, **more: int
) -> Map:
    """ONNX has the channels first. The transposes between two such layers cancel, and are removed."""
    shape = len(x), outputs, math.ceil(x.shape[1] / stride), math.ceil(x.shape[2] / stride)
    window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
    x = x.transpose(0, 3, 1, 2)
    if size > 1 and x.shape[2:] != extent.shape:  # the image itself is 0 in its padding already
        x *= extent.mask(*x.shape[2:])
    return _operator(name, x, *weights, shape=shape, **window, **more).transpose(0, 2, 3, 1)


class _Layer(nnx.Module):
    """Calls `function(*inputs, *weights)`."""

    def __init__(self, function: Callable[..., Array], *weights: Any) -> None:
        self.function, self.weights = function, nnx.List([Frozen(np.asarray(x, np.float32)) for x in weights])

    def __call__(self, *inputs: Any) -> Array:
        return self.function(*inputs, *(weight.get_value() for weight in self.weights))


def with_operators(model: AutoAssign, extent: Extent) -> AutoAssign:
    """A copy of `model` with the stand-ins. Any other layer of a custom backbone is left to jax2onnx."""
    with jax.ensure_compile_time_eval():  # batch norm is folded into the kernels
        return nnx.recursive_map(lambda _, layer: _stand_in(layer, extent), model)


def _stand_in(layer: Any, extent: Extent) -> Any:
    """It gets each layer after those inside it."""
    windowed = functools.partial(_windowed, extent=extent)
    match layer:
        case Normalization(pixels=pixels):
            return _Layer(functools.partial(_normalized, pixels=pixels))
        case nnx.Conv(conv_general_dilated=TunedConvolution()):
            kernel = np.asarray(layer.kernel[...]).transpose(3, 2, 0, 1)
            bias = np.zeros(len(kernel)) if layer.bias is None else layer.bias[...]
            sizes = {"size": kernel.shape[-1], "stride": layer.strides, "group": layer.feature_group_count}
            return _Layer(functools.partial(windowed, "Conv", outputs=len(kernel), **sizes), kernel, bias)
        case ConvNorm(conv=_Layer() as conv, norm=FrozenBatchNorm() as norm):
            factor, shift = map(np.asarray, norm.affine())
            return _Layer(conv.function, conv.weights[0].get_value() * factor[:, None, None, None], shift)
        case MaxPool(size=size, stride=stride):
            return _Layer(lambda x: windowed("MaxPool", x, outputs=x.shape[-1], size=size, stride=stride))
        case GroupNorm():
            normalize = functools.partial(
                _group_norm, extent=extent, groups=layer.num_groups, epsilon=layer.epsilon
            )
            return _Layer(normalize, layer.scale, layer.bias)
        case nnx.LayerNorm(use_scale=True, use_bias=True, reduction_axes=-1) if type(layer) is nnx.LayerNorm:
            return _Layer(functools.partial(_layer_norm, epsilon=layer.epsilon), layer.scale, layer.bias)
        case nnx.Linear(use_bias=True) if type(layer) is nnx.Linear:
            return _Layer(_linear, layer.kernel, layer.bias)
        case Attention():
            return _Layer(functools.partial(_attention, extent=extent))
        case TableResize():
            return _Layer(functools.partial(_table_resize, extent=extent))
        case TokenResize():
            return _Layer(_token_resize)
    return layer


def _normalized(images: Images, sizes: ImageSizes, *, pixels: PixelStatistics) -> Map:
    """With the channels first, since runtimes are slow to broadcast along an axis of three."""
    mean, std = (np.array(values, np.float32).reshape(1, 3, 1, 1) for values in (pixels.mean, pixels.std))
    x = jnp.asarray(images).astype(jnp.float32).transpose(0, 3, 1, 2)
    x = ((x[:, ::-1] if pixels.bgr else x) - mean) / std
    return (x * cells_within(jnp.asarray(sizes, jnp.float32), x.shape[2:], stride=1)).transpose(0, 2, 3, 1)


def _linear(x: Array, kernel: Array, bias: Array) -> Array:
    product = _matmul(x, kernel)
    return _operator("Add", product, bias, shape=product.shape)


def _layer_norm(x: Array, scale: Array, bias: Array, *, epsilon: float) -> Array:
    return _operator("LayerNormalization", x, scale, bias, shape=x.shape, axis=-1, epsilon=epsilon)


def _group_norm(x: Map, scale: Array, bias: Array, *, extent: Extent, groups: int, epsilon: float) -> Map:
    """More runtimes have instance norm than group norm, and a group is one instance."""
    channels_first = x.transpose(0, 3, 1, 2)
    grouped = channels_first.reshape(len(x), groups, x.shape[3] // groups, -1)
    mask, one = extent.mask(*x.shape[1:3]).reshape(len(x), 1, 1, -1), np.ones(groups, np.float32)
    # With this, the statistics of the whole map are those of the part that counts.
    share = _mean(mask)
    grouped = (grouped - _mean(grouped * mask) / share) * (mask / jnp.sqrt(share))
    normal = _operator("InstanceNormalization", grouped, one, 0 * one, shape=grouped.shape, epsilon=epsilon)
    normal = (normal * jnp.sqrt(share)).reshape(channels_first.shape)
    return (normal * scale.reshape(1, -1, 1, 1) + bias.reshape(1, -1, 1, 1)).transpose(0, 2, 3, 1)


def _mean(x: Float[Array, "batch groups channels cells"]) -> Float[Array, "batch groups 1 1"]:
    return _operator("GlobalAveragePool", x, shape=(*x.shape[:2], 1, 1))


def _attention(query: Heads, key: Heads, value: Heads, valid: None, *, extent: Extent) -> Heads:
    logits = _matmul(query.swapaxes(1, 2) / math.sqrt(query.shape[-1]), key.transpose(0, 2, 3, 1))
    patches = extent.logits(*(math.ceil(side / TOKEN_STRIDE) for side in extent.shape))
    logits += jnp.pad(patches.reshape(len(query), -1), [(0, 0), (1, 0)])[:, None, None]  # the class token
    weights = _operator("Softmax", logits, shape=logits.shape, axis=-1)
    return _matmul(weights, value.swapaxes(1, 2)).swapaxes(1, 2)


def _table_resize(table: Array, rows: int, columns: int, *, extent: Extent) -> Map:
    """The table is stretched over the patches that count."""
    batch, side = len(extent.sides), len(table)

    def matrices(axis: int, count: int) -> Float[Array, "batch count side"]:
        lengths = sorted({shape[axis] for shape in extent.choices})
        each = np.zeros((len(lengths), count, side), np.float32)
        for matrix, length in zip(each, lengths, strict=True):
            own = bicubic(side, math.ceil(length / TOKEN_STRIDE))
            matrix[: len(own)] = own
        is_chosen = extent.sides[:, axis : axis + 1] == np.array([lengths], np.float32)
        return _matmul(is_chosen.astype(jnp.float32), each.reshape(len(each), -1)).reshape(batch, count, side)

    x = _matmul(matrices(0, rows), table.reshape(side, -1)).reshape(batch, rows, side, -1)
    x = _matmul(matrices(1, columns), x.swapaxes(1, 2).reshape(batch, side, -1))
    return x.reshape(batch, columns, rows, -1).swapaxes(1, 2)


def _token_resize(x: Map) -> Map:
    batch, height, width, _ = x.shape
    x = jnp.pad(x, [(0, 0), (0, -height % TOKEN_STRIDE), (0, -width % TOKEN_STRIDE), (0, 0)])
    rows, columns, shrink = x.shape[1] // TOKEN_STRIDE, x.shape[2] // TOKEN_STRIDE, token_shrink()
    x = _matmul(shrink, x.reshape(batch * rows, TOKEN_STRIDE, -1))
    x = _matmul(x.reshape(-1, TOKEN_STRIDE * 3), np.kron(shrink.T, np.eye(3, dtype=np.float32)))
    return x.reshape(batch, rows * PATCH, columns * PATCH, 3)


def nms(
    boxes: Float[Array, "4 candidates"],
    scores: Float[Array, " candidates"],
    labels: Int[Array, " candidates"],
    *,
    iou_threshold: float,
    max_kept: int,
    classes: int,
) -> Int[Array, " max_kept"]:
    """As `ops.nms.nms`. The operator's list of survivors varies in length, and at once becomes a mask."""

    def build(context: Any, boxes: Any, scores: Any, **naming: Any) -> Any:
        def node(name: str, *inputs: Any, **attributes: Any) -> Any:
            return getattr(context.builder, name)(*inputs, **attributes, _outputs=[context.fresh_name(name)])

        def constant(value: Any) -> Any:
            return context.builder.add_initializer_from_array(context.fresh_name("nms"), np.asarray(value))

        limits = np.array([max_kept], np.int64), *np.array([[iou_threshold], [0]], np.float32)
        kept = node("NonMaxSuppression", boxes, scores, *map(constant, limits))
        # No runtime is sure to cope with an empty list, so one place beyond the candidates is added.
        places = node(
            "Concat", node("Gather", kept, constant(np.int64(2)), axis=1), constant([count]), axis=0
        )
        ones = node("Cast", node("Greater", places, constant([-1])), to=1)
        blank = constant(np.zeros(count + 1, np.float32))
        return context.builder.ScatterElements(blank, places, ones, axis=0, **naming)

    count, scores = len(scores), jnp.maximum(scores, -1)
    by_class = jnp.where(labels[None] == np.arange(classes, dtype=np.int32)[:, None], scores[None], -1)
    survives = _NODES.bind(boxes.T[None], by_class[None], shape=(count + 1,), build=build)[:count]
    ranked = jnp.pad(jnp.where(survives > 0, scores, -1), (0, max(max_kept - count, 0)), constant_values=-1)
    best, places = jax.lax.top_k(ranked, max_kept)
    return jnp.where(best >= 0, places, -1)
