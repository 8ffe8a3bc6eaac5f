"""The config's `loss.method`, which may be any callable, in the one form that the training step calls."""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp

from autoassign_jax.config.functions import open_parameters
from autoassign_jax.config.method import LossConfig
from autoassign_jax.errors import require
from autoassign_jax.losses.autoassign import autoassign_loss
from autoassign_jax.structures import CenterPrior, HeadOutputs, Normalizers, Scalar, Targets

Terms = collections.OrderedDict[str, Scalar]
"""The parts of a loss by name. JAX would sort a plain dict."""
Loss = Callable[[HeadOutputs, CenterPrior, Targets, Normalizers], tuple[Scalar, Terms]]
"""The total and the terms for one part of a batch. With the whole batch's normalisers, the parts add up."""

_OFFERED = ("prior", "config", "normalizers", "axis_name", "strides", "point_offset")


def training_loss(config: LossConfig, axis_name: str) -> Loss:
    """The config's method as a `Loss`. The method gets each of the offered values that it has a name for."""
    method: Callable[..., Any] = config.method or autoassign_loss
    parameters = open_parameters(method)
    _check_parameters(parameters, config)
    config = _never_compiled(config)

    def loss(
        outputs: HeadOutputs, prior: CenterPrior, targets: Targets, normalizers: Normalizers
    ) -> tuple[Scalar, Terms]:
        offered = {
            "targets": targets,
            "prior": prior,
            "config": config,
            "normalizers": normalizers,
            "axis_name": axis_name,
            "strides": outputs.grid.strides,
            "point_offset": outputs.grid.offset,
        }
        named = {name: value for name, value in offered.items() if name in parameters}
        unnamed = [outputs] if "targets" in named else [outputs, targets]
        total, terms = _total_and_terms(method(*unnamed, **named))
        # A method that takes no normalisers gives a mean over its own images.
        share = 1 if "normalizers" in named else len(targets.valid) / normalizers.images
        return share * total, Terms((name, share * value) for name, value in terms.items())

    return loss


def _check_parameters(parameters: Mapping[str, inspect.Parameter], config: LossConfig) -> None:
    required = [name for name, x in parameters.items() if x.default is x.empty and name not in _OFFERED]
    require(
        len(required) <= 2,
        f"loss.method is called with the outputs and the targets, and may ask for {', '.join(_OFFERED)}. "
        f"Give {', '.join(required[2:])} a value with functools.partial.",
    )
    default = LossConfig(method=config.method)
    changed = [f"loss.{name}" for name, value in vars(config).items() if value != getattr(default, name)]
    require(
        "config" in parameters or not changed,
        f"{', '.join(changed)} would have no effect, since loss.method replaces AutoAssign's loss. Give "
        "the method its own constants with functools.partial.",
    )


def _never_compiled(config: LossConfig) -> LossConfig:
    """The config with its terms as new objects, so that no earlier run's trace of them is used again."""
    terms: dict[str, Any] = {name: functools.partial(x) for name, x in vars(config).items() if callable(x)}
    return dataclasses.replace(config, **terms)


def _total_and_terms(result: Any) -> tuple[Scalar, Mapping[str, Scalar]]:
    """A method returns a scalar, or a dict or named tuple of terms. Their `total` defaults to their sum."""
    if hasattr(result, "_asdict"):
        terms = result._asdict()
        total = terms.pop("total", getattr(result, "total", None))
    elif isinstance(result, Mapping):
        terms = dict(result)
        total = terms.pop("total", None)
    else:
        terms, total = {}, getattr(result, "total", result)
    values = [*terms.values(), *([] if total is None else [total])]
    require(
        values and all(isinstance(x, int | float) or getattr(x, "shape", None) == () for x in values),
        f"loss.method must return a scalar, or a dict or named tuple of scalars, not {result!r}.",
    )
    terms = {name: jnp.float32(value) for name, value in terms.items()}
    return jnp.float32(sum(terms.values()) if total is None else total), terms
