"""Loops over the boxes of one image, a chunk at a time, so that memory does not grow with the boxes.

On a CPU the chunks are small, and a loop stops after the last real box. A GPU would ask the host in every
round whether to go on, so accelerators go through all slots, in chunks so large that most images need one.
The platform that a program is compiled for decides.

The loops work on rows of points, along which a CPU's vector arithmetic runs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from autoassign_jax.geometry import Box, Mask, PerPoint
from autoassign_jax.ops.compiler import cpu_barrier
from autoassign_jax.structures import Scalar, Targets

T = TypeVar("T")
PerClass = Float[Array, "classes points"]
Rows = Float[Array, "batch channels points"]
Term = Callable[[Any, Any, Box], Scalar]

WIDE_CHUNK = 128
"""The most boxes in an accelerator's chunk. COCO's fullest image has 93."""


def join_levels(levels: Sequence[Float[Array, "batch _h _w channels"]], *, stored: bool = False) -> Rows:
    """All levels side by side, in float32. Large results are best `stored` before any arithmetic."""
    rows = [x.reshape(len(x), x.shape[1] * x.shape[2], x.shape[3]).swapaxes(1, 2) for x in levels]
    joined = jnp.concatenate(rows, axis=2, dtype=jnp.float32)
    return cpu_barrier(joined) if stored else joined  # arithmetic fused into a transpose is slow


def times_each_row(rows: Rows, factors: Float[Array, "batch points"]) -> Rows:
    """`rows * factors[:, None]`."""
    # The barrier keeps the gradient's arithmetic out of its sum over the rows, where it runs far slower.
    return rows * cpu_barrier(jnp.broadcast_to(factors[:, None], rows.shape))


def real_boxes(targets: Targets, size: int) -> Targets:
    """One image's boxes as the loops take them: (chunks, size, ...), the real ones first and in order."""
    valid = jnp.asarray(targets.valid, bool)
    chunks = max(1, -(-len(valid) // size))
    slots = jnp.where(valid, jnp.cumsum(valid, dtype=jnp.int32) - 1, chunks * size)

    def gather(values: Any, dtype: Any) -> Array:
        values = jax.lax.stop_gradient(jnp.asarray(values).astype(dtype))
        packed = jnp.zeros((chunks * size, *values.shape[1:]), dtype).at[slots].set(values, mode="drop")
        return packed.reshape(chunks, size, *values.shape[1:])

    return Targets(gather(targets.boxes, jnp.float32), gather(targets.labels, jnp.int32), gather(valid, bool))


def max_over_boxes(function: Callable[[Box], PerPoint], least: PerPoint, chunks: Targets) -> PerPoint:
    """The largest of `least` and `function(box)` over the real boxes, without a gradient.

    The empty boxes that fill a chunk must give no more than `least`.
    """

    def narrow(best: Array, chunk: Targets) -> Array:
        return functools.reduce(jnp.maximum, [function(box) for box in jnp.asarray(chunk.boxes)], best)

    def wide(best: Array, chunk: Targets) -> Array:
        return jnp.maximum(best, jax.vmap(function)(jnp.asarray(chunk.boxes)).max(axis=0))

    return _fold(narrow, wide, least, chunks)


def paint_boxes(
    function: Callable[[Box, Array], tuple[PerPoint, Mask]], table: PerClass, chunks: Targets
) -> PerClass:
    """For each real box in turn: `values, mask = function(box, label); table[label, mask] = values[mask]`.

    So where two boxes of one class share a point, the later one wins. There is no gradient.
    """

    def strokes(chunk: Targets) -> tuple[Array, Array]:
        return jax.vmap(function)(jnp.asarray(chunk.boxes), jnp.asarray(chunk.labels))

    def narrow(table: Array, chunk: Targets) -> Array:
        values, masks = strokes(chunk)
        for slot, label in enumerate(chunk.labels):
            row = jnp.where(masks[slot] & chunk.valid[slot], values[slot], table[label])
            table = jax.lax.dynamic_update_index_in_dim(table, row, label, axis=0)
        return table

    def wide(table: Array, chunk: Targets) -> Array:
        values, masks = strokes(chunk)
        masks &= chunk.valid[:, None]
        later_of_its_class = jnp.triu(chunk.labels[:, None] == chunk.labels[None], 1)
        wins = masks & ~_any_of(later_of_its_class, masks)
        members = _members(chunk, len(table))
        return jnp.where(_any_of(members, masks), _sum_of(members, jnp.where(wins, values, 0)), table)

    return _fold(narrow, wide, table, chunks)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def sum_over_boxes(term: Term, per_class: PyTree, shared: PyTree, chunks: Targets) -> Scalar:
    """The sum of `term(per_class[label], shared, box)` over the real boxes, with its gradient."""

    def narrow(total: Array, chunk: Targets) -> Array:
        return _add_rows(total, _for_each_box(term, per_class, shared, chunk))

    def wide(total: Array, chunk: Targets) -> Array:
        return total + _for_each_box(term, per_class, shared, chunk).sum()

    return _fold(narrow, wide, jnp.float32(0), chunks)


@sum_over_boxes.defjvp
def _sum_over_boxes_jvp(term: Term, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The gradient is added up on the way, so that no loop has to be stored and run backwards."""
    per_class, shared, chunks = primals
    with_gradient = jax.value_and_grad(term, (0, 1))

    def narrow(carry: Any, chunk: Targets) -> Any:
        total, class_grads, shared_grads = carry
        values, (by_row, by_shared) = _for_each_box(with_gradient, per_class, shared, chunk)
        class_grads = jax.tree.map(lambda grad, rows: grad.at[chunk.labels].add(rows), class_grads, by_row)
        return _add_rows(total, values), class_grads, jax.tree.map(_add_rows, shared_grads, by_shared)

    def wide(carry: Any, chunk: Targets) -> Any:
        values, (by_row, by_shared) = _for_each_box(with_gradient, per_class, shared, chunk)
        by_class = jax.tree.map(lambda x, rows: _sum_of(_members(chunk, len(x)), rows), per_class, by_row)
        sums = values.sum(), by_class, jax.tree.map(lambda rows: rows.sum(axis=0), by_shared)
        return jax.tree.map(jnp.add, carry, sums)

    zeros = jax.tree.map(jnp.zeros_like, (jnp.float32(0), per_class, shared))
    total, *grads = _fold(narrow, wide, zeros, chunks)
    pairs = zip(jax.tree.leaves(grads), jax.tree.leaves(tangents[:2]), strict=True)
    return total, sum(((grad * tangent).sum() for grad, tangent in pairs), jnp.float32(0))


def _fold(narrow: Callable[[T, Targets], T], wide: Callable[[T, Targets], T], start: T, chunks: Targets) -> T:
    """Update `start` with each chunk: by `narrow` on a CPU, and by `wide` elsewhere."""
    return jax.lax.platform_dependent(
        start,
        chunks,
        cpu=functools.partial(_fold_real_chunks, narrow),
        default=functools.partial(_fold_all_slots, wide),
    )


def _fold_real_chunks(update: Callable[[T, Targets], T], start: T, chunks: Targets) -> T:
    def body(index: Array, carry: T) -> T:
        return update(carry, jax.tree.map(lambda x: x[index], chunks))

    return jax.lax.fori_loop(0, chunks.valid[:, 0].sum(), body, start)


def _fold_all_slots(update: Callable[[T, Targets], T], start: T, chunks: Targets) -> T:
    slots = chunks.valid.size
    count = -(-slots // WIDE_CHUNK)
    size = -(-slots // count)

    def widened(x: Array) -> Array:
        rows = x.reshape(slots, *x.shape[2:])
        padding = [(0, count * size - slots)] + [(0, 0)] * (rows.ndim - 1)
        return jnp.pad(rows, padding).reshape(count, size, *x.shape[2:])

    return jax.lax.scan(
        lambda carry, chunk: (update(carry, chunk), None), start, jax.tree.map(widened, chunks)
    )[0]


def _for_each_box(function: Callable[..., T], per_class: PyTree, shared: PyTree, chunk: Targets) -> T:
    """The results for a chunk's boxes, stacked. Those of empty slots are 0, whatever a user's term gives."""

    def one_box(box: ArrayLike, label: ArrayLike, valid: ArrayLike) -> T:
        results = function(jax.tree.map(lambda x: x[label], per_class), shared, box)
        return jax.tree.map(lambda x: jnp.where(valid, x, 0), results)

    return jax.vmap(one_box)(*chunk)


def _add_rows(total: Array, rows: Array) -> Array:
    """Written out, and not fused: XLA:CPU is many times slower at a reduction over so short an axis."""
    return sum(cpu_barrier(rows), total)


def _members(chunk: Targets, classes: int) -> Bool[Array, "classes boxes"]:
    return jnp.arange(classes)[:, None] == chunk.labels[None]


def _sum_of(picks: Bool[Array, "sums boxes"], rows: Float[Array, "boxes n"]) -> Float[Array, "sums n"]:
    """A matrix product, since a scatter is a loop on a TPU, and adds in a changing order on a GPU."""
    return jnp.matmul(picks.astype(rows.dtype), rows, precision="highest")


def _any_of(picks: Bool[Array, "sums boxes"], rows: Bool[Array, "boxes n"]) -> Bool[Array, "sums n"]:
    return picks.astype(jnp.bfloat16) @ rows.astype(jnp.bfloat16) > 0
