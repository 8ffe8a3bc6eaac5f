"""One training step, as a pure function. It is the same on one device and on many hosts."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Float

from autoassign_jax.config.training import Config
from autoassign_jax.losses.loss import autoassign_loss, loss_normalizers
from autoassign_jax.models.autoassign import AutoAssign
from autoassign_jax.structures import Batch, Losses
from autoassign_jax.training.optimizer import descent_direction, updated
from autoassign_jax.training.state import TrainState, Weights, with_weights

AXIS = "batch"


@dataclasses.dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """How a step is carried out. The first two change its result by rounding only."""

    micro_batch_size: int
    remat: bool = False
    bfloat16: bool = False
    on_cpu: bool = False


class StepMetrics(NamedTuple):
    losses: Losses
    gradient_norm: Float[Array, ""]
    applied: Bool[Array, ""]
    """False if something was not finite, and the state stayed as it was."""


def make_step(
    model: AutoAssign, config: Config, mesh: Mesh, memory: MemoryPlan
) -> Callable[[TrainState, Batch, float, float], tuple[TrainState, StepMetrics]]:
    """`step(state, batch, learning rate, average decay)`. Only the structure of `model` is used."""
    direction = descent_direction(model, config.optimizer)

    def gradients(state: TrainState, batch: Batch) -> tuple[Weights, Losses]:
        """On each device, with its rows of the batch.

        The normalisers depend on the boxes and the prior alone. With those of the whole batch, the
        gradients of its parts simply add up, over micro-batches and over devices.
        """
        prior = with_weights(model, state.frozen | state.params).prior
        with jax.named_scope("loss"):
            own = loss_normalizers(prior, batch.targets, batch.images.shape[1:3], config.loss)
        normalizers = jax.lax.psum(own, AXIS)

        def loss(params: Weights, part: Batch) -> tuple[Array, Losses]:
            network = with_weights(model, state.frozen | params)
            outputs = network(part.images, part.image_sizes, remat=memory.remat)
            with jax.named_scope("loss"):
                losses = autoassign_loss(
                    outputs, network.prior, part.targets, config.loss, normalizers=normalizers
                )
            return losses.total, losses

        def add(total: Any, part: Batch) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, jax.grad(loss, has_aux=True)(state.params, part)), None

        size = memory.micro_batch_size
        parts = jax.tree.map(lambda x: x.reshape(len(x) // size, size, *x.shape[1:]), batch)
        zeros = jax.tree.map(jnp.zeros_like, state.params), Losses(*jnp.zeros(3, jnp.float32))
        return jax.lax.psum(jax.lax.scan(add, zeros, parts)[0], AXIS)

    def step(state: TrainState, batch: Batch, rate: float, decay: float) -> tuple[TrainState, StepMetrics]:
        whole, rows = PartitionSpec(), PartitionSpec(AXIS)
        on_devices = jax.shard_map(
            gradients, mesh=mesh, in_specs=(whole, rows), out_specs=whole, check_vma=False
        )
        grads, losses = on_devices(state, batch)
        with jax.named_scope("optimiser"):
            norm = optax.tree.norm(grads)
            finite = jnp.isfinite(losses.total) & jnp.isfinite(norm)
            new = updated(state, grads, direction, rate=rate, decay=decay)
            return optax.tree.where(finite, new, state), StepMetrics(losses, norm, finite)

    return step
