"""A ResNet, MobileNet, DINOv2 or a module of the user's, each in the one form that the network uses."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from autoassign_jax.config.model import STRIDES, BackboneSpec, ModelConfig, PixelStatistics
from autoassign_jax.errors import InputError, require
from autoassign_jax.geometry import fit_strides
from autoassign_jax.models.dinov2 import Dinov2
from autoassign_jax.models.mobilenet import MobileNet
from autoassign_jax.models.resnet import ResNet
from autoassign_jax.ops.layers import Map

Shapes = Sequence[tuple[int, ...]]

USUAL_STRIDES = STRIDES[:3]
TRIAL_SHAPE = (128, 128)
"""The image size at which a module is traced, if it does not state its maps."""


def _nothing(*_: Any) -> None:
    return None


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackboneInterface:
    """All that the network knows of its backbone. The functions take the backbone's module first.

    It stands beside the module and does not wrap it, so `model.backbone` and the names of its weights stay
    the user's own.
    """

    strides: tuple[int, ...]
    channels: tuple[int, ...]
    pixels: PixelStatistics
    run: Callable[..., Sequence[Map]]
    """`run(module, normalised images, remat=...)` gives a map for each stride."""
    freeze_pretrained: Callable[..., None] = _nothing


def build_backbone(
    config: ModelConfig, rngs: nnx.Rngs, image_shape: Sequence[int] | None
) -> tuple[nnx.Module, BackboneInterface]:
    """The backbone that the config describes. `image_shape` is for a module that takes one size only."""
    if config.backbone.build:
        module = _users_module(config.backbone.build, config.dtype, rngs)
        return module, _users_interface(module, config, image_shape)
    convolutional = MobileNet if config.backbone.family == "mobilenet" else ResNet
    kind = Dinov2 if config.backbone.vit.blocks else convolutional
    built_in = kind(config, rngs=rngs)
    return built_in, BackboneInterface(
        strides=built_in.strides,
        channels=built_in.channels,
        pixels=config.backbone.pixels,
        run=kind.__call__,
        freeze_pretrained=kind.freeze_pretrained,
    )


def _users_module(build: Callable[..., Any], dtype: str, rngs: nnx.Rngs) -> nnx.Module:
    """What `build` returns. Those of its layers that leave their dtype open compute in `dtype`."""
    module = build(rngs)
    require(
        isinstance(module, nnx.Module) and callable(module),
        f"model.backbone.build must return an NNX module with a __call__, not a {type(module).__name__}.",
    )
    if dtype != "float32":
        for _, layer in nnx.iter_modules(module):
            if vars(layer).get("dtype", "absent") is None:
                layer.dtype = jnp.dtype(dtype)  # type: ignore[attr-defined]
    return module


def _users_interface(
    module: nnx.Module, config: ModelConfig, image_shape: Sequence[int] | None
) -> BackboneInterface:
    """What the module states as its `spec`, and the rest as tracing it shows."""
    spec = getattr(module, "spec", None)
    if not isinstance(spec, BackboneSpec):
        spec = BackboneSpec()
    strides, channels = spec.strides, spec.channels
    if not (strides and channels):
        size, shapes = _traced(module, image_shape)
        if not strides:
            strides = USUAL_STRIDES if _fit(shapes, USUAL_STRIDES, size) else config.strides[: len(shapes)]
        _check_maps(shapes, strides, channels, size)
        channels = tuple(shape[-1] for shape in shapes)
    pixels = spec.pixels or config.backbone.pixels
    return BackboneInterface(
        strides=strides, channels=channels, pixels=pixels, run=_CheckedCall(strides, channels)
    )


@dataclasses.dataclass(frozen=True)
class _CheckedCall:
    """Runs a user's module, whose maps must be these. Gradient checkpointing does not reach inside it."""

    strides: tuple[int, ...]
    channels: tuple[int, ...]

    def __call__(self, module: nnx.Module, x: Map, *, remat: bool) -> list[Map]:
        maps = _call(module, x)
        _check_maps([level.shape for level in maps], self.strides, self.channels, x.shape[1:3])
        return maps


def _call(module: nnx.Module, x: Map) -> list[Map]:
    try:
        return jax.tree.leaves(module(x))  # type: ignore[operator]
    except (TypeError, ValueError, AssertionError) as error:  # how JAX and einops report shapes that differ
        raise InputError(
            f"model.backbone.build: the module fails on images of {x.shape[1]} x {x.shape[2]} "
            f"({type(error).__name__}: {error}). If it takes one size only, as a fixed position table does, "
            "set data.resize.short_side, long_side and pad_multiple to that size, and let it state its "
            "maps: self.spec = BackboneSpec(strides=..., channels=...)."
        ) from error


def _traced(module: nnx.Module, image_shape: Sequence[int] | None) -> tuple[Sequence[int], Shapes]:
    """An image size that the module takes, and the shapes of its maps for that size."""
    graph, state = nnx.split(module)

    def shapes_at(size: Sequence[int]) -> Shapes:
        maps = jax.eval_shape(lambda state: _call(nnx.merge(graph, state), jnp.zeros((1, *size, 3))), state)
        return [x.shape for x in maps]

    try:
        return TRIAL_SHAPE, shapes_at(TRIAL_SHAPE)
    except InputError:
        if image_shape is None:
            raise
        return image_shape, shapes_at(image_shape)


def _fit(shapes: Shapes, strides: Sequence[int], size: Sequence[int]) -> bool:
    are_maps = bool(shapes) and all(len(shape) == 4 for shape in shapes)
    return are_maps and fit_strides([tuple(size), *(shape[1:3] for shape in shapes)], [1, *strides])


def _check_maps(
    shapes: Shapes, strides: tuple[int, ...], channels: tuple[int, ...] | None, size: Sequence[int]
) -> None:
    stated = f" and the channels {channels}" if channels else ""
    require(
        _fit(shapes, strides, size) and channels in (None, tuple(shape[-1] for shape in shapes)),
        f"model.backbone.build: the module must return NHWC maps of the strides {strides}{stated}, but for "
        f"images of {size[0]} x {size[1]} it gave the shapes {shapes}. Set model.strides to start with its "
        "strides, or let it state them: self.spec = BackboneSpec(strides=...).",
    )
