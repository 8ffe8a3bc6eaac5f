"""A loop that runs some operations of a program on one piece of their arrays after another."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from autoassign_jax.guard.cuts import JOINS, Cut, Piece, run_piece
from autoassign_jax.guard.graph import Graph, Operation, Runnable, Value


@dataclasses.dataclass(eq=False)
class Loop:
    """Operations that run together, on `size` of their `length` rows at a time."""

    steps: list[tuple[Operation, Cut]]
    inputs: list[Value]
    outputs: list[Value]
    joins: list[Cut]  # how each output is put together
    limit: int  # the bytes from which an array counts as large
    # The steps for the graph of one piece. A single row may still hold large arrays, for an inner loop.
    plan_piece: Callable[[Graph], Sequence[Runnable]] = lambda graph: graph.operations

    @functools.cached_property
    def length(self) -> int:
        return math.gcd(*(extent for operation, cut in self.steps for extent in cut.extents(operation)))

    @functools.cached_property
    def size(self) -> int:
        """For pieces of half the limit. A size that divides the length spares compiling a last, short one."""
        cut = [value for operation, how in self.steps if how.axis is not None for value in operation.outputs]
        most = max(1, self.length * self.limit // (2 * max(value.nbytes for value in cut)))
        return next((size for size in range(most, most // 2, -1) if self.length % size == 0), most)

    def run(self, operands: Sequence[Any]) -> list[Any]:
        def add_piece(totals: list[Any], start: Any, size: int) -> list[Any]:
            graph = Graph.of(jax.make_jaxpr(functools.partial(self._parts, size))(start, operands))
            parts = graph.run([start, *operands], self.plan_piece(graph))
            join = functools.partial(_joined, Piece(start, size, self.length))
            return list(map(join, self.joins, totals, parts))

        size, (count, left) = self.size, divmod(self.length, self.size)
        totals = list(map(_empty_total, self.outputs, self.joins))
        totals = lax.fori_loop(0, count, lambda index, totals: add_piece(totals, index * size, size), totals)
        if left:
            totals = add_piece(totals, jnp.asarray(count * size), left)
        return [total.astype(value.aval.dtype) for total, value in zip(totals, self.outputs, strict=True)]

    def _parts(self, size: int, start: Any, operands: Sequence[Any]) -> list[Any]:
        piece, whole = Piece(start, size, self.length), dict(zip(self.inputs, operands, strict=True))
        parts: dict[tuple[Value, int | None], Any] = {}

        def read(value: Value, axis: int | None) -> Any:
            if axis is None:
                return whole.get(value, value.constant)
            if (value, axis) not in parts:
                parts[value, axis] = lax.dynamic_slice_in_dim(
                    read(value, None), *piece.on(value.shape[axis]), axis, allow_negative_indices=False
                )
            return parts[value, axis]

        for operation, cut in self.steps:
            results = run_piece(operation, cut, [read(*operand) for operand in cut.of(operation)], piece)
            parts.update(((value, cut.axis), x) for value, x in zip(operation.outputs, results, strict=True))
        return [parts[value, cut.axis] for value, cut in zip(self.outputs, self.joins, strict=True)]


def _empty_total(value: Value, cut: Cut) -> Any:
    dtype, sharding = value.aval.dtype, value.aval.sharding
    if cut.join and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        dtype = jnp.float32  # a long sum in 16 bits would stop growing
    if not any(sharding.spec):
        return jnp.zeros(value.shape, dtype)
    with jax.sharding.use_abstract_mesh(sharding.mesh):  # outside its mesh, JAX 0.12 ignores the sharding
        return jnp.zeros(value.shape, dtype, out_sharding=sharding)


def _joined(piece: Piece, cut: Cut, total: Any, part: Any) -> Any:
    if cut.axis is not None:
        start, _ = piece.on(total.shape[cut.axis])
        return lax.dynamic_update_slice_in_dim(total, part, start, cut.axis, allow_negative_indices=False)
    part = part.astype(total.dtype)
    return jnp.where(piece.start == 0, part, JOINS[str(cut.join)](total, part))
