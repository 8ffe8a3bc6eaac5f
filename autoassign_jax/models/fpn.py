"""The feature pyramid network (Lin et al., 2017)."""

import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx

from autoassign_jax.config.fields import without_auto
from autoassign_jax.config.model import ModelConfig
from autoassign_jax.errors import require
from autoassign_jax.geometry import level_name
from autoassign_jax.models.layers import conv
from autoassign_jax.ops.initializers import uniform
from autoassign_jax.ops.layers import Map, relu


class FPN(nnx.Module):
    """The feature pyramid: it maps a backbone's stages to one level for each of `config.strides`.

    Each stage is merged with the coarser ones, and gives the level of its own stride. Levels beyond the last
    stage come from strided convolutions: by default, P6 from C5 and P7 from relu(P6).

    Args:
        stage_channels: The channels of each of the backbone's maps, finest first.
        config: Gives the levels' `strides` and `channels`.
        stage_strides: The strides of the backbone's maps. By default they are the first of `config.strides`.
        rngs: The source of the initial weights.
    """

    def __init__(
        self,
        stage_channels: Sequence[int],
        config: ModelConfig,
        *,
        stage_strides: Sequence[int] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        config = without_auto(config)

        def layer(inputs: int, size: int, stride: int = 1) -> nnx.Conv:
            xavier = uniform(math.sqrt(3 / (size * size * inputs)))
            return conv(inputs, config.channels, size, config, stride=stride, kernel_init=xavier, rngs=rngs)

        self.stage_strides = tuple(stage_strides or config.strides[: len(stage_channels)])
        _check_stages(stage_channels, self.stage_strides, config.strides)
        self.merged_strides = tuple(s for s in self.stage_strides if s >= config.strides[0])
        self.output_strides = tuple(s for s in config.strides if s in self.stage_strides)
        self.extra_strides = config.strides[len(self.output_strides) :]

        channels_at = dict(zip(self.stage_strides, stage_channels, strict=True))
        self.laterals = nnx.List([layer(channels_at[stride], 1) for stride in self.merged_strides])
        self.outputs = nnx.List([layer(config.channels, 3) for _ in self.output_strides])
        inputs, finer = stage_channels[-1], self.stage_strides[-1]
        for stride in self.extra_strides:
            setattr(self, level_name(stride), layer(inputs, 3, stride // finer))
            inputs, finer = config.channels, stride

    def __call__(self, stages: Sequence[Map]) -> list[Map]:
        """The levels for the backbone's NHWC maps, both finest first."""
        require(
            len(stages) == len(self.stage_strides),
            f"This pyramid takes maps of the strides {self.stage_strides}, but got {len(stages)} maps.",
        )
        stage_at = dict(zip(self.stage_strides, stages, strict=True))
        laterals = zip(self.merged_strides, self.laterals, strict=True)
        merged = {stride: lateral(stage_at[stride]) for stride, lateral in laterals}
        for coarse, fine in itertools.pairwise(reversed(self.merged_strides)):
            merged[fine] += _upsample(merged[coarse], coarse // fine, like=merged[fine])
        levels = [output(merged[s]) for s, output in zip(self.output_strides, self.outputs, strict=True)]

        x = stages[-1]
        for stride in self.extra_strides:
            levels.append(getattr(self, level_name(stride))(x))
            x = relu(levels[-1])
        return levels


def _upsample(x: Map, factor: int, *, like: Map) -> Map:
    """Nearest neighbour, which picks the same pixels as PyTorch's. A last row that is lacking is repeated."""
    _, height, width, _ = like.shape
    x = x.repeat(factor, axis=1).repeat(factor, axis=2)[:, :height, :width]
    if x.shape == like.shape:
        return x
    return jnp.pad(x, [(0, 0), (0, height - x.shape[1]), (0, width - x.shape[2]), (0, 0)], mode="edge")


def _check_stages(channels: Sequence[int], stage_strides: tuple[int, ...], strides: tuple[int, ...]) -> None:
    require(
        len(channels) == len(stage_strides) > 0,
        f"The pyramid got channels for {len(channels)} stages, and the strides {stage_strides}. Give the "
        "stride of each as stage_strides.",
    )
    last = stage_strides[-1]
    require(
        all(stride in stage_strides or stride % last == 0 for stride in strides),
        f"model.strides is {strides}, but the backbone's maps have the strides {stage_strides}. Each level "
        f"must have one of those, or a multiple of {last}.",
    )
