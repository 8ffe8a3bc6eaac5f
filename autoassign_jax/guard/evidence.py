"""Evidence that a result in lower precision is close to the plain call's, which did not fit.

A witness runs the traced call on all of the original inputs, with all arithmetic in full precision. To fit
in memory it loops over pieces where it can. The large intermediates that are left it stores in the narrow
dtype, with noise as large as the rounding. So it makes none of the same mistakes, and what is sensitive to
rounding comes out differently in each run.
"""

import dataclasses
import functools
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from autoassign_jax.guard.arrays import device_of, is_array, to_host
from autoassign_jax.guard.attempts import Unsuitable
from autoassign_jax.guard.call import Call, Outcome, Trace
from autoassign_jax.guard.chunks import first_limit, in_chunks
from autoassign_jax.guard.graph import Graph, Program, Runnable, Value

_HARMLESS_BYTES = 2**20  # an intermediate that is no larger is never worth rounding
# The seed and the size of the noise in each run. The truth lies between runs with opposite noise, and two
# sizes keep an error that grows with the noise, such as that of a variance, from matching by chance.
_RUNS = ((1, 1.5), (1, -1.5), (2, 0.5), (2, -0.5))
_REARRANGING = frozenset({"broadcast_in_dim", "reshape", "slice", "squeeze", "transpose"})
_BLOCK = 2**18  # the entries that are compared at a time


def require_close(call: Call, outcome: Outcome, dtype: str, tolerance: float) -> None:
    """Raise `Unsuitable` unless the `outcome` of a run in `dtype` is within `tolerance` of each witness."""
    trace = call.required_trace()
    arguments = trace.arguments(call.values)
    make = functools.partial(_witness, trace, dtype, device_of(arguments))
    witness, is_noisy = call.cached(dtype, trace.fingerprint, make)
    noisy = {leaf for leaf, noise in zip(trace.outputs, is_noisy, strict=True) if noise}
    if not trace.matches(outcome):
        raise Unsuitable(f"its result has another structure in {dtype}")
    for seed, size in _RUNS if noisy else _RUNS[:1]:
        expected = trace.leaves_with(witness(np.uint32(seed), size, *arguments))
        for index, (found, wanted) in enumerate(zip(outcome.leaves, expected, strict=True)):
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
        return [lax.optimization_barrier(stored).astype(array.dtype)]  # or XLA would store it widened


def _witness(trace: Trace, dtype: str, device: Any) -> tuple[Program, list[bool]]:
    """The program, and for each of its outputs whether the noise reaches it."""
    graph = Graph.of(trace.program, constants_as_inputs=True)
    limit = first_limit(graph, device)
    steps = in_chunks(graph, limit)

    def is_rounded(value: Value) -> bool:
        if value.nbytes <= max(limit, _HARMLESS_BYTES) or value in graph.outputs:
            return False
        own = value.aval.dtype
        return jnp.issubdtype(own, jnp.floating) and own.itemsize > jnp.dtype(dtype).itemsize

    computing = [step for step in steps if getattr(step, "name", None) not in _REARRANGING]
    rounded = {value for step in computing for value in step.outputs if is_rounded(value)}
    noisy = set(rounded)
    for step in steps:
        if not noisy.isdisjoint(step.inputs):
            noisy.update(step.outputs)

    def with_rounding(seed: Any, size: Any) -> Iterator[Runnable]:
        for index, step in enumerate(steps):
            yield step
            for value in filter(rounded.__contains__, step.outputs):
                yield _Rounding([value], [value], dtype, seed * len(steps) + index, size)

    program = Program(graph, lambda seed, size, *inputs: graph.run(inputs, list(with_rounding(seed, size))))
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
