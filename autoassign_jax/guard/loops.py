"""Rewriting a program as loops over pieces, so that its large intermediates are never whole.

One axis of the largest intermediate is followed through the program, backwards and forwards. The operations
on it form one loop, unless some need a result of that loop whole, as batch norm needs the batch's mean. Those
form a later loop, which reads the small arrays of earlier ones, and computes the large ones again.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from autoassign_jax.guard.cuts import JOINS, POINTWISE, Cut, Piece, cuts_of, run_piece
from autoassign_jax.guard.graph import Graph, Operation, Value, bodies_in

_WORTH_A_LOOP = 4  # times the limit: a smaller array is cut only along with a larger one
_MAX_DEPTH = 3  # of loops in loops
_MAX_REPEATS = 24  # how often, on average, the loops on one axis may compute each of their operations
_NESTING = 1.15  # what a loop costs, beside one that needs no inner loop
_FUSED = POINTWISE | {"broadcast_in_dim", "iota", "reshape", "squeeze", "transpose"}  # XLA needs no help here

Choices = dict[Operation, Cut]


@dataclasses.dataclass(eq=False)
class Loop:
    """Operations that run together, on `size` of their `length` rows at a time."""

    steps: list[tuple[Operation, Cut]]
    inputs: list[Value]
    outputs: list[Value]
    joins: list[Cut]  # how each output is put together
    limit: int
    depth: int = 0  # how many loops are around it

    @functools.cached_property
    def length(self) -> int:
        extents = [
            operation.outputs[0].shape[cut.axis] for operation, cut in self.steps if cut.axis is not None
        ]
        for operation, cut in self.steps:
            operands = zip(operation.inputs, cut.inputs, strict=True)
            extents += [value.shape[axis] for value, axis in operands if axis is not None]
        return math.gcd(*extents)

    @functools.cached_property
    def size(self) -> int:
        """For pieces of half the limit. A size that divides the length spares compiling a last, short one."""
        cut = [value for operation, how in self.steps if how.axis is not None for value in operation.outputs]
        most = max(1, self.length * self.limit // (2 * max(value.nbytes for value in cut)))
        return next((size for size in range(most, most // 2, -1) if self.length % size == 0), most)

    def run(self, operands: Sequence[Any]) -> list[Any]:
        def add_piece(start: Any, size: int, totals: list[Any]) -> list[Any]:
            body = jax.make_jaxpr(functools.partial(self._parts, size))(start, operands)
            graph = Graph.of(body)  # a single row may still hold large arrays, which an inner loop then cuts
            parts = graph.run([start, *operands], in_chunks(graph, self.limit, self.depth + 1))
            return list(
                map(functools.partial(_joined, Piece(start, size, self.length)), self.joins, totals, parts)
            )

        count, left = divmod(self.length, self.size)
        totals = [jnp.zeros(value.shape, _total_type(value, cut)) for value, cut in self._results()]
        totals = lax.fori_loop(
            0, count, lambda i, totals: add_piece(i * self.size, self.size, totals), totals
        )
        if left:
            totals = add_piece(jnp.asarray(self.length - left), left, totals)
        return [total.astype(value.aval.dtype) for total, value in zip(totals, self.outputs, strict=True)]

    def _results(self) -> list[tuple[Value, Cut]]:
        return list(zip(self.outputs, self.joins, strict=True))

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
            results = run_piece(operation, cut, list(map(read, operation.inputs, cut.inputs)), piece)
            parts.update(((value, cut.axis), x) for value, x in zip(operation.outputs, results, strict=True))
        return [parts[value, cut.axis] for value, cut in self._results()]


def _total_type(value: Value, cut: Cut) -> Any:
    """A long sum in 16 bits would stop growing."""
    dtype = value.aval.dtype
    return jnp.float32 if cut.join and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def _joined(piece: Piece, cut: Cut, total: Any, part: Any) -> Any:
    if cut.axis is not None:
        start, _ = piece.on(total.shape[cut.axis])
        return lax.dynamic_update_slice_in_dim(total, part, start, cut.axis, allow_negative_indices=False)
    part = part.astype(total.dtype)
    return jnp.where(piece.start == 0, part, JOINS[str(cut.join)](total, part))


Step = Operation | Loop


def in_chunks(graph: Graph, limit: int, depth: int = 0) -> list[Step]:
    """Steps that compute `graph` with its intermediates of over `limit` bytes in pieces, where they can."""
    steps: list[Step] = [_with_chunked_bodies(operation, limit) for operation in graph.operations]
    cuts = {step: _usable_cuts(step) for step in steps}
    tried: set[Step] = set()
    for seed in sorted(steps, key=_size, reverse=True):
        if _size(seed) <= (limit if depth else _WORTH_A_LOOP * limit) or depth == _MAX_DEPTH:
            break
        if seed in tried or not isinstance(seed, Operation) or seed not in steps:
            continue
        plans = []
        for cut in (cut for cut in cuts[seed] if cut.axis is not None):
            choices = _follow(steps, cuts, {seed: cut}, limit)
            plan = _schedule(steps, graph.outputs, cuts, choices, limit)
            if plan is None:
                tried.update(choices)
            elif seed not in plan:
                plans.append((_cost(plan, steps, graph.outputs, seed, limit), plan))
        steps = min(plans, key=lambda pair: pair[0])[1] if plans else steps
    return [dataclasses.replace(step, depth=depth) if isinstance(step, Loop) else step for step in steps]


def _size(step: Step) -> int:
    return max((value.nbytes for value in step.outputs), default=0)


def _usable_cuts(step: Step) -> list[Cut]:
    if isinstance(step, Loop) or step.equation.effects:
        return []
    return [cut for cut in cuts_of(step) or () if Loop([(step, cut)], [], [], [], 0).length > 1]


def _with_chunked_bodies(operation: Operation, limit: int) -> Operation:
    """`operation`, with loops in the bodies of a `scan`, `while` or `cond` that has large intermediates."""

    def chunked(body: Any) -> Any:
        if isinstance(body, tuple):
            return tuple(map(chunked, body))
        graph = Graph.of(body)
        steps = in_chunks(graph, limit)
        if steps == graph.operations:
            return body
        return jax.make_jaxpr(jax.jit(lambda *inputs: graph.run(inputs, steps)))(*body.in_avals)

    if operation.name not in ("scan", "while", "cond"):
        return operation
    bodies = {key: value for key, value in operation.params.items() if bodies_in({key: value})}
    changed = {key: chunked(value) for key, value in bodies.items()}
    return (
        operation if changed == bodies else dataclasses.replace(operation, params=operation.params | changed)
    )


def _follow(steps: list[Step], cuts: dict[Step, list[Cut]], choices: Choices, limit: int) -> Choices:
    """`choices`, and a cut for each operation that the same axis reaches."""
    operations = [step for step in steps if isinstance(step, Operation)]
    count = 0
    while count < len(choices):
        count = len(choices)
        made: dict[Value, int | None] = {}
        for operation in operations:
            cut = choices.get(operation) or _cut_that_takes(operation, cuts[operation], made, limit)
            if cut is not None:
                choices[operation] = cut
                made.update(dict.fromkeys(operation.outputs if cut.axis is not None else (), cut.axis))
        wanted: dict[Value, int] = {}
        for operation in reversed(operations):
            axes = [wanted[value] for value in operation.outputs if value in wanted]
            cut = choices.get(operation) or next(
                (each for each in cuts[operation] if each.axis in axes), None
            )
            if cut is not None:
                choices[operation] = cut
                wanted.update(
                    (v, a) for v, a in zip(operation.inputs, cut.inputs, strict=True) if a is not None
                )
    return choices


def _cut_that_takes(operation: Operation, cuts: list[Cut], made: dict[Value, Any], limit: int) -> Cut | None:
    """The cut that takes most of the operands in the pieces in which they are made."""

    def taken(cut: Cut) -> int:
        return sum(
            v.nbytes for v, a in zip(operation.inputs, cut.inputs, strict=True) if made.get(v, -1) == a
        )

    fitting = [cut for cut in cuts if taken(cut)] if not made.keys().isdisjoint(operation.inputs) else []
    best = max(fitting, key=lambda cut: (taken(cut), not cut.is_positional), default=None)
    if best is None or any(value.nbytes > limit for value in operation.inputs if value in made):
        return best
    # Small operands can as well be whole: leave it open if they disagree, or are smaller than their sum.
    is_costly = best.axis is None and _size(operation) > taken(best)
    return None if is_costly or sum(not cut.is_positional for cut in fitting) > 1 else best


def _schedule(
    steps: list[Step], outputs: list[Value], cuts: dict[Step, list[Cut]], choices: Choices, limit: int
) -> list[Step] | None:
    """`steps`, with the chosen operations in as few loops as can be. None if those repeat too much work."""
    stages: dict[Step, int] = {}
    is_whole_at: dict[Value, int] = collections.defaultdict(int)  # the first stage that can use it whole
    made: dict[Value, int | None] = {}
    members: Choices = {}
    last_effect = 0
    for step in steps:
        cut = choices.get(step) if isinstance(step, Operation) else None
        axes = cut.inputs if cut else [None] * len(step.inputs)
        in_pieces = [made.get(v, -1) == a for v, a in zip(step.inputs, axes, strict=True)]
        stage = max(
            (is_whole_at[v] - piece for v, piece in zip(step.inputs, in_pieces, strict=True)), default=0
        )
        if isinstance(step, Operation) and step.equation.effects:
            stage = last_effect = max(stage, last_effect)
        if isinstance(step, Operation) and cut and (any(in_pieces) or _size(step) > limit):
            members[step] = cut
            made.update(dict.fromkeys(step.outputs if cut.axis is not None else (), cut.axis))
        stages[step] = stage
        is_whole_at.update(dict.fromkeys(step.outputs, stage + (step in members)))

    needed, plan, allowance = set(outputs), list[Step](), _MAX_REPEATS * len(members)
    for stage in range(max(stages.values()), -1, -1):
        here = {operation: cut for operation, cut in members.items() if stages[operation] == stage}
        loop = _loop(steps, cuts, here, needed, limit)
        if loop is not None:
            plan.append(loop)
            needed.update(loop.inputs)
            allowance -= len(loop.steps)
            if allowance < 0:
                return None
        for step in reversed(steps):
            if stages[step] == stage and (loop is None or step not in here):
                has_effects = isinstance(step, Operation) and step.equation.effects
                if has_effects or not needed.isdisjoint(step.outputs):
                    plan.append(step)
                    needed.update(step.inputs)
    return plan[::-1]


def _loop(
    steps: list[Step], cuts: dict[Step, list[Cut]], members: Choices, needed: set[Value], limit: int
) -> Loop | None:
    """The loop for those results of `members` that are `needed` whole. None if it would save nothing."""
    results = {value: cut for step, cut in members.items() for value in step.outputs if value in needed}
    wanted: dict[Value, set[int | None]] = collections.defaultdict(set)
    body: list[tuple[Operation, Cut]] = []
    for step in reversed(steps) if results else ():
        if not isinstance(step, Operation):
            continue
        axes = {axis for value in step.outputs for axis in wanted.get(value, ())}
        chosen = []
        if step in members and (axes or not results.keys().isdisjoint(step.outputs)):
            chosen = [members[step]]
        elif axes - {None} and _size(step) > limit and needed.isdisjoint(step.outputs) and None not in axes:
            chosen = list({cut.axis: cut for cut in cuts[step] if cut.axis in axes}.values())
        for cut in chosen:
            body.append((step, cut))
            for value, axis in zip(step.inputs, cut.inputs, strict=True):
                wanted[value].add(axis)
    made = {(value, cut.axis) for step, cut in body for value in step.outputs}
    inputs = [value for value, axes in wanted.items() if any((value, axis) not in made for axis in axes)]
    hidden = {value for value, _ in made if value.nbytes > limit} - needed - set(inputs)
    saves = any(step.name not in _FUSED and hidden & {*step.inputs, *step.outputs} for step, _ in body)
    loop = Loop(body[::-1], [x for x in inputs if x.constant is None], [*results], [*results.values()], limit)
    return loop if saves and loop.length > 1 else None


def _cost(plan: list[Step], before: list[Step], outputs: list[Value], seed: Step, limit: int) -> Any:
    """Whether the new loops leave an array about as large as `seed` whole, and the bytes that they move."""
    loops = [step for step in plan if isinstance(step, Loop) and step not in before]
    computed = {value for step in plan for value in step.outputs}.difference(outputs)
    whole = computed & {value for loop in loops for value in (*loop.inputs, *loop.outputs)}
    moved: float = sum(_size(step) for step in plan if step not in loops)
    for loop in loops:
        reread = {
            v for step, cut in loop.steps for v, a in zip(step.inputs, cut.inputs, strict=True) if a is None
        }
        summed = [step for step, cut in loop.steps if cut.axis is None]
        each_piece = sum(value.nbytes for value in reread) + sum(map(_size, summed))
        work = sum(_size(step) for step, _ in loop.steps) + each_piece * (loop.length // loop.size)
        moved += work * _NESTING if _size(seed) > limit * loop.length else work
    largest = max((value.nbytes for value in whole), default=0)
    return 2 * largest > _size(seed), moved + largest * (_size(seed) // max(limit, 1))
