"""The head, shared by all levels: a class tower, and a box tower that also gives the objectness."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx

from autoassign_jax.config.fields import without_auto
from autoassign_jax.config.model import ModelConfig
from autoassign_jax.errors import require
from autoassign_jax.geometry import Grid, fit_strides
from autoassign_jax.models.layers import conv, head_norm
from autoassign_jax.ops.compiler import recomputed
from autoassign_jax.ops.conv import on_levels
from autoassign_jax.ops.initializers import full, normal
from autoassign_jax.ops.layers import Map, relu
from autoassign_jax.structures import HeadOutputs

CERTAIN_LOGIT = 30.0
"""Stands in for the objectness where that is switched off: its sigmoid is exactly 1 in float32."""


def _conv(outputs: int, config: ModelConfig, rngs: nnx.Rngs, *, bias: float = 0.0) -> nnx.Conv:
    kernel_init = normal(config.head_init_std)
    return conv(config.channels, outputs, 3, config, kernel_init=kernel_init, bias=bias, rngs=rngs)


class TowerLayer(nnx.Module):
    """A 3x3 convolution, a norm and ReLU, on every level."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.conv = _conv(config.channels, config, rngs)
        self.norm = head_norm(config.channels, config)

    def __call__(self, levels: Sequence[Map]) -> list[Map]:
        (convolved,) = on_levels([self.conv], levels)
        return [relu(self.norm(x)) for x in convolved]


class Head(nnx.Module):
    """The detection head: it maps pyramid levels to class logits, box distances and objectness logits.

    Args:
        config: Gives the levels' `strides` and `channels`, `num_classes` and `tower_depth`.
        rngs: The source of the initial weights.
    """

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config = without_auto(config)
        self.grid = Grid(config.strides, config.point_offset)
        self.class_tower = nnx.List([TowerLayer(config, rngs=rngs) for _ in range(config.tower_depth)])
        self.box_tower = nnx.List([TowerLayer(config, rngs=rngs) for _ in range(config.tower_depth)])
        probability = config.initial_class_probability
        self.classes = _conv(config.num_classes, config, rngs, bias=math.log(probability / (1 - probability)))
        self.distances = _conv(4, config, rngs, bias=config.initial_distance)
        self.objectness = _conv(1, config, rngs) if config.objectness else None
        self.level_scales = nnx.List([nnx.Param(full((), 1)) for _ in config.strides])

    def __call__(self, levels: Sequence[Map], *, remat: bool = False) -> HeadOutputs:
        """The float32 outputs for NHWC levels, finest first. `remat` turns on gradient checkpointing."""

        def tower(layers: Sequence[TowerLayer]) -> Sequence[Map]:
            x = levels
            for layer in layers:
                x = recomputed(layer, x) if remat else layer(x)
            return x

        self._check(levels)
        (logits,) = on_levels([self.classes], tower(self.class_tower), dtype=jnp.float32)
        box_features = tower(self.box_tower)
        if self.objectness is None:
            (raw,) = on_levels([self.distances], box_features, dtype=jnp.float32)
            objectness = [jnp.full_like(x[..., :1], CERTAIN_LOGIT) for x in raw]
        else:
            raw, objectness = on_levels([self.distances, self.objectness], box_features, dtype=jnp.float32)
        distances = [
            relu(scale[...] * x) * stride
            for x, scale, stride in zip(raw, self.level_scales, self.grid.strides, strict=True)
        ]
        return HeadOutputs(tuple(logits), tuple(distances), tuple(objectness), grid=self.grid)

    def _check(self, levels: Sequence[Map]) -> None:
        strides, channels, shapes = self.config.strides, self.config.channels, [x.shape for x in levels]
        are_maps = all(shape[3:] == (channels,) for shape in shapes)
        require(
            are_maps and fit_strides([shape[1:3] for shape in shapes], strides),
            f"The head takes an NHWC map of {channels} channels for each of the strides {strides}, not the "
            f"shapes {shapes}. Set the config's strides and channels to those of the maps.",
        )
