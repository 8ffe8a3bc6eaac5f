"""One call that ran out of memory: its inputs and outputs as flat lists, and its trace."""

import contextvars
import dataclasses
import functools
import gc
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from autoassign_jax.guard.classify import summarize
from autoassign_jax.guard.graph import Graph, constants
from autoassign_jax.guard.ladder import Hopeless, Unsuitable
from autoassign_jax.guard.modules import Modules, Snapshot, identical, is_node, reachable, write_into
from autoassign_jax.guard.options import BOUND, Argument
from autoassign_jax.guard.trees import abstract, flatten, is_among, is_array, is_deleted, wait

# Set while a guard traces its function, so that guards inside it do not warn about being traced.
is_tracing = contextvars.ContextVar("is_tracing", default=False)


class Kind(NamedTuple):
    """What matters of one value to the memory that a call needs."""

    shape: tuple[int | None, ...]
    rest: Any


def _kind(value: Any) -> Kind:
    if isinstance(value, jax.Array):
        return Kind(value.shape, (value.dtype, value.sharding if value.committed else None))
    if isinstance(value, np.ndarray):
        # Arrays of text are as wide as their longest entry.
        dtype = jax.dtypes.canonicalize_dtype(value.dtype) if is_array(value) else None
        return Kind(value.shape, (dtype, None))
    return Kind((), value if isinstance(value, int | str) else type(value))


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

    @functools.cached_property
    def graph(self) -> Graph:
        return Graph.of(self.traced.jaxpr)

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
        jaxpr = self.traced.jaxpr.jaxpr
        given = set(map(id, jaxpr.invars))
        return sum(x.aval.size * x.aval.dtype.itemsize for x in jaxpr.outvars if id(x) not in given)

    @property
    def writes_refs(self) -> bool:
        return any(
            type(effect).__name__ in ("WriteEffect", "AccumEffect") for effect in self.traced.jaxpr.effects
        )

    def donated(self) -> set[int]:
        """The places whose arrays a call uses up."""
        jaxpr = self.traced.jaxpr.jaxpr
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
        return [*(values[place] for place in self.inputs), *constants(self.traced.jaxpr)]

    def leaves_with(self, arrays: Sequence[Any]) -> list[Any]:
        """The leaves of the outcome, given the outputs."""
        outputs = dict(zip(self.outputs, arrays, strict=True))
        return [outputs.get(index, leaf) for index, leaf in enumerate(self.outcome.leaves)]

    def require_no_side_effect(self) -> None:
        """Raise `Unsuitable` if the function does something with its arrays that the trace does not show."""
        gc.collect()
        if self.changes_self or any(isinstance(x, jax.core.Tracer) for x in gc.get_referrers(self.tracer)):
            raise Unsuitable("it stores a value in `self` or elsewhere; let the guarded function return it")


class Call:
    """`fn(*args, **kwargs)`, ready to be run again with other values.

    `values` holds the leaves of the function, of the arguments, and then of the NNX objects among
    them. An index into it is called a place.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        snapshot: Snapshot,
        may_donate: bool,
    ) -> None:
        self._may_donate = may_donate
        self.snapshot = snapshot
        self.arguments: list[tuple[Argument, Any]] = [*enumerate(args), *kwargs.items()]
        self.bound: list[tuple[Argument, Any]] = [(BOUND, fn)]
        if type(fn) is functools.partial:
            self.bound = [(BOUND, (fn.func, fn.args)), *fn.keywords.items()]
        leaves, self._rebuild = flatten((fn, args, kwargs), is_node)
        self.argument_leaves = range(len(flatten(fn, is_node)[0]), len(leaves))
        self._node_places = [place for place, leaf in enumerate(leaves) if is_node(leaf)]
        self.modules = Modules([leaves[place] for place in self._node_places])
        self.values = leaves + self.modules.values
        self._why_untraceable = ""

    @functools.cached_property
    def owners(self) -> list[Argument]:
        """The argument that each of the values belongs to."""
        owners = [name for name, tree in self.bound + self.arguments for _ in flatten(tree, is_node)[0]]
        return owners + [owners[self._node_places[path[0].key]] for path in self.modules.paths]

    @functools.cached_property
    def signature(self) -> tuple[Kind, ...]:
        """What decides how much memory the call needs: the arrays' types, and likely static values."""
        names = Kind((), tuple(name for name, _ in self.arguments))
        return (*map(_kind, self.values), names)

    def require_sound_inputs(self) -> None:
        """Raise `Hopeless` if an input is gone, or itself the result of a failure."""
        reachable = (("the state of an NNX object", array) for array in self.snapshot.arrays())
        passed = ((f"argument {owner!r}", v) for owner, v in zip(self.owners, self.values, strict=True))
        for name, value in (*passed, *reachable):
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
        self.modules.update(state)
        for index, content in changed.items():
            write_into(self.arguments[index][1], content)
        return result

    @functools.cached_property
    def _donated(self) -> set[int]:
        if self.trace is not None:
            return self.trace.donated()
        return set(range(len(self.values))) if self._may_donate else set()

    def _run(self, values: list[Any], on_copies: bool = False) -> Outcome:
        leaves = values[: self.argument_leaves.stop]
        nodes = self.modules.with_values(values[len(leaves) :], on_copies)
        for place, node in zip(self._node_places, nodes, strict=True):
            leaves[place] = node
        fn, args, kwargs = self._rebuild(leaves)
        given = dict(enumerate([*args, *kwargs.values()]))
        before = {
            i: flatten(tree, is_node)[0] for i, tree in given.items() if tree is not self.arguments[i][1]
        }

        result = fn(*args, **kwargs)

        changed = {i: given[i] for i in before if not identical(before[i], flatten(given[i], is_node)[0])}
        return self._outcome(result, changed, self.modules.state_of(nodes), nodes)

    def _outcome(self, result: Any, changed: dict[int, Any], state: Any, nodes: list[Any]) -> Outcome:
        """An NNX argument that is returned is one leaf: the caller's own object."""
        is_given = functools.partial(is_among, nodes)
        leaves, rebuild = flatten((result, changed), is_given)
        originals = dict(zip(map(id, nodes), self.modules.nodes, strict=True))
        leaves = [originals.get(id(leaf), leaf) for leaf in leaves]
        variables, structure = jax.tree.flatten_with_path(state)
        places = {path: place for place, path in enumerate(self.modules.paths, self.argument_leaves.stop)}
        end = len(leaves)
        return Outcome(
            leaves + [value for _, value in variables],
            len(flatten(result, is_given)[0]),
            {leaf: places[path] for leaf, (path, _) in enumerate(variables, end) if path in places},
            lambda new: (*rebuild(new[:end]), jax.tree.unflatten(structure, new[end:])),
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
            found["outcome"] = self._outcome(result, changed, state, self.modules.nodes)
            return [outcome.leaves[index] for index in found["outputs"]]

        # `nnx.jit` empties a module before it finds that it may not write to one from outside the trace.
        further = Snapshot([], [], lambda: reachable(self.values[: self.argument_leaves.stop]))
        token = is_tracing.set(True)
        try:
            traced = jax.jit(arrays_to_arrays, keep_unused=True).trace(list(types.values()))
            return Trace(traced, list(types), **found)
        except Exception as error:  # the function is the user's, and may refuse a tracer in any way
            is_closed_over = type(error).__name__ == "TraceContextError"
            self._why_untraceable = (
                "pass its NNX objects as arguments" if is_closed_over else summarize(error, 160)
            )
            return None
        finally:
            is_tracing.reset(token)
            further.roll_back()
            self.snapshot.roll_back()

    def expected(self, outcome: Outcome, outputs: Sequence[Any] | None = None) -> list[Any]:
        """For each leaf, its type in the plain call or its entry in `outputs`, or None if unknown."""
        known = {}
        if self.trace is not None and self.trace.outcome.count == outcome.count:
            end = (
                len(outcome.leaves)
                if len(outcome.leaves) == len(self.trace.outcome.leaves)
                else outcome.count
            )
            pairs = zip(self.trace.outputs, outputs or self.trace.traced.jaxpr.out_avals, strict=True)
            known = {leaf: each for leaf, each in pairs if leaf < end}
        return [known.get(leaf) for leaf in range(len(outcome.leaves))]
