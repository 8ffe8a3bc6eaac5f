"""The bfloat16 rung."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autoassign_jax.guard.call import Call, abstract, with_type
from autoassign_jax.guard.options import Arguments
from autoassign_jax.guard.trees import is_array, wait

_WIDE = (np.dtype("float32"), np.dtype("float64"))
# float16 is no larger than bfloat16, but beside it would promote the arithmetic to float32.
_CASTABLE = (np.dtype("float16"), *_WIDE)


def places_to_cast(call: Call, arguments: Arguments) -> list[int]:
    """Which of the call's values to cast. Empty if that would make none of them smaller."""
    places = [
        place
        for place, (owner, value) in enumerate(zip(call.owners, call.values, strict=True))
        if is_array(value)
        and value.dtype in _CASTABLE
        and not (value.ndim == 0 and abstract(value).weak_type)  # stands for a Python scalar
        and not arguments.keeps_precision(owner)
    ]
    return places if any(call.values[place].dtype in _WIDE for place in places) else []


def in_bfloat16(call: Call, places: list[int], *, restore: bool) -> Any:
    """Run `call` with the values at `places` cast, and give the result the plain call's dtypes."""
    if restore:
        call.trace  # noqa: B018 (first, so that what the function stores last is real, not a tracer)
    originals = {id(call.values[place]): call.values[place] for place in places}
    cast = wait({key: value.astype(jnp.bfloat16) for key, value in originals.items()})
    values = list(call.values)
    for place in places:
        values[place] = cast[id(values[place])]
    widest = max((value.dtype for value in originals.values()), key=lambda dtype: dtype.itemsize)

    def widen(array: Any, like: Any) -> Any:
        if like is not None and isinstance(array, jax.Array):
            return with_type(array, abstract(like))
        # A trace says nothing of NumPy's own promotion, and not every function has one.
        if array.dtype != jnp.bfloat16:
            return array
        return array.astype(jax.dtypes.canonicalize_dtype(widest) if isinstance(array, jax.Array) else widest)

    result, nodes = call.run(values)
    leaves, rebuild = call.flatten_result(wait(result), nodes)
    if restore:
        uncast = {id(cast[key]): value for key, value in originals.items() if isinstance(value, jax.Array)}
        leaves = [
            widen(uncast.get(id(leaf), leaf), like)
            if is_array(leaf) or isinstance(leaf, np.generic)
            else leaf
            for leaf, like in zip(leaves, call.expected(len(leaves)), strict=True)
        ]
    call.store_state(nodes, values, widen)
    return wait(rebuild(leaves))
