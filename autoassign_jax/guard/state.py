"""Finding the state that a call updates. Rounded, it would pass any tolerance, and still lose the update."""

import collections
import functools
import operator
from collections.abc import Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autoassign_jax.guard.call import Call, Outcome, Trace
from autoassign_jax.guard.graph import Operation, Value
from autoassign_jax.guard.ladder import Unsuitable
from autoassign_jax.guard.modules import identical, is_node
from autoassign_jax.guard.options import Argument
from autoassign_jax.guard.trees import abstract, flatten, to_host

# bfloat16 rounds by up to 1/256, so a result that moves this far from an input is still right to a few %.
_SMALL_CHANGE = 1 / 8
_ENTRIES = 1024  # of an array that are compared
_KEEP_ENTRIES = frozenset(
    {"add", "sub", "select_n", "clamp", "max", "min", "convert_element_type", "sharding_constraint"}
    | {"reshape", "squeeze", "transpose", "concatenate", "slice", "split", "device_put", "reshard"}
)


class UpdatesState(Unsuitable):
    """Raised in place of rounding what a call updates. `owners` are the arguments that hold it."""

    def __init__(self, call: Call, places: Iterable[int]) -> None:
        owners = [call.owners[place] for place in sorted(places)]
        super().__init__(f"it updates argument {owners[0]!r}, and state must keep its precision")
        self.owners: frozenset[Argument] = frozenset(owners)


def without_state(call: Call, places: list[int], trace: Trace | None) -> list[int]:
    """`places`, less the NNX variables that the call writes. Raises `UpdatesState` for a training step."""
    variables = {place for place in places if place >= call.argument_leaves.stop}
    if trace is None:
        if call.snapshot.values_of("OptState"):
            raise Unsuitable("it may update an NNX optimiser, whose state must keep its precision")
        return [place for place in places if place not in variables]
    unchanged = {place for _, place in trace.passed_on().items() & trace.outcome.replaces.items()}
    written = variables - unchanged
    weights = set(map(id, call.snapshot.values_of("Param")))
    trained = {place for place in written if id(call.values[place]) in weights}
    trained |= _stepped(call, trace) & (set(places) - variables)
    if trained:
        raise UpdatesState(call, trained)
    return [place for place in places if place not in written]


def require_no_update(call: Call, places: Collection[int], outcome: Outcome, trace: Trace | None) -> None:
    """Raise `UpdatesState` if an output is one of the rounded inputs at `places`, changed only a little."""
    sources = _sources(trace) if trace and len(trace.outcome.leaves) == len(outcome.leaves) else None
    # Without a trace, an accumulator that starts at zero can be told only by the container that it is in.
    updated = set(places) & _in_returned_containers(call, outcome) if trace is None else set()
    before = functools.cache(lambda place: _entries(call.values[place]))
    returned, types = set(map(id, call.values)), {place: abstract(call.values[place]) for place in places}
    for index, (leaf, like) in enumerate(zip(outcome.leaves, call.expected(outcome), strict=True)):
        if (
            not isinstance(leaf, jax.Array)
            or id(leaf) in returned
            or not jnp.issubdtype(leaf.dtype, jnp.floating)
        ):
            continue
        after = _entries(leaf)
        for place in places:
            old = types[place]
            could_replace = old.shape == leaf.shape and (like is None or like.dtype == old.dtype)
            if not could_replace or (sources is not None and not sources.get(index, 0) >> place & 1):
                continue
            if np.linalg.norm(after - before(place)) < _SMALL_CHANGE * np.linalg.norm(before(place)):
                updated.add(place)
    if updated:
        raise UpdatesState(call, updated)


def _sources(trace: Trace) -> dict[int, int]:
    """For each leaf, the places that it is computed from, as bits."""
    bits = {value: 1 << place for value, place in zip(trace.graph.inputs, trace.inputs, strict=True)}
    for operation in trace.graph.operations:
        either = functools.reduce(operator.or_, (bits.get(value, 0) for value in operation.inputs), 0)
        bits.update(dict.fromkeys(operation.outputs, either))
    return {leaf: bits.get(value, 0) for leaf, value in zip(trace.outputs, trace.graph.outputs, strict=True)}


def _stepped(call: Call, trace: Trace) -> set[int]:
    """The places that come back as `x - f(...)`, as `x + rate * f(...)`, written to, or through a loop.

    `x + f(...)` is as likely a residual block, and counts only if the container of `x` comes back.
    """
    graph, contained = trace.graph, _in_returned_containers(call, trace.outcome)
    carried: dict[Value, set[int]] = {x: {place} for x, place in zip(graph.inputs, trace.inputs, strict=True)}
    stepped: dict[Value, set[int]] = collections.defaultdict(set)
    scaled: set[Value] = set()
    for operation in graph.operations:
        sources = [value for value in operation.inputs if value in carried]  # the others are constants
        for result in operation.outputs if sources else ():
            whole = [value for value in sources if value.shape == result.shape]
            carried[result] = set()
            if operation.name in _KEEP_ENTRIES:
                carried[result] = carried[result].union(*map(carried.__getitem__, sources))
                stepped[result] = stepped[result].union(*map(stepped.__getitem__, sources))
            if operation.name in ("mul", "div") and whole and any(not x.shape for x in operation.inputs):
                carried[result] = carried[whole[0]]
                scaled.update([result] if _is_rate(operation) else [])
            elif operation.name in ("add", "sub") and len(whole) == 2:
                for value, other in (whole,) if operation.name == "sub" else (whole, whole[::-1]):
                    is_step = operation.name == "sub" or other in scaled
                    stepped[result] |= carried[value] if is_step else carried[value] & contained
            elif operation.name.startswith(("scatter", "dynamic_update", "scan", "while", "cond")):
                kept = (
                    whole if operation.bodies() and "scatter" not in operation.name else operation.inputs[:1]
                )
                carried[result] = stepped[result] = set().union(*(carried.get(x, ()) for x in kept))
    return trace.donated() | {
        place
        for value in graph.outputs
        for place in stepped[value]
        if call.values[place].shape == value.shape
    }


def _is_rate(operation: Operation) -> bool:
    """Whether it scales by a number that may be a learning rate: any that is not known to enlarge."""
    known = [value.constant for value in operation.inputs if not value.shape and value.constant is not None]
    return operation.name == "div" or not known or abs(known[0]) < 1


def _in_returned_containers(call: Call, outcome: Outcome) -> set[int]:
    """The places in a container, such as a dict of weights, that has a twin in the outcome."""
    returned = _containers(outcome.rebuild(outcome.leaves)[:2])
    given = [pair for _, tree in call.bound + call.arguments for pair in _containers(tree)]
    outlines = {outline for outline, _ in returned}
    twins = {id(leaf) for outline, leaves in given if outline in outlines for leaf in leaves}
    return {place for place, value in enumerate(call.values) if id(value) in twins}


def _containers(tree: Any) -> list[tuple[Any, list[Any]]]:
    """For each container in `tree`, its type, keys and shapes, and its leaves."""
    nodes: list[Any] = []
    flatten(tree, lambda node: bool(nodes.append(node)) or is_node(node))  # type: ignore[func-returns-value]
    found: list[tuple[Any, list[Any]]] = []
    for node in nodes:
        leaves = flatten(node, is_node)[0]
        if not identical(leaves, [node]):
            shapes = tuple(sorted(getattr(leaf, "shape", ()) for leaf in leaves if not is_node(leaf)))
            found.append(((type(node), frozenset(node if type(node) is dict else ()), shapes), leaves))
    return found


def _entries(array: Any) -> np.ndarray:
    """Evenly spaced entries, on the host, where there is room. Masks such as -inf count as zero."""
    entries = to_host(array).ravel()[:: max(1, array.size // _ENTRIES)]
    return np.nan_to_num(entries.astype(np.float64), posinf=0, neginf=0)
