"""The update rule."""

import jax
import optax
from flax import nnx

from autoassign_jax.config.training import OptimizerConfig
from autoassign_jax.models.autoassign import AutoAssign
from autoassign_jax.models.layers import NormParam
from autoassign_jax.training.state import TrainState, Weights, names_of


def descent_direction(model: AutoAssign, config: OptimizerConfig) -> optax.GradientTransformation:
    """From gradients to the update at a learning rate of 1. The stages' names are stored in checkpoints.

    SGD is PyTorch's: v = momentum * v + gradient + decay * w. AdamW adds the decay after Adam's scaling.
    """
    names, norms = names_of(model, nnx.Param), names_of(model, NormParam)
    decay = "decay", optax.add_decayed_weights(config.weight_decay, {n: n not in norms for n in names})
    stages = [("clip", optax.clip_by_global_norm(config.clip_norm))] if config.clip_norm else []
    if config.name == "sgd":
        stages += [decay, ("momentum", optax.trace(config.momentum))]
    else:
        stages += [("adam", optax.scale_by_adam(config.momentum, config.beta2)), decay]
    in_backbone = {name: name.startswith("backbone.") for name in names}
    stages.append(("backbone", optax.masked(optax.scale(config.backbone_rate_factor), in_backbone)))
    return optax.named_chain(*stages, ("descend", optax.scale(-1)))


def initial_state(model: AutoAssign, weights: Weights, config: OptimizerConfig) -> TrainState:
    """The state before the first step."""
    trainable = names_of(model, nnx.Param)
    params = {name: x for name, x in weights.items() if name in trainable}
    return TrainState(
        params=params,
        frozen={name: x for name, x in weights.items() if name not in trainable},
        optimizer=descent_direction(model, config).init(params),  # type: ignore[arg-type]
        average=None if config.average_decay is None else params,
    )


def updated(
    state: TrainState, grads: Weights, direction: optax.GradientTransformation, *, rate: float, decay: float
) -> TrainState:
    """`state` after one update at the learning rate `rate`. The average keeps `decay` of its past."""
    updates, optimizer = direction.update(grads, state.optimizer, state.params)
    params = jax.tree.map(lambda weight, update: weight + rate * update, state.params, updates)
    average = state.average and optax.incremental_update(params, state.average, 1 - decay)
    return TrainState(params, state.frozen, optimizer, average)  # type: ignore[arg-type]
