"""A module's variables as named NumPy arrays, and back. Every format of weights goes through here."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax import nnx

from autoassign_jax.config.model import Depth, ModelConfig
from autoassign_jax.errors import InputError, require
from autoassign_jax.models.autoassign import AutoAssign
from autoassign_jax.models.resnet import DEFAULT_DEPTH, DEFAULT_WIDTH

Tensors = dict[str, np.ndarray]
Shapes = dict[str, tuple[int, ...]]
_NAMES_SHOWN = 3


def resolved(config: ModelConfig) -> ModelConfig:
    """The same architecture, with nothing left to a default or to the name of a file."""
    backbone = dataclasses.replace(config.backbone, style=config.backbone.resolved_style)
    if backbone.build is None:
        depth, width = backbone.depth or cast(Depth, DEFAULT_DEPTH), backbone.width or DEFAULT_WIDTH
        backbone = dataclasses.replace(backbone, depth=depth, width=width)
    return dataclasses.replace(config, backbone=backbone)


def blank_model(config: ModelConfig) -> AutoAssign:
    """A model to `fill`. Its variables are mere shapes, unless the backbone is the user's."""
    if config.backbone.build is not None:  # their code may need values to build with
        return AutoAssign(config, rngs=nnx.Rngs(0))
    return nnx.eval_shape(lambda: AutoAssign(config, rngs=nnx.Rngs(0)))


def tensors_of(module: nnx.Module) -> Tensors:
    """Every variable by its path, such as "head.classes.kernel". A random key is stored as its bits."""
    return {name: np.asarray(_bits(leaf), order="C") for name, leaf in _leaves(module).items()}


def bits_of(module: nnx.Module) -> dict[str, Any]:
    """`tensors_of(module)` without the copy to NumPy, so also for a blank model."""
    return {name: _bits(leaf) for name, leaf in _leaves(module).items()}


def shapes_of(module: nnx.Module) -> Shapes:
    """The shapes of `tensors_of(module)`, also for a blank model."""
    return {name: tuple(np.shape(_bits(leaf))) for name, leaf in _leaves(module).items()}


def check_fit(tensors: Mapping[str, np.ndarray], shapes: Shapes, problem: str) -> None:
    """Raise `InputError`, starting with `problem`, unless the tensors have just these names and shapes."""
    faults = {
        "missing": [name for name in shapes if name not in tensors],
        "not expected": [name for name in tensors if name not in shapes],
        "of the wrong shape": [
            f"{name} is {list(tensors[name].shape)}, not {list(shape)}"
            for name, shape in shapes.items()
            if name in tensors and tensors[name].shape != shape
        ],
    }
    found = [f"Tensors {kind}: {_some(names)}." for kind, names in faults.items() if names]
    require(not found, " ".join([problem, *found]))


def fill(module: nnx.Module, tensors: Mapping[str, np.ndarray]) -> None:
    """Set every variable of `module` from tensors that passed `check_fit`."""
    state = nnx.as_pure(nnx.state(module))
    nnx.update(
        module, jax.tree.map_with_path(lambda path, old: _like(old, tensors[tensor_name(path)]), state)
    )


def read_safetensors(path: Path) -> Tensors:
    """The tensors of a .safetensors file."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:  # the last two: unknown dtypes
        raise InputError(
            f"Cannot read {path}: it is damaged, or no safetensors file ({error}). Download or copy it again."
        ) from None


def _leaves(module: nnx.Module) -> dict[str, Any]:
    return {
        tensor_name(path): leaf for path, leaf in jax.tree.leaves_with_path(nnx.as_pure(nnx.state(module)))
    }


def tensor_name(path: tuple) -> str:
    """The name under which the leaf at `path` of a pytree is stored."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _bits(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _like(old: Any, value: np.ndarray) -> Any:
    if _is_key(old):
        return jax.random.wrap_key_data(jax.device_put(value), impl=jax.random.key_impl(old))
    if isinstance(old, bool | int | float):
        return value.item()
    value = np.asarray(value, old.dtype, order="C")
    return value if isinstance(old, np.ndarray) else jax.device_put(value)


def _some(names: Collection[str]) -> str:
    more = f"; and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return "; ".join(list(names)[:_NAMES_SHOWN]) + more
