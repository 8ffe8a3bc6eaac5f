"""DINOv2 as a backbone. Its tokens say what things are, and the first stages of a ResNet where they end."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float, UInt8

from autoassign_jax.config.model import ModelConfig
from autoassign_jax.models.layers import group_norm
from autoassign_jax.models.resnet import ResNet
from autoassign_jax.models.vit import PATCH, TAPS, ViT, linear
from autoassign_jax.ops.compiler import compiled_once
from autoassign_jax.ops.layers import Map
from autoassign_jax.structures import Features, WithFeatures

Image = UInt8[np.ndarray, "_ _ 3"]

TOKEN_STRIDE = 16
"""The transformer sees the image at 14/16 of its size, so that its map has a stride of the pyramid."""
DETAIL_STAGES = 2
"""The ResNet's stages of the strides 4 and 8."""
FEATURE_DTYPE = np.float16
"""Cached features are normalised, so half the memory holds them to three digits."""
ACCELERATOR_BATCH = 8
"""The images whose features a GPU or TPU computes at once. A CPU gains nothing from more than one."""
TOKEN_MULTIPLE = 416
"""The images of such a batch are padded to a multiple of so many tokens, which gives four lengths."""


class TokenResize(nnx.Module):
    """Pads images to whole cells of 16 x 16 pixels, and averages each cell down to a patch."""

    def __call__(self, x: Map) -> Map:
        batch, height, width, _ = x.shape
        x = jnp.pad(x, [(0, 0), (0, -height % TOKEN_STRIDE), (0, -width % TOKEN_STRIDE), (0, 0)])
        rows, columns = x.shape[1] // TOKEN_STRIDE, x.shape[2] // TOKEN_STRIDE
        cells = x.reshape(batch, rows, TOKEN_STRIDE, columns, TOKEN_STRIDE, 3)
        shrink = _area_average(TOKEN_STRIDE, PATCH).astype(x.dtype)
        patches = jnp.einsum("xj,bhywjc->bhywxc", shrink, jnp.einsum("yi,bhiwjc->bhywjc", shrink, cells))
        return patches.reshape(batch, rows * PATCH, columns * PATCH, 3)


class Dinov2(nnx.Module):
    """Maps normalised images to the strides 8, 16 and 32, and to 4 as well for a pyramid that starts there.

    At stride 8, each token is spread over its four cells, beside the ResNet's map.
    """

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.vit = ViT(config, rngs=rngs)
        self.detail = ResNet(config, rngs=rngs, stages=DETAIL_STAGES)
        strides, channels = self.detail.strides, self.detail.channels
        width, spread = 2 * config.channels, config.channels
        self.detail_norms = nnx.List([group_norm(count, config) for count in channels])
        self.reduce = linear(self.vit.channels, width, config, rngs)
        self.reduce_norm = nnx.LayerNorm(width, dtype=config.dtype, rngs=rngs)
        self.spread = linear(width, 4 * spread, config, rngs)
        self.strides = (*strides, TOKEN_STRIDE, 2 * TOKEN_STRIDE)
        self.channels = (*channels[:-1], channels[-1] + spread, width, width)
        self.trained_blocks = config.backbone.vit.trained_blocks

    def __call__(self, images: Map | WithFeatures, *, remat: bool = False) -> list[Map]:
        if isinstance(images, WithFeatures):
            x = jnp.asarray(images.pixels)
            features = jnp.asarray(images.features, x.dtype)
        else:
            x = images
            features = self.vit(compiled_once(TokenResize(), x), remat=remat)
        tokens = self.reduce_norm(self.reduce(features))
        stages = self.detail(x, remat=remat)
        *finer, detail = (norm(stage) for norm, stage in zip(self.detail_norms, stages, strict=True))
        spread = _to_cells(self.spread(tokens))[:, : detail.shape[1], : detail.shape[2]]
        return [*finer, jnp.concatenate([detail, spread], axis=-1), tokens, _halved(tokens)]

    def freeze_pretrained(self) -> None:
        self.vit.freeze(trained_blocks=self.trained_blocks)
        self.detail.freeze_pretrained()

    def feature_extractor(self, normalize: Callable[..., Map]) -> "FeatureExtractor | None":
        """What computes the transformer's features outside the step, unless they change in training."""
        if self.trained_blocks:
            return None
        batch_size = 1 if jax.default_backend() == "cpu" else ACCELERATOR_BATCH
        return FeatureExtractor(self.vit, normalize, batch_size=batch_size)


def _to_cells(x: Map) -> Map:
    """Pixel shuffle: a quarter of the channels goes to each of 2 x 2 cells."""
    batch, rows, columns, channels = x.shape
    cells = x.reshape(batch, rows, columns, 2, 2, channels // 4).swapaxes(2, 3)
    return cells.reshape(batch, 2 * rows, 2 * columns, channels // 4)


def _halved(x: Map) -> Map:
    """The mean of each 2 x 2 cells. A last row or column that is lacking counts as 0."""
    x = jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, x.shape[2] % 2), (0, 0)])
    batch, rows, columns, channels = x.shape
    return x.reshape(batch, rows // 2, 2, columns // 2, 2, channels).mean(axis=(2, 4))


def _area_average(old: int, new: int) -> Float[np.ndarray, "new old"]:
    """The matrix that shrinks one axis: each old pixel counts by how much of it a new one covers."""
    starts, pixels = np.arange(new)[:, None] * old / new, np.arange(old)[None]
    covered = np.minimum(starts + old / new, pixels + 1) - np.maximum(starts, pixels)
    return covered.clip(0) * new / old


class FeatureExtractor:
    """Computes a frozen transformer's features, so that the input pipeline can cache them.

    Attributes:
        batch_size: The most images that one call takes.
    """

    def __init__(self, vit: ViT, normalize: Callable[..., Map], *, batch_size: int) -> None:
        self._vit = jax.device_put(vit)
        self._normalize = jax.jit(normalize)
        self.batch_size = batch_size

    def abstract(self, image_shape: Sequence[int]) -> jax.ShapeDtypeStruct:
        """The shape and dtype of the features of RGB images of this shape."""
        *batch, height, width, _ = image_shape
        shape = *batch, height // TOKEN_STRIDE, width // TOKEN_STRIDE, self._vit.channels
        return jax.ShapeDtypeStruct(shape, FEATURE_DTYPE)

    def __call__(self, images: Sequence[Image]) -> list[Features]:
        """The features of images whose sides are any multiples of `TOKEN_STRIDE`."""
        patches = [compiled_once(TokenResize(), self._normalize(image[None])) for image in images]
        if self.batch_size == 1:
            return [np.asarray(self._vit(x))[0].astype(FEATURE_DTYPE) for x in patches]

        # Images of all sizes share a batch, and a few programs, as token sequences of a padded length.
        embedded = [np.asarray(compiled_once(self._vit.embedding, x))[0] for x in patches]
        length = TOKEN_MULTIPLE * math.ceil(max(map(len, embedded)) / TOKEN_MULTIPLE)
        tokens = np.zeros((self.batch_size, length, embedded[0].shape[1]), embedded[0].dtype)
        valid = np.ones((self.batch_size, length), bool)
        for row, own in enumerate(embedded):
            tokens[row, : len(own)] = own
            valid[row, len(own) :] = False
        taps = np.asarray(self._vit.taps(jnp.asarray(tokens), jnp.asarray(valid)).astype(FEATURE_DTYPE))
        return [
            row[1 : len(own)].reshape(self.abstract(image.shape).shape).copy()
            for row, own, image in zip(taps, embedded, images, strict=False)
        ]


def feature_bytes(architecture: ModelConfig) -> int:
    """The memory that one token's cached features take, or 0 for a backbone that has none to cache."""
    vit = architecture.backbone.vit
    if vit.trained_blocks or not vit.width:
        return 0
    return len(TAPS) * vit.width * np.dtype(FEATURE_DTYPE).itemsize
