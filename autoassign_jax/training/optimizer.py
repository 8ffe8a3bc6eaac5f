"""The update rule."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from flax import nnx
from jaxtyping import Array

from autoassign_jax.config.functions import open_parameters
from autoassign_jax.config.training import OptimizerConfig
from autoassign_jax.errors import require
from autoassign_jax.models.autoassign import AutoAssign
from autoassign_jax.models.layers import NO_DECAY
from autoassign_jax.models.tensors import names_of

MUON_MIN_CHANNELS = 32
"""A kernel with fewer inputs or outputs, such as the head's last, is left to Adam."""
MUON_RMS = 0.2
"""The size of Muon's updates. It is about that of Adam's, so that one learning rate serves both."""


def make_optimizer(
    model: AutoAssign, config: OptimizerConfig, rate: Any
) -> optax.GradientTransformationExtraArgs:
    """The optimiser at one step's learning rate. The names of its stages are stored in checkpoints.

    SGD is PyTorch's: v = momentum * v + gradient + decay * w. AdamW adds the decay after Adam's scaling.
    """
    names, undecayed = names_of(model, nnx.Param), names_of(model, NO_DECAY)
    decay = "decay", optax.add_decayed_weights(config.weight_decay, {n: n not in undecayed for n in names})
    descend = "descend", optax.scale(-rate)
    stages = [("clip", optax.clip_by_global_norm(config.clip_norm))] if config.clip_norm else []
    if config.build:
        stages += [("own", _users_optimizer(config.build, rate))]
    elif config.name == "sgd":
        stages += [decay, ("momentum", optax.trace(config.momentum)), descend]
    elif config.name == "muon":
        stages += [("muon", _scale_by_muon(config)), decay, descend]
    else:
        stages += [("adam", optax.scale_by_adam(config.momentum, config.beta2)), decay, descend]
    in_backbone = {name: name.startswith("backbone.") for name in names}
    stages.append(("backbone", optax.masked(optax.scale(config.backbone_rate_factor), in_backbone)))
    return optax.named_chain(*stages)


def _scale_by_muon(config: OptimizerConfig) -> optax.GradientTransformation:
    """Muon (Jordan et al., 2024) for kernels, as matrices with a column per output. Adam for the rest."""

    def as_matrix(x: Array) -> optax.contrib.MuonDimensionNumbers | None:
        is_matrix = x.ndim > 1 and min(x.shape[-2:]) >= MUON_MIN_CHANNELS
        return optax.contrib.MuonDimensionNumbers(tuple(range(x.ndim - 1)), x.ndim - 1) if is_matrix else None

    return optax.contrib.muon(
        learning_rate=-1.0,  # the direction alone, as scale_by_adam gives it
        beta=config.momentum,
        adam_b1=config.momentum,
        adam_b2=config.beta2,
        muon_weight_dimension_numbers=lambda params: jax.tree.map(as_matrix, params),
        consistent_rms=MUON_RMS,
    )


def _users_optimizer(build: Callable[..., Any], rate: Any) -> optax.GradientTransformation:
    """`build` gets the rate as its `learning_rate`, or else as its one required argument, if any."""
    parameters = open_parameters(build)
    required = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
    takers = ["learning_rate"] if "learning_rate" in parameters else required[:1]
    missing = [name for name in required if name not in takers]
    require(not missing, f"optimizer.build needs {', '.join(missing)}. Give it with functools.partial.")
    optimizer = build(**dict.fromkeys(takers, rate))
    require(
        isinstance(optimizer, optax.GradientTransformation),
        f"optimizer.build must return an optax transformation, not a {type(optimizer).__name__}.",
    )
    return optimizer
