"""Checking a split by running it again in other pieces, where the trace cannot tell whether rows interact."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from autoassign_jax.guard.batch import Batch, rows_of
from autoassign_jax.guard.call import Call
from autoassign_jax.guard.joining import Joiner, Rule
from autoassign_jax.guard.ladder import Unsuitable
from autoassign_jax.guard.trees import has_axes, is_array, same, to_host

# How far two runs may differ: this many epsilons of the output's dtype or of float32, up to a share.
_ROUNDING, _MOST_ROUNDING = 100, 0.02


def require_same_in_other_pieces(
    call: Call, batch: Batch, leaves: list[Any], rules: list[Rule], size: int
) -> None:
    """Raise `Unsuitable` unless `leaves`, joined from pieces of `size` rows, do not depend on the pieces.

    All rows run again with other neighbours. Rows may interact only if they are alike, or through their
    number, so a piece of near copies must also give what its halves do.
    """
    if size == batch.unit:
        raise Unsuitable("neither its trace nor pieces of one row can show that the rows do not interact")

    def joined(pieces: Iterable[tuple[list[Any], int]], length: int) -> list[Any]:
        joiner = Joiner(length)
        for values, count in pieces:
            joiner.add(_on_host(call.run(values).result_leaves), rules, count)
        return joiner.result()

    half = size // 2
    rows, is_nudged = np.tile(batch.largest_rows(half), 2), np.arange(size) >= half
    halves = ((batch.near_copies(rows[part], is_nudged[part]), half) for part in (~is_nudged, is_nudged))
    _compare(joined([(batch.near_copies(rows, is_nudged), size)], size), joined(halves, size), rules)

    order = batch.shuffled(size)
    pieces = ((batch.cut(order[start : start + count]), count) for start, count in batch.spans(size))
    pairs = zip(_on_host(leaves), rules, strict=True)
    shuffled = [rows_of(leaf, rule, order) if isinstance(rule, int) else leaf for leaf, rule in pairs]
    _compare(shuffled, joined(pieces, batch.length), rules)


def _on_host(leaves: list[Any]) -> list[Any]:
    return [to_host(leaf) if has_axes(leaf) else leaf for leaf in leaves]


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
