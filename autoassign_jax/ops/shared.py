"""Tracing and compiling a repeated layer once."""

import functools
from typing import Any

import jax
from flax import nnx

from autoassign_jax.ops.threads import one_at_a_time


def compiled_once(layer: nnx.Module, *inputs: Any) -> Any:
    """`layer(*inputs)`. Layers of one structure share a trace, and outside `jit` they share a program."""
    return _call(*nnx.split(layer), *inputs)


@one_at_a_time
@functools.partial(jax.jit, static_argnums=0)
def _call(graph: nnx.GraphDef, weights: nnx.State, *inputs: Any) -> Any:
    return nnx.merge(graph, weights)(*inputs)
