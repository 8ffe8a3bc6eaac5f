"""One call that ran out of memory: its inputs and outputs as flat lists, and its trace."""

import contextvars
import dataclasses
import functools
import gc
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend import core
from jax.sharding import Sharding

from autoassign_jax.guard.arrays import (
    abstract,
    committed_sharding,
    device_of,
    flatten,
    has_room,
    identical,
    is_array,
    is_deleted,
    wait,
)
from autoassign_jax.guard.attempts import Hopeless, Unsuitable, summarize
from autoassign_jax.guard.graph import Graph, constants, fingerprint
from autoassign_jax.guard.options import BOUND, Argument, Options
from autoassign_jax.guard.snapshot import Snapshot, is_node, nnx, reachable, write_into

T = TypeVar("T")

# Set while a guard traces its function, so that guards inside it do not warn about being traced.
is_tracing = contextvars.ContextVar("is_tracing", default=False)


class Kind(NamedTuple):
    """What matters of one value to the memory that a call needs."""

    shape: tuple[int | None, ...]
    rest: Any


@dataclasses.dataclass
class Outcome:
    """All that a run gave: the `count` leaves of its result, then those of the copies that it changed."""

    leaves: list[Any]
    count: int
    replaces: dict[int, int]  # a leaf that is an NNX variable -> the place of its old value
    rebuild: Callable[[Sequence[Any]], Any]  # to the result, the changed arguments and the NNX state

    @property
    def result_leaves(self) -> list[Any]:
        return self.leaves[: self.count]


@dataclasses.dataclass
class Trace:
    """A call, traced as a function from its arrays to those of its outcome."""

    traced: jax.stages.Traced
    inputs: list[int]  # the place in the call's values of each input
    outputs: list[int]  # the leaf of the outcome that each output is
    outcome: Outcome  # with the types of the outputs in their place
    tracer: Any  # JAX's own object for this trace, which each of its tracers refers to
    changes_self: bool  # or another object of the caller's, which a program could not do

    @property
    def program(self) -> Any:
        """The closed jaxpr."""
        return self.traced.jaxpr

    @functools.cached_property
    def graph(self) -> Graph:
        return Graph.of(self.program)

    @functools.cached_property
    def fingerprint(self) -> Hashable:
        return fingerprint(self.program)

    @functools.cached_property
    def compiled(self) -> Any:
        """The plain call as one program, or None. On an accelerator, compiling can run out of memory."""
        try:
            return self.traced.lower().compile()
        except (RuntimeError, ValueError):
            return None

    @property
    def result_bytes(self) -> int:
        """Of the outputs that are new."""
        jaxpr = self.program.jaxpr
        given = set(map(id, jaxpr.invars))
        return sum(x.aval.size * x.aval.dtype.itemsize for x in jaxpr.outvars if id(x) not in given)

    @property
    def writes_refs(self) -> bool:
        return any(type(effect).__name__ in ("WriteEffect", "AccumEffect") for effect in self.program.effects)

    def matches(self, outcome: Outcome) -> bool:
        """Whether a run gave as many leaves as the trace."""
        return len(self.outcome.leaves) == len(outcome.leaves)

    def donated(self) -> set[int]:
        """The places whose arrays a call uses up."""
        jaxpr = self.program.jaxpr
        donated = {
            id(variable)
            for equation in jaxpr.eqns
            for variable in itertools.compress(equation.invars, equation.params.get("donated_invars", ()))
        }
        return {place for place, each in zip(self.inputs, jaxpr.invars, strict=True) if id(each) in donated}

    def passed_on(self) -> dict[int, int]:
        """The leaves that are inputs, unchanged, with their places."""
        places = dict(zip(self.graph.inputs, self.inputs, strict=True))
        outputs = zip(self.outputs, self.graph.outputs, strict=True)
        return {leaf: places[value] for leaf, value in outputs if value in places}

    def arguments(self, values: Sequence[Any]) -> list[Any]:
        """Those of a program that is made from this trace, with its constants as inputs."""
        return [*(values[place] for place in self.inputs), *constants(self.program)]

    def leaves_with(self, arrays: Sequence[Any]) -> list[Any]:
        """The leaves of the outcome, given the outputs."""
        outputs = dict(zip(self.outputs, arrays, strict=True))
        return [outputs.get(index, leaf) for index, leaf in enumerate(self.outcome.leaves)]

    def require_no_side_effect(self) -> None:
        """Raise `Unsuitable` if the function does something with its arrays that the trace does not show."""
        gc.collect()
        if self.changes_self or any(isinstance(x, jax.core.Tracer) for x in gc.get_referrers(self.tracer)):
            raise Unsuitable("it stores a value in `self` or elsewhere; let the guarded function return it")


@dataclasses.dataclass(eq=False)
class Call:
    """`fn(*args, **kwargs)`, ready to be run again with other values.

    `values` holds the leaves of the function, of the arguments, and then of the NNX objects among
    them. An index into it is called a place. With other values, the function gets copies of those objects:
    casting or moving the objects themselves would show in other threads that use them.
    """

    fn: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    options: Options
    snapshot: Snapshot
    may_donate: bool
    cache: dict[Hashable, tuple[Hashable, Any]]  # see `cached`

    def __post_init__(self) -> None:
        fn = self.fn
        self.arguments: list[tuple[Argument, Any]] = [*enumerate(self.args), *self.kwargs.items()]
        self.bound: list[tuple[Argument, Any]] = [(BOUND, fn)]
        if type(fn) is functools.partial:
            self.bound = [(BOUND, (fn.func, fn.args)), *fn.keywords.items()]
        leaves, self._rebuild = flatten((fn, self.args, self.kwargs), is_node)
        self.argument_places = range(len(flatten(fn, is_node)[0]), len(leaves))
        self._node_places = [place for place, leaf in enumerate(leaves) if is_node(leaf)]
        self.nodes = [leaves[place] for place in self._node_places]
        self._graphdef: Any
        self._graphdef, state = nnx().split(self.nodes, graph=True) if self.nodes else (None, None)
        variables, self._state_structure = jax.tree.flatten_with_path(state)
        self._variable_places = {path: place for place, (path, _) in enumerate(variables, len(leaves))}
        self.values = leaves + [value for _, value in variables]
        self._why_untraceable = ""

    @functools.cached_property
    def owners(self) -> list[Argument]:
        """The argument that each of the values belongs to."""
        owners = [name for name, tree in self.bound + self.arguments for _ in flatten(tree, is_node)[0]]
        return owners + [owners[self._node_places[path[0].key]] for path in self._variable_places]

    @functools.cached_property
    def signature(self) -> tuple[Kind, ...]:
        """What decides how much memory the call needs: the arrays' types, and likely static values."""
        names = Kind((), tuple(name for name, _ in self.arguments))
        return (*map(_kind, self.values), names)

    def cached(self, purpose: str, source: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave for the last remembered call of this signature, unless `source` has changed."""
        slot = self.signature, purpose
        if slot not in self.cache or self.cache[slot][0] != source:
            self.cache[slot] = source, make()
        return self.cache[slot][1]

    def require_sound_inputs(self) -> None:
        """Raise `Hopeless` if an input is gone, or itself the result of a failure."""
        held = (("the state of an NNX object", array) for array in self.snapshot.arrays())
        passed = ((f"argument {owner!r}", v) for owner, v in zip(self.owners, self.values, strict=True))
        for name, value in (*passed, *held):
            if is_deleted(value):
                raise Hopeless(
                    f"It cannot be retried: {name} was donated, and is gone. "
                    "Guard the jitted function that donates it, so that the guard can keep a copy."
                )
            try:
                wait(value if is_array(value) else None)
            except (RuntimeError, ValueError) as error:
                raise Hopeless(
                    f"It cannot be retried: {name} is the result of an earlier computation that failed "
                    f"({summarize(error)}). Guard the function that made it."
                ) from None

    def require_room(self, nbytes: int, *, copies: int = 1) -> None:
        """Raise `Unsuitable` unless a result of `nbytes`, spread over the call's devices, can be held."""
        if not has_room(copies * nbytes // self._device_count, device_of(self.values)):
            why = "join the pieces of" if copies > 1 else "hold"
            raise Unsuitable(f"there is no room to {why} its result of {nbytes:,} bytes")

    @functools.cached_property
    def _device_count(self) -> int:
        return max((len(x.sharding.device_set) for x in self.values if isinstance(x, jax.Array)), default=1)

    def run(self, values: Sequence[Any], *, on_copies: bool = False) -> Outcome:
        """Call the function on `values` and wait. NNX objects are copied if they differ, or `on_copies`."""
        values = list(values)
        for place in self._donated:  # the caller's arrays must outlive a failure
            if isinstance(values[place], jax.Array):
                values[place] = values[place].copy()
        outcome = self._run(values, on_copies)
        wait(outcome.leaves)
        self.snapshot.wait_for_updates()
        return outcome

    def finish(self, outcome: Outcome, leaves: Sequence[Any]) -> Any:
        """The result with these leaves. The caller's arguments get their changes once all has succeeded."""
        result, changed, state = outcome.rebuild(wait(leaves))
        self.snapshot.wait_for_updates()
        if state is not None:
            nnx().update(self.nodes, state)
        for index, content in changed.items():
            write_into(self.arguments[index][1], content)
        return result

    @functools.cached_property
    def _donated(self) -> set[int]:
        if self.trace is not None:
            return self.trace.donated()
        return set(range(len(self.values))) if self.may_donate else set()

    def _run(self, values: list[Any], on_copies: bool = False) -> Outcome:
        end = self.argument_places.stop
        leaves, variables, nodes = values[:end], values[end:], self.nodes
        if nodes and (on_copies or not identical(variables, self.values[end:])):
            nodes = nnx().merge(self._graphdef, jax.tree.unflatten(self._state_structure, variables))
        for place, node in zip(self._node_places, nodes, strict=True):
            leaves[place] = node
        fn, args, kwargs = self._rebuild(leaves)
        given = enumerate([*args, *kwargs.values()])
        copies = {index: tree for index, tree in given if tree is not self.arguments[index][1]}
        before = {index: flatten(tree, is_node)[0] for index, tree in copies.items()}

        result = fn(*args, **kwargs)

        changed = {
            i: tree for i, tree in copies.items() if not identical(before[i], flatten(tree, is_node)[0])
        }
        state = None if nodes is self.nodes else nnx().state(nodes, graph=True)
        return self._outcome(result, changed, state, nodes)

    def _outcome(self, result: Any, changed: dict[int, Any], state: Any, nodes: list[Any]) -> Outcome:
        """An NNX argument that is returned is one leaf: the caller's own object."""
        originals = dict(zip(map(id, nodes), self.nodes, strict=True))
        leaves, rebuild = flatten((result, changed), lambda leaf: id(leaf) in originals)
        variables, structure = jax.tree.flatten_with_path(state)
        places, end = self._variable_places, len(leaves)
        return Outcome(
            leaves=[originals.get(id(leaf), leaf) for leaf in leaves] + [value for _, value in variables],
            count=len(flatten(result, lambda leaf: id(leaf) in originals)[0]),
            replaces={leaf: places[path] for leaf, (path, _) in enumerate(variables, end) if path in places},
            rebuild=lambda new: (*rebuild(new[:end]), jax.tree.unflatten(structure, new[end:])),
        )

    @functools.cached_property
    def trace(self) -> Trace | None:
        """That of the plain call. NumPy arrays stay as they are, since NumPy may compute in more bits."""
        if not any(isinstance(value, np.ndarray) and is_array(value) for value in self.values):
            return self.full_trace
        types = {place: abstract(x) for place, x in enumerate(self.values) if isinstance(x, jax.Array)}
        return self._trace(types) or self.full_trace

    @functools.cached_property
    def full_trace(self) -> Trace | None:
        """With NumPy arrays among the inputs too."""
        return self.trace_with({})

    def trace_with(self, types: Mapping[int, jax.ShapeDtypeStruct]) -> Trace | None:
        """The call with other `types` at some places, or None if it cannot be traced."""
        return self._trace({p: types.get(p, abstract(x)) for p, x in enumerate(self.values) if is_array(x)})

    def required_trace(self, lack: str = "") -> Trace:
        if self.trace is None:
            raise Unsuitable(f"{lack}it cannot be traced ({self._why_untraceable})")
        return self.trace

    def _trace(self, types: dict[int, jax.ShapeDtypeStruct]) -> Trace | None:
        found: dict[str, Any] = {}

        def arrays_to_arrays(tracers: list[Any]) -> list[Any]:
            with core.take_current_trace() as found["tracer"]:
                pass
            inputs = dict(zip(types, tracers, strict=True))
            outcome = self._run([inputs.get(place, value) for place, value in enumerate(self.values)])
            found["changes_self"] = bool(self.snapshot.changed_containers())
            found["outputs"] = [i for i, leaf in enumerate(outcome.leaves) if isinstance(leaf, jax.Array)]
            skeleton = [jax.typeof(x) if isinstance(x, jax.Array) else x for x in outcome.leaves]
            result, changed, state = outcome.rebuild(skeleton)  # `outcome` would keep tracers alive
            found["outcome"] = self._outcome(result, changed, state, self.nodes)
            return [outcome.leaves[index] for index in found["outputs"]]

        # `nnx.jit` empties a module before it finds that it may not write to one from outside the trace.
        further = Snapshot([], [], lambda: reachable(self.values[: self.argument_places.stop]))
        token = is_tracing.set(True)
        try:
            traced = jax.jit(arrays_to_arrays, keep_unused=True).trace(list(types.values()))
            return Trace(traced, list(types), **found)
        except Exception as error:  # the function is the user's, and may refuse a tracer in any way
            self._why_untraceable = summarize(error, 160)
            if type(error).__name__ == "TraceContextError":
                self._why_untraceable = "pass its NNX objects as arguments"
            return None
        finally:
            is_tracing.reset(token)
            further.roll_back()
            self.snapshot.roll_back()

    def expected(self, outcome: Outcome, outputs: Sequence[Any] | None = None) -> list[Any]:
        """For each leaf, its type in the plain call or its entry in `outputs`, or None if unknown."""
        trace, known = self.trace, {}
        if trace is not None and trace.outcome.count == outcome.count:
            end = len(outcome.leaves) if trace.matches(outcome) else outcome.count
            pairs = zip(trace.outputs, outputs or trace.program.out_avals, strict=True)
            known = {leaf: each for leaf, each in pairs if leaf < end}
        return [known.get(leaf) for leaf in range(len(outcome.leaves))]

    def shardings(self, outcome: Outcome) -> list[Sharding | None]:
        """Those that the plain call gives the leaves; None where it is not sharded, or they are unknown."""
        trace = self.trace
        if trace is not None:
            named = [
                each for equation in trace.program.eqns for each in equation.params.get("out_shardings", ())
            ]
            is_sharded = self._device_count > 1 or not jax.sharding.get_mesh().empty
            if (is_sharded or any(isinstance(each, Sharding) for each in named)) and trace.compiled:
                return self.expected(outcome, trace.compiled.output_shardings)
        return [None] * len(outcome.leaves)

    def resharded(self, outcome: Outcome, leaves: list[Any]) -> list[Any]:
        """`leaves`, sharded as by the plain call."""
        if self.trace is None:
            return leaves
        source = self.trace.fingerprint, len(outcome.leaves)  # only some fallbacks return a module's state
        shardings = self.cached("shardings", source, lambda: self.shardings(outcome))
        return [
            jax.device_put(leaf, sharding) if sharding and isinstance(leaf, jax.Array) else leaf
            for leaf, sharding in zip(leaves, shardings, strict=True)
        ]


def _kind(value: Any) -> Kind:
    if isinstance(value, jax.Array):
        return Kind(value.shape, (value.dtype, committed_sharding(value)))
    if isinstance(value, np.ndarray):
        # Arrays of text are as wide as their longest entry.
        dtype = jax.dtypes.canonicalize_dtype(value.dtype) if is_array(value) else None
        return Kind(value.shape, (dtype, None))
    return Kind((), value if isinstance(value, int | str) else type(value))
