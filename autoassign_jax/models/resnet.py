"""ResNet-18 to 101 (He et al., 2016), with torchvision's names for its layers."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from autoassign_jax.config.model import ModelConfig
from autoassign_jax.models.initializers import normal
from autoassign_jax.models.layers import Conv, FrozenBatchNorm, GroupNorm, Map, relu
from autoassign_jax.ops.barriers import recomputed

BLOCKS_PER_STAGE = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}
BOTTLENECK_DEPTHS = (50, 101)
BOTTLENECK_EXPANSION = 4
DEFAULT_DEPTH, DEFAULT_WIDTH = 50, 64


class ConvNorm(nnx.Module):
    """A convolution and its norm: frozen batch norm in a pretrained network, otherwise GroupNorm."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        stride: int,
        config: ModelConfig,
        *,
        stage: int,
        rngs: nnx.Rngs,
    ) -> None:
        pretrained = config.backbone.weights is not None
        he_std = math.sqrt(2 / (size * size * outputs))
        self.conv = Conv(
            normal((size, size, inputs, outputs), he_std, rngs),
            stride=stride,
            bias=None,
            method=config.convolution,
            frozen=pretrained and stage <= config.backbone.frozen_stages,
        )
        self.norm = (
            FrozenBatchNorm(outputs, epsilon=config.norm_epsilon)
            if pretrained
            else GroupNorm(outputs, groups=config.norm_groups, epsilon=config.norm_epsilon)
        )

    def __call__(self, x: Map) -> Map:
        return self.norm(self.conv(x))


class Block(nnx.Module):
    """A residual block: two 3x3 convolutions, or a bottleneck of 1x1, 3x3 and 1x1."""

    def __init__(
        self, inputs: int, width: int, stride: int, config: ModelConfig, *, stage: int, rngs: nnx.Rngs
    ) -> None:
        if (config.backbone.depth or DEFAULT_DEPTH) in BOTTLENECK_DEPTHS:
            self.outputs = width * BOTTLENECK_EXPANSION
            first, second = (stride, 1) if config.backbone.resolved_style == "caffe" else (1, stride)
            plan = [(inputs, width, 1, first), (width, width, 3, second), (width, self.outputs, 1, 1)]
        else:
            self.outputs = width
            plan = [(inputs, width, 3, stride), (width, width, 3, 1)]
        self.layers = nnx.List([ConvNorm(*layer, config, stage=stage, rngs=rngs) for layer in plan])
        self.downsample = (
            ConvNorm(inputs, self.outputs, 1, stride, config, stage=stage, rngs=rngs)
            if stride > 1 or inputs != self.outputs
            else None
        )

    def __call__(self, x: Map) -> Map:
        shortcut = x if self.downsample is None else self.downsample(x)
        for layer in self.layers[:-1]:
            x = relu(layer(x))
        return relu(self.layers[-1](x) + shortcut)


class ResNet(nnx.Module):
    """Maps normalised images to C3, C4 and C5."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        channels = width = config.backbone.width or DEFAULT_WIDTH
        self.stem = ConvNorm(3, width, 7, 2, config, stage=0, rngs=rngs)
        self.stages = nnx.List[nnx.List[Block]]()
        for index, count in enumerate(BLOCKS_PER_STAGE[config.backbone.depth or DEFAULT_DEPTH]):
            blocks = nnx.List[Block]()
            for stride in [2 if index else 1] + [1] * (count - 1):
                blocks.append(Block(channels, width << index, stride, config, stage=index + 1, rngs=rngs))
                channels = blocks[-1].outputs
            self.stages.append(blocks)

    def __call__(self, x: Map, *, remat: bool = False) -> list[Map]:
        x = _max_pool(relu(self.stem(x)))
        features = []
        for blocks in self.stages:
            for block in blocks:
                x = recomputed(block, x) if remat else block(x)
            features.append(x)
        return features[1:]


def _max_pool(x: Map) -> Map:
    """3x3 with stride 2, along one axis at a time, which XLA:CPU does several times faster."""
    for size, stride in (((1, 1, 3, 1), (1, 1, 2, 1)), ((1, 3, 1, 1), (1, 2, 1, 1))):
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, size, stride, [(n // 2, n // 2) for n in size])
    return x
