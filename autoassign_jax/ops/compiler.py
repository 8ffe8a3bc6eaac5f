"""JAX's transformations, in the forms that hold and pay off on each platform.

XLA:CPU drops `lax.optimization_barrier` before it fuses, merges and orders operations, and so it also undoes
`jax.checkpoint`. It leaves alone a call that may not be inlined, so on a CPU such a call is the barrier.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Bool

P = ParamSpec("P")
T = TypeVar("T")


def barrier(tree: T) -> T:
    """`tree`, with all of it in memory before any of it is read. For code that runs on a CPU."""
    with set_xla_metadata(inlineable="false"):
        return _identity(tree)


@jax.jit
def cpu_barrier(tree: T) -> T:
    """`barrier` on a CPU, and nothing elsewhere."""
    return jax.lax.platform_dependent(tree, cpu=barrier, default=lambda tree: tree)


_identity = jax.jit(lambda tree: tree)


def recomputed(layer: nnx.Module, x: T) -> T:
    """`layer(x)`, computed again in the backward pass, like `jax.checkpoint` but on a CPU too."""
    graph, weights = nnx.split(layer)
    return _recomputed(lambda weights, x: nnx.merge(graph, weights)(x), weights, x)  # type: ignore[operator]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _recomputed(function: Callable[..., T], *inputs: Any) -> T:
    return function(*inputs)


def _recomputed_backward(function: Callable[..., Any], inputs: tuple, grads: Any) -> tuple:
    inputs, grads = cpu_barrier(jax.lax.optimization_barrier((inputs, grads)))
    return cpu_barrier(jax.vjp(function, *inputs)[1](grads))


_recomputed.defvjp(lambda function, *inputs: (cpu_barrier(function(*inputs)), inputs), _recomputed_backward)


def updated_if(condition: Bool[Array, ""], update: Callable[[T], T], state: T) -> T:
    """`update(state)` in the dtypes of `state` if the condition holds, or else `state`.

    A CPU branches, and so updates in place. A GPU would have to ask the host which branch to take, so
    accelerators compute the update anyway, and select.
    """

    @jax.jit  # traced once for both forms
    def typed(state: T) -> T:
        return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), update(state), state)

    def branch(state: T) -> T:
        return jax.lax.cond(condition, typed, lambda state: state, state)

    def select(state: T) -> T:
        return jax.tree.map(lambda new, old: jnp.where(condition, new, old), typed(state), state)

    return jax.lax.platform_dependent(state, cpu=branch, default=select)


def one_at_a_time(jitted: Callable[P, T]) -> Callable[P, T]:
    """`jitted`, which threads start in turn. They wait for its results side by side.

    While jaxlib 0.10 compares static arguments in Python, it holds a pointer into its cache of programs. If
    another thread adds a program just then, the process crashes.
    """
    lock = threading.RLock()

    @functools.wraps(jitted)
    def in_turn(*args: P.args, **kwargs: P.kwargs) -> T:
        with lock:
            return jitted(*args, **kwargs)

    return in_turn


def compiled_once(layer: nnx.Module, *inputs: Any) -> Any:
    """`layer(*inputs)`. Layers of one structure share a trace, and outside `jit` they share a program."""
    return _call_layer(*nnx.split(layer), *inputs)


@one_at_a_time
@functools.partial(jax.jit, static_argnums=0)
def _call_layer(graph: nnx.GraphDef, weights: nnx.State, *inputs: Any) -> Any:
    return nnx.merge(graph, weights)(*inputs)


def matmul_precision(precision: str) -> contextlib.AbstractContextManager:
    """The precision of all products that are traced inside. "default" leaves it to JAX's own setting."""
    return contextlib.nullcontext() if precision == "default" else jax.default_matmul_precision(precision)


def compiler_options(device_platform: str) -> dict[str, Any] | None:
    """On a CPU, the default order runs independent operations side by side and holds their inputs longer."""
    if device_platform == "cpu":
        return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    return None
