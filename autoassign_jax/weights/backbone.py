"""Pretrained backbones: find the weights, tell which network they are, and give them our names."""

import dataclasses
import json
import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from autoassign_jax.config.model import (
    HEAD_WIDTH,
    PYTORCH_PIXELS,
    BackboneConfig,
    ModelConfig,
    Style,
    ViTConfig,
)
from autoassign_jax.download import cached_download
from autoassign_jax.errors import InputError, require
from autoassign_jax.mmdet.checkpoint import lookup, read_settings, style_of
from autoassign_jax.mmdet.names import from_mmdet, resnet_size, state_dict_of
from autoassign_jax.mmdet.pth import read_pth
from autoassign_jax.models.mobilenet import MobileNet
from autoassign_jax.models.resnet import BOTTLENECK_DEPTHS, ResNet
from autoassign_jax.models.tensors import Tensors, check_fit, shapes_of
from autoassign_jax.models.vit import PATCH, TABLE_SIDE
from autoassign_jax.weights.folder import read_safetensors
from autoassign_jax.weights.hub import SETTINGS_FILE, WEIGHT_FILES, hub_weights, is_hub_name

logger = logging.getLogger(__name__)

# The default weights, resnet50_msra, have a bias for the stem, which mmdetection leaves out too.
_UNUSED_OF_RESNET = re.compile(r"(fc|classifier)\..*|conv1\.bias")
_UNUSED_OF_DINOV2 = re.compile(r"embeddings\.mask_token|classifier\..*")
_UNUSED_OF_MOBILENET = re.compile(r"(conv_head|norm_head|classifier)\..*|.*\.num_batches_tracked")
_MOBILENET_NAMES = {
    r"^conv_stem": "stem.conv",
    r"^bn1": "stem.bn1",
    r"^blocks\.4\.0": "blocks.3.6",
    r"^blocks": "stages",
    r"(stem|\d)\.(conv|bn)1?\.": r"\1.layer.\2.",
    r"dw_start": "before",
    r"pw_exp": "expand",
    r"dw_mid": "within",
    r"pw_proj": "project",
    r"conv\.weight": "conv.kernel",
    r"bn\.weight": "bn.scale",
    r"\.bn\.(running_)?": ".norm.",
}
"""The replacements, in this order, that turn timm's names into ours."""
_PATCHES = "embeddings.patch_embeddings.projection"


class _Weights(NamedTuple):
    checkpoint: Any
    state: Tensors
    source: object
    """What messages call them."""
    hub_settings: Path | None
    """Their config.json, if they lie in a folder like the hub's."""


def read_backbone(config: BackboneConfig) -> tuple[BackboneConfig, Tensors]:
    """`config` completed from its weights, and these under their names in the backbone."""
    assert config.weights is not None
    weights = _read(config.weights)
    config = dataclasses.replace(config, family="resnet")
    if not _is_dinov2(weights.state):
        no_vit = dataclasses.replace(config.vit, blocks=None, width=None)
        read = _mobilenet if _is_mobilenet(weights.state) else _resnet
        return read(dataclasses.replace(config, vit=no_vit), weights)

    vit, transformer = _dinov2(config.vit, weights)
    detail: Tensors = {}
    if vit.detail_weights is not None:
        wanted = dataclasses.replace(config, weights=vit.detail_weights, style=None)
        resnet, detail = _resnet(wanted, _read(vit.detail_weights))
        require(
            resnet.style == "pytorch",
            f"model.backbone.vit.detail_weights must be a ResNet of the pytorch style, whose pixels are "
            f"normalised as DINOv2's are, and {vit.detail_weights} is not.",
        )
        config = dataclasses.replace(config, depth=resnet.depth, width=resnet.width)
    tensors = {f"vit.{name}": x for name, x in transformer.items()}
    tensors |= {f"detail.{name}": x for name, x in detail.items()}
    return dataclasses.replace(config, vit=vit, style="pytorch"), tensors


def _read(spec: str) -> _Weights:
    if "://" in spec:
        with cached_download(spec) as path:
            checkpoint = _read_file(path)
        return _Weights(checkpoint, state_dict_of(checkpoint, path), path, None)
    path = _locate(spec)
    checkpoint = _read_file(path)
    settings = path.with_name(SETTINGS_FILE) if path.name in WEIGHT_FILES else None
    return _Weights(checkpoint, state_dict_of(checkpoint, spec), spec, settings)


def _read_file(path: Path) -> Any:
    return read_safetensors(path) if path.suffix.lower() == ".safetensors" else read_pth(path)


def _locate(spec: str) -> Path:
    """The file of the weights, on this machine or else from the hub."""
    path = Path(spec).expanduser()
    for file in (path, *(path / name for name in WEIGHT_FILES)):
        if file.is_file():
            return file
    require(
        is_hub_name(spec) and not path.exists(),
        f"There are no backbone weights at {spec}. Give a .safetensors or .pth file, a URL, or a name on the "
        "Hugging Face hub, such as timm/resnet50.a1_in1k.",
    )
    return hub_weights(spec)


def _resnet(config: BackboneConfig, weights: _Weights) -> tuple[BackboneConfig, Tensors]:
    state, source = _backbone_part(weights.state), weights.source
    depth, width = resnet_size(state or weights.state, source)
    try:
        settings = read_settings(weights.checkpoint, source)
        style = style_of(settings, has_bottlenecks=depth in BOTTLENECK_DEPTHS)
        style = style or (_hub_style(weights.hub_settings) if weights.hub_settings else None)
    except InputError as error:
        raise InputError(f"Cannot use {source} as a backbone: {error}") from None
    style = style or _style_by_name(config, weights.state, source)
    for field, found in {"depth": depth, "width": width, "style": style}.items():
        require(
            getattr(config, field) in (None, found),
            f"model.backbone.{field} is {getattr(config, field)!r}, but {source} has the {field} {found!r}. "
            "Set it to None, which takes it from the weights, or choose other weights.",
        )
    logger.info("The backbone is a ResNet-%d in the %s style, from %s.", depth, style, source)

    model = ModelConfig(backbone=dataclasses.replace(config, depth=depth, width=width, style=style))
    blank = nnx.eval_shape(lambda: ResNet(model, rngs=nnx.Rngs(0)))
    shapes = {f"backbone.{name}": shape for name, shape in shapes_of(blank).items()}
    problem = f"The backbone's weights are not those of a plain ResNet-{depth} with batch norm."
    tensors = from_mmdet(state, shapes, model, problem)
    return model.backbone, {name.removeprefix("backbone."): x for name, x in tensors.items()}


def _backbone_part(state: Tensors) -> Tensors:
    if any(name.startswith("backbone.") for name in state):  # a whole detector or classifier
        return {name: x for name, x in state.items() if name.startswith("backbone.")}
    return {
        f"backbone.{_torchvision_name(k)}": x for k, x in state.items() if not _UNUSED_OF_RESNET.fullmatch(k)
    }


def _torchvision_name(name: str) -> str:
    """Translates the names of the transformers library, and keeps any other."""
    kinds = {"convolution": "conv", "normalization": "bn"}
    match name.removeprefix("resnet.").split("."):
        case ["embedder", "embedder", kind, variable] if kind in kinds:
            return f"{kinds[kind]}1.{variable}"
        case ["encoder", "stages", stage, "layers", block, "layer", layer, kind, variable] if kind in kinds:
            return f"layer{int(stage) + 1}.{block}.{kinds[kind]}{int(layer) + 1}.{variable}"
        case ["encoder", "stages", stage, "layers", block, "shortcut", kind, variable] if kind in kinds:
            return f"layer{int(stage) + 1}.{block}.downsample.{int(kinds[kind] == 'bn')}.{variable}"
    return name


def _hub_style(file: Path) -> Style | None:
    """The style, if `file` describes a model of timm or transformers. It must need nothing unusual."""
    try:
        settings: Any = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return None
    if not lookup(settings, "pretrained_cfg") and lookup(settings, "model_type") != "resnet":
        return None
    plain = {
        "pretrained_cfg.mean": [round(value / 255, 3) for value in PYTORCH_PIXELS.mean],
        "pretrained_cfg.std": [round(value / 255, 3) for value in PYTORCH_PIXELS.std],
        "downsample_in_bottleneck": False,
        "downsample_in_first_stage": False,
        "hidden_act": "relu",
    }
    for name, value in plain.items():
        found = lookup(settings, name, value)
        require(found == value, f"its {name} is {found!r}, and only {value!r} is supported.")
    return "pytorch"


def _style_by_name(config: BackboneConfig, state: Tensors, source: object) -> Style:
    """The style of weights that come without a description: the two have the same tensors."""
    if dataclasses.replace(config, style=None).resolved_style == "caffe":
        return "caffe"
    if config.style:
        return config.style
    style: Style = "caffe" if any(name.startswith("bbox_head.") for name in state) else "pytorch"
    message = (
        "%s does not say its style, and is taken to have the %s style. If not, set model.backbone.style."
    )
    logger.warning(message, source, style)
    return style


def _is_mobilenet(state: Tensors) -> bool:
    return "conv_stem.weight" in state


def _mobilenet(config: BackboneConfig, weights: _Weights) -> tuple[BackboneConfig, Tensors]:
    """From tensors as timm stores them."""
    problem = f"{weights.source} is no ResNet, no DINOv2, and not timm's mobilenetv4_conv_small."
    try:
        if weights.hub_settings:
            _hub_style(weights.hub_settings)
    except InputError as error:
        raise InputError(f"Cannot use {weights.source} as a backbone: {error}") from None
    config = dataclasses.replace(config, family="mobilenet", depth=None, width=None, style="pytorch")
    tensors = {
        _mobilenet_name(name): x.transpose(2, 3, 1, 0) if x.ndim == 4 else x
        for name, x in weights.state.items()
        if not _UNUSED_OF_MOBILENET.fullmatch(name)
    }
    blank = nnx.eval_shape(lambda: MobileNet(ModelConfig(backbone=config), rngs=nnx.Rngs(0)))
    check_fit(tensors, shapes_of(blank), problem)
    logger.info("The backbone is a MobileNetV4, from %s.", weights.source)
    return config, tensors


def _mobilenet_name(name: str) -> str:
    for theirs, ours in _MOBILENET_NAMES.items():
        name = re.sub(theirs, ours, name)
    return name


def _is_dinov2(state: Tensors) -> bool:
    return any(name.endswith("encoder.layer.0.layer_scale1.lambda1") for name in state)


def _dinov2(config: ViTConfig, weights: _Weights) -> tuple[ViTConfig, Tensors]:
    """`config` completed from tensors as the transformers library stores them, and these under our names."""
    state, source = weights.state, weights.source
    named = {name.removeprefix("dinov2."): x for name, x in state.items()}
    left = {name: x for name, x in named.items() if not _UNUSED_OF_DINOV2.fullmatch(name)}
    blocks = sum(name.endswith("layer_scale1.lambda1") for name in left)
    swiglu = "encoder.layer.0.mlp.weights_in.weight" in left
    advice = "Use facebook/dinov2-small, -base, -large or -giant, or a model that was fine-tuned from one."
    try:
        tensors = _take_embedding(left) | _take_layer(left, "layernorm", "norm")
        for index in range(blocks):
            block = _take_block(left, f"encoder.layer.{index}", swiglu=swiglu)
            tensors |= {f"blocks.{index}.{name}": x for name, x in block.items()}
    except (KeyError, ValueError) as error:
        raise InputError(
            f"{source} is no plain DINOv2: a tensor is missing or misshapen ({error}). {advice}"
        ) from None
    require(not left, f"{source} is no plain DINOv2: it also has {min(left, default='')}. {advice}")
    width = len(tensors["norm.scale"])
    require(
        width % HEAD_WIDTH == 0, f"{source} has a width of {width}, and no heads of {HEAD_WIDTH}. {advice}"
    )
    logger.info("The backbone is a DINOv2 of %d blocks and width %d, from %s.", blocks, width, source)
    return dataclasses.replace(config, blocks=blocks, width=width, swiglu=swiglu), tensors


def _take_embedding(left: Tensors) -> Tensors:
    kernel, positions = left.pop(f"{_PATCHES}.weight"), left.pop("embeddings.position_embeddings")[0]
    return {
        "embedding.patches.kernel": kernel.transpose(2, 3, 1, 0).reshape(PATCH * PATCH * 3, len(kernel)),
        "embedding.patches.bias": left.pop(f"{_PATCHES}.bias"),
        "embedding.class_token": left.pop("embeddings.cls_token")[0, 0] + positions[0],
        "embedding.positions": positions[1:].reshape(TABLE_SIDE, TABLE_SIDE, len(kernel)),
    }


def _take_block(left: Tensors, prefix: str, *, swiglu: bool) -> Tensors:
    layers = {
        "norm1": "attention_norm",
        "attention.output.dense": "mix",
        "norm2": "mlp_norm",
        "mlp.weights_in" if swiglu else "mlp.fc1": "up",
        "mlp.weights_out" if swiglu else "mlp.fc2": "down",
    }
    parts = [_take_layer(left, f"{prefix}.attention.attention.{x}", "qkv") for x in ("query", "key", "value")]
    tensors = {name: np.concatenate([part[name] for part in parts], axis=-1) for name in parts[0]}
    for theirs, ours in layers.items():
        tensors |= _take_layer(left, f"{prefix}.{theirs}", ours)
    tensors["attention_scale"] = left.pop(f"{prefix}.layer_scale1.lambda1")
    tensors["mlp_scale"] = left.pop(f"{prefix}.layer_scale2.lambda1")
    return tensors


def _take_layer(left: Tensors, theirs: str, ours: str) -> Tensors:
    """A linear layer or a layer norm, which is removed from `left`."""
    weight, bias = left.pop(f"{theirs}.weight"), left.pop(f"{theirs}.bias")
    return {f"{ours}.{'kernel' if weight.ndim == 2 else 'scale'}": weight.T, f"{ours}.bias": bias}
