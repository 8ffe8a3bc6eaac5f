"""The features of a frozen DINOv2 backbone, computed outside the network so that they can be kept."""

import hashlib
import math
import threading
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, UInt8

from autoassign_jax.config.model import ModelConfig
from autoassign_jax.models.dinov2 import (
    TOKEN_STRIDE,
    Dinov2,
    PackedDetail,
    TokenResize,
    feature_widths,
    is_detail_frozen,
)
from autoassign_jax.models.vit import PATCH
from autoassign_jax.ops.compiler import compiled_once
from autoassign_jax.ops.layers import Map
from autoassign_jax.ops.process import images_per_device
from autoassign_jax.structures import Features, WithFeatures

Image = UInt8[np.ndarray, "_ _ 3"]

FEATURE_DTYPE = np.dtype(np.float16)
"""It holds the features to three digits, in half the memory."""
TOKEN_MULTIPLE = 416
"""The images of a batch are padded to a multiple of so many tokens, which gives four lengths."""


def token_bytes(architecture: ModelConfig) -> int:
    """The memory that a cache takes for each token of an image, or 0 for a backbone with nothing to cache."""
    widths = feature_widths(architecture)
    if not widths:
        return 0
    pixels = 0 if is_detail_frozen(architecture) else 3 * TOKEN_STRIDE**2
    return sum(widths) * FEATURE_DTYPE.itemsize + pixels


class Room:
    """The memory that the caches of a run share."""

    def __init__(self, gib: float) -> None:
        self._left, self._lock = gib * 2**30, threading.Lock()

    def take(self, size: int) -> bool:
        """Whether so many bytes are still free. If so, they no longer are."""
        with self._lock:
            fits = size <= self._left
            self._left -= size * fits
        return fits


class FeatureExtractor:
    """Computes what is frozen in a backbone: for each token, the transformer's part, then the ResNet's.

    Attributes:
        batch_size: The most images that one call takes.
        replaces_pixels: Whether the network needs nothing else of an image.
    """

    def __init__(
        self, backbone: Dinov2, normalize: Callable[..., Map], *, batch_size: int | None = None
    ) -> None:
        self._vit, self._channels = jax.device_put(backbone.vit), sum(backbone.feature_widths)
        self.replaces_pixels = backbone.is_detail_frozen
        self._detail = jax.device_put(PackedDetail(backbone.detail)) if self.replaces_pixels else None
        self._normalize = jax.jit(normalize)
        self.batch_size = batch_size or images_per_device()

    def abstract(self, image_shape: Sequence[int]) -> jax.ShapeDtypeStruct:
        """The shape and dtype of the features of RGB images of this shape."""
        *batch, height, width, _ = image_shape
        shape = *batch, height // TOKEN_STRIDE, width // TOKEN_STRIDE, self._channels
        return jax.ShapeDtypeStruct(shape, FEATURE_DTYPE)

    def __call__(
        self, images: Sequence[Image], sizes: Int[np.ndarray, "images 2"] | None = None
    ) -> list[Features]:
        """The features of images whose sides are multiples of `TOKEN_STRIDE`, with padding beyond `sizes`."""
        sizes = np.array([image.shape[:2] for image in images] if sizes is None else sizes, np.int32)
        inputs = [self._normalize(image[None], size[None]) for image, size in zip(images, sizes, strict=True)]
        parts = [self._tokens([compiled_once(TokenResize(), x) for x in inputs])]
        if self._detail is not None:
            parts.append([np.asarray(compiled_once(self._detail, x))[0] for x in inputs])
        return [
            np.concatenate(own, axis=-1, dtype=FEATURE_DTYPE, casting="unsafe")
            for own in zip(*parts, strict=True)
        ]

    def _tokens(self, patches: Sequence[Map]) -> list[Features]:
        if self.batch_size == 1:
            return [np.asarray(self._vit(x))[0] for x in patches]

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
            row[1 : len(own)].reshape(x.shape[1] // PATCH, x.shape[2] // PATCH, -1)
            for row, own, x in zip(taps, embedded, patches, strict=False)
        ]


class KeptFeatures:
    """Gives padded images their features, and keeps those for the next time, while there is room."""

    def __init__(self, extractor: FeatureExtractor, room: Room) -> None:
        self._extractor, self._room = extractor, room
        self._kept: dict[bytes, Features] = {}

    def __call__(
        self, images: UInt8[np.ndarray, "batch height width 3"], sizes: Int[np.ndarray, "batch 2"]
    ) -> WithFeatures | UInt8[np.ndarray, "batch height width 3"]:
        """Images that are no whole number of tokens stay as they are."""
        if images.shape[1] % TOKEN_STRIDE or images.shape[2] % TOKEN_STRIDE:
            return images
        keys = [_fingerprint(image, size) for image, size in zip(images, sizes, strict=True)]
        found = {key: self._kept[key] for key in keys if key in self._kept}
        new = list({key: row for row, key in enumerate(keys) if key not in found}.values())
        for start in range(0, len(new), self._extractor.batch_size):
            rows = new[start : start + self._extractor.batch_size]
            for row, features in zip(rows, self._extractor(list(images[rows]), sizes[rows]), strict=True):
                found[keys[row]] = features
                if self._room.take(features.nbytes):
                    self._kept[keys[row]] = features
        return WithFeatures(images, np.stack([found[key] for key in keys]))


def _fingerprint(image: Image, size: Int[np.ndarray, "2"]) -> bytes:
    return hashlib.sha256(np.array([*image.shape, *size]).tobytes() + image.tobytes()).digest()
