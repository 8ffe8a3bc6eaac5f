"""The axes along which each primitive can be computed a piece at a time, and the loop that does so."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.random import threefry2x32_p

from autoassign_jax.guard.graph import Graph, Operation, Runnable, Value

POINTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp clz
    complex conj convert_element_type cos cosh digamma div eq eq_to erf erf_inv erfc exp exp2 expm1 floor fma
    ge gt igamma igammac imag integer_pow is_finite le le_to lgamma log log1p log2 logistic lt lt_to max min
    mul ne neg nextafter not one_minus_square or polygamma population_count pow real reduce_precision rem
    round rsqrt select_n sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin
    sinh sqrt square sub tan tanh threefry2x32 xor zeta""".split()  # noqa: SIM905
)
# How the results of pieces are joined when they are cut along the axis that is reduced.
JOINS = {
    "reduce_sum": jnp.add,
    "reduce_prod": jnp.multiply,
    "reduce_max": jnp.maximum,
    "reduce_min": jnp.minimum,
    "reduce_and": jnp.bitwise_and,
    "reduce_or": jnp.bitwise_or,
}
SUM = "reduce_sum"
_ALONG_ONE_AXIS = frozenset(
    {"concatenate", "split", "sort", "top_k", "approx_top_k"}
    | {"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"}
)
_ON_MATRICES = frozenset({"cholesky", "triangular_solve", "lu", "qr", "eigh", "svd"})
_ON_KEYS = frozenset({"random_bits", "random_fold_in", "random_split", "random_unwrap", "random_wrap"})
_WINDOW = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")


class Cut(NamedTuple):
    """One way to compute an operation in pieces."""

    inputs: tuple[int | None, ...]  # the axis along which each operand is cut, or None if it is used whole
    axis: int | None  # along which the pieces of the results lie side by side, or else None
    join: str | None = None  # and then the key in `JOINS` of how they are reduced
    is_positional: bool = False  # a piece must know where it starts

    def of(self, operation: Operation) -> list[tuple[Value, int | None]]:
        """Each operand with its axis."""
        return list(zip(operation.inputs, self.inputs, strict=True))

    def extents(self, operation: Operation) -> list[int]:
        """The lengths of the axes that are cut."""
        pairs = [*self.of(operation), (operation.outputs[0], self.axis)]
        return [value.shape[axis] for value, axis in pairs if axis is not None]


def cuts_of(operation: Operation) -> list[Cut] | None:
    """Every exact cut of `operation`, or None if there is no rule for its primitive."""
    name, params = operation.name, operation.params
    shapes = [value.shape for value in operation.inputs]
    shape = operation.outputs[0].shape if operation.outputs else ()
    kept = _kept_axes(operation, shapes, shape)
    if kept is not None:
        return [
            Cut(tuple(axis if each[axis : axis + 1] == (shape[axis],) else None for each in shapes), axis)
            for axis in kept
        ]
    if name == "iota":
        return [Cut((), axis, is_positional=axis == params["dimension"]) for axis in range(len(shape))]
    if name == "random_bits" and _counts_entries(operation):
        return [Cut((None,), axis, is_positional=True) for axis in range(len(shape))]
    if name == "broadcast_in_dim":
        sources = {to: at for at, to in enumerate(params["broadcast_dimensions"]) if shapes[0][at] > 1}
        return [Cut((sources.get(axis),), axis) for axis in range(len(shape))]
    if name == "transpose":
        return [Cut((source,), axis) for axis, source in enumerate(params["permutation"])]
    if name == "reshape" and params["dimensions"] is None:
        # An axis that is merged with later ones, or split into several, still has its pieces in one block.
        sources = {math.prod(shapes[0][:at]): at for at, size in enumerate(shapes[0]) if size > 1}
        starts = {math.prod(shape[:axis]): axis for axis, size in enumerate(shape) if size > 1}
        return [Cut((sources[start],), axis) for start, axis in starts.items() if start in sources]
    if name == "stack":
        return [Cut((at,) * len(shapes), to) for at, to in enumerate(_others(shape, [params["axis"]]))]
    if name in JOINS or name in ("argmax", "argmin", "squeeze", "unstack"):
        gone = params.get("axes", params.get("dimensions", [params.get("axis")]))
        across = [Cut((source,), None, name) for source in gone if name in JOINS]
        return [Cut((source,), axis) for axis, source in enumerate(_others(shapes[0], gone))] + across
    if name == "dot_general":
        (left, right), (left_batch, right_batch) = params["dimension_numbers"]
        pairs: list[Any] = [*zip(left_batch, right_batch, strict=True)]
        pairs += [(source, None) for source in _others(shapes[0], [*left, *left_batch])]
        pairs += [(None, source) for source in _others(shapes[1], [*right, *right_batch])]
        across = [Cut(pair, None, SUM) for pair in zip(left, right, strict=True)]
        return [Cut(pair, axis) for axis, pair in enumerate(pairs)] + across
    if name == "conv_general_dilated":
        image, kernel, result = params["dimension_numbers"]
        one_batch, one_group = params["batch_group_count"] == 1, params["feature_group_count"] == 1
        is_exact = {
            Cut((image[0], None), result[0]): one_batch,
            Cut((None, kernel[0]), result[1]): one_batch and one_group,
            Cut((image[1], kernel[1]), None, SUM): one_group,
        }
        return [cut for cut in is_exact if is_exact[cut]]
    if name == "gather" or name.startswith("scatter"):
        return _indexing_cuts(operation)
    return None


def _kept_axes(operation: Operation, shapes: list[Any], shape: tuple[int, ...]) -> Sequence[int] | None:
    """For a primitive that leaves axes where they are, those that it does not work along."""
    name, params, axes = operation.name, operation.params, range(len(shape))
    if name in POINTWISE:
        return axes
    if name in _ALONG_ONE_AXIS:
        [axis] = (params[key] for key in params.keys() & {"axis", "dimension", "reduction_dimension"})
        return _others(shape, [axis % len(shape)])
    if name == "rev":
        return _others(shape, params["dimensions"])
    if name in ("slice", "dynamic_slice", "tile"):
        return [axis for axis in axes if shapes[0][axis] == shape[axis]]
    if name == "dynamic_update_slice":
        return [axis for axis in axes if shapes[1][axis] == shape[axis]]
    if name == "pad":
        return [axis for axis in axes if not any(params["padding_config"][axis])]
    if name.startswith(("reduce_window", "select_and_")):
        windows = [params[key] for key in _WINDOW if key in params]
        return [a for a in axes if all(each[a] == 1 for each in windows) and not any(params["padding"][a])]
    if name == "fft":
        return axes[: -len(params["fft_lengths"])]
    if name in _ON_MATRICES:
        return range(len(shapes[0]) - 2)
    is_threefry = any(map(_is_threefry, [*operation.inputs, *operation.outputs]))
    if name == "bitcast_convert_type" or (name in _ON_KEYS and is_threefry and any(shapes)):
        return axes[: max(map(len, shapes))]
    return None


def _indexing_cuts(operation: Operation) -> list[Cut]:
    """A gather reads the slices that a scatter writes, so the two have the same axes."""
    is_gather = operation.name == "gather"
    window, collapsed, indexed, table_batch, index_batch = operation.params["dimension_numbers"]
    table = operation.inputs[0].shape
    slices = (operation.outputs[0] if is_gather else operation.inputs[2]).shape
    batches = dict(zip(index_batch, table_batch, strict=True))
    # The axis of the table, of the indices and of the slices.
    triples: list[Any] = [(batches.get(at), at, axis) for at, axis in enumerate(_others(slices, window))]
    for source, axis in zip(_others(table, [*collapsed, *table_batch]), window, strict=True):
        if table[source] == slices[axis] and source not in indexed:
            triples.append((source, None, axis))
    looked_up = [axis for axis in indexed if axis in collapsed]
    if is_gather:
        cuts = [Cut(triple[:2], triple[2]) for triple in triples]
        return cuts + [Cut((axis, None), None, SUM, is_positional=True) for axis in looked_up]
    cuts = [Cut(triple, triple[0]) for triple in triples if triple[0] is not None]
    if operation.name == "scatter-add":
        cuts += [Cut(triple, None, SUM) for triple in triples if triple[0] is None]
    if operation.params["mode"] == lax.GatherScatterMode.CLIP:  # each piece would take what is beyond it
        return cuts
    return cuts + [Cut((axis, None, None), axis, is_positional=True) for axis in looked_up]


def _counts_entries(operation: Operation) -> bool:
    is_small = operation.params["bit_width"] <= 32 and math.prod(operation.outputs[0].shape) < 2**32
    with operation.equation.ctx.manager:
        return is_small and _is_threefry(operation.inputs[0]) and jax.threefry_partitionable.value


def _is_threefry(value: Value) -> bool:
    return str(getattr(value.aval, "dtype", "")) == "key<fry>"


def _others(shape: Sequence[int], used: Sequence[Any]) -> list[int]:
    return [axis for axis in range(len(shape)) if axis not in used]


class Piece(NamedTuple):
    """The rows from `start` to `start + size` of `length`. An axis may hold several entries for each row."""

    start: Any
    size: int
    length: int

    def on(self, extent: int) -> tuple[Any, int]:
        """The start and the size on an axis of `extent` entries."""
        return self.start * (extent // self.length), self.size * (extent // self.length)


@dataclasses.dataclass(eq=False)
class Loop:
    """Operations that run together, on `size` of their `length` rows at a time."""

    steps: list[tuple[Operation, Cut]]
    inputs: list[Value]
    outputs: list[Value]
    joins: list[Cut]  # how each output is put together
    limit: int  # the bytes from which an array counts as large
    # The steps for the graph of one piece. A single row may still hold large arrays, for an inner loop.
    plan_piece: Callable[[Graph], Sequence[Runnable]] = lambda graph: graph.operations

    @functools.cached_property
    def length(self) -> int:
        return math.gcd(*(extent for operation, cut in self.steps for extent in cut.extents(operation)))

    @functools.cached_property
    def size(self) -> int:
        """For pieces of half the limit. A size that divides the length spares compiling a last, short one."""
        cut = [value for operation, how in self.steps if how.axis is not None for value in operation.outputs]
        most = max(1, self.length * self.limit // (2 * max(value.nbytes for value in cut)))
        return next((size for size in range(most, most // 2, -1) if self.length % size == 0), most)

    def run(self, operands: Sequence[Any]) -> list[Any]:
        def add_piece(totals: list[Any], start: Any, size: int) -> list[Any]:
            graph = Graph.of(jax.make_jaxpr(functools.partial(self._parts, size))(start, operands))
            parts = graph.run([start, *operands], self.plan_piece(graph))
            join = functools.partial(_joined, Piece(start, size, self.length))
            return list(map(join, self.joins, totals, parts))

        size, (count, left) = self.size, divmod(self.length, self.size)
        totals = list(map(_empty_total, self.outputs, self.joins))
        totals = lax.fori_loop(0, count, lambda index, totals: add_piece(totals, index * size, size), totals)
        if left:
            totals = add_piece(totals, jnp.asarray(count * size), left)
        return [total.astype(value.aval.dtype) for total, value in zip(totals, self.outputs, strict=True)]

    def _parts(self, size: int, start: Any, operands: Sequence[Any]) -> list[Any]:
        piece, whole = Piece(start, size, self.length), dict(zip(self.inputs, operands, strict=True))
        parts: dict[tuple[Value, int | None], Any] = {}

        def read(value: Value, axis: int | None) -> Any:
            if axis is None:
                return whole.get(value, value.constant)
            if (value, axis) not in parts:
                parts[value, axis] = lax.dynamic_slice_in_dim(
                    read(value, None), *piece.on(value.shape[axis]), axis, allow_negative_indices=False
                )
            return parts[value, axis]

        for operation, cut in self.steps:
            results = _run_piece(operation, cut, [read(*operand) for operand in cut.of(operation)], piece)
            parts.update(((value, cut.axis), x) for value, x in zip(operation.outputs, results, strict=True))
        return [parts[value, cut.axis] for value, cut in zip(self.outputs, self.joins, strict=True)]


def _empty_total(value: Value, cut: Cut) -> Any:
    dtype, sharding = value.aval.dtype, value.aval.sharding
    if cut.join and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        dtype = jnp.float32  # a long sum in 16 bits would stop growing
    if not any(sharding.spec):
        return jnp.zeros(value.shape, dtype)
    with jax.sharding.use_abstract_mesh(sharding.mesh):  # outside its mesh, JAX 0.12 ignores the sharding
        return jnp.zeros(value.shape, dtype, out_sharding=sharding)


def _joined(piece: Piece, cut: Cut, total: Any, part: Any) -> Any:
    if cut.axis is not None:
        start, _ = piece.on(total.shape[cut.axis])
        return lax.dynamic_update_slice_in_dim(total, part, start, cut.axis, allow_negative_indices=False)
    part = part.astype(total.dtype)
    return jnp.where(piece.start == 0, part, JOINS[str(cut.join)](total, part))


def _run_piece(operation: Operation, cut: Cut, operands: Sequence[Any], piece: Piece) -> list[Any]:
    """The results of `operation` for one piece, from operands that are cut as `cut` says."""
    name, params, shape = operation.name, operation.params, list(operation.outputs[0].shape)
    if cut.is_positional and name not in ("iota", "random_bits"):
        return _indexed_piece(operation, cut, operands, piece)
    if name == "conv_general_dilated":
        return [_channels_last(operation, *operands)]
    if cut.axis is None:
        if name == "scatter-add":  # what it adds to counts once
            operands = [jnp.where(piece.start == 0, operands[0], jnp.zeros_like(operands[0])), *operands[1:]]
        return operation.run(operands)
    start, shape[cut.axis] = piece.on(shape[cut.axis])
    if name == "random_bits" and cut.is_positional:
        return [_random_piece(operation, operands[0], shape, cut.axis, start)]
    changed = {}
    if name in ("iota", "broadcast_in_dim", "reshape"):
        changed["new_sizes" if name == "reshape" else "shape"] = tuple(shape)
    source = cut.inputs[0] if cut.inputs else None
    for key in params.keys() & {"limit_indices", "slice_sizes"} if source is not None else ():
        changed[key] = tuple(map(min, params[key], operands[0].shape))
    results = operation.run(operands, **changed)
    if cut.is_positional:  # counted in integers, since a narrow float would round the start and the sum
        return [(lax.broadcasted_iota(start.dtype, shape, cut.axis) + start).astype(results[0].dtype)]
    return results


def _channels_last(operation: Operation, image: Any, kernel: Any) -> Any:
    """A convolution in this layout. Inside a loop, XLA runs any other about ten times slower on a CPU."""
    (batch, feature, *space), (out, into, *window), result = operation.params["dimension_numbers"]
    last = len(result) - 1
    maps = (0, last, *range(1, last))
    numbers = lax.ConvDimensionNumbers(maps, (last, last - 1, *range(last - 1)), maps)
    operands = [image.transpose(batch, *space, feature), kernel.transpose(*window, into, out)]
    return jnp.moveaxis(operation.run(operands, dimension_numbers=numbers)[0], maps, result)


def _indexed_piece(operation: Operation, cut: Cut, operands: Sequence[Any], piece: Piece) -> list[Any]:
    """A gather or scatter on one piece of its table. Indices beyond the table belong to its ends."""
    table, indices, *updates = operands
    window, _, indexed, *_ = operation.params["dimension_numbers"]
    extent, column = operation.inputs[0].shape[cut.inputs[0] or 0], indexed.index(cut.inputs[0])
    start, size = piece.on(extent)
    indices = indices.astype(start.dtype)
    clipped = jnp.clip(indices[..., column], 0, extent - 1)
    shifted = indices.at[..., column].add(-start)
    if updates:
        return operation.run([table, shifted, *updates], mode=lax.GatherScatterMode.FILL_OR_DROP)
    [found] = operation.run([table, shifted])
    is_here = jnp.expand_dims((start <= clipped) & (clipped < start + size), window)
    return [jnp.where(is_here, found, jnp.zeros_like(found))]


def _random_piece(operation: Operation, key: Any, shape: list[int], axis: int, start: Any) -> Any:
    """The bits that the whole array has there: threefry encrypts the flat index of each entry."""
    whole = operation.outputs[0]
    index = jnp.zeros(shape, "uint32")
    for each, extent in enumerate(whole.shape):
        offset = start.astype("uint32") if each == axis else jnp.uint32(0)
        index = index * jnp.uint32(extent) + lax.broadcasted_iota("uint32", shape, each) + offset
    first, second = threefry2x32_p.bind(*jax.random.key_data(key), jnp.zeros_like(index), index)
    return (first ^ second).astype(whole.aval.dtype)
