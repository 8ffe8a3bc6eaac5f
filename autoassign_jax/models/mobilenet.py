"""MobileNetV4-Conv-S (Qin et al., 2024), which has only convolutions, batch norm and ReLU."""

from typing import NamedTuple

from flax import nnx

from autoassign_jax.config.model import FINEST_STRIDE, ModelConfig
from autoassign_jax.models.layers import ConvNorm, freeze_convolutions
from autoassign_jax.ops.compiler import recomputed
from autoassign_jax.ops.layers import Map, relu


class Plain(NamedTuple):
    """A convolution of this kernel size, with ReLU."""

    outputs: int
    size: int


class Inverted(NamedTuple):
    """A universal inverted bottleneck. A kernel size of 0 leaves that depthwise convolution out."""

    outputs: int
    hidden: int
    size_before: int
    size_within: int


STEM_CHANNELS = 32
STAGES: dict[int, tuple[Plain | Inverted, ...]] = {
    4: (Plain(32, 3), Plain(32, 1)),
    8: (Plain(96, 3), Plain(64, 1)),
    16: (Inverted(96, 192, 5, 5), *[Inverted(96, 192, 0, 3)] * 4, Inverted(96, 384, 3, 0)),
    32: (
        Inverted(128, 576, 3, 3),
        Inverted(128, 512, 5, 5),
        Inverted(128, 512, 0, 5),
        Inverted(128, 384, 0, 5),
        *[Inverted(128, 512, 0, 3)] * 2,
        Plain(960, 1),
    ),
}
"""The blocks of each stage, by its stride. The first of each halves the map."""


class PlainBlock(nnx.Module):
    def __init__(self, inputs: int, plan: Plain, stride: int, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.layer = ConvNorm(inputs, plan.outputs, plan.size, stride, config, rngs=rngs)

    def __call__(self, x: Map) -> Map:
        return relu(self.layer(x))


class InvertedBlock(nnx.Module):
    """Widens the channels and narrows them again, with depthwise convolutions before and in between."""

    def __init__(self, inputs: int, plan: Inverted, stride: int, config: ModelConfig, rngs: nnx.Rngs) -> None:
        def depthwise(channels: int, size: int, stride: int) -> ConvNorm | None:
            if not size:
                return None
            return ConvNorm(channels, channels, size, stride, config, groups=channels, rngs=rngs)

        self.before = depthwise(inputs, plan.size_before, 1)
        self.expand = ConvNorm(inputs, plan.hidden, 1, 1, config, rngs=rngs)
        self.within = depthwise(plan.hidden, plan.size_within, stride)
        self.project = ConvNorm(plan.hidden, plan.outputs, 1, 1, config, rngs=rngs)

    def __call__(self, x: Map) -> Map:
        y = relu(self.expand(x if self.before is None else self.before(x)))
        y = self.project(y if self.within is None else relu(self.within(y)))
        return x + y if x.shape == y.shape else y


class MobileNet(nnx.Module):
    """Maps normalised images to the strides 8, 16 and 32, and to 4 too for a pyramid that starts there."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.stem = PlainBlock(3, Plain(STEM_CHANNELS, 3), 2, config, rngs)
        self.stages = nnx.List[nnx.List[nnx.Module]]()
        channels = STEM_CHANNELS
        for plans in STAGES.values():
            blocks = nnx.List[nnx.Module]()
            for plan in plans:
                stride = 1 if len(blocks) else 2
                if isinstance(plan, Plain):
                    blocks.append(PlainBlock(channels, plan, stride, config, rngs))
                else:
                    blocks.append(InvertedBlock(channels, plan, stride, config, rngs))
                channels = plan.outputs
            self.stages.append(blocks)
        self.strides = tuple(STAGES)[0 if config.strides[0] == FINEST_STRIDE else 1 :]
        self.channels = tuple(STAGES[stride][-1].outputs for stride in self.strides)
        self.frozen_stages = config.backbone.frozen_stages if config.backbone.has_batch_norm else -1

    def __call__(self, x: Map, *, remat: bool = False) -> list[Map]:
        x = self.stem(x)
        features = []
        for blocks in self.stages:
            for block in blocks:
                x = recomputed(block, x) if remat else block(x)  # type: ignore[operator]
            features.append(x)
        return features[-len(self.strides) :]

    def freeze_pretrained(self) -> None:
        """Stop training the `frozen_stages`, and with any of them all depthwise kernels.

        Those are few of the weights, and on a CPU their gradients would take a quarter of a step.
        """
        if self.frozen_stages >= 0:
            convs = [layer for _, layer in nnx.iter_modules(self) if isinstance(layer, nnx.Conv)]
            depthwise = [conv for conv in convs if conv.feature_group_count > 1]
            freeze_convolutions(*[self.stem, *self.stages][: self.frozen_stages + 1], *depthwise)
