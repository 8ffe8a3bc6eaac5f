"""Multi-head self-attention."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

Heads = Float[Array, "batch tokens heads width"]


def attention(
    query: Heads, key: Heads, value: Heads, valid: Bool[Array, "batch tokens"] | None = None
) -> Heads:
    """softmax(query key^T / sqrt(width)) value. The weights are normalised last, where they are fewest."""
    query, key, value = (x.swapaxes(1, 2) for x in (query / math.sqrt(query.shape[-1]), key, value))
    logits = (query @ key.swapaxes(2, 3)).astype(jnp.float32)
    if valid is not None:
        logits = jnp.where(valid[:, None, None], logits, -jnp.inf)
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True)))
    attended = (weights.astype(value.dtype) @ value) / weights.sum(axis=-1, keepdims=True)
    return attended.astype(value.dtype).swapaxes(1, 2)
