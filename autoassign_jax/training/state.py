"""What training changes, as plain dicts of arrays, and the way between those and a model."""

from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Shaped

from autoassign_jax.models.autoassign import AutoAssign
from autoassign_jax.weights.tensors import Tensors, tensor_name

Weights = dict[str, Shaped[Array | np.ndarray, "..."]]
"""Arrays by the names that a saved model gives them, such as "head.classes.kernel"."""


class TrainState(NamedTuple):
    """The arrays of a run. The step number, which is also the data position, is kept beside them."""

    params: Weights
    frozen: Weights
    optimizer: dict[str, Any]
    average: Weights | None
    """The moving average of `params`, where the config asks for one."""

    @property
    def weights(self) -> Weights:
        """What is evaluated and saved."""
        return self.frozen | (self.params if self.average is None else self.average)


def names_of(model: AutoAssign, kind: type[nnx.Variable]) -> set[str]:
    """The names of a model's variables of one kind."""
    return {tensor_name(path) for path, _ in jax.tree.leaves_with_path(nnx.as_pure(nnx.state(model, kind)))}


def with_weights(model: AutoAssign, weights: Weights) -> AutoAssign:
    """A copy of `model` that holds `weights`, which may be tracers."""

    def replace(path: tuple, old: Any) -> Any:
        new: Any = weights[tensor_name(path)]
        is_key = jax.dtypes.issubdtype(getattr(old, "dtype", float), jax.dtypes.prng_key)
        return jax.random.wrap_key_data(new, impl=jax.random.key_impl(old)) if is_key else new

    graph, state = nnx.split(model)
    return nnx.merge(graph, jax.tree.map_with_path(replace, nnx.as_pure(state)))


def to_host(state: TrainState) -> Tensors:
    """A copy in host memory, which outlives the donation of `state` to the next step."""
    return {
        tensor_name(path): np.array(x.addressable_data(0)) for path, x in jax.tree.leaves_with_path(state)
    }


def from_host(arrays: Tensors, like: TrainState) -> TrainState:
    """The inverse of `to_host`, still in host memory."""
    return jax.tree.map_with_path(lambda path, _: arrays[tensor_name(path)], like)
