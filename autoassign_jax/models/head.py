"""The AutoAssign head, shared by all levels: a class tower, and a box tower that also gives objectness."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx

from autoassign_jax.config.model import ModelConfig
from autoassign_jax.models.initializers import constant, normal
from autoassign_jax.models.layers import Conv, GroupNorm, Map, add_bias, relu
from autoassign_jax.ops.barriers import recomputed
from autoassign_jax.ops.conv import conv2d
from autoassign_jax.structures import STRIDES, HeadOutputs

CERTAIN_LOGIT = 30.0
"""Stands in for objectness where that is switched off: its sigmoid is exactly 1 in float32."""


def _conv(outputs: int, config: ModelConfig, rngs: nnx.Rngs, *, bias: float = 0.0) -> Conv:
    kernel = normal((3, 3, config.channels, outputs), config.head_init_std, rngs)
    return Conv(kernel, bias=bias, method=config.convolution)


class TowerLayer(nnx.Module):
    """3x3 convolution, GroupNorm and ReLU, on every level."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.conv = _conv(config.channels, config, rngs)
        self.norm = GroupNorm(config.channels, groups=config.norm_groups, epsilon=config.norm_epsilon)

    def __call__(self, levels: Sequence[Map]) -> list[Map]:
        return [relu(self.norm(x)) for x in self.conv.on_levels(levels)]


class Head(nnx.Module):
    """Maps P3..P7 to class logits, box distances and objectness logits, in float32."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.class_tower = nnx.List([TowerLayer(config, rngs=rngs) for _ in range(config.tower_depth)])
        self.box_tower = nnx.List([TowerLayer(config, rngs=rngs) for _ in range(config.tower_depth)])
        probability = config.initial_class_probability
        self.classes = _conv(config.num_classes, config, rngs, bias=math.log(probability / (1 - probability)))
        self.distances = _conv(4, config, rngs, bias=config.initial_distance)
        self.objectness = _conv(1, config, rngs) if config.objectness else None
        self.level_scales = nnx.List([nnx.Param(constant((), 1)) for _ in STRIDES])

    def __call__(self, levels: Sequence[Map], *, remat: bool = False) -> HeadOutputs:
        def tower(layers: Sequence[TowerLayer], x: Sequence[Map]) -> Sequence[Map]:
            for layer in layers:
                x = recomputed(layer, x) if remat else layer(x)
            return x

        logits = _predict([self.classes], tower(self.class_tower, levels))
        box_convs = [self.distances] if self.objectness is None else [self.distances, self.objectness]
        raw = _predict(box_convs, tower(self.box_tower, levels))
        return HeadOutputs(
            cls_logits=tuple(logits),
            box_distances=tuple(
                relu(scale[...] * x[..., :4]) * stride
                for x, scale, stride in zip(raw, self.level_scales, STRIDES, strict=True)
            ),
            objectness_logits=tuple(
                jnp.full_like(x[..., :1], CERTAIN_LOGIT) if self.objectness is None else x[..., 4:]
                for x in raw
            ),
        )


def _predict(convs: Sequence[Conv], levels: Sequence[Map]) -> list[Map]:
    """Several convolutions of the same maps as one, their channels side by side, in float32."""
    kernel = jnp.concatenate([conv.kernel[...] for conv in convs], axis=-1)
    bias = jnp.concatenate([conv.bias[...] for conv in convs if conv.bias is not None])
    return [add_bias(x.astype(jnp.float32), bias) for x in conv2d(levels, kernel, method=convs[0].method)]
