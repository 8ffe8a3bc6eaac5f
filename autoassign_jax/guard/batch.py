"""The batch of a call: which axes of which values it lies on, and how to cut it."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autoassign_jax.guard.call import Call
from autoassign_jax.guard.modules import is_node
from autoassign_jax.guard.options import Arguments
from autoassign_jax.guard.trees import abstract, broadcast, has_axes, is_array, to_host

_NUDGE = 1 + 1 / 64  # enough to show in bfloat16
_dynamic_slice = jax.jit(jax.lax.dynamic_slice_in_dim, static_argnums=(2, 3))  # one program for all starts


class Batch:
    """The values of `call` that `split=` names. If they do not make a batch, `problem` says why."""

    def __init__(self, call: Call, arguments: Arguments) -> None:
        self._values = call.values
        self.problem = ""
        try:
            self.axes, self.length = _batch_axes(call, arguments)
        except ValueError as error:
            self.axes, self.length, self.problem = {}, 0, str(error)
        # Pieces of a sharded axis must still divide among its devices.
        self.unit = math.lcm(*(_shards(call.values[place], axis) for place, axis in self.axes.items()))

    def piece_sizes(self, *, at_most: int) -> list[int]:
        """The sizes that pieces can have, largest first. They are powers of two, so that few are compiled."""
        doublings = max(0, at_most // self.unit).bit_length()
        return [self.unit * 2**power for power in reversed(range(doublings))]

    def spans(self, size: int) -> Iterator[tuple[int, int]]:
        """The start and the size of each piece. What is left over goes into smaller pieces."""
        start = 0
        for each in self.piece_sizes(at_most=size):
            while start + each <= self.length:
                yield start, each
                start += each

    def cut(self, rows: slice | np.ndarray) -> list[Any]:
        """The call's values, with these rows as the batch."""
        values = list(self._values)
        for place, axis in self.axes.items():
            values[place] = rows_of(values[place], axis, rows)
        return values

    def shuffled(self, size: int) -> np.ndarray:
        """An order of the rows that gives each other neighbours, and the mirrored place in its piece."""
        full = self.length - self.length % size
        random = np.random.default_rng(0)
        order = random.permuted(np.arange(full).reshape(-1, size), axis=0).ravel()[::-1]
        swapped = random.choice(full, self.length - full, replace=False)  # with the rows that are left over
        last = order[swapped]
        order[swapped] = np.arange(full, self.length)
        return np.concatenate([order, last])

    def largest_rows(self, count: int) -> np.ndarray:
        """Those that are furthest from being padding."""
        sizes = np.zeros(self.length)
        for place, axis in self.axes.items():
            if is_array(self._values[place]):
                rows = np.moveaxis(to_host(self._values[place]), axis, 0)
                sizes += [np.abs(row).sum(dtype=float) for row in rows]
        return np.argsort(-sizes)[:count]

    def near_copies(self, rows: np.ndarray, is_nudged: np.ndarray) -> list[Any]:
        """`cut(rows)`, in which the floats of some rows have grown a little."""
        values = self.cut(rows)
        for place, axis in self.axes.items():
            value = values[place]
            if is_array(value) and jnp.issubdtype(value.dtype, jnp.floating):
                factors = np.where(is_nudged, _NUDGE, 1).astype(value.dtype)
                values[place] = value * factors.reshape(-1, *[1] * (value.ndim - axis - 1))
        return values

    def types(self, size: int) -> dict[int, jax.ShapeDtypeStruct]:
        """Those of the arrays that are split, in a piece of `size` rows."""
        types = {}
        for place, axis in self.axes.items():
            whole = abstract(self._values[place])
            types[place] = whole.update(shape=(*whole.shape[:axis], size, *whole.shape[axis + 1 :]))
        return types


def _batch_axes(call: Call, arguments: Arguments) -> tuple[dict[int, int], int]:
    """The axis to split for each place in `call.values` that has one, and their length. Scalars have none."""
    named = [axis for name, tree in call.arguments for axis in broadcast(arguments.axes(name), tree, is_node)]
    axes = {}
    for place, axis in zip(call.argument_leaves, named, strict=True):
        value = call.values[place]
        if axis is None or not has_axes(value) or value.ndim == 0:
            continue
        if not -value.ndim <= axis < value.ndim:
            raise ValueError(f"argument {call.owners[place]!r}, of shape {value.shape}, has no axis {axis}")
        axes[place] = axis % value.ndim
    lengths = sorted({call.values[place].shape[axis] for place, axis in axes.items()})
    if len(lengths) != 1:
        raise ValueError(f"split must name array axes of one length, but their lengths are {lengths}")
    return axes, lengths[0]


def _shards(array: Any, axis: int) -> int:
    if isinstance(array, np.ndarray) or array.size == 0:
        return 1
    return array.shape[axis] // array.sharding.shard_shape(array.shape)[axis]


def rows_of(array: Any, axis: int, rows: slice | np.ndarray) -> Any:
    if isinstance(array, np.ndarray):
        return array[(slice(None),) * axis + (rows,)]
    is_sharded = len(array.sharding.device_set) > 1
    if not isinstance(rows, slice):
        whole = jax.device_put(array, next(iter(array.devices()))) if is_sharded else array
        with jax.set_mesh(None):
            part = jnp.take(whole, rows, axis)
    elif is_sharded:
        part = jax.lax.slice_in_dim(array, rows.start, rows.stop, axis=axis)
    else:
        part = _dynamic_slice(array, rows.start, rows.stop - rows.start, axis)
    return jax.device_put(part, array.sharding) if is_sharded else part
