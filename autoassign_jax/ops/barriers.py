"""Limits on how XLA may rearrange a computation, where its own choice costs time or memory.

XLA:CPU drops `lax.optimization_barrier` before it fuses, merges and orders operations. It leaves alone a
call that may not be inlined, so on a CPU such a call is the barrier.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import nnx
from jax.experimental.xla_metadata import set_xla_metadata

T = TypeVar("T")


def barrier(tree: T) -> T:
    """`tree`, with all of it in memory before any of it is read. For code that runs on a CPU."""
    with set_xla_metadata(inlineable="false"):
        return _identity(tree)


@jax.jit
def cpu_barrier(tree: T) -> T:
    """`barrier` on a CPU, and nothing elsewhere."""
    return jax.lax.platform_dependent(tree, cpu=barrier, default=lambda tree: tree)


def recomputed(layer: nnx.Module, x: T) -> T:
    """`layer(x)`, computed again in the backward pass, like `jax.checkpoint` but on a CPU too."""
    graph, weights = nnx.split(layer)
    return _recomputed(lambda weights, x: nnx.merge(graph, weights)(x), weights, x)  # type: ignore[operator]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _recomputed(function: Callable[..., T], *inputs: Any) -> T:
    return function(*inputs)


def _backward(function: Callable[..., Any], inputs: tuple, grads: Any) -> tuple:
    inputs, grads = cpu_barrier(jax.lax.optimization_barrier((inputs, grads)))
    return cpu_barrier(jax.vjp(function, *inputs)[1](grads))


_recomputed.defvjp(lambda function, *inputs: (cpu_barrier(function(*inputs)), inputs), _backward)
_identity = jax.jit(lambda tree: tree)
