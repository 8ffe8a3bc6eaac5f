"""A detector from an mmdetection checkpoint: its architecture from the shapes, the rest from its config."""

import dataclasses
import logging
import math
import re
from pathlib import Path
from typing import Any

from autoassign_jax.config.model import BackboneConfig, ModelConfig, Style
from autoassign_jax.config.training import Config
from autoassign_jax.data.tfds.categories import COCO_CATEGORIES
from autoassign_jax.errors import InputError, require
from autoassign_jax.mmdet.names import from_mmdet, output_channels, resnet_size, state_dict_of
from autoassign_jax.mmdet.pth import read_pth
from autoassign_jax.mmdet.settings import (
    Settings,
    check_supported,
    decode_of,
    lookup,
    read_settings,
    resize_of,
    strides_of,
    style_of,
)
from autoassign_jax.models.backbones.resnet import BOTTLENECK_DEPTHS
from autoassign_jax.models.saved import DEFAULT_MIN_SCORE, SavedModel
from autoassign_jax.models.tensors import Tensors, blank_model, fill, shapes_of

logger = logging.getLogger(__name__)


def read_checkpoint(path: Path, fallback: Config) -> SavedModel:
    """The detector in a .pth file. `fallback` gives the settings that the file does not."""
    checkpoint = read_pth(path)
    state = state_dict_of(checkpoint, path)
    require(
        any(name.startswith("bbox_head.") for name in state),
        f"{path} is not an mmdetection detector: it has no bbox_head. To train from a backbone's weights, "
        "give them as --backbone.",
    )
    settings = read_settings(checkpoint, path)
    architecture = _from_shapes(state, path, fallback.model)
    class_names, category_ids = _classes(checkpoint, architecture.num_classes, path)
    try:
        architecture = _with_settings(architecture, settings, path, fallback.model.backbone)
        resize, decode = resize_of(settings, fallback.data.resize), decode_of(settings, fallback.decode)
    except InputError as error:
        raise InputError(f"Cannot load {path}: {error}") from None
    model = blank_model(architecture)
    problem = f"{path} is not an AutoAssign detector with a ResNet and an FPN."
    fill(model, from_mmdet(state, shapes_of(model), model.config, problem))
    min_score = lookup(checkpoint, "meta.min_score", DEFAULT_MIN_SCORE)  # our own exports have it
    return SavedModel(
        model, class_names, category_ids=category_ids, resize=resize, decode=decode, min_score=min_score
    )


def _from_shapes(state: Tensors, path: Path, fallback: ModelConfig) -> ModelConfig:
    depth, width = resnet_size(state, path)
    channels = output_channels(state, "neck.lateral_convs.0.conv.weight", path)
    layers = {found[1] for name in state if (found := re.match(r"bbox_head\.\w+_convs\.(\d+)\.", name))}
    return dataclasses.replace(
        fallback,
        num_classes=output_channels(state, "bbox_head.conv_cls.weight", path),
        backbone=BackboneConfig(
            weights=None if "backbone.gn1.weight" in state else path.name,
            depth=depth,
            width=width,
            frozen_stages=fallback.backbone.frozen_stages,
        ),
        channels=channels,
        tower_depth=len(layers) or 1,
        norm_groups=math.gcd(fallback.norm_groups, channels),
        center_prior="per_class",
        objectness=True,
        point_offset=0,
    )


def _with_settings(config: ModelConfig, settings: Settings, path: Path, given: BackboneConfig) -> ModelConfig:
    """Add what shapes cannot show: the style, the strides, and the groups and epsilon of the norm layers."""
    check_supported(settings)
    style = _style(settings, path, given, has_bottlenecks=config.backbone.depth in BOTTLENECK_DEPTHS)
    backbone = dataclasses.replace(config.backbone, style=style)
    config = dataclasses.replace(config, backbone=backbone, strides=strides_of(settings))
    if not lookup(settings, "model.bbox_head"):
        logger.warning("Its norm layers are taken to have %d groups (model.norm_groups).", config.norm_groups)
        return config
    recipe = ModelConfig()  # its values are also mmdetection's defaults
    head, backbone = (lookup(settings, f"model.{part}.norm_cfg") for part in ("bbox_head", "backbone"))
    groups, epsilon = lookup(head, "num_groups", recipe.norm_groups), lookup(head, "eps", recipe.norm_epsilon)
    require(
        (lookup(backbone, "num_groups", groups), lookup(backbone, "eps", recipe.norm_epsilon))
        == (groups, epsilon),
        "the norm layers of its backbone and its head differ in num_groups or eps, which they share here.",
    )
    return dataclasses.replace(config, norm_groups=groups, norm_epsilon=epsilon)


def _style(settings: Settings, path: Path, given: BackboneConfig, *, has_bottlenecks: bool) -> Style:
    stated = style_of(settings, has_bottlenecks=has_bottlenecks)
    if stated:
        require(
            given.style in (None, stated),
            f"its own config says that it has the {stated} style. Leave model.backbone.style unset.",
        )
        return stated
    if given.style:
        return given.style
    style = BackboneConfig().resolved_style
    logger.warning(
        "%s holds no config, so it is taken to have the %s style, with %s input. If it has not, set "
        "model.backbone.style in a config.",
        path,
        style,
        "BGR" if style == "caffe" else "RGB",
    )
    return style


def _classes(checkpoint: Any, count: int, path: Path) -> tuple[tuple[str, ...], tuple[int | str, ...]]:
    places = ("meta.dataset_meta.classes", "meta.dataset_meta.CLASSES", "meta.CLASSES")
    found = next((value for place in places if (value := lookup(checkpoint, place)) is not None), None)
    found = (found,) if isinstance(found, str) else found  # ("cat") for ("cat",) is a common slip
    names = tuple(map(str, found)) if isinstance(found, list | tuple) else ()
    coco_names = tuple(COCO_CATEGORIES.values())
    if len(names) != count:
        is_coco = count == len(coco_names)
        message = "%s names %d classes and predicts %d, so they get %s."
        logger.warning(message, path, len(names), count, "COCO's names" if is_coco else "numbers for names")
        names = coco_names if is_coco else tuple(map(str, range(count)))
    ids = lookup(checkpoint, "meta.dataset_meta.category_ids")  # our own exports have them
    if not isinstance(ids, list | tuple) or len(ids) != count:
        ids = COCO_CATEGORIES if names == coco_names else range(count)
    return names, tuple(ids)
