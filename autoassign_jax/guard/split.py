"""The split fallback: the same call on a part of the batch at a time, if the rows do not interact."""

import functools
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autoassign_jax.guard.arrays import abstract, broadcast, has_axes, is_array, same, to_host, wait
from autoassign_jax.guard.attempts import Unsuitable
from autoassign_jax.guard.call import Call, Kind, Outcome
from autoassign_jax.guard.graph import constants
from autoassign_jax.guard.independence import Rule, proves_independent
from autoassign_jax.guard.options import REDUCTIONS
from autoassign_jax.guard.snapshot import is_node

_CHANGING_STRUCTURE = "the structure of its result depends on the length of the batch"
_NUDGE = 1 + 1 / 64  # enough to show in bfloat16
# How far two runs may differ: this many epsilons of the output's dtype or of float32, up to a share.
_ROUNDING, _MOST_ROUNDING = 100, 0.02
_dynamic_slice = jax.jit(jax.lax.dynamic_slice_in_dim, static_argnums=(2, 3))  # one program for all starts


def run_in_pieces(call: Call, batch: "SplitArguments", size: int) -> Any:
    """Run `call` on `size` rows at a time, and join the results as `out_axes` says."""
    if call.trace is not None:
        if call.trace.writes_refs:
            raise Unsuitable("it writes to a `Ref`, which pieces would do differently")
        call.require_room(call.trace.result_bytes)
    for start, count in batch.spans(size):
        outcome = call.run(batch.cut(slice(start, start + count)))
        if start == 0:
            _require_unchanged_state(call, outcome)
            rules = _rules(call, outcome, size, batch.length)
            is_proven = call.options.rows_are_independent or _is_proven(call, batch, rules, size)
            joiner = _Joiner(rules, batch.length)
        joiner.add(outcome.result_leaves, count)
        if start + count < batch.length:
            del outcome  # or one piece's gradients would be held while the next runs
    _require_unchanged_state(call, outcome)
    try:
        outcome.leaves[: outcome.count] = wait(joiner.result())
    except Exception as error:
        if call.options.is_oom(error):  # smaller pieces would not help
            raise Unsuitable("the pieces fitted, but there is no room to join their results") from None
        raise
    del joiner
    if not is_proven:
        _require_same_in_other_pieces(call, batch, outcome.result_leaves, rules, size)
    if call.options.restore_device:
        outcome.leaves = call.resharded(outcome, outcome.leaves)
    return call.finish(outcome, outcome.leaves)


class SplitArguments:
    """The values of `call` that `split=` names. If they do not make a batch, `problem` says why."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.axes: dict[int, int] = {}  # by place
        self.length = 0
        self.problem = ""
        try:
            if call.options.split is not None:
                self.axes, self.length = _batch_axes(call)
        except ValueError as error:
            self.problem = str(error)
        # Pieces of a sharded axis must still divide among its devices.
        self.unit = math.lcm(*(_shards(call.values[place], axis) for place, axis in self.axes.items()))

    @functools.cached_property
    def signatures(self) -> list[tuple[Kind, ...]]:
        """The call's, without the split axes, and without any axis of their length, as `f(x, x)` needs."""
        if not self.axes:
            return []
        split = list(self._call.signature)
        for place, axis in self.axes.items():
            split[place] = split[place]._replace(shape=_resized(split[place].shape, axis, None))
        alike = [Kind(tuple(None if n == self.length else n for n in shape), rest) for shape, rest in split]
        return [tuple(split), tuple(alike)]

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
        values = list(self._call.values)
        for place, axis in self.axes.items():
            values[place] = _rows_of(values[place], axis, rows)
        return values


def _batch_axes(call: Call) -> tuple[dict[int, int], int]:
    """The axis to split for each place in `call.values` that has one, and their length. Scalars have none."""
    split, named = call.options.split, []
    for name, tree in call.arguments:
        named += broadcast(split.get(name) if isinstance(split, Mapping) else split, tree, is_node)
    axes = {}
    for place, axis in zip(call.argument_places, named, strict=True):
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


def _rows_of(array: Any, axis: int, rows: slice | np.ndarray) -> Any:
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


def _resized(shape: tuple[Any, ...], axis: int, size: int | None) -> tuple[Any, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _require_unchanged_state(call: Call, outcome: Outcome) -> None:
    for index, leaf in enumerate(outcome.leaves[outcome.count :], outcome.count):
        if index not in outcome.replaces or not same(call.values[outcome.replaces[index]], leaf):
            raise Unsuitable("it updates the state of an argument, which pieces would do differently")
    if call.snapshot.has_changed() or call.snapshot.changed_containers():
        raise Unsuitable("it updates the state of an object, which pieces would do differently")


def _rules(call: Call, first: Outcome, size: int, length: int) -> list[Rule]:
    """How each leaf is joined. Raises `Unsuitable` if the `first` piece shows that this would be wrong."""
    result, nodes = first.rebuild(first.leaves)[0], set(map(id, call.nodes))
    out_axes = broadcast(call.options.out_axes, result, lambda leaf: id(leaf) in nodes)
    rules = list(map(_rule_for, first.result_leaves, out_axes))
    if call.trace and call.trace.outcome.count != first.count:
        raise Unsuitable(_CHANGING_STRUCTURE)
    nbytes = 0
    for leaf, rule, whole in zip(first.result_leaves, rules, call.expected(first), strict=False):
        shape = _joined_shape(leaf, rule, size, length)
        if whole is not None and shape != whole.shape:
            raise Unsuitable(f"the pieces join to shape {shape}, not to {whole.shape}; see out_axes")
        if isinstance(leaf, jax.Array) and isinstance(rule, int):
            nbytes += leaf.nbytes // size * length
    call.require_room(nbytes, copies=2)
    return rules


def _rule_for(leaf: Any, out_axis: Rule) -> Rule:
    """How to join one leaf of the result. Its axis, if any, is counted from the front."""
    if not (has_axes(leaf) or isinstance(leaf, numbers.Number | np.generic)):
        return None
    if isinstance(out_axis, int):
        return out_axis + np.ndim(leaf) if -np.ndim(leaf) <= out_axis < 0 else out_axis
    # Integers can be summed, as counts are, but their mean would have another dtype than the plain result.
    kind = jnp.inexact if out_axis == "mean" else jnp.number
    return out_axis if jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), kind) else None


def _joined_shape(leaf: Any, rule: Rule, size: int, length: int) -> tuple[int, ...]:
    """The shape that `leaf`, from a piece of `size` rows, has once all `length` rows are joined."""
    shape = np.shape(leaf)
    if not isinstance(rule, int):
        return shape
    if not 0 <= rule < len(shape) or shape[rule] != size:
        raise Unsuitable(
            f"an output of shape {shape} does not have the batch on axis {rule}; set out_axes to its "
            'batch axis, to "mean" or "sum" if it is one over the batch, or to None if it ignores the batch'
        )
    return _resized(shape, rule, length)


class _Joiner:
    """The result for `length` rows, built up piece by piece. A mean or a sum is held only once."""

    def __init__(self, rules: Sequence[Rule], length: int) -> None:
        self._rules = rules
        self._length = length
        self._parts: list[list[Any]] = [[] for _ in rules]
        self._dtypes: list[Any] = []

    def add(self, leaves: Sequence[Any], size: int) -> None:
        """Take in the leaves of the result for a piece of `size` rows."""
        if len(leaves) != len(self._rules):
            raise Unsuitable(_CHANGING_STRUCTURE)
        self._dtypes = self._dtypes or [getattr(leaf, "dtype", None) for leaf in leaves]
        for leaf, rule, parts in zip(leaves, self._rules, self._parts, strict=True):
            if isinstance(rule, int):
                _joined_shape(leaf, rule, size, self._length)
                parts.append(leaf)
            elif rule in REDUCTIONS:
                if parts and np.shape(parts[0]) != np.shape(leaf):
                    raise Unsuitable(
                        f"an output whose shape depends on the batch is not a {rule} over it; see out_axes"
                    )
                add = _add_on_device if isinstance(leaf, jax.Array) else _add
                weight = size / self._length if rule == "mean" else 1
                parts[:] = [add(parts[0] if parts else None, leaf, weight)]
            elif not parts:
                parts.append(leaf)
            elif not same(parts[0], leaf):
                raise Unsuitable("an output without a batch axis differs from piece to piece")

    def result(self) -> list[Any]:
        leaves = []
        for rule, parts, dtype in zip(self._rules, self._parts, self._dtypes, strict=True):
            if isinstance(rule, int):
                library = np if isinstance(parts[0], np.ndarray) else jnp
                leaves.append(library.concatenate(parts, rule))
            elif rule in REDUCTIONS and dtype is not None and parts[0].dtype != dtype:
                leaves.append(parts[0].astype(dtype))
            else:
                leaves.append(parts[0])
        return leaves


def _add(total: Any, part: Any, weight: float) -> Any:
    """`total + weight * part`, in float32 or more: in 16 bits, a long sum would stop growing."""
    if hasattr(part, "dtype") and jnp.issubdtype(part.dtype, jnp.floating) and part.dtype.itemsize < 4:
        part = part.astype(np.float32)
    return weight * part if total is None else total + weight * part


_add_on_device = jax.jit(_add, donate_argnums=0)


def _is_proven(call: Call, batch: SplitArguments, rules: list[Rule], size: int) -> bool:
    """Whether the trace shows that the rows are independent. It is read for each size of piece."""
    whole = call.full_trace
    if whole is None or not batch.axes.keys() <= set(whole.inputs):
        return False
    # JAX traces a single row otherwise, since an axis of length one broadcasts.
    in_place_of_one = 3 if batch.length == 2 else 2
    counts = frozenset(count if count > 1 else in_place_of_one for _, count in batch.spans(size))

    def holds_for(count: int) -> bool:
        types = {}
        for place, axis in batch.axes.items():
            value = call.values[place]
            types[place] = abstract(value).update(shape=_resized(value.shape, axis, count))
        piece = call.trace_with(types)
        return piece is not None and proves_independent(whole, piece, count / batch.length, rules)

    scalars = tuple(repr(each) for each in constants(whole.program) if np.ndim(each) == 0)
    return call.cached("proof", (whole.fingerprint, scalars, counts), lambda: all(map(holds_for, counts)))


def _require_same_in_other_pieces(
    call: Call, batch: SplitArguments, leaves: list[Any], rules: list[Rule], size: int
) -> None:
    """Raise `Unsuitable` unless `leaves`, joined from pieces of `size` rows, do not depend on the pieces.

    All rows run again with other neighbours. Rows may interact only if they are alike, or through their
    number, so a piece of near copies must also give what its halves do.
    """
    if size == batch.unit:
        raise Unsuitable("neither its trace nor pieces of one row can show that the rows do not interact")

    def on_host(leaves: list[Any]) -> list[Any]:
        return [to_host(leaf) if has_axes(leaf) else leaf for leaf in leaves]

    def joined(pieces: Iterable[tuple[list[Any], int]], length: int) -> list[Any]:
        joiner = _Joiner(rules, length)
        for values, count in pieces:
            joiner.add(on_host(call.run(values).result_leaves), count)
        return joiner.result()

    def near_copies(rows: np.ndarray, is_nudged: np.ndarray) -> tuple[list[Any], int]:
        """A piece of `rows`, in which the floats of some have grown a little."""
        values = batch.cut(rows)
        for place, axis in batch.axes.items():
            value = values[place]
            if is_array(value) and jnp.issubdtype(value.dtype, jnp.floating):
                factors = np.where(is_nudged, _NUDGE, 1).astype(value.dtype)
                values[place] = value * factors.reshape(-1, *[1] * (value.ndim - axis - 1))
        return values, len(rows)

    rows = np.tile(_largest_rows(call, batch)[: size // 2], 2)
    is_nudged = np.arange(size) >= size // 2
    halves = (near_copies(rows[half], is_nudged[half]) for half in (~is_nudged, is_nudged))
    _compare(joined([near_copies(rows, is_nudged)], size), joined(halves, size), rules)

    order = _shuffled(batch.length, size)
    pieces = ((batch.cut(order[start : start + count]), count) for start, count in batch.spans(size))
    pairs = zip(on_host(leaves), rules, strict=True)
    shuffled = [_rows_of(leaf, rule, order) if isinstance(rule, int) else leaf for leaf, rule in pairs]
    _compare(shuffled, joined(pieces, batch.length), rules)


def _largest_rows(call: Call, batch: SplitArguments) -> np.ndarray:
    """The rows, with those first that are furthest from being padding."""
    sizes = np.zeros(batch.length)
    for place, axis in batch.axes.items():
        if is_array(call.values[place]):
            rows = np.moveaxis(to_host(call.values[place]), axis, 0)
            sizes += [np.abs(row).sum(dtype=float) for row in rows]
    return np.argsort(-sizes)


def _shuffled(length: int, size: int) -> np.ndarray:
    """An order of the rows that gives each other neighbours, and the mirrored place in its piece."""
    full = length - length % size
    random = np.random.default_rng(0)
    order = random.permuted(np.arange(full).reshape(-1, size), axis=0).ravel()[::-1]
    swapped = random.choice(full, length - full, replace=False)  # with the rows that are left over
    last = order[swapped]
    order[swapped] = np.arange(full, length)
    return np.concatenate([order, last])


def _compare(these: list[Any], those: list[Any], rules: list[Rule]) -> None:
    totals = [leaf for leaf, rule in zip(these, rules, strict=True) if isinstance(rule, str)]
    floor = max(map(_norm, totals), default=0) / 100  # a gradient that is zero in theory is all rounding
    for this, that, rule in zip(these, those, rules, strict=True):
        if isinstance(rule, int) and _differ(this, that, 0):
            raise Unsuitable("the rows interact, so pieces would be wrong: other pieces give other rows")
        if not isinstance(rule, int) and _differ(this, that, floor):
            raise Unsuitable(
                f"an output is not the {rule or 'same in each'} of its pieces: the rows interact, or do not "
                "have equal weights, or out_axes is wrong"
            )


def _differ(this: Any, that: Any, floor: float) -> bool:
    if not (is_array(this) or isinstance(this, float | np.inexact)):
        return not same(this, that)
    this, that = np.asarray(this), np.asarray(that)
    if not jnp.issubdtype(this.dtype, jnp.inexact):
        return not np.array_equal(this, that)
    finite = np.isfinite(this) & np.isfinite(that)
    if not np.array_equal(this[~finite], that[~finite], equal_nan=True):
        return True
    epsilon = max(float(jnp.finfo(dtype).eps) for dtype in (this.dtype, "float32"))
    allowed = min(_ROUNDING * epsilon, _MOST_ROUNDING)
    return _norm(this[finite] - that[finite]) > allowed * (_norm(this) + floor)


def _norm(array: Any) -> float:
    sizes = np.abs(np.asarray(array)).astype(np.float64)
    return float(np.linalg.norm(sizes[np.isfinite(sizes)]))
