"""3x3 convolution by Winograd's F(4x4, 3x3): 36 products per 4x4 tile where the plain way takes 144.

    output tile = A^T [ (G kernel G^T) * (B^T input tile B) ] A        (Lavin and Gray, 2016)

Over many tiles and channels, each transform is one matrix product, and `*` is 36 of them.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from autoassign_jax.ops.windows import Maps, stitch, windows

TILE = 4
POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)
"""Where the polynomials are sampled, besides infinity. These round less than the usual 0, 1, -1, 2, -2."""
MIN_PIXELS = 600
"""With fewer pixels, transforming the kernel costs more than the products save."""

Kernel = Float[Array, "3 3 inputs outputs"]


def _powers(count: int) -> Float[np.ndarray, "6 count"]:
    """Evaluates a polynomial with `count` coefficients at the points, and at infinity."""
    return np.vstack([np.vander(POINTS, count, increasing=True), np.eye(count)[-1]])


# Kronecker squares apply a transform along both axes of a flattened tile at once.
A, G, B = (np.kron(m, m) for m in (_powers(TILE), _powers(3), np.linalg.inv(_powers(TILE + 2))))


def pays_off(maps: Maps, kernel: Float[Array, "size size inputs outputs"], stride: int) -> bool:
    """Whether this method applies, and is the fastest."""
    return len(kernel) == 3 and stride == 1 and sum(x.size // x.shape[-1] for x in maps) >= MIN_PIXELS


def forward(maps: Maps, kernel: Kernel) -> Maps:
    """The convolution of each map, padded by 1."""
    products = _input_tiles(maps) @ _kernel_tiles(kernel)
    return stitch(_transform(A.T, products), maps, size=TILE)


def backward(maps: Maps, kernel: Kernel, grads: Maps) -> tuple[Maps, Kernel]:
    """The gradients of `forward` for its maps and its kernel.

    <grads, conv(maps, kernel)> = <maps, conv(grads, mirrored kernel)>. Both gradients are read off the
    right-hand side, so they share the transform of `grads`, and overlapping tiles never need adding up.
    """
    grad_tiles = _input_tiles(grads)
    products = jnp.einsum("pto,pio->pti", grad_tiles, _kernel_tiles(kernel, mirrored=True))
    map_tiles = _transform(A, windows(maps, size=TILE, step=TILE, margin=0))
    kernel_grad = _transform(G.T[::-1], jnp.einsum("pti,pto->pio", map_tiles, grad_tiles))
    return stitch(_transform(A.T, products), maps, size=TILE), kernel_grad.reshape(kernel.shape)


def _input_tiles(maps: Maps) -> Float[Array, "36 tiles channels"]:
    return _transform(B.T, windows(maps, size=TILE + 2, step=TILE, margin=1))


def _kernel_tiles(kernel: Kernel, *, mirrored: bool = False) -> Float[Array, "36 inputs outputs"]:
    return _transform(G[:, ::-1] if mirrored else G, kernel.reshape(9, *kernel.shape[2:]))


def _transform(matrix: Float[np.ndarray, "new old"], x: Float[Array, "old a b"]) -> Float[Array, "new a b"]:
    return (matrix.astype(x.dtype) @ x.reshape(len(x), -1)).reshape(-1, *x.shape[1:])
