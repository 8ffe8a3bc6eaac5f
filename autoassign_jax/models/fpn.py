"""The feature pyramid (Lin et al., 2017), from C3..C5 to P3..P7."""

import math
from collections.abc import Sequence

from flax import nnx

from autoassign_jax.config.model import ModelConfig
from autoassign_jax.models.initializers import uniform
from autoassign_jax.models.layers import Conv, Map, relu


class FPN(nnx.Module):
    """P3 to P5 merge each stage with the coarser ones. P6 comes from C5, and P7 from relu(P6)."""

    def __init__(self, stage_channels: Sequence[int], config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        def conv(inputs: int, size: int, stride: int = 1) -> Conv:
            caffe2_xavier = math.sqrt(3 / (size * size * inputs))
            kernel = uniform((size, size, inputs, config.channels), caffe2_xavier, rngs)
            return Conv(kernel, stride=stride, method=config.convolution)

        self.laterals = nnx.List([conv(inputs, 1) for inputs in stage_channels])
        self.outputs = nnx.List([conv(config.channels, 3) for _ in stage_channels])
        self.p6 = conv(stage_channels[-1], 3, stride=2)
        self.p7 = conv(config.channels, 3, stride=2)

    def __call__(self, stages: Sequence[Map]) -> list[Map]:
        merged = [conv(x) for conv, x in zip(self.laterals, stages, strict=True)]
        for level in reversed(range(len(merged) - 1)):
            merged[level] += _upsample(merged[level + 1], like=merged[level])
        p6 = self.p6(stages[-1])
        return [*(conv(x) for conv, x in zip(self.outputs, merged, strict=True)), p6, self.p7(relu(p6))]


def _upsample(x: Map, *, like: Map) -> Map:
    """Nearest neighbour to twice the size, or one less, where PyTorch's rule picks the same pixels."""
    return x.repeat(2, axis=1).repeat(2, axis=2)[:, : like.shape[1], : like.shape[2]]
