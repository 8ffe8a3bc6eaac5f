"""Taking arguments and results apart, and putting them together again.

`jax.tree` would sort the keys of dicts, which a function that is not jitted can notice, refuses
keys that cannot be sorted, and does not look inside bound methods or `functools.partial`.
"""

import functools
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import primitives

Rebuild = Callable[[Iterable[Any]], Any]
IsLeaf = Callable[[Any], bool]


def flatten(tree: Any, is_leaf: IsLeaf) -> tuple[list[Any], Rebuild]:
    """The leaves, and a function from new leaves to a tree. Unchanged parts keep their identity."""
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


def is_among(objects: list[Any], leaf: Any) -> bool:
    return any(leaf is other for other in objects)


def is_deleted(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and leaf.is_deleted()


def is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_host(array: Any) -> np.ndarray:
    """`array` as a NumPy array. PRNG keys become their data."""
    return np.asarray(jax.random.key_data(array) if is_key(array) else array)


def abstract(array: Any) -> jax.ShapeDtypeStruct:
    """The type of an array, deleted or not. Its sharding is None if JAX is free to move it."""
    return jax.ShapeDtypeStruct(
        array.shape,
        jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True),
        sharding=array.sharding if getattr(array, "committed", False) else None,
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
