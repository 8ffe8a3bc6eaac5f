"""The vision transformer of DINOv2 (Oquab et al., 2023), for images of any multiple of its patch size."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from autoassign_jax.config.model import HEAD_WIDTH, ModelConfig
from autoassign_jax.models.layers import NO_DECAY, Frozen, layer_norm
from autoassign_jax.ops.compiler import compiled_once, recomputed
from autoassign_jax.ops.initializers import constant, full, normal, single_key
from autoassign_jax.ops.layers import Heads, Map, attention

PATCH = 14
TABLE_SIDE = 37
"""The position table is that of an image of 518 x 518 pixels."""
MLP_RATIO = 4
NORM_EPSILON = 1e-6
INIT_STD = 0.02
CUBIC = -0.75
"""The constant of PyTorch's bicubic interpolation. JAX's is -0.5."""
TAPS = (0.5, 0.75, 1.0)
"""The features are the tokens after these shares of the blocks. Earlier ones know better where things are."""

Tokens = Float[Array, "batch tokens width"]


def linear(inputs: int, outputs: int, config: ModelConfig, rngs: nnx.Rngs) -> nnx.Linear:
    initializers = {"kernel_init": normal(INIT_STD), "bias_init": constant(0)}
    return nnx.Linear(inputs, outputs, dtype=config.dtype, rngs=single_key(rngs.params()), **initializers)  # type: ignore[arg-type]


class TableResize(nnx.Module):
    """Stretches the position table over an image's patches."""

    def __call__(
        self, table: Float[Array, "side side width"], rows: int, columns: int
    ) -> Float[Array, "#batch rows columns width"]:
        positions = jnp.einsum("yi,ijc->yjc", bicubic(TABLE_SIDE, rows), table)
        return jnp.einsum("xj,yjc->yxc", bicubic(TABLE_SIDE, columns), positions)[None]


class Embedding(nnx.Module):
    """Maps images to a class token and a token for each patch, with their positions added."""

    def __init__(self, width: int, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.patches = linear(PATCH * PATCH * 3, width, config, rngs)
        self.class_token = nnx.Param(full((width,), 0), tag=NO_DECAY)
        self.positions = nnx.Param(full((TABLE_SIDE, TABLE_SIDE, width), 0), tag=NO_DECAY)
        self.stretch = TableResize()

    def __call__(self, x: Map) -> Tokens:
        batch, rows, columns = x.shape[0], x.shape[1] // PATCH, x.shape[2] // PATCH
        patches = x.reshape(batch, rows, PATCH, columns, PATCH, 3).swapaxes(2, 3)
        tokens = self.patches(patches.reshape(batch, rows * columns, PATCH * PATCH * 3))
        positions = self.stretch(self.positions[...], rows, columns)
        tokens += positions.reshape(len(positions), rows * columns, -1).astype(tokens.dtype)
        class_token = jnp.broadcast_to(self.class_token[...], (batch, 1, tokens.shape[-1]))
        return jnp.concatenate([class_token.astype(tokens.dtype), tokens], axis=1)


class Attention(nnx.Module):
    def __call__(
        self, query: Heads, key: Heads, value: Heads, valid: Bool[Array, "batch tokens"] | None
    ) -> Heads:
        return attention(query, key, value, valid)


class TransformerBlock(nnx.Module):
    """Self-attention, then an MLP. Each reads normalised tokens, and adds its scaled result to them."""

    def __init__(self, width: int, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.swiglu = config.backbone.vit.swiglu
        hidden = 8 * math.ceil(MLP_RATIO * width * 2 // 3 / 8) if self.swiglu else MLP_RATIO * width
        self.attention_norm, self.mlp_norm = (
            layer_norm(width, config, epsilon=NORM_EPSILON) for _ in range(2)
        )
        self.qkv, self.mix = linear(width, 3 * width, config, rngs), linear(width, width, config, rngs)
        self.attend = Attention()
        self.up = linear(width, 2 * hidden if self.swiglu else hidden, config, rngs)
        self.down = linear(hidden, width, config, rngs)
        self.attention_scale = nnx.Param(full((width,), 1), tag=NO_DECAY)
        self.mlp_scale = nnx.Param(full((width,), 1), tag=NO_DECAY)

    def __call__(self, x: Tokens, valid: Bool[Array, "batch tokens"] | None = None) -> Tokens:
        batch, count, width = x.shape
        qkv = self.qkv(self.attention_norm(x)).reshape(batch, count, 3, width // HEAD_WIDTH, HEAD_WIDTH)
        attended = self.attend(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], valid).reshape(x.shape)
        x += self.mix(attended) * self.attention_scale[None, None].astype(x.dtype)

        hidden = self.up(self.mlp_norm(x))
        if self.swiglu:
            gate, value = jnp.split(hidden, 2, axis=-1)
            hidden = jax.nn.silu(gate) * value
        else:
            hidden = hidden * (1 + jax.lax.erf(hidden / math.sqrt(2))) / 2  # GELU
        return x + self.down(hidden) * self.mlp_scale[None, None].astype(x.dtype)


class ViT(nnx.Module):
    """Maps normalised images to a map with, for each patch, the normalised tokens of all `TAPS`."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        count, width = config.backbone.vit.blocks, config.backbone.vit.width
        assert count and width
        self.embedding = Embedding(width, config, rngs=rngs)
        self.blocks = nnx.List([TransformerBlock(width, config, rngs=rngs) for _ in range(count)])
        self.norm = layer_norm(width, config, epsilon=NORM_EPSILON)
        self.channels = len(TAPS) * width

    def __call__(self, x: Map, *, remat: bool = False) -> Map:
        taps = self.taps(compiled_once(self.embedding, x), remat=remat)
        return taps[:, 1:].reshape(x.shape[0], x.shape[1] // PATCH, x.shape[2] // PATCH, self.channels)

    def taps(
        self, embedded: Tokens, valid: Bool[Array, "batch tokens"] | None = None, *, remat: bool = False
    ) -> Float[Array, "batch tokens channels"]:
        """The features of embedded images. Tokens that are not `valid` are padding, and change nothing."""
        tokens = [embedded]
        for block in self.blocks:
            tokens.append(recomputed(block, tokens[-1]) if remat else compiled_once(block, tokens[-1], valid))
        taps = [compiled_once(self.norm, tokens[math.ceil(tap * len(self.blocks))]) for tap in TAPS]
        return jnp.concatenate(taps, axis=-1)

    def freeze(self, *, trained_blocks: int) -> None:
        """Stop training all but the last blocks. The embedding trains only if every block does."""
        if trained_blocks >= len(self.blocks):
            return
        parts = [self.embedding, *self.blocks[:-trained_blocks]] if trained_blocks else [self]
        for part in parts:
            for _, layer in list(nnx.iter_modules(part)):
                for name, value in list(vars(layer).items()):
                    if isinstance(value, nnx.Param):
                        setattr(layer, name, Frozen(value.get_value()))


def bicubic(old: int, new: int) -> Float[np.ndarray, "new old"]:
    """The matrix that resizes one axis as PyTorch does, without antialiasing or aligned corners."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres) + np.arange(-1, 3)
    d = abs(taps - centres)
    weights = np.where(d <= 1, ((CUBIC + 2) * d - CUBIC - 3) * d * d + 1, CUBIC * (((d - 5) * d + 8) * d - 4))
    matrix = np.zeros((new, old), np.float32)
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1).astype(int)), weights)
    return matrix
