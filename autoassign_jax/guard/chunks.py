"""The chunks fallback: the traced call as one program, in which no large intermediate is ever whole.

One axis of the largest intermediate is followed through the program, backwards and forwards. The operations
on it form one loop, unless some need a result of that loop whole, as batch norm needs the batch's mean. Those
form a later loop, which reads the small arrays of earlier ones, and computes the large ones again.
"""

import collections
import dataclasses
import functools
import gc
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax

from autoassign_jax.guard.arrays import bytes_needed, device_of, has_room
from autoassign_jax.guard.attempts import Unsuitable
from autoassign_jax.guard.call import Call, Trace
from autoassign_jax.guard.cuts import POINTWISE, Cut, Loop, cuts_of
from autoassign_jax.guard.graph import Graph, Operation, Program, Value, bodies_in

_TIGHTENING = 4  # what the limit for large arrays is divided by while the program does not fit
_UNEXPLAINED_FAILURES = 3  # of programs that fit by the analysis, which omits the scratch memory of kernels
_GAIN = 0.8  # a program is better than another if its temporary memory is at most this share
_NEGLIGIBLE = 1 / 32  # of the result: saving less is no gain
_FIRST_SHARE = 16  # the first limit is the largest intermediate divided by this
_LIVE_AT_ONCE = 8  # the arrays of that size for which there should be room
_WORTH_A_LOOP = 4  # times the limit: a smaller array is cut only along with a larger one
_GROWTH = 16  # from its operands to its result, of an operation that only generates an array
_MAX_DEPTH = 3  # of loops in loops
_MAX_REPEATS = 24  # how often, on average, the loops on one axis may compute each of their operations
_NESTING = 1.15  # what a loop costs, beside one that needs no inner loop
_FUSED = POINTWISE | {"broadcast_in_dim", "iota", "reshape", "squeeze", "transpose"}  # XLA needs no help here

Step = Operation | Loop
Choices = dict[Operation, Cut]


def run_in_chunks(call: Call) -> Any:
    """Run `call` in the first of ever smaller programs that fits.

    Even a remembered call is traced again: a number or an array that the function closes over may have
    changed. Those are arguments of the program, which is kept for as long as the operations stay the same.
    """
    trace = call.required_trace()
    arguments = trace.arguments(call.values)
    remembered: list[Program] = call.cached("chunks", (trace.fingerprint, trace.changes_self), list)
    for program in itertools.chain(remembered, _programs(call, trace, arguments)):
        try:
            outputs = program(*arguments)
        except Exception as error:
            if not call.options.is_oom(error) or trace.program.effects:  # a `Ref` must not be written again
                raise
        else:
            remembered[:] = [program]
            return call.finish(trace.outcome, call.resharded(trace.outcome, trace.leaves_with(outputs)))
        gc.collect()


def _programs(call: Call, trace: Trace, arguments: list[Any]) -> Iterator[Program]:
    """Programs that fit by the compiler's analysis, each smaller than the last. Then `Unsuitable`."""
    trace.require_no_side_effect()
    call.require_room(trace.result_bytes)
    graph, device = Graph.of(trace.program, constants_as_inputs=True), device_of(arguments)
    largest, limit = graph.largest(), first_limit(graph, device)
    is_one_program = len(trace.program.eqns) < 2
    least, unexplained = None, 0
    while unexplained < _UNEXPLAINED_FAILURES:
        steps = in_chunks(graph, limit)
        if is_one_program and steps == graph.operations:
            break
        program = Program(graph, lambda *arguments, steps=steps: graph.run(arguments, steps))
        try:
            need = bytes_needed(program.jitted.lower(*arguments).compile())
        except Exception as error:  # a TPU's compiler refuses what does not fit
            if not call.options.is_oom(error) or not limit:
                raise
        else:
            if not unexplained and not _gains(need, least, largest, trace):
                break
            least = need
            if has_room(need, device):
                yield program
                unexplained += 1
            elif unexplained:
                break
        limit //= _TIGHTENING
    verdict = "chunks gain nothing" if least is None else f"even in chunks it needs {least:,} bytes"
    raise Unsuitable(f"{verdict}: {_obstacle(graph, steps)}")


def _gains(need: int, least: int | None, largest: int, trace: Trace) -> bool:
    """Whether a program that needs `need` bytes beats the best so far, or at first the plain call."""
    result = min(need, trace.result_bytes)

    def beats(other: int) -> bool:
        return need - result <= _GAIN * (other - result) and other - need > _NEGLIGIBLE * result

    if least is not None:
        return beats(least)
    return beats(result + largest) or trace.compiled is None or beats(bytes_needed(trace.compiled))


def _obstacle(graph: Graph, steps: list[Step]) -> str:
    """Why the largest intermediate that is left stays whole."""
    values = [value for step in steps for value in step.outputs if value not in graph.outputs]
    value = max(values, key=lambda value: value.nbytes, default=None)
    if value is None or value.nbytes < sum(each.nbytes for each in graph.outputs) / 2:
        return "it computes nothing that is large beside its result"
    users = [step for step in steps if isinstance(step, Operation) and value in (*step.inputs, *step.outputs)]
    names = [step.name for step in users if not cuts_of(step)]
    if names:
        return f"there is no rule to cut {names[0]}, which holds {value.aval.str_short()} whole"
    return f"an array {value.aval.str_short()} is needed whole, or would be computed too many times"


def first_limit(graph: Graph, device: Any) -> int:
    """The bytes from which an array counts as large, unless the program then turns out not to fit."""
    limit = graph.largest() // _FIRST_SHARE
    while not has_room(_LIVE_AT_ONCE * limit, device):
        limit //= 2
    return limit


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
        if plans:
            _, steps = min(plans, key=lambda pair: pair[0])
    inner = functools.partial(in_chunks, limit=limit, depth=depth + 1)
    return [dataclasses.replace(x, plan_piece=inner) if isinstance(x, Loop) else x for x in steps]


def _size(step: Step) -> int:
    return max((value.nbytes for value in step.outputs), default=0)


def _has_effects(step: Step) -> bool:
    return isinstance(step, Operation) and bool(step.equation.effects)


def _is_large(operation: Operation, limit: int) -> bool:
    """Whether its result is better made in pieces. A mask or a broadcast costs nothing to make again."""
    operands = sum(value.nbytes for value in operation.inputs)
    is_generated = operation.name in _FUSED and _GROWTH * operands < _size(operation)
    return _size(operation) > (limit / _GROWTH**2 if is_generated else limit)


def _usable_cuts(step: Step) -> list[Cut]:
    if isinstance(step, Loop) or _has_effects(step):
        return []
    extents = {cut: cut.extents(step) for cut in cuts_of(step) or ()}
    return [cut for cut, each in extents.items() if math.gcd(*each) > 1 and max(each) < 2**31]  # int32 starts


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
    if changed == bodies:
        return operation
    return dataclasses.replace(operation, params=operation.params | changed)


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
            giving = (each for each in cuts[operation] if each.axis in axes)
            cut = choices.get(operation) or next(giving, None)
            if cut is not None:
                choices[operation] = cut
                wanted.update((value, axis) for value, axis in cut.of(operation) if axis is not None)
    return choices


def _cut_that_takes(operation: Operation, cuts: list[Cut], made: dict[Value, Any], limit: int) -> Cut | None:
    """The cut that takes most of the operands in the pieces in which they are made."""

    def taken(cut: Cut) -> int:
        return sum(value.nbytes for value, axis in cut.of(operation) if made.get(value, -1) == axis)

    fitting = [cut for cut in cuts if taken(cut)] if not made.keys().isdisjoint(operation.inputs) else []
    best = max(fitting, key=lambda cut: (taken(cut), not cut.is_positional), default=None)
    if best is None or any(value.nbytes > limit for value in operation.inputs if value in made):
        return best
    # Small operands can as well be whole: leave it open if they disagree, or are smaller than their sum.
    is_costly = best.axis is None and _size(operation) > taken(best)
    return None if is_costly or sum(not cut.is_positional for cut in fitting) > 1 else best


def _stages(steps: list[Step], choices: Choices, limit: int) -> tuple[dict[Step, int], Choices]:
    """The stage of each step, and those that run in their stage's loop. The others run before it."""
    stages: dict[Step, int] = {}
    whole_at: dict[Value, int] = collections.defaultdict(int)  # the first stage that can use a value whole
    made: dict[Value, int | None] = {}
    members: Choices = {}
    last_effect = 0
    for step in steps:
        stage = max((whole_at[value] for value in step.inputs), default=0)
        if isinstance(step, Operation) and step in choices:
            cut = choices[step]
            operands = [(value, made.get(value, -1) == axis) for value, axis in cut.of(step)]
            if any(is_piece for _, is_piece in operands) or _is_large(step, limit):
                stage = max((whole_at[value] - is_piece for value, is_piece in operands), default=0)
                members[step] = cut
                made.update(dict.fromkeys(step.outputs if cut.axis is not None else (), cut.axis))
        elif _has_effects(step):  # which keep their order
            stage = last_effect = max(stage, last_effect)
        stages[step] = stage
        whole_at.update(dict.fromkeys(step.outputs, stage + (step in members)))
    return stages, members


def _schedule(
    steps: list[Step], outputs: list[Value], cuts: dict[Step, list[Cut]], choices: Choices, limit: int
) -> list[Step] | None:
    """`steps`, with the chosen operations in as few loops as can be. None if those repeat too much work."""
    stages, members = _stages(steps, choices, limit)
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
            is_outside = stages[step] == stage and (loop is None or step not in here)
            if is_outside and (_has_effects(step) or not needed.isdisjoint(step.outputs)):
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
        elif axes and _is_large(step, limit) and needed.isdisjoint(step.outputs) and None not in axes:
            chosen = list({cut.axis: cut for cut in cuts[step] if cut.axis in axes}.values())
        for cut in chosen:
            body.append((step, cut))
            for value, axis in cut.of(step):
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
        reread = {value for step, cut in loop.steps for value, axis in cut.of(step) if axis is None}
        summed = [step for step, cut in loop.steps if cut.axis is None]
        each_piece = sum(value.nbytes for value in reread) + sum(map(_size, summed))
        work = sum(_size(step) for step, _ in loop.steps) + each_piece * (loop.length // loop.size)
        moved += work * _NESTING if _size(seed) > limit * loop.length else work
    largest = max((value.nbytes for value in whole), default=0)
    return 2 * largest > _size(seed), moved + largest * (_size(seed) // max(limit, 1))
