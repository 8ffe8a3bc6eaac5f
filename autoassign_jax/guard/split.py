"""The split rung: the same call, on a part of the batch at a time."""

import functools
import math
import numbers
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autoassign_jax.guard.call import Call
from autoassign_jax.guard.ladder import Rung, Unsuitable
from autoassign_jax.guard.modules import is_node
from autoassign_jax.guard.options import Arguments, Options
from autoassign_jax.guard.placement import reshard
from autoassign_jax.guard.trees import broadcast, is_among, same, wait


def split_rungs(call: Call, arguments: Arguments, options: Options) -> Iterator[Rung[Any]]:
    """Rungs with pieces half as long each time. The caller stops when one is `Unsuitable`."""
    try:
        axes = _batch_axes(call, arguments)
    except ValueError as error:
        yield Rung("split", "in pieces", functools.partial(_refuse, str(error)))
        return
    length = _length(call, axes)
    # Pieces of a sharded axis must still divide among its devices.
    unit = math.lcm(*(_shards(call.values[place], axis) for place, axis in axes.items()))
    units = length // unit
    while units > 1:
        units = math.ceil(units / 2)
        run = functools.partial(_in_pieces, call, axes, units * unit, options)
        yield Rung("split", f"in pieces of {units * unit} (of {length})", run)


def _refuse(reason: str) -> None:
    raise Unsuitable(reason)


def _has_axes(value: Any) -> bool:
    """True of any array, also one of file names, which JAX could not compute with."""
    return isinstance(value, jax.Array | np.ndarray)


def _batch_axes(call: Call, arguments: Arguments) -> dict[int, int]:
    """The axis to split for each place in `call.values` that has one. Scalars have none."""
    named = [axis for name, tree in call.arguments for axis in broadcast(arguments.axes(name), tree, is_node)]
    axes = {}
    for place, axis in zip(call.argument_leaves, named, strict=True):
        value = call.values[place]
        if axis is None or not _has_axes(value) or value.ndim == 0:
            continue
        if not -value.ndim <= axis < value.ndim:
            raise ValueError(f"argument {call.owners[place]!r}, of shape {value.shape}, has no axis {axis}")
        axes[place] = axis % value.ndim
    lengths = sorted({call.values[place].shape[axis] for place, axis in axes.items()})
    if len(lengths) != 1:
        raise ValueError(f"split must name array axes of one length, but their lengths are {lengths}")
    return axes


def _length(call: Call, axes: dict[int, int]) -> int:
    place, axis = next(iter(axes.items()))
    return call.values[place].shape[axis]


def _shards(array: Any, axis: int) -> int:
    if isinstance(array, np.ndarray) or array.size == 0:
        return 1
    return array.shape[axis] // array.sharding.shard_shape(array.shape)[axis]


def _piece(array: Any, axis: int, start: int, size: int) -> Any:
    if isinstance(array, np.ndarray):
        return array[(slice(None),) * axis + (slice(start, start + size),)]
    if len(array.sharding.device_set) == 1:  # a dynamic slice is compiled once for all the pieces
        return jax.lax.dynamic_slice_in_dim(array, start, size, axis)
    return jax.device_put(jax.lax.slice_in_dim(array, start, start + size, axis=axis), array.sharding)


def _in_pieces(call: Call, axes: dict[int, int], piece_size: int, options: Options) -> Any:
    call.trace  # noqa: B018 (first, so that what the function stores last is real, not a tracer)
    length = _length(call, axes)
    pieces = []
    for start in range(0, length, piece_size):
        size = min(piece_size, length - start)
        values = list(call.values)
        for place, axis in axes.items():
            values[place] = _piece(values[place], axis, start, size)
        result, nodes = call.run(values)
        leaves, rebuild = call.flatten_result(wait(result), nodes)
        call.snapshot.wait_for_updates()
        if start in (0, length - size) and call.snapshot.has_changed():
            raise Unsuitable("it updates the state of an NNX object, which pieces would do differently")
        if call.trace and len(call.trace.places) != len(leaves):
            raise Unsuitable("the structure of its result depends on the length of the batch")
        out_axes = broadcast(options.out_axes, result, functools.partial(is_among, nodes))
        for leaf, out_axis, whole in zip(leaves, out_axes, call.expected(len(leaves)), strict=True):
            _require_batch_axis(leaf, out_axis, whole, size, length)
        pieces.append(leaves)
    try:
        joined = [_join(parts, axis) for parts, axis in zip(zip(*pieces, strict=True), out_axes, strict=True)]
        return wait(rebuild(reshard(call, joined) if options.restore_device else joined))
    except Exception as error:
        if options.is_oom(error):  # smaller pieces would not help
            raise Unsuitable("the pieces fitted, but there is no room to join their results") from None
        raise


def _require_batch_axis(leaf: Any, axis: int | None, whole: Any, size: int, length: int) -> None:
    """Refuse an output that joining would get wrong, such as a sum over the batch."""
    if not (_has_axes(leaf) or isinstance(leaf, numbers.Number | np.generic)):
        return
    shape = list(np.shape(leaf))
    if axis is not None:
        if not -len(shape) <= axis < len(shape) or shape[axis] != size:
            raise Unsuitable(
                f"an output of shape {tuple(shape)} does not have the batch on axis {axis}; "
                "set out_axes to its batch axis, or to None if it does not depend on the batch"
            )
        shape[axis] = length
    if whole is not None and tuple(shape) != whole.shape:
        raise Unsuitable(f"the pieces join to shape {tuple(shape)}, not to {whole.shape}; see out_axes")


def _join(parts: tuple[Any, ...], axis: int | None) -> Any:
    if axis is not None and _has_axes(parts[0]):
        return (np if isinstance(parts[0], np.ndarray) else jnp).concatenate(parts, axis)
    if not all(same(parts[0], part) for part in parts):
        raise Unsuitable("an output without a batch axis differs from piece to piece")
    return parts[0]
