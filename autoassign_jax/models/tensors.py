"""A module's variables as named NumPy arrays, and back. Every format of weights goes through here."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from autoassign_jax.config.data import ResizeConfig
from autoassign_jax.config.fields import without_auto
from autoassign_jax.config.model import ModelConfig
from autoassign_jax.errors import require
from autoassign_jax.models.autoassign import AutoAssign

Tensors = dict[str, np.ndarray]
Shapes = dict[str, tuple[int, ...]]
M = TypeVar("M", bound=nnx.Module)
T = TypeVar("T")
_NAMES_SHOWN = 3


def blank_model(config: ModelConfig, resize: ResizeConfig = ResizeConfig()) -> AutoAssign:
    """A model to `fill` with trained weights. Its variables are shapes, unless the backbone is the user's."""

    def build() -> AutoAssign:
        model = AutoAssign(config, rngs=nnx.Rngs(0), image_shape=without_auto(resize).landscape_shape)
        model.freeze_pretrained()
        return model

    return build() if config.backbone.build else nnx.eval_shape(build)  # their code may need values


def leaves_of(module: nnx.Module, kind: nnx.filterlib.Filter = ...) -> dict[str, Any]:
    """The very values of the variables of one kind, by their paths, such as "head.classes.kernel"."""
    leaves = jax.tree.leaves_with_path(nnx.as_pure(nnx.state(module, kind)))
    return {tensor_name(path): leaf for path, leaf in leaves}


def names_of(module: nnx.Module, kind: nnx.filterlib.Filter) -> set[str]:
    return set(leaves_of(module, kind))


def bits_of(module: nnx.Module) -> dict[str, Any]:
    """Every variable by its name, with a random key as its bits. A blank model gives shapes."""
    return {name: as_bits(leaf) for name, leaf in leaves_of(module).items()}


def tensors_of(module: nnx.Module) -> Tensors:
    """`bits_of(module)` as NumPy arrays, which is how weights are stored."""
    return {name: np.asarray(bits, order="C") for name, bits in bits_of(module).items()}


def shapes_of(module: nnx.Module) -> Shapes:
    """The shapes of `tensors_of(module)`, also for a blank model."""
    return {name: tuple(np.shape(bits)) for name, bits in bits_of(module).items()}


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
    filled = jax.tree.map_with_path(lambda path, old: _like(old, tensors[tensor_name(path)]), state)
    nnx.update(module, filled)


def with_weights(module: M, weights: Mapping[str, Any]) -> M:
    """A copy of `module` that holds `weights` as they are, which may be tracers."""
    graph, state = nnx.split(module)
    return nnx.merge(graph, from_named(weights, like=nnx.as_pure(state)))


def from_named(arrays: Mapping[str, Any], *, like: T) -> T:
    """The pytree `like`, with the arrays of the same names as its leaves."""
    return jax.tree.map_with_path(lambda path, old: _from_bits(arrays[tensor_name(path)], like=old), like)


def tensor_name(path: tuple) -> str:
    """The name under which the leaf at `path` of a pytree is stored."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)


def as_bits(leaf: Any) -> Any:
    """A random key as its bits, and any other array as it is."""
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _from_bits(bits: Any, *, like: Any) -> Any:
    return jax.random.wrap_key_data(bits, dtype=like.dtype) if _is_key(like) else bits


def _like(old: Any, value: np.ndarray) -> Any:
    if _is_key(old):
        return _from_bits(jax.device_put(value), like=old)
    if isinstance(old, bool | int | float):
        return value.item()
    value = np.asarray(value, old.dtype, order="C")
    return value if isinstance(old, np.ndarray) else jax.device_put(value)


def _some(names: Collection[str]) -> str:
    more = f"; and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return "; ".join(list(names)[:_NAMES_SHOWN]) + more
