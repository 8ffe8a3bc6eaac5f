"""A traced call as one flat list of operations, with nested `jit`s and custom derivatives opened."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.extend import core

from autoassign_jax.guard.arrays import wait, with_type

# The calls that are opened, and the parameter that holds each one's body.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_PALLAS_OR_DEFAULT = (("mosaic",), None)  # the branches of a `cond` in `jnp.diagonal`
_IDENTITIES = frozenset({"copy", "name", "optimization_barrier", "stage", "stop_gradient"})


@dataclasses.dataclass(eq=False)
class Value:
    """One array of a program. `constant` holds it if it is a literal, or closed over."""

    aval: Any
    constant: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())  # a token has none

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.aval.dtype.itemsize if self.shape else 0


class Runnable(Protocol):
    """An operation, or a loop over pieces of several."""

    inputs: list[Value]
    outputs: list[Value]

    def run(self, operands: Sequence[Any]) -> list[Any]: ...


@dataclasses.dataclass(eq=False)
class Operation:
    """One primitive, with its operands and results."""

    equation: core.JaxprEqn
    params: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    def run(self, operands: Sequence[Any], **changed: Any) -> list[Any]:
        primitive = self.equation.primitive
        with self.equation.ctx.manager:
            results = primitive.bind(*operands, **primitive.get_bind_params(self.params | changed))
        return list(results) if primitive.multiple_results else [results]

    def bodies(self) -> list["Graph"]:
        """The programs inside a `scan`, a `cond` or the like."""
        return [Graph.of(body) for body in bodies_in(self.params)]


@dataclasses.dataclass(frozen=True)
class Graph:
    """The operations that the outputs need, and those with side effects, in order."""

    inputs: list[Value]
    operations: list[Operation]
    outputs: list[Value]

    @classmethod
    def of(cls, program: Any, *, constants_as_inputs: bool = False) -> "Graph":
        """From a jaxpr. With `constants_as_inputs`, the arrays of `constants(program)` follow its inputs."""
        inputs = [Value(variable.aval) for variable in _jaxpr(program).invars]
        operations: list[Operation] = []
        outer_constants: list[Value] = []
        outputs = _inline(program, inputs, operations, outer_constants)
        for value in outer_constants if constants_as_inputs else ():
            value.constant = None
            inputs.append(value)
        needed, kept = set(outputs), []
        for operation in reversed(operations):
            if operation.equation.effects or not needed.isdisjoint(operation.outputs):
                needed.update(operation.inputs)
                kept.append(operation)
        return cls(inputs, kept[::-1], outputs)

    def largest(self) -> int:
        """The bytes of the largest array that is computed on the way to the outputs."""
        results = set(self.outputs)
        sizes = [0]
        for operation in self.operations:
            sizes += [value.nbytes for value in operation.outputs if value not in results]
            sizes += [body.largest() for body in operation.bodies()]
        return max(sizes)

    def run(self, arguments: Sequence[Any], steps: Sequence[Runnable] | None = None) -> list[Any]:
        """Compute the outputs, with `steps` in place of the operations if they are given."""
        known = dict(zip(self.inputs, arguments, strict=True))
        for step in self.operations if steps is None else steps:
            operands = [known.get(value, value.constant) for value in step.inputs]
            known.update(zip(step.outputs, step.run(operands), strict=True))
        return [known.get(value, value.constant) for value in self.outputs]


class Program:
    """`compute`, which gives the outputs of `graph`, compiled. Inputs that it passes on are not copied."""

    def __init__(self, graph: Graph, compute: Callable[..., list[Any]]) -> None:
        positions = {value: index - len(graph.inputs) for index, value in enumerate(graph.inputs)}
        self._sources = [positions.get(value) for value in graph.outputs]

        def new_outputs(*arguments: Any) -> list[Any]:
            outputs = zip(compute(*arguments), graph.outputs, strict=True)
            return [None if x in positions else with_type(jnp.asarray(y), x.aval) for y, x in outputs]

        self.jitted = jax.jit(new_outputs)

    def __call__(self, *arguments: Any) -> list[Any]:
        """The graph's inputs are the last of the arguments."""
        outputs = zip(wait(self.jitted(*arguments)), self._sources, strict=True)
        return [output if source is None else jnp.asarray(arguments[source]) for output, source in outputs]


def _inline(
    program: Any, inputs: list[Value], operations: list[Operation], found: list[Value]
) -> list[Value]:
    """Append the operations of a jaxpr to `operations`, and its own constants to `found`."""
    jaxpr = _jaxpr(program)
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, constant in zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True):
        known[variable] = Value(variable.aval, constant)
        found.append(known[variable])

    def read(variable: Any) -> Value:
        if isinstance(variable, core.Literal):
            found.append(Value(variable.aval, variable.val))
            return found[-1]
        return known[variable]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, [read(variable) for variable in equation.invars]
        if name in _CALLS:
            results = _inline(equation.params[_CALLS[name]], operands, operations, [])
        elif equation.params.get("branches_platforms") == _PALLAS_OR_DEFAULT:
            results = _inline(equation.params["branches"][-1], operands[1:], operations, [])
        elif name in _IDENTITIES:
            results = operands
        else:
            results = [Value(variable.aval) for variable in equation.outvars]
            operations.append(Operation(equation, equation.params, operands, results))
        known.update(zip(equation.outvars, results, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def constants(program: Any) -> list[Any]:
    """The arrays and Python numbers that a jaxpr takes from outside its nested calls."""
    variables = [variable for equation in program.eqns for variable in equation.invars]
    literals = [each.val for each in [*variables, *program.jaxpr.outvars] if isinstance(each, core.Literal)]
    return [*program.consts, *literals]


def fingerprint(program: Any, *, is_outer: bool = True) -> Hashable:
    """Equal for two jaxprs that compute the same from their inputs and their `constants`."""
    jaxpr = _jaxpr(program)
    numbers: dict[Any, int] = {}

    def describe(item: Any) -> Hashable:
        if isinstance(item, core.Literal):
            return item.aval if is_outer else (item.aval, repr(item.val))
        if isinstance(item, core.Var):
            return item.aval, numbers.setdefault(item, len(numbers))
        if isinstance(item, core.Jaxpr | core.ClosedJaxpr):
            # JAX caches the trace of a `jit`, so that one with constants is known by its identity.
            return item if getattr(item, "consts", None) else fingerprint(item, is_outer=False)
        return tuple(map(describe, item)) if isinstance(item, tuple | list) else item

    parts: list[Any] = [describe([jaxpr.constvars, jaxpr.invars])]
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        body = params[_CALLS[name]] if name in _CALLS else [*params.items()]
        how = body if name == "jit" else describe(body)
        parts.append((name, how, describe([equation.invars, equation.outvars])))
    return (*parts, describe(jaxpr.outvars))


def bodies_in(params: dict[str, Any]) -> list[Any]:
    values = [each for value in params.values() for each in (value if isinstance(value, tuple) else [value])]
    return [value for value in values if isinstance(value, core.Jaxpr | core.ClosedJaxpr)]


def _jaxpr(program: Any) -> core.Jaxpr:
    return getattr(program, "jaxpr", program)
