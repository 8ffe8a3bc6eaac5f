"""One training step as a pure function, and the state that it changes. It is the same on any devices."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Shaped

from autoassign_jax.config.training import Config, OptimizerConfig
from autoassign_jax.losses.autoassign import loss_normalizers
from autoassign_jax.losses.method import Terms, training_loss
from autoassign_jax.models.autoassign import AutoAssign
from autoassign_jax.models.tensors import (
    Tensors,
    as_bits,
    from_named,
    leaves_of,
    names_of,
    tensor_name,
    with_weights,
)
from autoassign_jax.ops.compiler import matmul_precision, updated_if
from autoassign_jax.structures import Batch, Scalar
from autoassign_jax.training.optimizer import make_optimizer

AXIS = "batch"

Weights = dict[str, Shaped[Array | np.ndarray, "..."]]
"""Arrays by the names that a saved model gives them, such as "head.classes.kernel"."""

_STORED_FIELDS = ("params", "frozen", "optimizer", "average")
"""What a checkpoint calls the fields of `TrainState`."""


class TrainState(NamedTuple):
    """The arrays of a run. The step number, which is also the position in the data, is kept beside them."""

    params: Weights
    buffers: Weights
    """The variables that get no gradient: frozen weights, and state such as batch statistics."""
    optimizer: dict[str, Any]
    average: Weights | None
    """The exponential moving average (EMA) of `params`, where the config asks for one."""

    @property
    def weights(self) -> Weights:
        """What is evaluated and saved."""
        return self.buffers | (self.params if self.average is None else self.average)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """How a step is carried out: gradient accumulation, gradient checkpointing, and the last resorts."""

    micro_batch_size: int
    remat: bool = False
    bfloat16: bool = False
    on_cpu: bool = False


class StepMetrics(NamedTuple):
    loss: Scalar
    terms: Terms
    gradient_norm: Scalar
    applied: Bool[Array, ""]
    """False if something was not finite, and the state stayed as it was."""


def initial_state(model: AutoAssign, weights: Weights, config: OptimizerConfig) -> TrainState:
    """The state before the first step."""
    trainable = names_of(model, nnx.Param)
    params = {name: x for name, x in weights.items() if name in trainable}
    return TrainState(
        params=params,
        buffers={name: x for name, x in weights.items() if name not in trainable},
        optimizer=make_optimizer(model, config, config.learning_rate).init(params),  # type: ignore[arg-type]
        average=None if config.average_decay is None else params,
    )


def make_step(
    model: AutoAssign, config: Config, mesh: Mesh, memory: MemoryPlan
) -> Callable[[TrainState, Batch, float, float], tuple[TrainState, StepMetrics]]:
    """`step(state, batch, learning rate, EMA decay)`. Only the structure of `model` is used."""
    method = training_loss(config.loss, AXIS)

    def gradients(state: TrainState, batch: Batch) -> tuple[Weights, tuple[Scalar, Terms], Weights]:
        """On each device, with its rows of the batch: the gradients, the losses and the new buffers.

        The normalisers depend on the boxes and the prior alone. With those of the whole batch, the
        gradients of its parts simply add up, over micro-batches and over devices.
        """
        prior = with_weights(model, state.buffers | state.params).prior
        with jax.named_scope("loss"):
            shape = batch.images.shape[1:3]
            normalizers = loss_normalizers(prior, batch.targets, shape, config.loss, grid=model.grid)
            normalizers = jax.lax.psum(normalizers, AXIS)

        def loss(params: Weights, buffers: Weights, part: Batch) -> tuple[Scalar, tuple[Terms, Weights]]:
            network = with_weights(model, buffers | params)
            before = leaves_of(network)
            outputs = network(part.images, part.image_sizes, remat=memory.remat)
            after = leaves_of(network)  # a custom backbone may have written batch statistics or random keys
            written = {name: as_bits(after[name]) for name in buffers if after[name] is not before[name]}
            with jax.named_scope("loss"):
                total, terms = method(outputs, network.prior, part.targets, normalizers)
            return total, (terms, written)

        def accumulate(carry: tuple[Weights, Weights], part: Batch) -> tuple[Any, tuple[Scalar, Terms]]:
            grads, buffers = carry
            with_gradient = jax.value_and_grad(loss, has_aux=True)
            (total, (terms, written)), new = with_gradient(state.params, buffers, part)
            agreed = {name: _over_devices(x).astype(buffers[name].dtype) for name, x in written.items()}
            return (jax.tree.map(jnp.add, grads, new), buffers | agreed), (total, terms)

        size = memory.micro_batch_size
        parts = jax.tree.map(lambda x: x.reshape(len(x) // size, size, *x.shape[1:]), batch)
        zeros = jax.tree.map(jnp.zeros_like, state.params)
        (grads, buffers), losses = jax.lax.scan(accumulate, (zeros, state.buffers), parts)
        grads, losses = jax.lax.psum((grads, jax.tree.map(jnp.sum, losses)), AXIS)
        return grads, losses, buffers

    def step(state: TrainState, batch: Batch, rate: float, decay: float) -> tuple[TrainState, StepMetrics]:
        whole, rows = PartitionSpec(), PartitionSpec(AXIS)
        on_devices = jax.shard_map(
            gradients, mesh=mesh, in_specs=(whole, rows), out_specs=whole, check_vma=False
        )
        with matmul_precision(model.config.matmul_precision):  # for the backward pass too
            grads, (loss, terms), buffers = on_devices(state, batch)

        def descend(state: TrainState) -> TrainState:
            optimizer = make_optimizer(model, config.optimizer, rate)
            updates, optimizer_state = optimizer.update(grads, state.optimizer, state.params, value=loss)
            params = optax.apply_updates(state.params, updates)
            average = state.average and optax.incremental_update(params, state.average, 1 - decay)
            return TrainState(params, buffers, optimizer_state, average)  # type: ignore[arg-type]

        with jax.named_scope("optimiser"):
            norm = optax.tree.norm(grads)
            finite = jnp.isfinite(loss) & jnp.isfinite(norm)
            return updated_if(finite, descend, state), StepMetrics(loss, terms, norm, finite)

    return step


def _over_devices(value: Array) -> Array:
    """One value for all devices: the mean of their statistics, or the largest of their counters."""
    value = jnp.asarray(value)
    agree = jax.lax.pmean if jnp.issubdtype(value.dtype, jnp.inexact) else jax.lax.pmax
    return agree(value, AXIS)


def to_stored(state: TrainState) -> Tensors:
    """A copy in host memory, which outlives the donation of `state` to the next step."""
    leaves = jax.tree.leaves_with_path(dict(zip(_STORED_FIELDS, state, strict=True)))
    return {tensor_name(path): np.array(as_bits(x).addressable_data(0)) for path, x in leaves}


def from_stored(arrays: Mapping[str, Any], *, like: TrainState) -> TrainState:
    """The inverse of `to_stored`."""
    fields: dict[str, Any] = from_named(arrays, like=dict(zip(_STORED_FIELDS, like, strict=True)))
    return TrainState(*(fields[name] for name in _STORED_FIELDS))


def stored_weights(arrays: Tensors) -> Tensors:
    """`TrainState.weights`, from a checkpoint's arrays."""
    return {
        name.removeprefix(prefix): x
        for prefix in ("frozen.", "params.", "average.")
        for name, x in arrays.items()
        if name.startswith(prefix)
    }
