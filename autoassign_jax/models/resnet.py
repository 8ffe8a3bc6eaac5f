"""ResNet-18 to 101 (He et al., 2016)."""

from flax import nnx

from autoassign_jax.config.model import ModelConfig
from autoassign_jax.models.layers import ConvNorm, MaxPool, freeze_convolutions
from autoassign_jax.ops.compiler import recomputed
from autoassign_jax.ops.layers import Map, relu

BLOCKS_PER_STAGE = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}
STAGE_STRIDES = (4, 8, 16, 32)
BOTTLENECK_DEPTHS = (50, 101)
BOTTLENECK_EXPANSION = 4


class Block(nnx.Module):
    """A residual block: two 3x3 convolutions, or a bottleneck of 1x1, 3x3 and 1x1."""

    def __init__(self, inputs: int, width: int, stride: int, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.outputs = width * _expansion(config)
        if config.backbone.depth in BOTTLENECK_DEPTHS:
            first, second = (stride, 1) if config.backbone.style == "caffe" else (1, stride)
            plan = [(inputs, width, 1, first), (width, width, 3, second), (width, self.outputs, 1, 1)]
        else:
            plan = [(inputs, width, 3, stride), (width, width, 3, 1)]
        self.layers = nnx.List([ConvNorm(*layer, config, rngs=rngs) for layer in plan])
        changes_shape = stride > 1 or inputs != self.outputs
        projection = inputs, self.outputs, 1, stride
        self.downsample = ConvNorm(*projection, config, rngs=rngs) if changes_shape else None

    def __call__(self, x: Map) -> Map:
        shortcut = x if self.downsample is None else self.downsample(x)
        for layer in self.layers[:-1]:
            x = relu(layer(x))
        return relu(self.layers[-1](x) + shortcut)


def _expansion(config: ModelConfig) -> int:
    return BOTTLENECK_EXPANSION if config.backbone.depth in BOTTLENECK_DEPTHS else 1


def output_channels(config: ModelConfig, stages: int) -> dict[int, int]:
    """By stride, the channels of the maps that a ResNet of so many stages gives."""
    backbone = config.resolved().backbone
    assert backbone.width
    width = backbone.width * _expansion(config)
    first = 0 if config.strides[0] == STAGE_STRIDES[0] else 1
    return {STAGE_STRIDES[index]: width << index for index in range(first, stages)}


class ResNet(nnx.Module):
    """Maps normalised images to C3, C4 and C5, and to C2 as well for a pyramid that starts at stride 4."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs, stages: int = len(STAGE_STRIDES)) -> None:
        config = config.resolved()
        assert config.backbone.depth and config.backbone.width
        channels = width = config.backbone.width
        self.stem = ConvNorm(3, width, 7, 2, config, rngs=rngs)
        self.pool = MaxPool(size=3, stride=2)
        self.stages = nnx.List[nnx.List[Block]]()
        for index, count in enumerate(BLOCKS_PER_STAGE[config.backbone.depth][:stages]):
            blocks = nnx.List[Block]()
            for stride in [2 if index else 1] + [1] * (count - 1):
                blocks.append(Block(channels, width << index, stride, config, rngs=rngs))
                channels = blocks[-1].outputs
            self.stages.append(blocks)
        outputs = output_channels(config, stages)
        self.strides, self.channels = tuple(outputs), tuple(outputs.values())
        self.frozen_stages = config.backbone.frozen_stages if config.backbone.has_batch_norm else -1

    def __call__(self, x: Map, *, remat: bool = False) -> list[Map]:
        x = self.pool(relu(self.stem(x)))
        features = []
        for blocks in self.stages:
            for block in blocks:
                x = recomputed(block, x) if remat else block(x)
            features.append(x)
        return features[-len(self.strides) :]

    def freeze_pretrained(self) -> None:
        """Stop training the `frozen_stages`: -1 is none, 0 the stem, 1 the stem and stage 1, and so on."""
        freeze_convolutions(*[self.stem, *self.stages][: self.frozen_stages + 1])
