"""Reading from a call's trace whether it treats each row on its own, as splitting assumes.

The traces for the whole batch and for a piece are read side by side. The axes on which they differ hold the
rows, and each operation must be one that can be cut along just those.
"""

import cmath
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from autoassign_jax.guard.arrays import same
from autoassign_jax.guard.attempts import Unsuitable
from autoassign_jax.guard.call import Trace
from autoassign_jax.guard.cuts import SUM, Cut, cuts_of
from autoassign_jax.guard.graph import Graph, Operation, Value, bodies_in

Rule = int | str | None  # how a result is joined: along an axis, as a "mean" or "sum", or not at all

_DEPENDS_ON_LENGTH = "what it computes depends on the length of the batch, so pieces would be wrong"
_SHAPE_PARAMS = frozenset({"shape", "new_sizes", "limit_indices", "slice_sizes", "length"})
_PRODUCTS = frozenset({"mul", "div", "dot_general", "conv_general_dilated"})
_ALL, _FIRST = slice(None), slice(1)
# The operands in which each primitive is linear. A gradient is made of these and of products.
_LINEAR = {
    **dict.fromkeys(["add", "add_any", "sub", "concatenate", "stack", "pad", "complex"], _ALL),
    **dict.fromkeys(["neg", "broadcast_in_dim", "reshape", "transpose", "squeeze", "rev", "tile"], _FIRST),
    **dict.fromkeys(["slice", "dynamic_slice", "gather", "split", "unstack", "sharding_constraint"], _FIRST),
    **dict.fromkeys(["reduce_sum", "cumsum", "reduce_window_sum", "select_and_scatter_add"], _FIRST),
    **dict.fromkeys(["convert_element_type", "real", "imag", "conj", "fft"], _FIRST),
    "select_n": slice(1, None),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
    "scatter-add": slice(0, 3, 2),
}


class Term(NamedTuple):
    """How an array of a piece relates to that of the whole batch."""

    power: int = 0  # it is larger by this power of the piece's share of the rows
    is_sum: bool = False  # it is the piece's part of a sum over the rows
    is_zero: bool = False
    is_position: bool = False  # it depends on where a row is in the batch
    is_unknown: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether it is just the piece's rows of the whole array."""
        return self._replace(is_zero=False) == Term()


_UNKNOWN = Term(is_unknown=True)
_JOINED = {"mean": Term(-1, is_sum=True), "sum": Term(0, is_sum=True)}


def proves_independent(whole: Trace, piece: Trace, share: float, rules: Sequence[Rule]) -> bool:
    """Whether pieces, joined by `rules`, are shown to give the whole. Raises `Unsuitable` if they do not."""
    if whole.outputs != piece.outputs or not whole.matches(piece.outcome):
        raise Unsuitable(_DEPENDS_ON_LENGTH)
    terms = _terms(whole.graph, piece.graph, Term(), share)
    row_axes = map(_row_axes, whole.graph.outputs, piece.graph.outputs)
    for leaf, term, axes in zip(whole.outputs, terms, row_axes, strict=True):
        rule = rules[leaf] if leaf < len(rules) else None
        if term.is_position:
            raise _rows_interact("a row's result depends on its position in the batch")
        if term.is_unknown or term.is_zero:
            continue
        if isinstance(rule, str) and _as_sum(term) != _JOINED[rule]:
            raise Unsuitable(f"an output is not the {rule} of its pieces; see out_axes")
        if rule is None and (term != Term() or axes):
            raise Unsuitable("an output without a batch axis differs from piece to piece")
        if isinstance(rule, int) and (term != Term() or axes != [rule]):
            raise _rows_interact("a row's result depends on the other rows, or on their number")
    pairs = enumerate(zip(rules, whole.outcome.leaves, piece.outcome.leaves, strict=False))
    statics = [rule is None and same(*leaves) for leaf, (rule, *leaves) in pairs if leaf not in whole.outputs]
    return all(statics) and not any(term.is_unknown for term in terms)


def _terms(whole: Graph, piece: Graph, given: Term, share: float) -> list[Term]:
    """Those of the outputs, if each input is as `given`."""
    if [each.name for each in whole.operations] != [each.name for each in piece.operations]:
        raise Unsuitable(_DEPENDS_ON_LENGTH)
    known = dict.fromkeys(whole.inputs, given)
    twins = dict(zip(whole.inputs, piece.inputs, strict=True))

    def read(value: Value, twin: Value) -> Term:
        if value.constant is not None and twin.constant is not None:
            return _constant(value, twin, share)
        if twins.get(value) is not twin:
            raise Unsuitable(_DEPENDS_ON_LENGTH)
        return known[value]

    for operation, twin in zip(whole.operations, piece.operations, strict=True):
        term = _through(operation, twin, list(map(read, operation.inputs, twin.inputs)), share)
        known.update(dict.fromkeys(operation.outputs, term))
        twins.update(zip(operation.outputs, twin.outputs, strict=False))
    return list(map(read, whole.outputs, piece.outputs))


def _constant(value: Value, twin: Value, share: float) -> Term:
    """A constant may hold the number of rows, as the divisor of a mean does."""
    if value.shape != twin.shape:
        return _UNKNOWN
    is_number = not value.shape and jnp.issubdtype(value.aval.dtype, jnp.number)
    if value.constant is twin.constant or same(*(_as_array(each.constant) for each in (value, twin))):
        return Term(is_zero=is_number and bool(value.constant == 0))
    for power in (1, -1) if is_number else ():
        if cmath.isclose(twin.constant, complex(value.constant) * share**power, rel_tol=1e-6):
            return Term(power)
    raise Unsuitable(_DEPENDS_ON_LENGTH)


def _as_array(constant: Any) -> Any:
    return constant if isinstance(constant, jax.Array) else np.asarray(constant)


def _through(operation: Operation, twin: Operation, terms: list[Term], share: float) -> Term:
    """The term of an operation's results, from those of its operands."""
    name = operation.name
    for key, value in operation.params.items():
        if key not in _SHAPE_PARAMS and not bodies_in({key: value}) and value != twin.params[key]:
            raise Unsuitable(_DEPENDS_ON_LENGTH)
    if name in ("scan", "while", "cond"):
        return _through_bodies(operation, twin, terms, share)
    if name == "shard_map":  # pieces put the rows on other devices
        return _UNKNOWN

    cut = None
    axes = list(map(_row_axes, operation.inputs + operation.outputs[:1], twin.inputs + twin.outputs[:1]))
    if any(axes):
        cuts = cuts_of(operation)
        cut = next((each for each in cuts or () if _axes_of(each) == axes), None)
        # `logits[arange(n), labels]` looks a row up by its position, and a reshape may interleave the rows.
        is_lookup = name in ("gather", "scatter-add") and axes[0] and terms[1].is_position
        if cuts is None or is_lookup or (cut is None and name == "reshape"):
            return _UNKNOWN
        if cut is None or cut.join not in (None, SUM) or (cut.is_positional and any(axes[:-1])):
            raise _rows_interact(f"{name} works across them")
        if any(term.is_sum for term in terms):
            raise _rows_interact("a row's result depends on a sum over the rows")
    if any(term.is_position for term in terms) or (cut and cut.is_positional):
        return Term(is_position=True)
    is_sum = cut is not None and cut.join == SUM
    if any(term.is_unknown for term in terms) or (is_sum and name == "scatter-add" and not terms[0].is_zero):
        return _UNKNOWN
    term = _combined(operation, terms)
    return term._replace(is_sum=True) if is_sum and not term.is_zero else term


def _through_bodies(operation: Operation, twin: Operation, terms: list[Term], share: float) -> Term:
    """Sums and factors are not followed through control flow, nor a loop over the rows that has a carry."""
    given = Term() if all(term.is_plain for term in terms) else _UNKNOWN
    bodies = list(zip(operation.bodies(), twin.bodies(), strict=True))
    results = [term for pair in bodies for term in _terms(*pair, given, share)]
    if operation.params.get("length") != twin.params.get("length"):
        stacked = zip(operation.outputs, bodies[0][0].outputs, strict=True)
        if any(outer.shape == inner.shape for outer, inner in stacked):
            raise _rows_interact("a scan carries a value from row to row")
    if any(term.is_position for term in [*terms, *results]):
        return Term(is_position=True)
    return given if all(term.is_plain for term in results) else _UNKNOWN


def _combined(operation: Operation, terms: list[Term]) -> Term:
    """Factors and sums pass only through what is linear in them."""
    name = operation.name
    rounds = name in ("div", "convert_element_type") and operation.outputs[0].aval.dtype.kind in "biu"
    if name in _PRODUCTS and not rounds:
        left, right = terms
        if left.is_zero or (right.is_zero and name != "div"):
            return Term(is_zero=True)
        if not (right.is_sum and (left.is_sum or name == "div")):
            return Term(left.power + right.power * (-1 if name == "div" else 1), left.is_sum or right.is_sum)
    linear = range(len(terms))[_LINEAR[name]] if name in _LINEAR and not rounds else range(0)
    summands = {terms[index] for index in linear if not terms[index].is_zero}
    if any(term.is_sum for term in summands):
        summands = set(map(_as_sum, summands))
    rest = [term for index, term in enumerate(terms) if index not in linear]
    if len(summands) < 2 and not any(term.power or term.is_sum for term in rest):
        return summands.pop() if summands else Term(is_zero=bool(linear))
    if any(term.is_sum for term in terms):
        raise Unsuitable(f"the rows interact, or do not have equal weights: {name} takes a sum over them")
    return _UNKNOWN


def _as_sum(term: Term) -> Term:
    """What is the same in every piece is also the mean of the pieces."""
    return term if term.is_sum else Term(term.power - 1, is_sum=True)


def _row_axes(value: Value, twin: Value) -> list[int]:
    return [axis for axis, size in enumerate(value.shape) if twin.shape[axis : axis + 1] != (size,)]


def _axes_of(cut: Cut) -> list[list[int]]:
    return [[] if axis is None else [axis] for axis in (*cut.inputs, cut.axis)]


def _rows_interact(cause: str) -> Unsuitable:
    return Unsuitable(f"the rows interact, so pieces would be wrong: {cause}")
