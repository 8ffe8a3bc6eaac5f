"""Pretrained backbones: find the weights, and tell which network they are."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from flax import nnx

from autoassign_jax.config.model import BackboneConfig, ModelConfig
from autoassign_jax.download import cached_download
from autoassign_jax.errors import require
from autoassign_jax.mmdet.names import from_mmdet, state_dict_of
from autoassign_jax.mmdet.pth import read_pth
from autoassign_jax.models.backbones.resnet import ResNet
from autoassign_jax.models.tensors import Tensors, shapes_of
from autoassign_jax.weights.dinov2 import is_dinov2, read_dinov2
from autoassign_jax.weights.hub import SETTINGS_FILE, WEIGHT_FILES, hub_weights
from autoassign_jax.weights.resnet import read_resnet
from autoassign_jax.weights.safetensors_file import read_safetensors

_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".pkl", ".tar")


def read_backbone(config: BackboneConfig) -> tuple[BackboneConfig, Tensors]:
    """`config` completed from its weights, and these under their names in the backbone."""
    assert config.weights is not None
    checkpoint, source, settings = _read(config.weights)
    state = state_dict_of(checkpoint, source)
    if not is_dinov2(state):
        plain = dataclasses.replace(config, vit=dataclasses.replace(config.vit, blocks=None, width=None))
        return _resnet(plain, checkpoint, source, settings)

    vit, transformer = read_dinov2(state, config.vit, source)
    detail: Tensors = {}
    if vit.detail_weights is not None:
        wanted = dataclasses.replace(config, weights=vit.detail_weights, style=None)
        resnet, detail = _resnet(wanted, *_read(vit.detail_weights))
        require(
            resnet.style == "pytorch",
            f"model.backbone.vit.detail_weights must be a ResNet of the pytorch style, whose pixels are "
            f"normalised as DINOv2's are, and {vit.detail_weights} is not.",
        )
        config = dataclasses.replace(config, depth=resnet.depth, width=resnet.width)
    tensors = {f"vit.{name}": x for name, x in transformer.items()}
    tensors |= {f"detail.{name}": x for name, x in detail.items()}
    return dataclasses.replace(config, vit=vit, style="pytorch"), tensors


def _resnet(
    config: BackboneConfig, checkpoint: Any, source: object, settings: Path | None
) -> tuple[BackboneConfig, Tensors]:
    config, state = read_resnet(config, checkpoint, source, settings)
    model = ModelConfig(backbone=config)
    blank = nnx.eval_shape(lambda: ResNet(model, rngs=nnx.Rngs(0)))
    shapes = {f"backbone.{name}": shape for name, shape in shapes_of(blank).items()}
    problem = f"The backbone's weights are not those of a plain ResNet-{config.depth} with batch norm."
    tensors = from_mmdet(state, shapes, model, problem)
    return config, {name.removeprefix("backbone."): x for name, x in tensors.items()}


def _read(spec: str) -> tuple[Any, object, Path | None]:
    """The checkpoint, what messages call it, and its config.json if it lies in a folder like the hub's."""
    if "://" in spec:
        with cached_download(spec) as path:
            return _read_file(path), path, None
    path = _locate(spec)
    return _read_file(path), spec, path.with_name(SETTINGS_FILE) if path.name in WEIGHT_FILES else None


def _read_file(path: Path) -> Any:
    return read_safetensors(path) if path.suffix.lower() == ".safetensors" else read_pth(path)


def _locate(spec: str) -> Path:
    """The file of the weights, on this machine or else from the hub."""
    path = Path(spec).expanduser()
    for file in (path, *(path / name for name in WEIGHT_FILES)):
        if file.is_file():
            return file
    require(
        re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?", spec)
        and not spec.endswith(_FILE_SUFFIXES)
        and not path.exists(),
        f"There are no backbone weights at {spec}. Give a .safetensors or .pth file, a URL, or a name on the "
        "Hugging Face hub, such as timm/resnet50.a1_in1k.",
    )
    return hub_weights(spec)
