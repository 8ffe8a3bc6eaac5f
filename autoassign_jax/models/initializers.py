"""Initial weights, made by NumPy from JAX's keys.

JAX would compile a program for each shape of tensor, which takes half a minute even for a small network.
"""

from collections.abc import Callable

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

Shape = tuple[int, ...]


def constant(shape: Shape, value: float) -> Float[Array, "..."]:
    return jax.device_put(np.full(shape, value, np.float32))


def normal(shape: Shape, std: float, rngs: nnx.Rngs) -> Float[Array, "..."]:
    return _draw(lambda generator: std * generator.standard_normal(shape, np.float32), shape, rngs)


def uniform(shape: Shape, bound: float, rngs: nnx.Rngs) -> Float[Array, "..."]:
    """Values from -bound to bound."""
    return _draw(lambda generator: bound * (2 * generator.random(shape, np.float32) - 1), shape, rngs)


def _draw(sample: Callable[[np.random.Generator], np.ndarray], shape: Shape, rngs: nnx.Rngs) -> Array:
    def on_host(seed: Array) -> np.ndarray:
        return sample(np.random.default_rng(np.asarray(seed)))

    seed = jax.random.key_data(rngs.params())
    if isinstance(seed, jax.core.Tracer):  # under `eval_shape` nothing is drawn, under `jit` the same values
        like = jax.ShapeDtypeStruct(shape, np.float32)
        return jax.pure_callback(on_host, like, seed, vmap_method="sequential")
    return jax.device_put(on_host(seed))
