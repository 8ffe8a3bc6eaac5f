"""Arrays: finding them in containers, comparing and placing them, and asking whether there is room."""

import functools
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import primitives
from jax.sharding import Sharding

Rebuild = Callable[[Iterable[Any]], Any]
IsLeaf = Callable[[Any], bool]

_RESERVE = 32 * 2**20  # bytes for XLA's own working memory: it aborts the process if that does not fit
_NEGLIGIBLE = 2**20


def flatten(tree: Any, is_leaf: IsLeaf = lambda _: False) -> tuple[list[Any], Rebuild]:
    """The leaves, and a function from new leaves to a tree. Unchanged parts keep their identity.

    `jax.tree` would sort the keys of dicts, which a function that is not jitted can notice, refuses
    keys that cannot be sorted, and does not look inside bound methods or `functools.partial`.
    """
    leaves: list[Any] = []

    def visit(node: Any) -> Callable[[Iterator[Any]], Any]:
        opened = None if is_leaf(node) else _open(node)
        if opened is None:
            leaves.append(node)
            return next
        children, close = opened
        builders = [visit(child) for child in children]

        def build(new_leaves: Iterator[Any]) -> Any:
            new = [builder(new_leaves) for builder in builders]
            return node if all(map(operator.is_, new, children)) else close(new)

        return build

    build = visit(tree)
    del visit  # it refers to itself, and the cycle would hold the leaves until a garbage collection
    return leaves, lambda new_leaves: build(iter(new_leaves))


def broadcast(axes: Any, tree: Any, is_leaf: IsLeaf) -> list[Any]:
    """One axis for each leaf of `tree`, from a prefix of it like `vmap`'s `in_axes`."""
    if axes is None or isinstance(axes, int | str):
        return [axes] * len(flatten(tree, is_leaf)[0])
    if isinstance(axes, dict) and isinstance(tree, dict) and axes.keys() == tree.keys():
        pairs = [(axes[key], tree[key]) for key in (tree if type(tree) is dict else _keys(tree))]
    else:
        ours, theirs = _open(axes), _open(tree)
        if isinstance(axes, dict) or not ours or not theirs or len(ours[0]) != len(theirs[0]):
            raise ValueError(f"the axes {axes!r} do not match the {type(tree).__name__} they are for")
        pairs = list(zip(ours[0], theirs[0], strict=True))
    return [axis for part, child in pairs for axis in broadcast(part, child, is_leaf)]


def _keys(mapping: dict[Any, Any]) -> list[Any]:
    """The keys of a subclass of dict, in the order that JAX flattens it."""
    paths, _ = jax.tree.flatten_with_path(mapping, lambda node: node is not mapping)
    return [path[0].key for path, _ in paths if path]


def _open(node: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """The children of a container, and how to make one like it. None for a leaf."""
    if has_axes(node):
        return None
    if type(node) is dict:
        keys = list(node)
        return list(node.values()), lambda new: dict(zip(keys, new, strict=True))
    if type(node) is types.MethodType:
        return [node.__self__], lambda new: types.MethodType(node.__func__, *new)
    if type(node) is functools.partial:
        return [node.func, node.args, node.keywords], lambda new: functools.partial(new[0], *new[1], **new[2])
    children, structure = jax.tree.flatten(node, lambda child: child is not node)
    if children and children[0] is node:
        return None
    return children, functools.partial(jax.tree.unflatten, structure)


def has_axes(leaf: Any) -> bool:
    """True of any array, also one of file names, which JAX could not compute with."""
    return isinstance(leaf, jax.Array | np.ndarray)


def is_array(leaf: Any) -> bool:
    """Whether `leaf` is an array that JAX can compute with. NumPy scalars may be static, so are not."""
    if isinstance(leaf, np.ndarray):
        return leaf.dtype == bool or jnp.issubdtype(leaf.dtype, jnp.number)
    return isinstance(leaf, jax.Array)


def identical(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def is_deleted(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and leaf.is_deleted()


def is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_host(array: Any) -> np.ndarray:
    """`array` as a NumPy array. PRNG keys become their data."""
    return np.asarray(jax.random.key_data(array) if is_key(array) else array)


def committed_sharding(value: Any) -> Sharding | None:
    """None for what JAX is free to move."""
    return value.sharding if getattr(value, "committed", False) else None


def abstract(array: Any) -> jax.ShapeDtypeStruct:
    """The type of an array, deleted or not."""
    return jax.ShapeDtypeStruct(
        array.shape,
        jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True),
        sharding=committed_sharding(array),
        weak_type=getattr(array, "weak_type", False),
    )


def with_type(array: jax.Array, like: Any) -> jax.Array:
    """`array` with the dtype of `like`, and its weak type, which `astype` has no way to ask for."""
    if (array.dtype, jax.typeof(array).weak_type) == (like.dtype, like.weak_type):
        return array
    convert = primitives.convert_element_type_p
    return convert.bind(array, new_dtype=like.dtype, weak_type=like.weak_type, sharding=None)


def same(old: Any, new: Any) -> bool:
    """Whether `new` is `old`, rounded at most. Compared on the host, where there is room."""
    if old is new:
        return True
    if not (is_array(old) and is_array(new)):
        return not is_array(old) and not is_array(new) and np.array_equal(old, new)
    if is_deleted(old) or old.shape != new.shape:
        return False
    old, new = to_host(old), to_host(new)
    return old.astype(new.dtype, copy=False).tobytes() == new.tobytes()


def wait(tree: Any) -> Any:
    """Wait for the arrays in `tree`: dispatch is asynchronous, so this is where most errors appear."""
    try:
        # One array is the commonest result, and the method is three times as quick.
        return tree.block_until_ready() if type(tree).__name__ == "ArrayImpl" else jax.block_until_ready(tree)
    except (ValueError, RuntimeError):  # keys that cannot be sorted, or a donated array
        pass
    # If it was a computation that failed, it raises again here.
    jax.block_until_ready([leaf for leaf in flatten(tree, is_array)[0] if not is_deleted(leaf)])
    return tree


def put(array: jax.Array, sharding: Sharding | None) -> jax.Array:
    """`device_put`. Without a sharding, to the default device and uncommitted, so free to move on."""
    if sharding is not None:
        return jax.device_put(array, sharding)
    data = jax.device_put(to_host(array))
    if is_key(array):
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    return with_type(data, abstract(array))


def device_of(values: Iterable[Any]) -> Any:
    """A device on which a call with these values runs."""
    placed = next((value for value in values if getattr(value, "committed", False)), None)
    if placed is not None:
        return next(iter(placed.sharding.addressable_devices))
    default = jax.default_device.value  # a device, a platform's name or None
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]


def bytes_needed(compiled: Any) -> int:
    """What a compiled program takes on each device beside its inputs, by the compiler's analysis."""
    analysis = compiled.memory_analysis()
    if analysis is None:
        return 0
    return analysis.temp_size_in_bytes + analysis.output_size_in_bytes - analysis.alias_size_in_bytes


def has_room(nbytes: int, device: Any) -> bool:
    """Whether `device` can give `nbytes` more. True if it does not say, or if that is too little to ask."""
    if nbytes < _NEGLIGIBLE:
        return True
    if device.platform != "cpu":
        stats = device.memory_stats() or {}
        return nbytes + _RESERVE <= stats.get("bytes_limit", np.inf) - stats.get("bytes_in_use", 0)
    try:
        np.empty(nbytes + _RESERVE, np.uint8)  # as XLA would ask for it; untouched pages cost nothing
    except (MemoryError, ValueError):
        return False
    return True
