"""The chunks rung: the traced call as one program, in which no large intermediate is ever whole."""

import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

from autoassign_jax.guard.call import Call, Trace
from autoassign_jax.guard.cuts import cuts_of
from autoassign_jax.guard.graph import Graph, Operation, Program, fingerprint
from autoassign_jax.guard.ladder import Unsuitable
from autoassign_jax.guard.memory import Memory
from autoassign_jax.guard.placement import compiled_shardings, resharded
from autoassign_jax.guard.planning import Step, first_limit, in_chunks
from autoassign_jax.guard.room import bytes_needed, device_of, has_room, require_room_for_result

CHUNKS = "chunks"
_TIGHTENING = 4  # what the limit for large arrays is divided by while the program does not fit
_UNEXPLAINED_FAILURES = 3  # of programs that fit by the analysis, which omits the scratch memory of kernels
_GAIN = 0.8  # a program is better than another if its temporary memory is at most this share
_NEGLIGIBLE = 1 / 32  # of the result: saving less is no gain


def run_in_chunks(call: Call, memory: Memory, is_oom: Callable[[Exception], bool]) -> Any:
    """Run `call` in the first of ever smaller programs that fits.

    Even a remembered call is traced again: a number or an array that the function closes over may have
    changed. Those are arguments of the program, which is kept for as long as the operations stay the same.
    """
    trace = call.required_trace()
    jaxpr = trace.traced.jaxpr
    arguments = trace.arguments(call.values)
    remembered: list[Any] = memory.made(call, CHUNKS, (fingerprint(jaxpr), trace.changes_self), list)
    for program in _programs(call, trace, arguments, remembered, is_oom):
        try:
            outputs = program(*arguments)
        except Exception as error:
            if not is_oom(error) or jaxpr.effects:  # a write to a `Ref` must not happen again
                raise
        else:
            remembered[:] = [program]
            find = functools.partial(compiled_shardings, call, trace.outcome)
            shardings = memory.made(call, "shardings", program, find)
            return call.finish(trace.outcome, resharded(trace.leaves_with(outputs), shardings))
        gc.collect()


def _programs(
    call: Call, trace: Trace, arguments: list[Any], remembered: list[Any], is_oom: Callable[[Exception], bool]
) -> Iterator[Program]:
    """Programs that fit by the compiler's analysis, each smaller than the last. Then `Unsuitable`."""
    yield from remembered
    trace.require_no_side_effect()
    require_room_for_result(trace.result_bytes, call.values)
    graph, device = Graph.of(trace.traced.jaxpr, constants_as_inputs=True), device_of(arguments)
    largest, limit = graph.largest(), first_limit(graph, device)
    is_one_program = len(trace.traced.jaxpr.eqns) < 2
    least, unexplained = None, 0
    while unexplained < _UNEXPLAINED_FAILURES:
        steps = in_chunks(graph, limit)
        if is_one_program and steps == graph.operations:
            break
        program = Program(graph, lambda *arguments, steps=steps: graph.run(arguments, steps))
        try:
            need = bytes_needed(program.jitted.lower(*arguments).compile())
        except Exception as error:  # a TPU's compiler refuses what does not fit
            if not is_oom(error) or not limit:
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
