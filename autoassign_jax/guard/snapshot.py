"""Undoing a failed call: what it changed in place, and the arguments that it donated.

This runs before every guarded call, so it is written for speed. Flax is used only if already imported.
"""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np

from autoassign_jax.guard.arrays import (
    bytes_needed,
    committed_sharding,
    device_of,
    flatten,
    has_room,
    identical,
    is_array,
    put,
    same,
    wait,
)

_CALL_DEPTH = 4  # how far functions that call functions are followed
_CONTAINERS = frozenset({dict, list})
_BOOKKEEPING = {"_pytree__state", "_pytree__nodes"}  # Flax's own, on every module: slow to search, and empty


def nnx() -> Any:
    """`flax.nnx`, or None if the program does not use it."""
    return sys.modules.get("flax.nnx")


@functools.lru_cache(maxsize=1024)  # `isinstance` is slow on Flax's metaclasses, and this runs on every call
def _is_node_type(kind: type) -> bool:
    return any(getattr(nnx(), name, None) in kind.__mro__ for name in ("Pytree", "Variable"))


@functools.lru_cache(maxsize=1024)
def _may_hold_nodes(kind: type) -> bool:
    return _is_node_type(kind) or (kind is not type(None) and jax.tree_util.is_tree_node(kind))


def is_node(value: Any) -> bool:
    """Whether `value` is an NNX module, optimiser, `Rngs` or variable."""
    return _is_node_type(type(value))  # type: ignore[arg-type]


def _leaves(tree: Any) -> list[Any]:
    """The leaves of `tree`, quickly and in any order. An NNX object is one."""
    try:
        return jax.tree_util.tree_leaves(tree, is_node if nnx() else None)
    except ValueError:  # keys that cannot be sorted
        return flatten(tree, is_node)[0]


def _nodes_in(values: list[Any]) -> list[Any]:
    """The NNX objects in these pytrees. It goes by types, level by level, to spare a call per array."""
    if not any(map(_may_hold_nodes, map(type, values))):
        return []
    nodes: list[Any] = []
    seen = set()
    while values:
        kinds = set(filter(_may_hold_nodes, set(map(type, values))))
        if not kinds:
            break
        level, values = [value for value in values if type(value) in kinds], []
        for value in level:
            if type(value) not in (dict, list, tuple):
                nodes += [value] if is_node(value) else filter(is_node, _leaves(value))
            elif id(value) not in seen:
                seen.add(id(value))
                values += value.values() if type(value) is dict else value
    return nodes


def neighbour_finder(fn: Callable[..., Any]) -> Callable[[], list[Any]]:
    """A function that lists what `fn` can be seen to reach: what is bound to it, or named in its body."""
    bound = [leaf for leaf in flatten(fn, is_node)[0] if not is_array(leaf)]
    body = inspect.unwrap(fn.func if isinstance(fn, functools.partial) else fn)
    cells = getattr(body, "__closure__", None) or ()
    namespace = getattr(body, "__globals__", {})
    names = getattr(getattr(body, "__code__", None), "co_names", ())

    def find() -> list[Any]:
        nearby = [*bound, *map(namespace.get, names)]
        for cell in cells:
            try:  # noqa: SIM105 (`suppress` would double the cost of this function)
                nearby.append(cell.cell_contents)
            except ValueError:  # not assigned yet
                pass
        return nearby

    return find


def reachable(values: list[Any], depth: int = _CALL_DEPTH) -> list[Any]:
    """`values`, what the functions among them can be seen to reach, and so on. It enters no `jit`."""
    below: list[Any] = []
    for fn in {id(each): each for each in values if depth and callable(each)}.values():
        is_library = inspect.isclass(fn) or str(getattr(fn, "__module__", "")).startswith("jax.")
        if not (is_library or is_node(fn) or hasattr(type(fn), "lower")):
            below += [*neighbour_finder(fn)(), getattr(fn, "__wrapped__", None)]
            for attributes in attributes_of(fn.__self__ if inspect.ismethod(fn) else fn):
                below += attributes.values()
    return values + reachable(below, depth - 1) if below else values


@functools.lru_cache(maxsize=1024)
def _may_be_self(kind: type) -> bool:
    """Whether its attributes are worth searching. Those of an array or a function are not."""
    is_function = hasattr(kind, "__get__") or hasattr(kind, "lower")
    return bool(kind.__dictoffset__) and not (is_function or hasattr(kind, "shape") or _is_node_type(kind))


def attributes_of(value: Any) -> list[dict[str, Any]]:
    """In a list, the attributes of `value` if it may be a method's `self`."""
    return [vars(value)] if _may_be_self(type(value)) else []  # type: ignore[arg-type]


class Snapshot:
    """What a call may change, as it was before. It holds references, and copies no array.

    Of dicts and lists it takes the arguments and the attributes of `self`. Nested ones would cost too much.
    """

    def __init__(self, arguments: list[Any], attributes: list[Any], neighbours: Callable[[], Any]) -> None:
        self._arguments = arguments
        self._attributes = attributes
        self._containers = [
            (each, each.copy()) for each in arguments + attributes if type(each) in _CONTAINERS
        ]
        self._variables: list[tuple[Any, Any]] = []
        self._objects: list[tuple[Any, dict[str, Any]]] = []
        if nnx() is None:
            return
        nearby = neighbours()
        for each in attributes:
            nearby += each.values()
        is_near = any(map(_is_node_type, map(type, nearby)))
        nodes, seen = _nodes_in([*filter(is_node, nearby), *arguments] if is_near else arguments), set()
        while nodes:
            below: list[Any] = []
            for node in nodes:
                if id(node) in seen:
                    continue
                seen.add(id(node))
                if nnx().Variable in type(node).__mro__:
                    self._variables.append((node, node.get_raw_value()))
                else:
                    saved = dict(vars(node))
                    self._objects.append((node, saved))
                    below += [value for name, value in saved.items() if name not in _BOOKKEEPING]
            nodes = _nodes_in(below)

    def run(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call `fn`, and wait. A training step may return nothing, and fail only in the state it wrote."""
        result = wait(fn(*args, **kwargs))
        if self._variables or self._objects:
            self.wait_for_updates()
        return result

    def wait_for_updates(self) -> None:
        wait([new for _, new, _ in self._updates()])

    def roots(self) -> list[Any]:
        """The arguments, and the attributes of `self`."""
        return self._arguments + [value for each in self._attributes for value in each.values()]

    def arrays(self) -> list[Any]:
        """Those of the NNX objects."""
        if not (self._variables or self._objects):
            return []
        values = [value for _, value in self._variables]
        values += [value for _, saved in self._objects for value in saved.values() if not is_node(value)]
        return [leaf for leaf in _leaves(values) if isinstance(leaf, jax.Array)]

    def values_of(self, kind: str) -> list[Any]:
        """The values of the variables of one of NNX's types, such as "Param"."""
        return [value for node, value in self._variables if isinstance(node, getattr(nnx(), kind))]

    def _updates(self) -> Iterator[tuple[Any, Any, Callable[[Any], None]]]:
        """For each value that has been replaced: the old one, the new one, and how to set it."""
        for node, old in self._variables:
            new = node.get_raw_value()
            if new is not old:
                yield old, new, node.set_raw_value
        for node, saved in self._objects:
            for name, new in list(vars(node).items()):
                old = saved.get(name)
                if old is not new:
                    yield old, new, functools.partial(vars(node).__setitem__, name)

    def has_changed(self) -> bool:
        """Whether any array has a new value. `nnx.jit` replaces even those that it only reads."""
        for *values, _ in self._updates():
            old, new = (list(filter(is_array, jax.tree.leaves(value))) for value in values)
            if len(old) != len(new) or not all(map(same, old, new)):
                return True
        return False

    def changed_containers(self) -> list[tuple[Any, Any]]:
        """Each dict or list that held arrays and has other entries now, with a copy of how it was."""

        def entries(container: Any) -> list[Any]:
            return [*container, *container.values()] if type(container) is dict else container

        return [
            (now, before)
            for now, before in self._containers
            if not identical(entries(now), entries(before))
            and any(map(is_array, flatten(before, is_node)[0]))
        ]

    def roll_back(self) -> None:
        """Undo a failed call, which leaves arrays that raise its error whenever they are read."""
        for now, before in self.changed_containers():
            write_into(now, before)
        for old, _, assign in self._updates():
            assign(old)
        for node, saved in self._objects:
            vars(node).update(saved)  # for attributes that were deleted
            for name in vars(node).keys() - saved.keys():
                del vars(node)[name]

    def conform_updates(self, conform: Callable[[Any, Any], Any]) -> None:
        """Pass the arrays that were updated in place through `conform(new, old)`."""
        for old, new, assign in self._updates():
            if is_array(new) and is_array(old):
                assign(conform(new, old))


def write_into(container: Any, content: Any) -> None:
    """Make `container` hold what `content`, a changed copy of it, holds."""
    if isinstance(container, tuple):
        for part, new in zip(container, content, strict=True):
            if part is not new:
                write_into(part, new)
    elif isinstance(container, list):
        container[:] = content
    elif isinstance(container, dict):
        container.clear()
        container.update(content)
    else:
        vars(container).update(getattr(content, "__dict__", {}))


class Donations:
    """Keeps copies of what `fn` may donate, since a jitted function uses that up even if it then fails."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn: Any = fn
        self._settings = _jit_settings(fn)
        self.is_possible: bool | None = None  # found at the first call, when all its globals are defined
        self._needs: dict[Hashable, int] = {}  # the bytes for each kind of call that has been seen to fit
        self._donated: dict[int, set[int]] = {}  # by the number of arrays: those that calls have used up

    def run(self, args: Any, kwargs: Any, snapshot: Snapshot, *, is_retry: bool = False) -> Any:
        """The plain call. Only a single program for which there is shown to be room goes without copies."""
        if self.is_possible is None:
            nearby = [self._fn] if self._settings else reachable([self._fn, *snapshot.roots()])
            self.is_possible = any(map(_donates, filter(callable, nearby)))
        run = functools.partial(snapshot.run, self._fn, args, kwargs)
        if not self.is_possible:
            return run()
        leaves = _leaves(snapshot.roots()) + snapshot.arrays()
        if self._settings is None or is_retry:
            return self._with_copies(run, leaves, on_host=is_retry)

        key, device = self._key(leaves), device_of(leaves[:1])
        is_new = key not in self._needs
        # The call itself then reuses this compilation.
        need = bytes_needed(self._fn.lower(*args, **kwargs).compile()) if is_new else self._needs[key]
        if not has_room(need, device):
            result = self._with_copies(run, leaves, on_host=True)
        elif is_new and has_room(need + sum(getattr(leaf, "nbytes", 0) for leaf in leaves), device):
            result = self._with_copies(run, leaves, on_host=False)  # the analysis omits kernels' scratch
        else:
            result = run()
        if is_new:
            self._needs[key] = need
        return result

    def _key(self, leaves: list[Any]) -> Hashable:
        key = list(map(getattr, leaves, itertools.repeat("aval"), itertools.repeat(None)))
        if np.ndarray in map(type, leaves):
            key += [getattr(leaf, "shape", None) for leaf in leaves]
        if self._settings.static_argnums or self._settings.static_argnames:
            key += [leaf for leaf in leaves if isinstance(leaf, int | str)]
        return tuple(key)

    def _with_copies(self, run: Callable[[], Any], leaves: list[Any], on_host: bool) -> Any:
        """Copy the arrays that earlier calls have used up, or at first all, and run."""
        arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
        at_risk = (arrays[index] for index in self._donated.get(len(arrays), range(len(arrays))))
        copies = [(x, committed_sharding(x), _copy(x, on_host)) for x in at_risk if not x.is_deleted()]
        try:
            result = run()
        except Exception:
            while copies:
                _revive(*copies.pop())
            raise
        gone = {index for index, array in enumerate(arrays) if array.is_deleted()}
        self._donated[len(arrays)] = self._donated.get(len(arrays), set()) | gone
        return result


def _donates(fn: Any) -> bool:
    """Whether `fn` is jitted, by JAX, NNX or Equinox, so that it donates an argument."""
    fn = fn.__func__ if inspect.ismethod(fn) else fn
    attributes, settings = getattr(fn, "__dict__", {}), _jit_settings(fn)
    if settings is None:
        return bool(attributes.get("donate_first") or attributes.get("donate_rest"))
    return bool(settings.donate_argnums or settings.donate_argnames)


def _jit_settings(fn: Any) -> Any:
    """Those of a function from `jax.jit` or `nnx.jit`, or None. There is no public way to ask."""
    attributes = getattr(fn, "__dict__", {}) if hasattr(type(fn), "lower") else {}
    if "jitted_fn" in attributes:
        return _jit_settings(attributes["jitted_fn"])
    return attributes.get("_jit_info")


def _copy(array: jax.Array, on_host: bool) -> jax.Array:
    has_cpu = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    if on_host and has_cpu and device_of([array]).platform != "cpu":
        return wait(jax.device_put(array, jax.local_devices(backend="cpu")[0]))
    return wait(array.copy())


def _revive(array: Any, sharding: Any, copy: jax.Array) -> None:
    """Give a deleted array its content again, so that each of the caller's references to it works."""
    if array.is_deleted():
        array._replace_with(copy if copy.sharding == array.sharding else put(copy, sharding))
