"""Computing a frozen backbone's features outside the step, so that the input pipeline can keep them."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import UInt8

from autoassign_jax.config.model import ModelConfig
from autoassign_jax.config.training import Config
from autoassign_jax.models.autoassign import AutoAssign
from autoassign_jax.models.backbones.dinov2 import TOKEN_STRIDE, Dinov2, TokenResize
from autoassign_jax.models.backbones.vit import TAPS
from autoassign_jax.models.tensors import blank_model, with_weights
from autoassign_jax.ops.shared import compiled_once
from autoassign_jax.structures import Extract, Features
from autoassign_jax.training.state import TrainState

FEATURE_DTYPE = np.float16
"""The features are normalised, so half the memory holds them to three digits."""
TOKEN_MULTIPLE = 416
"""The views that share a batch on an accelerator are padded to one of four lengths."""

Images = Sequence[UInt8[np.ndarray, "_ _ 3"]]


def caches_features(config: Config, architecture: ModelConfig) -> bool:
    return bool(config.data.cached_views and feature_bytes(architecture))


def feature_bytes(architecture: ModelConfig) -> int:
    """The memory that one token's features take, or 0 for a backbone whose features cannot be kept."""
    vit = architecture.backbone.vit
    return 0 if vit.trained_blocks else len(TAPS) * (vit.width or 0) * np.dtype(FEATURE_DTYPE).itemsize


def feature_shape(architecture: ModelConfig, image_shape: tuple[int, ...]) -> tuple[int, ...]:
    return *(side // TOKEN_STRIDE for side in image_shape), len(TAPS) * (architecture.backbone.vit.width or 0)


def feature_extractor(architecture: ModelConfig, state: TrainState, *, batch_size: int) -> Extract:
    """Computes the features of views. It holds a copy of the weights, since steps use up theirs."""
    arrays = state.buffers | state.params
    copies = {name: jax.device_put(np.array(x.addressable_data(0))) for name, x in arrays.items()}  # type: ignore[union-attr]
    model: AutoAssign = with_weights(blank_model(architecture), copies)
    backbone, normalize = model.backbone, jax.jit(model.normalize)
    assert isinstance(backbone, Dinov2)

    def one_by_one(images: Images) -> list[Features]:
        return [
            np.asarray(backbone.features(normalize(x[None], None)))[0].astype(FEATURE_DTYPE) for x in images
        ]

    def batched(images: Images) -> list[Features]:
        """Images of all sizes share a batch, and a few programs, as token sequences of a padded length."""
        patches = [compiled_once(TokenResize(), normalize(x[None], None)) for x in images]
        embedded = [np.asarray(compiled_once(backbone.vit.embedding, x))[0] for x in patches]
        length = TOKEN_MULTIPLE * math.ceil(max(map(len, embedded)) / TOKEN_MULTIPLE)
        tokens = np.zeros((batch_size, length, embedded[0].shape[1]), embedded[0].dtype)
        valid = np.ones((batch_size, length), bool)
        for row, own in enumerate(embedded):
            tokens[row, : len(own)], valid[row, len(own) :] = own, False
        taps = np.asarray(backbone.vit.taps(jnp.asarray(tokens), jnp.asarray(valid)).astype(FEATURE_DTYPE))
        return [
            row[1 : len(own)].reshape(feature_shape(architecture, image.shape[:2])).copy()
            for row, own, image in zip(taps, embedded, images, strict=False)
        ]

    return Extract(batched if batch_size > 1 else one_by_one, batch_size)
