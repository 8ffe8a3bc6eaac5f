"""The network's layers, which are Flax's own. Parameters are float32, and activations of `config.dtype`."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Int, Real

from autoassign_jax.config.model import ModelConfig, PixelStatistics
from autoassign_jax.errors import require
from autoassign_jax.ops.conv import TunedConvolution
from autoassign_jax.ops.initializers import Initializer, constant, full, normal, single_key
from autoassign_jax.ops.layers import GroupNorm, Map, PerChannel, max_pool

Images = Real[Array | np.ndarray, "batch height width 3"]
ImageSizes = Int[Array | np.ndarray, "batch 2"]

NO_DECAY = "no_decay"
"""The tag of parameters that get no weight decay."""


class Frozen(nnx.Variable):
    """A weight that is saved and loaded, but never trained."""


class Normalization(nnx.Module):
    """Gives RGB images the order and the statistics that a backbone wants, and zeros beyond their sizes."""

    def __init__(self, pixels: PixelStatistics, dtype: str) -> None:
        self.pixels, self.dtype = nnx.static(pixels), dtype

    def __call__(self, images: Images, image_sizes: ImageSizes | None = None) -> Map:
        require(
            images.ndim == 4 and images.shape[-1] == 3,
            f"AutoAssign takes RGB images of shape (batch, height, width, 3), not {images.shape}.",
        )
        pixels = self.pixels
        x = jnp.asarray(images[..., ::-1] if pixels.bgr else images).astype(jnp.float32)
        x = (x - jnp.array(pixels.mean, x.dtype, ndmin=4)) / jnp.array(pixels.std, x.dtype, ndmin=4)
        if image_sizes is not None:
            sizes = jnp.asarray(image_sizes)
            rows = jnp.arange(x.shape[1])[None] < sizes[:, :1]
            columns = jnp.arange(x.shape[2])[None] < sizes[:, 1:]
            x = jnp.where(rows[:, :, None, None] & columns[:, None, :, None], x, 0)
        return x.astype(self.dtype)


def conv(
    inputs: int,
    outputs: int,
    size: int,
    config: ModelConfig,
    *,
    stride: int = 1,
    groups: int = 1,
    kernel_init: Initializer,
    bias: float | None = 0.0,
    rngs: nnx.Rngs,
) -> nnx.Conv:
    """A square convolution, padded by size // 2 on every side as PyTorch's are."""
    return nnx.Conv(
        inputs,
        outputs,
        (size, size),
        stride,
        padding=size // 2,
        feature_group_count=groups,
        use_bias=bias is not None,
        kernel_init=kernel_init,
        bias_init=constant(bias or 0),
        dtype=config.dtype,
        conv_general_dilated=TunedConvolution(config.convolution),
        rngs=single_key(rngs.params()),
    )


def group_norm(channels: int, config: ModelConfig) -> nnx.GroupNorm:
    """Group norm (Wu and He, 2018), with as many of `config.norm_groups` as divide the channels."""
    return GroupNorm(
        channels,
        math.gcd(config.norm_groups, channels),
        epsilon=config.norm_epsilon,
        scale_init=constant(1),
        bias_init=constant(0),
        scale_metadata={"tag": NO_DECAY},
        bias_metadata={"tag": NO_DECAY},
        rngs=single_key(None),
    )


def layer_norm(channels: int, config: ModelConfig, *, epsilon: float) -> nnx.LayerNorm:
    """Layer norm (Ba et al., 2016), over the channels of each point."""
    return nnx.LayerNorm(
        channels,
        epsilon=epsilon,
        dtype=config.dtype,
        scale_init=constant(1),
        bias_init=constant(0),
        scale_metadata={"tag": NO_DECAY},
        bias_metadata={"tag": NO_DECAY},
        rngs=single_key(None),
    )


def head_norm(channels: int, config: ModelConfig) -> nnx.GroupNorm | nnx.LayerNorm:
    """The norm of the layers that follow the backbone, as `config.norm` says."""
    if config.norm == "layer":
        return layer_norm(channels, config, epsilon=config.norm_epsilon)
    return group_norm(channels, config)


class FrozenBatchNorm(nnx.Module):
    """Batch norm with fixed statistics, scale and bias. Flax's would thaw at a call of `model.train()`."""

    def __init__(self, channels: int, config: ModelConfig) -> None:
        self.scale, self.var = (Frozen(full((channels,), 1)) for _ in range(2))
        self.bias, self.mean = (Frozen(full((channels,), 0)) for _ in range(2))
        self.epsilon = config.norm_epsilon

    def affine(self) -> tuple[PerChannel, PerChannel]:
        """The factor and the shift that it comes to."""
        factor = self.scale[...] * jax.lax.rsqrt(self.var[...] + self.epsilon)
        return factor, self.bias[...] - self.mean[...] * factor

    def __call__(self, x: Map) -> Map:
        factor, shift = self.affine()
        return (x * factor[None, None, None] + shift[None, None, None]).astype(x.dtype)


class ConvNorm(nnx.Module):
    """A convolution of a backbone, and its norm layer."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        stride: int,
        config: ModelConfig,
        *,
        groups: int = 1,
        rngs: nnx.Rngs,
    ) -> None:
        he = normal(math.sqrt(2 * groups / (size * size * outputs)))
        self.conv = conv(
            inputs, outputs, size, config, stride=stride, groups=groups, kernel_init=he, bias=None, rngs=rngs
        )
        norm = FrozenBatchNorm if config.backbone.has_batch_norm else group_norm
        self.norm = norm(outputs, config)

    def __call__(self, x: Map) -> Map:
        return self.norm(self.conv(x))


class MaxPool(nnx.Module):
    def __init__(self, *, size: int, stride: int) -> None:
        self.size, self.stride = size, stride

    def __call__(self, x: Map) -> Map:
        return max_pool(x, size=self.size, stride=self.stride)


def freeze_convolutions(*parts: nnx.Module) -> None:
    for part in parts:
        for _, layer in nnx.iter_modules(part):
            if isinstance(layer, nnx.Conv):
                layer.kernel = Frozen(layer.kernel.get_value())  # type: ignore[assignment]
