"""Evidence that a result in lower precision is close to the plain call's, which cannot be had.

A witness runs the traced call on all of the original inputs, with all arithmetic in full precision. To fit
in memory it only stores its large intermediates in the narrow dtype, with noise as large as the rounding.
So it makes none of the same mistakes, and what is sensitive to rounding comes out differently in each run.
"""

import dataclasses
import functools
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from autoassign_jax.guard.call import Call, Trace
from autoassign_jax.guard.graph import Graph, Operation, Program, Value, fingerprint
from autoassign_jax.guard.ladder import Unsuitable
from autoassign_jax.guard.memory import Memory
from autoassign_jax.guard.trees import is_array, to_host

_LARGE_BYTES, _LARGE_SHARE = 2**20, 16  # an intermediate is large above both: the latter divides the largest
# The seed and the size of the noise in each run. The truth lies between runs with opposite noise, and two
# sizes keep an error that grows with the noise, such as that of a variance, from matching by chance.
_RUNS = ((1, 1.5), (1, -1.5), (2, 0.5), (2, -0.5))
_REARRANGING = frozenset({"broadcast_in_dim", "reshape", "slice", "squeeze", "transpose"})
_BLOCK = 2**18  # the entries that are compared at a time


def require_close(call: Call, leaves: list[Any], dtype: str, tolerance: float, memory: Memory) -> None:
    """Raise `Unsuitable` unless `leaves`, from a run in `dtype`, are within `tolerance` of each witness."""
    trace = call.required_trace()
    witness, is_noisy = memory.made(
        call, dtype, fingerprint(trace.traced.jaxpr), lambda: _witness(trace, dtype)
    )
    arguments = trace.arguments(call.values)
    noisy = {leaf for leaf, noise in zip(trace.outputs, is_noisy, strict=True) if noise}
    if len(leaves) != len(trace.outcome.leaves):
        raise Unsuitable(f"its result has another structure in {dtype}")
    for seed, size in _RUNS if noisy else _RUNS[:1]:
        expected = trace.leaves_with(witness(np.uint32(seed), size, *arguments))
        for index, (found, wanted) in enumerate(zip(leaves, expected, strict=True)):
            objection = _objection(found, wanted, tolerance, is_noisy=index in noisy)
            if objection:
                raise Unsuitable(f"in {dtype}, output {index} {objection}")
        del expected, wanted


@dataclasses.dataclass(eq=False)
class _Rounding:
    """A step that passes an array through `dtype`, for the operations that follow."""

    inputs: list[Value]
    outputs: list[Value]
    dtype: str
    seed: Any
    size: Any

    def run(self, operands: Sequence[Any]) -> list[Any]:
        [array], limits = operands, jnp.finfo(self.dtype)
        noisy = array * (1 + float(limits.eps) * self.size * _noise(array.shape, self.seed))
        noisy = jnp.where(array == jnp.round(array), jnp.round(noisy), noisy)  # so that counts still show
        # What overflows or underflows must not do so here too, or the two would agree.
        in_range = jnp.sign(noisy) * jnp.clip(abs(noisy), float(limits.tiny), float(limits.max))
        stored = jnp.where(jnp.isfinite(array), in_range, array).astype(self.dtype)
        return [stored.astype(array.dtype)]


def _witness(trace: Trace, dtype: str) -> tuple[Program, list[bool]]:
    """The program, and for each of its outputs whether the noise reaches it."""
    graph = Graph.of(trace.traced.jaxpr, constants_as_inputs=True)
    limit = max(_LARGE_BYTES, graph.largest() // _LARGE_SHARE)
    rounded: dict[Value, Value] = {}
    noisy: set[Value] = set()
    for operation in graph.operations:
        if any(value in rounded or value in noisy for value in operation.inputs):
            noisy.update(operation.outputs)
        for value in operation.outputs if operation.name not in _REARRANGING else ():
            is_wide = value.nbytes > limit and value.aval.dtype.itemsize > jnp.dtype(dtype).itemsize
            if is_wide and jnp.issubdtype(value.aval.dtype, jnp.floating):
                rounded[value] = Value(value.aval)

    def steps(seed: Any, size: Any) -> Iterator[Operation | _Rounding]:
        for index, operation in enumerate(graph.operations):
            yield dataclasses.replace(operation, inputs=[rounded.get(x, x) for x in operation.inputs])
            for value in filter(rounded.__contains__, operation.outputs):
                yield _Rounding([value], [rounded[value]], dtype, seed * len(graph.operations) + index, size)

    program = Program(graph, lambda seed, size, *arguments: graph.run(arguments, list(steps(seed, size))))
    return program, [value in noisy for value in graph.outputs]


def _noise(shape: tuple[int, ...], seed: Any) -> Any:
    """Uniform from -1/2 to 1/2. It hashes the position: `jax.random` would take more room than the array."""
    bits = seed
    for axis in range(len(shape)):
        bits = (bits + lax.broadcasted_iota("uint32", shape, axis)) * np.uint32(0x9E3779B1)
        bits = (bits ^ (bits >> 15)) * np.uint32(0x85EBCA6B)
        bits = bits ^ (bits >> 13)
    return (bits >> 8).astype("float32") / 2**24 - 0.5


def _objection(found: Any, wanted: Any, tolerance: float, *, is_noisy: bool) -> str:
    """What speaks against `found`, or nothing."""
    if isinstance(wanted, numbers.Number | np.number | np.bool_):
        found, wanted = np.asarray(found), np.asarray(wanted)
    if found is wanted or not is_array(wanted):
        return ""
    found, wanted = to_host(found), to_host(wanted)
    if found.shape != wanted.shape:
        return "has another shape"
    is_float = jnp.issubdtype(wanted.dtype, jnp.inexact)
    blocks = functools.partial(_blocks, found, wanted)
    if is_noisy and any(np.isnan(y).any() for _, y in blocks()):
        return "has NaN, which rounding may have caused"
    if not is_float or all(np.array_equal(y, np.round(y), equal_nan=True) for _, y in blocks()):
        if is_noisy:
            return "holds integers or counts that depend on rounded numbers, so cannot be shown to be equal"
        return "" if np.array_equal(found, wanted, equal_nan=is_float) else "has wrong integers or counts"

    total, count = 0.0, 0
    for x, y in blocks():
        finite = np.isfinite(y)
        if not (np.isfinite(x[finite]).all() and np.array_equal(x[~finite], y[~finite], equal_nan=True)):
            return "has a NaN or an infinity that the full precision lacks, or the reverse"
        total, count = total + y[finite].sum(), count + finite.sum()
    centre = total / count if count > 1 else 0
    error = spread = 0.0
    for x, y in blocks():
        finite = np.isfinite(y)
        error = np.hypot(error, np.linalg.norm(x[finite] - y[finite]))
        spread = np.hypot(spread, np.linalg.norm(y[finite] - centre))
    if error <= tolerance * spread < np.inf:
        return ""
    return f"may be off by {error / spread if spread else np.inf:.2g}, beyond the tolerance of {tolerance}"


def _blocks(*arrays: np.ndarray) -> Iterator[list[np.ndarray]]:
    """The arrays in 64 bits, a part at a time, since the host may be short of memory too."""
    wide = np.complex128 if any(map(np.iscomplexobj, arrays)) else np.float64
    flat = [array.ravel() for array in arrays]
    for start in range(0, arrays[0].size, _BLOCK):
        yield [array[start : start + _BLOCK].astype(wide) for array in flat]
