"""The float32 and bfloat16 fallbacks, and finding the state that they must leave alone.

Rounded state would pass any tolerance, and still lose a training step's update.
"""

import collections
import functools
import operator
from collections.abc import Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autoassign_jax.guard.arrays import (
    abstract,
    committed_sharding,
    flatten,
    identical,
    is_array,
    to_host,
    wait,
    with_type,
)
from autoassign_jax.guard.attempts import Unsuitable
from autoassign_jax.guard.call import Call, Outcome, Trace
from autoassign_jax.guard.evidence import require_close
from autoassign_jax.guard.graph import Operation, Value
from autoassign_jax.guard.options import Argument
from autoassign_jax.guard.snapshot import is_node

# Each fallback's dtype, and those that are cast to it. float16 is no larger than bfloat16, but beside it
# would promote the arithmetic to float32.
CASTS = {"float32": ("float64",), "bfloat16": ("float64", "float32", "float16")}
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


def places_to_cast(call: Call, dtype: str, state: Collection[Argument]) -> list[int]:
    """Which of the call's values to cast. Empty if that would make none of them smaller."""
    kept = {*state, *call.options.kept}
    places = [
        place
        for place, (owner, value) in enumerate(zip(call.owners, call.values, strict=True))
        if is_array(value)
        and value.dtype.name in CASTS[dtype]
        and not (value.ndim == 0 and abstract(value).weak_type)  # stands for a Python scalar
        and owner not in kept
    ]
    sizes = [abstract(call.values[place]).dtype.itemsize for place in places]
    return places if max(sizes, default=0) > jnp.dtype(dtype).itemsize else []


def run_in_lower_precision(call: Call, candidates: list[int], dtype: str) -> Any:
    """Run `call` with the `candidates` that are not state cast, and restore the plain call's dtypes."""
    options = call.options
    if options.tolerance is not None:
        call.required_trace("its result could not be checked, since ")
    # A function may run out of memory even while it is traced, and get through with narrower inputs.
    narrow = {place: abstract(call.values[place]).update(dtype=jnp.dtype(dtype)) for place in candidates}
    trace = call.full_trace or call.trace or call.trace_with(narrow)
    if trace is not None and (trace.changes_self or trace.writes_refs):
        raise Unsuitable("it updates `self` or a `Ref`, and state must keep its precision")
    places = _without_state(call, candidates, trace)
    if not places:
        raise Unsuitable("all that could be cast is NNX state, which must keep its precision")
    if trace is not None and options.restore_dtype:
        call.require_room(trace.result_bytes)

    outcome = _run_cast(call, places, dtype, trace)
    _require_no_update(call, places, outcome, trace)
    if options.tolerance is not None:
        require_close(call, outcome, dtype, options.tolerance)

    widest = max((call.values[place].dtype for place in places), key=lambda each: each.itemsize)

    def widen(array: Any, like: Any) -> Any:
        if like is not None and isinstance(array, jax.Array):
            return with_type(array, like)
        # A trace says nothing of NumPy's own promotion, and not every function has one.
        if not (is_array(array) or isinstance(array, np.generic)) or array.dtype.name != dtype:
            return array
        return array.astype(jax.dtypes.canonicalize_dtype(widest) if isinstance(array, jax.Array) else widest)

    call.snapshot.conform_updates(lambda new, old: widen(new, abstract(old)))
    leaves = list(outcome.leaves)
    for index, like in enumerate(call.expected(outcome)):
        if options.restore_dtype or index >= outcome.count:
            leaves[index] = widen(leaves[index], like)
    return call.finish(outcome, leaves)


def _run_cast(call: Call, places: list[int], dtype: str, trace: Trace | None) -> Outcome:
    """Run with the values at `places` in `dtype`. What only passes through comes back unrounded."""
    originals = {id(call.values[place]): call.values[place] for place in places}
    cast = {key: value.astype(dtype) for key, value in originals.items()}
    values = list(call.values)
    for place in places:
        values[place] = cast[id(values[place])]
    outcome = call.run(wait(values), on_copies=True)

    unrounded = {id(cast[key]): value for key, value in originals.items()}
    outcome.leaves = [unrounded.get(id(leaf), leaf) for leaf in outcome.leaves]
    if trace is not None and trace.matches(outcome):
        for leaf, place in trace.passed_on().items():
            old, new = call.values[place], outcome.leaves[leaf]
            if isinstance(new, jax.Array) and (isinstance(old, np.ndarray) or new.committed > old.committed):
                old = jax.device_put(old, committed_sharding(new))
            outcome.leaves[leaf] = old
    return outcome


def _without_state(call: Call, places: list[int], trace: Trace | None) -> list[int]:
    """`places`, less the NNX variables that the call writes. Raises `UpdatesState` for a training step."""
    variables = {place for place in places if place >= call.argument_places.stop}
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


def _require_no_update(call: Call, places: Collection[int], outcome: Outcome, trace: Trace | None) -> None:
    """Raise `UpdatesState` if an output is one of the rounded inputs at `places`, changed only a little."""
    sources = _sources(trace) if trace and trace.matches(outcome) else None
    # Without a trace, an accumulator that starts at zero can be told only by the container that it is in.
    updated = set(places) & _in_returned_containers(call, outcome) if trace is None else set()
    before = functools.cache(lambda place: _entries(call.values[place]))
    returned, types = set(map(id, call.values)), {place: abstract(call.values[place]) for place in places}
    for index, (leaf, like) in enumerate(zip(outcome.leaves, call.expected(outcome), strict=True)):
        is_floating = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)
        if not is_floating or id(leaf) in returned:
            continue
        after = _entries(leaf)
        for place in places:
            old = types[place]
            could_replace = old.shape == leaf.shape and (like is None or like.dtype == old.dtype)
            is_source = sources is None or sources.get(index, 0) >> place & 1
            if not (could_replace and is_source):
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
    # For each array, the inputs whose entries it still holds, and those of them that have taken a step.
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
                if _is_rate(operation):
                    scaled.add(result)
            elif operation.name in ("add", "sub") and len(whole) == 2:
                for value, other in (whole,) if operation.name == "sub" else (whole, whole[::-1]):
                    is_step = operation.name == "sub" or other in scaled
                    stepped[result] |= carried[value] if is_step else carried[value] & contained
            elif operation.name.startswith(("scatter", "dynamic_update", "scan", "while", "cond")):
                is_control_flow = operation.bodies() and "scatter" not in operation.name
                kept = whole if is_control_flow else operation.inputs[:1]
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
    found: list[tuple[Any, list[Any]]] = []

    def visit(node: Any) -> bool:
        leaves = flatten(node, is_node)[0]
        if not identical(leaves, [node]):
            shapes = tuple(sorted(getattr(leaf, "shape", ()) for leaf in leaves if not is_node(leaf)))
            found.append(((type(node), frozenset(node if type(node) is dict else ()), shapes), leaves))
        return is_node(node)

    flatten(tree, visit)
    return found


def _entries(array: Any) -> np.ndarray:
    """Evenly spaced entries, on the host, where there is room. Masks such as -inf count as zero."""
    entries = to_host(array).ravel()[:: max(1, array.size // _ENTRIES)]
    return np.nan_to_num(entries.astype(np.float64), posinf=0, neginf=0)
