"""Five calls whose intermediates take 256 MiB or more, each with a version that is chunked by hand."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

PIECES = 32  # by hand, as many as the guard starts with


class Workload(NamedTuple):
    title: str
    plain: Callable[..., Any]
    by_hand: Callable[..., Any]
    args: tuple[Any, ...]


def _normal(seed: int, *shape: int, scale: float = 1.0) -> jax.Array:
    return jnp.asarray(scale * np.random.default_rng(seed).standard_normal(shape, np.float32))


def _in_pieces(array: jax.Array) -> jax.Array:
    return array.reshape(PIECES, -1, *array.shape[1:])


def _mapped(fn: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    result = lax.map(lambda pieces: fn(*pieces), tuple(map(_in_pieces, arrays)))
    return result.reshape(-1, *result.shape[2:])


def _accumulated(loss: Callable[..., jax.Array], params: Any, *batch: jax.Array) -> Any:
    """The loop of `lax.map`, with a running total in place of a gradient for each piece."""

    def add(total: Any, pieces: Any) -> tuple[Any, None]:
        part = jax.value_and_grad(loss)(params, *pieces)
        return jax.tree.map(lambda a, b: a + b / PIECES, total, part), None

    zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)
    return lax.scan(add, zeros, tuple(map(_in_pieces, batch)))[0]


def nearest_neighbours() -> Workload:
    def nearest(queries: jax.Array, points: jax.Array) -> jax.Array:
        return ((points**2).sum(1) - 2 * queries @ points.T).argmin(1)

    def by_hand(queries: jax.Array, points: jax.Array) -> jax.Array:
        return _mapped(lambda piece: nearest(piece, points), queries)

    return Workload("1-NN, 8,192 x 16,384", nearest, by_hand, (_normal(0, 8192, 32), _normal(1, 16384, 32)))


def matrix_nms() -> Workload:
    def overlaps(masks: jax.Array, some: jax.Array, ranks: jax.Array) -> jax.Array:
        """The IoU of each mask with those of `some` that rank below it."""
        common = masks @ some.T
        iou = common / (masks.sum(1)[:, None] + some.sum(1)[None] - common)
        return jnp.where(jnp.arange(len(masks))[:, None] < ranks[None], iou, 0)

    def decay(iou: jax.Array, worst: jax.Array) -> jax.Array:
        return jnp.exp(-2 * (iou**2 - worst[:, None] ** 2)).min(0)

    def plain(masks: jax.Array, scores: jax.Array) -> jax.Array:
        iou = overlaps(masks, masks, jnp.arange(len(masks)))
        return scores * decay(iou, iou.max(0))

    def by_hand(masks: jax.Array, scores: jax.Array) -> jax.Array:
        ranks = jnp.arange(len(masks))
        worst = _mapped(lambda *piece: overlaps(masks, *piece).max(0), masks, ranks)
        return scores * _mapped(lambda *piece: decay(overlaps(masks, *piece), worst), masks, ranks)

    masks = (_normal(0, 10240, 256) > 0.5).astype("float32")
    return Workload("Matrix NMS of 10,240 masks", plain, by_hand, (masks, jnp.linspace(1, 0.1, len(masks))))


def attention() -> Workload:
    def plain(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        weights = jax.nn.softmax(jnp.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5)
        return jnp.einsum("hqk,khd->qhd", weights, v)

    def by_hand(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return _mapped(lambda piece: plain(piece, k, v), q)

    return Workload(
        "Attention, 4 heads of 6,144 tokens",
        plain,
        by_hand,
        tuple(_normal(seed, 6144, 4, 32) for seed in range(3)),
    )


def cross_entropy_gradient() -> Workload:
    def loss(weights: jax.Array, hidden: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ weights, labels).mean()

    args = _normal(0, 64, 32000, scale=0.2), _normal(1, 4096, 64), jnp.arange(4096) * 7
    return Workload(
        "Cross-entropy gradient, 4,096 x 32,000",
        jax.value_and_grad(loss),
        lambda *args: _accumulated(loss, *args),
        args,
    )


def adam_step() -> Workload:
    optimiser, widths = optax.adam(1e-3), (3, 16, 16, 32, 32, 64, 64)

    def loss(params: Any, x: jax.Array, labels: jax.Array) -> jax.Array:
        for layer, (kernel, bias) in enumerate(params["layers"]):
            strides = (2, 2) if layer in (2, 4) else (1, 1)
            x = lax.conv_general_dilated(x, kernel, strides, "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
            x = jax.nn.relu(x + bias)
        return optax.softmax_cross_entropy_with_integer_labels(x.mean((1, 2)) @ params["head"], labels).mean()

    def step_with(gradient: Callable[..., Any]) -> Callable[..., Any]:
        def step(params: Any, state: Any, *batch: jax.Array) -> Any:
            value, grads = gradient(params, *batch)
            updates, state = optimiser.update(grads, state)
            return optax.apply_updates(params, updates), state, value

        return step

    layers = [
        (
            _normal(seed, 3, 3, width, widths[seed + 1], scale=(4.5 * width) ** -0.5),
            _normal(seed, widths[seed + 1], scale=0.1),
        )
        for seed, width in enumerate(widths[:-1])
    ]
    params = {"layers": layers, "head": _normal(6, 64, 10, scale=0.1)}
    args = params, optimiser.init(params), _normal(7, 256, 64, 64, 3), jnp.arange(256) % 10
    by_hand = step_with(lambda *args: _accumulated(loss, *args))
    return Workload(
        "Adam step of six convolutions, 256 images", step_with(jax.value_and_grad(loss)), by_hand, args
    )


WORKLOADS = (nearest_neighbours, matrix_nms, attention, cross_entropy_gradient, adam_step)
