"""The float32 and bfloat16 rungs."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autoassign_jax.guard.call import Call, Outcome, Trace
from autoassign_jax.guard.evidence import require_close
from autoassign_jax.guard.ladder import Unsuitable
from autoassign_jax.guard.memory import Memory
from autoassign_jax.guard.options import Argument, Arguments, Options
from autoassign_jax.guard.placement import committed_sharding
from autoassign_jax.guard.room import require_room_for_result
from autoassign_jax.guard.state import require_no_update, without_state
from autoassign_jax.guard.trees import abstract, is_array, wait, with_type

# Each rung's dtype, and those that are cast to it. float16 is no larger than bfloat16, but beside it would
# promote the arithmetic to float32.
CASTS = {"float32": ("float64",), "bfloat16": ("float64", "float32", "float16")}


def places_to_cast(call: Call, arguments: Arguments, dtype: str, keep: Collection[Argument]) -> list[int]:
    """Which of the call's values to cast. Empty if that would make none of them smaller."""
    places = [
        place
        for place, (owner, value) in enumerate(zip(call.owners, call.values, strict=True))
        if is_array(value)
        and value.dtype.name in CASTS[dtype]
        and not (value.ndim == 0 and abstract(value).weak_type)  # stands for a Python scalar
        and not (owner in keep or arguments.keeps_precision(owner))
    ]
    sizes = [abstract(call.values[place]).dtype.itemsize for place in places]
    return places if max(sizes, default=0) > jnp.dtype(dtype).itemsize else []


def in_lower_precision(
    call: Call, candidates: list[int], dtype: str, options: Options, memory: Memory
) -> Any:
    """Run `call` with the `candidates` that are not state cast, and restore the plain call's dtypes."""
    if options.tolerance is not None:
        call.required_trace("its result could not be checked, since ")
    # A function may run out of memory even while it is traced, and get through with narrower inputs.
    narrow = {place: abstract(call.values[place]).update(dtype=jnp.dtype(dtype)) for place in candidates}
    trace = call.full_trace or call.trace or call.trace_with(narrow)
    if trace is not None and (trace.changes_self or trace.writes_refs):
        raise Unsuitable("it updates `self` or a `Ref`, and state must keep its precision")
    places = without_state(call, candidates, trace)
    if not places:
        raise Unsuitable("all that could be cast is NNX state, which must keep its precision")
    if trace is not None and options.restore_dtype:
        require_room_for_result(trace.result_bytes, call.values)

    outcome = _run_cast(call, places, dtype, trace)
    require_no_update(call, places, outcome, trace)
    if options.tolerance is not None:
        require_close(call, outcome.leaves, dtype, options.tolerance, memory)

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
    if trace is not None and len(trace.outcome.leaves) == len(outcome.leaves):
        for leaf, place in trace.passed_on().items():
            old, new = call.values[place], outcome.leaves[leaf]
            if isinstance(new, jax.Array) and (isinstance(old, np.ndarray) or new.committed > old.committed):
                old = jax.device_put(old, committed_sharding(new))
            outcome.leaves[leaf] = old
    return outcome
