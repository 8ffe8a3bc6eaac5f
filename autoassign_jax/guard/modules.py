"""What a call may change in place: NNX objects, dicts and lists. Flax is used only if already imported."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from autoassign_jax.guard.trees import flatten, is_array, same, wait

_CALL_DEPTH = 4  # how far functions that call functions are followed
_CONTAINERS = frozenset({dict, list})
_BOOKKEEPING = {"_pytree__state", "_pytree__nodes"}  # Flax's own, on every module: slow to search, and empty


def _nnx() -> Any:
    return sys.modules.get("flax.nnx")


@functools.lru_cache(maxsize=1024)  # `isinstance` is slow on Flax's metaclasses, and this runs on every call
def _is_node_type(kind: type) -> bool:
    return any(getattr(_nnx(), name, None) in kind.__mro__ for name in ("Pytree", "Variable"))


@functools.lru_cache(maxsize=1024)
def _may_hold_nodes(kind: type) -> bool:
    return _is_node_type(kind) or (kind is not type(None) and jax.tree_util.is_tree_node(kind))


def is_node(value: Any) -> bool:
    """Whether `value` is an NNX module, optimiser, `Rngs` or variable."""
    return _is_node_type(type(value))  # type: ignore[arg-type]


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
                nodes += [value] if is_node(value) else filter(is_node, leaves_of(value))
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
        self._containers = [
            (each, each.copy()) for each in arguments + attributes if type(each) in _CONTAINERS
        ]
        self._variables: list[tuple[Any, Any]] = []
        self._objects: list[tuple[Any, dict[str, Any]]] = []
        if _nnx() is None:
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
                if _nnx().Variable in type(node).__mro__:
                    self._variables.append((node, node.get_raw_value()))
                else:
                    saved = dict(vars(node))
                    self._objects.append((node, saved))
                    below += [value for name, value in saved.items() if name not in _BOOKKEEPING]
            nodes = _nodes_in(below)

    def arrays(self) -> list[Any]:
        if not (self._variables or self._objects):
            return []
        values = [value for _, value in self._variables]
        values += [value for _, saved in self._objects for value in saved.values() if not is_node(value)]
        return [leaf for leaf in leaves_of(values) if isinstance(leaf, jax.Array)]

    def values_of(self, kind: str) -> list[Any]:
        """The values of the variables of one of NNX's types, such as "Param"."""
        return [value for node, value in self._variables if isinstance(node, getattr(_nnx(), kind))]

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

    def wait_for_updates(self) -> None:
        """A training step may return nothing, and then fails only in the state it wrote."""
        if self._variables or self._objects:
            wait([new for _, new, _ in self._updates()])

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


def leaves_of(tree: Any) -> list[Any]:
    """The leaves of `tree`, quickly and in any order. An NNX object is one."""
    try:
        return jax.tree_util.tree_leaves(tree, is_node if _nnx() else None)
    except ValueError:  # keys that cannot be sorted
        return flatten(tree, is_node)[0]


def identical(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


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


class Modules:
    """NNX objects as a flat list of values, from which copies with other values can be made.

    Casting or moving the objects themselves would show in other threads that use them.
    """

    def __init__(self, nodes: list[Any]) -> None:
        self.nodes = nodes
        self._graph: Any
        self._graph, state = _nnx().split(nodes, graph=True) if nodes else (None, None)
        leaves, self._structure = jax.tree.flatten_with_path(state)
        self.paths = [path for path, _ in leaves]
        self.values = [value for _, value in leaves]

    def with_values(self, values: Sequence[Any], always_copy: bool) -> list[Any]:
        if not self.nodes or (identical(values, self.values) and not always_copy):
            return self.nodes
        return _nnx().merge(self._graph, jax.tree.unflatten(self._structure, values))

    def state_of(self, copies: list[Any]) -> Any:
        """What `copies` hold now. None if they are the objects themselves, which need no update."""
        return None if copies is self.nodes else _nnx().state(copies, graph=True)

    def update(self, state: Any) -> None:
        if state is not None:
            _nnx().update(self.nodes, state)
