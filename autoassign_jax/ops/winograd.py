"""3x3 convolution by Winograd's method. F(4x4, 3x3) takes 36 products per tile where the plain way takes 144.

    output tile = A^T [ (G kernel G^T) * (B^T input tile B) ] A        (Lavin and Gray, 2016)

Over many tiles and channels, each transform is one matrix product, and `*` is 36 of them. Transforming the
kernel costs the same for any number of pixels, so small maps use F(2x2, 3x3): 16 products in place of 36.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from autoassign_jax.ops.compiler import barrier

Maps = list[Float[Array, "batch _h _w channels"]]
Kernel = Float[Array, "3 3 inputs outputs"]


class Tiling(NamedTuple):
    side: int
    min_pixels: int
    """With fewer pixels, transforming the kernel costs more than the products save."""
    A: Float[np.ndarray, "products pixels"]
    G: Float[np.ndarray, "products 9"]
    B: Float[np.ndarray, "products products"]


def _tiling(points: tuple[float, ...], min_pixels: int) -> Tiling:
    """The method that samples its polynomials at `points`, and at infinity."""

    def powers(count: int) -> Float[np.ndarray, "samples count"]:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    side = len(points) - 1
    # Kronecker squares apply a transform along both axes of a flattened tile at once.
    matrices = (np.kron(m, m) for m in (powers(side), powers(3), np.linalg.inv(powers(side + 2))))
    return Tiling(side, min_pixels, *matrices)


TILINGS = _tiling((0.0, 0.625, -0.625, 1.5, -1.5), 600), _tiling((0.0, 1.0, -1.0), 160)
"""Fastest first. The points of the first round less than the usual 0, 1, -1, 2, -2."""


def tiling_for(maps: Maps, kernel: Float[Array, "size size inputs outputs"], stride: int) -> Tiling | None:
    """The fastest tiling, or None where this method does not apply or does not pay off."""
    pixels = sum(x.size // x.shape[-1] for x in maps) if len(kernel) == 3 and stride == 1 else 0
    return next((tiling for tiling in TILINGS if pixels >= tiling.min_pixels), None)


def forward(maps: Maps, kernel: Kernel, tiling: Tiling) -> Maps:
    """The convolution of each map, padded by 1."""
    products = _input_tiles(maps, tiling) @ _kernel_tiles(kernel, tiling.G)
    return _stitch(_transform(tiling.A.T, products), maps, size=tiling.side)


def backward(maps: Maps, kernel: Kernel, grads: Maps, tiling: Tiling) -> tuple[Maps, Kernel]:
    """The gradients of `forward` for its maps and its kernel.

    <grads, conv(maps, kernel)> = <maps, conv(grads, mirrored kernel)>. Both gradients are read off the
    right-hand side, so they share the transform of `grads`, and overlapping tiles never need adding up.
    """
    side, _, A, G, _ = tiling
    grad_tiles = _input_tiles(grads, tiling)
    products = jnp.einsum("pto,pio->pti", grad_tiles, _kernel_tiles(kernel, G[:, ::-1]))
    map_tiles = _transform(A, windows(maps, size=side, step=side, margin=0))
    kernel_grad = _transform(G.T[::-1], jnp.einsum("pti,pto->pio", map_tiles, grad_tiles))
    return _stitch(_transform(A.T, products), maps, size=side), kernel_grad.reshape(kernel.shape)


def _input_tiles(maps: Maps, tiling: Tiling) -> Float[Array, "products tiles channels"]:
    return _transform(tiling.B.T, windows(maps, size=tiling.side + 2, step=tiling.side, margin=1))


def _kernel_tiles(kernel: Kernel, matrix: Float[np.ndarray, "products 9"]) -> Float[Array, "products i o"]:
    return _transform(matrix, kernel.reshape(9, *kernel.shape[2:]))


def _transform(matrix: Float[np.ndarray, "new old"], x: Float[Array, "old a b"]) -> Float[Array, "new a b"]:
    return (matrix.astype(x.dtype) @ x.reshape(len(x), -1)).reshape(-1, *x.shape[1:])


def windows(
    maps: Maps, *, size: int, step: int, margin: int, window_major: bool = False
) -> Float[Array, "_ _ channels"]:
    """The size x size windows of all maps, `step` apart, from `margin` before the corner; zero outside.

    The axes are (position in the window, window, channel), or with the first two swapped. One gather of whole
    rows of channels, with constant indices, compiles and runs faster than a slice for each position.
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


def _stitch(tiles: Float[Array, "positions tiles channels"], like: Maps, *, size: int) -> Maps:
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
