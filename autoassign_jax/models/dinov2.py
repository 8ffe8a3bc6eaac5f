"""DINOv2 as a backbone. Its tokens say what things are, and the first stages of a ResNet where they end."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float

from autoassign_jax.config.model import ModelConfig
from autoassign_jax.models.layers import head_norm
from autoassign_jax.models.resnet import ResNet, output_channels
from autoassign_jax.models.vit import PATCH, TAPS, ViT, linear
from autoassign_jax.ops.compiler import compiled_once
from autoassign_jax.ops.layers import Map
from autoassign_jax.structures import WithFeatures

TOKEN_STRIDE = 16
"""The transformer sees the image at 14/16 of its size, so that its map has a stride of the pyramid."""
DETAIL_STAGES = 2
"""The ResNet's stages of the strides 4 and 8."""
JOINING_LAYERS = ("detail_norms", "reduce", "reduce_norm", "spread")
"""The layers of `Dinov2` that belong to neither of the two pretrained networks."""


class TokenResize(nnx.Module):
    """Pads images to whole cells of 16 x 16 pixels, and averages each cell down to a patch."""

    def __call__(self, x: Map) -> Map:
        batch, height, width, _ = x.shape
        x = jnp.pad(x, [(0, 0), (0, -height % TOKEN_STRIDE), (0, -width % TOKEN_STRIDE), (0, 0)])
        rows, columns = x.shape[1] // TOKEN_STRIDE, x.shape[2] // TOKEN_STRIDE
        cells = x.reshape(batch, rows, TOKEN_STRIDE, columns, TOKEN_STRIDE, 3)
        shrink = token_shrink().astype(x.dtype)
        patches = jnp.einsum("xj,bhywjc->bhywxc", shrink, jnp.einsum("yi,bhiwjc->bhywjc", shrink, cells))
        return patches.reshape(batch, rows * PATCH, columns * PATCH, 3)


class PackedDetail(nnx.Module):
    """Maps normalised images to the ResNet's maps, with all the cells of each token side by side."""

    def __init__(self, resnet: ResNet) -> None:
        self.resnet = resnet

    def __call__(self, x: Map) -> Map:
        stages = zip(self.resnet(x), self.resnet.strides, strict=True)
        return jnp.concatenate(
            [_to_tokens(stage, TOKEN_STRIDE // stride) for stage, stride in stages], axis=-1
        )


class Dinov2(nnx.Module):
    """Maps normalised images to the strides 8, 16 and 32, and to 4 as well for a pyramid that starts there.

    At stride 8, each token is spread over its four cells, beside the ResNet's map.

    Attributes:
        feature_widths: As the function of that name gives them.
        is_detail_frozen: Likewise.
    """

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.resize, self.vit = TokenResize(), ViT(config, rngs=rngs)
        self.detail = ResNet(config, rngs=rngs, stages=DETAIL_STAGES)
        strides, channels = self.detail.strides, self.detail.channels
        width, spread = 2 * config.channels, config.channels
        self.detail_norms = nnx.List([head_norm(count, config) for count in channels])
        self.reduce = linear(self.vit.channels, width, config, rngs)
        self.reduce_norm = nnx.LayerNorm(width, dtype=config.dtype, rngs=rngs)
        self.spread = linear(width, 4 * spread, config, rngs)
        self.strides = (*strides, TOKEN_STRIDE, 2 * TOKEN_STRIDE)
        self.channels = (*channels[:-1], channels[-1] + spread, width, width)
        self.trained_blocks = config.backbone.vit.trained_blocks
        self.feature_widths, self.is_detail_frozen = feature_widths(config), is_detail_frozen(config)

    def __call__(self, images: Map | WithFeatures, *, remat: bool = False) -> list[Map]:
        if isinstance(images, WithFeatures):
            x = jnp.asarray(images.pixels)
            ends = np.cumsum(self.feature_widths[:-1])
            features, *packed = jnp.split(jnp.asarray(images.features, x.dtype), ends, axis=-1)
        else:
            x, packed = images, []
            features = self.vit(compiled_once(self.resize, x), remat=remat)
        if packed:
            stages = [
                _to_cells(y, TOKEN_STRIDE // s) for y, s in zip(packed, self.detail.strides, strict=True)
            ]
        else:
            stages = self.detail(x, remat=remat)
        tokens = self.reduce_norm(self.reduce(features))
        *finer, detail = (norm(stage) for norm, stage in zip(self.detail_norms, stages, strict=True))
        spread = _to_cells(self.spread(tokens), 2)[:, : detail.shape[1], : detail.shape[2]]
        return [*finer, jnp.concatenate([detail, spread], axis=-1), tokens, _halved(tokens)]

    def freeze_pretrained(self) -> None:
        self.vit.freeze(trained_blocks=self.trained_blocks)
        self.detail.freeze_pretrained()


def is_detail_frozen(config: ModelConfig) -> bool:
    """Whether none of the ResNet beside the transformer trains."""
    return config.backbone.has_batch_norm and config.backbone.frozen_stages >= DETAIL_STAGES


def feature_widths(config: ModelConfig) -> tuple[int, ...]:
    """The channels of a token's frozen features: the transformer's, then those of each of the ResNet's maps.

    The ResNet counts only if none of it trains. Without a wholly frozen DINOv2, there are none.
    """
    backbone = config.resolved().backbone
    if backbone.vit.trained_blocks or not backbone.vit.width:
        return ()
    maps = output_channels(config, DETAIL_STAGES) if is_detail_frozen(config) else {}
    return len(TAPS) * backbone.vit.width, *(count * (TOKEN_STRIDE // s) ** 2 for s, count in maps.items())


def _to_cells(x: Map, side: int) -> Map:
    """Pixel shuffle: an equal share of the channels goes to each of side x side cells."""
    batch, rows, columns, channels = x.shape
    cells = x.reshape(batch, rows, columns, side, side, channels // side**2).swapaxes(2, 3)
    return cells.reshape(batch, side * rows, side * columns, cells.shape[-1])


def _to_tokens(x: Map, side: int) -> Map:
    """The inverse of `_to_cells`."""
    batch, height, width, channels = x.shape
    cells = x.reshape(batch, height // side, side, width // side, side, channels).swapaxes(2, 3)
    return cells.reshape(batch, height // side, width // side, side * side * channels)


def _halved(x: Map) -> Map:
    """The mean of each 2 x 2 cells. A last row or column that is lacking counts as 0."""
    x = jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, x.shape[2] % 2), (0, 0)])
    batch, rows, columns, channels = x.shape
    return x.reshape(batch, rows // 2, 2, columns // 2, 2, channels).mean(axis=(2, 4))


def token_shrink() -> Float[np.ndarray, "new old"]:
    """The matrix that shrinks a cell to a patch: each old pixel counts by how much of it a new one covers."""
    old, new = TOKEN_STRIDE, PATCH
    starts, pixels = np.arange(new)[:, None] * old / new, np.arange(old)[None]
    covered = np.minimum(starts + old / new, pixels + 1) - np.maximum(starts, pixels)
    return (covered.clip(0) * new / old).astype(np.float32)
