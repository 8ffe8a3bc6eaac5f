"""Cut feature maps into windows and put them back together, by gathering whole rows of channels.

One gather with constant indices compiles faster, and runs faster, than a slice per window position.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from autoassign_jax.ops.barriers import barrier

Maps = list[Float[Array, "batch _h _w channels"]]


def windows(
    maps: Maps, *, size: int, step: int, margin: int, window_major: bool = False
) -> Float[Array, "_ _ channels"]:
    """The size x size windows of all maps, `step` apart, from `margin` before the corner; zero outside.

    The axes are (position in the window, window, channel), or with the first two swapped.
    """
    indices, offset = [], 0
    for x in maps:
        batch, height, width, _ = x.shape
        ids = offset + np.arange(batch * height * width, dtype=np.int32).reshape(batch, height, width)
        ids = np.pad(ids, ((0, 0), (margin, size), (margin, size)), constant_values=-1)
        views = np.lib.stride_tricks.sliding_window_view(ids, (size, size), axis=(1, 2))
        indices.append(views[:, :height:step, :width:step].reshape(-1, size * size))
        offset += batch * height * width
    index = np.concatenate(indices) if window_major else np.concatenate(indices).T
    # A reshape that is fused into a gather makes it divide to find each element, and run far slower.
    rows = barrier(jnp.concatenate([x.reshape(-1, x.shape[-1]) for x in maps]))
    return barrier(jnp.where((index >= 0)[..., None], _take(rows, np.maximum(index, 0)), 0))


def stitch(tiles: Float[Array, "positions tiles channels"], like: Maps, *, size: int) -> Maps:
    """The inverse of `windows(maps, size=size, step=size, margin=0)`, for maps as large as `like`."""
    rows, maps, offset = tiles.reshape(-1, tiles.shape[-1]), [], 0
    for x in like:
        batch, height, width, _ = x.shape
        down, across = -(-height // size), -(-width // size)
        image, row, column = np.ogrid[:batch, :height, :width]
        tile = offset + (image * down + row // size) * across + column // size
        index = (row % size * size + column % size) * tiles.shape[1] + tile
        maps.append(_take(rows, index.astype(np.int32).ravel()).reshape(batch, height, width, -1))
        offset += batch * down * across
    return maps


def _take(rows: Float[Array, "rows channels"], index: Int[np.ndarray, "*shape"]) -> Array:
    return rows.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
