"""Box geometry. A box is its four coordinates x1, y1, x2, y2, each an array; the arrays broadcast."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Float

Corners = Sequence[Float[Array, "..."]] | Float[Array, "4 ..."]

MIN_AREA = 1e-6
"""The least area that anything is divided by."""


def area(box: Corners) -> Float[Array, "..."]:
    return (box[2] - box[0]) * (box[3] - box[1])


def iou(a: Corners, b: Corners) -> Float[Array, "..."]:
    """Intersection over union."""
    intersection, union = _intersection_and_union(a, b)
    return intersection / union


def giou_loss(a: Corners, b: Corners) -> Float[Array, "..."]:
    """1 - GIoU, where GIoU = IoU - (hull - union) / hull and the hull encloses both (Rezatofighi, 2019)."""
    intersection, union = _intersection_and_union(a, b)
    width, height = (jnp.maximum(a[i + 2], b[i + 2]) - jnp.minimum(a[i], b[i]) for i in (0, 1))
    hull = jnp.maximum(width * height, MIN_AREA)
    return 1 - (intersection / union - (hull - union) / hull)


def _intersection_and_union(a: Corners, b: Corners) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    width, height = (jnp.minimum(a[i + 2], b[i + 2]) - jnp.maximum(a[i], b[i]) for i in (0, 1))
    # Unlike `maximum`, `where` passes the whole gradient at exactly 0, as the reference's clamp does.
    intersection = jnp.where(width >= 0, width, 0) * jnp.where(height >= 0, height, 0)
    return intersection, jnp.maximum(area(a) + area(b) - intersection, MIN_AREA)
