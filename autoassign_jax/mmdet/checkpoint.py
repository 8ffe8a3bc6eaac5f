"""A detector from an mmdetection checkpoint: its architecture from the shapes, the rest from its config.

That config is Python text. It is parsed, and never run.
"""

import ast
import dataclasses
import logging
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from autoassign_jax.config.data import ResizeConfig
from autoassign_jax.config.method import DecodeConfig
from autoassign_jax.config.model import (
    CAFFE_PIXELS,
    PYTORCH_PIXELS,
    STRIDES,
    BackboneConfig,
    ModelConfig,
    Style,
)
from autoassign_jax.config.training import Config
from autoassign_jax.data.coco_categories import COCO_CATEGORIES
from autoassign_jax.errors import InputError, require
from autoassign_jax.mmdet.names import from_mmdet, output_channels, resnet_size, state_dict_of
from autoassign_jax.mmdet.pth import read_pth
from autoassign_jax.models.resnet import BOTTLENECK_DEPTHS, STAGE_STRIDES
from autoassign_jax.models.tensors import Tensors, blank_model, fill, shapes_of

logger = logging.getLogger(__name__)

Settings = Mapping[str, Any]

_FIXED: Mapping[str, list[Any]] = {
    "model.backbone.strides": [[1, 2, 2, 2]],
    "model.backbone.dilations": [[1, 1, 1, 1]],
    "model.neck.add_extra_convs": [True, "on_input"],
    "model.neck.extra_convs_on_inputs": [True],
    "model.neck.relu_before_extra_convs": [True],
    "model.neck.act_cfg.type": [],
    "model.neck.upsample_cfg.mode": ["nearest"],
    "model.bbox_head.conv_cfg.type": ["Conv2d", "Conv"],
    "model.backbone.conv_cfg.type": ["Conv2d", "Conv"],
}
"""Settings that change the outputs but no tensor's shape, with the values that this network has."""
_PIXEL_TOLERANCE = 0.01
_DEMO_MIN_SCORE = 0.3
"""The score from which mmdetection's demos show a detection. Only our own exports store a threshold."""


def read_checkpoint(path: Path, fallback: Config) -> dict[str, Any]:
    """The arguments of `Detector` for a .pth file. `fallback` gives the settings that the file does not."""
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
        resize, decode = _resize_of(settings, fallback.data.resize), _decode_of(settings, fallback.decode)
    except InputError as error:
        raise InputError(f"Cannot load {path}: {error}") from None
    model = blank_model(architecture)
    problem = f"{path} is not an AutoAssign detector with a ResNet and an FPN."
    fill(model, from_mmdet(state, shapes_of(model), model.config, problem))
    return {
        "model": model,
        "class_names": class_names,
        "category_ids": category_ids,
        "resize": resize,
        "decode": decode,
        "min_score": lookup(checkpoint, "meta.min_score", _DEMO_MIN_SCORE),
    }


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
        norm="group",
        norm_groups=math.gcd(fallback.norm_groups, channels),
        center_prior="per_class",
        objectness=True,
        point_offset=0,
    )


def _with_settings(config: ModelConfig, settings: Settings, path: Path, given: BackboneConfig) -> ModelConfig:
    """Add what shapes cannot show: the style, the strides, and the groups and epsilon of the norm layers."""
    _check_supported(settings)
    style = _style(settings, path, given, has_bottlenecks=config.backbone.depth in BOTTLENECK_DEPTHS)
    backbone = dataclasses.replace(config.backbone, style=style)
    config = dataclasses.replace(config, backbone=backbone, strides=_strides_of(settings))
    if not lookup(settings, "model.bbox_head"):
        logger.warning("Its norm layers are taken to have %d groups (model.norm_groups).", config.norm_groups)
        return config
    usual = ModelConfig()  # its defaults are also mmdetection's
    head, backbone = (lookup(settings, f"model.{part}.norm_cfg") for part in ("bbox_head", "backbone"))
    groups, epsilon = lookup(head, "num_groups", usual.norm_groups), lookup(head, "eps", usual.norm_epsilon)
    require(
        (lookup(backbone, "num_groups", groups), lookup(backbone, "eps", usual.norm_epsilon))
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


def read_settings(checkpoint: Any, source: object) -> Settings:
    """The top-level assignments of the checkpoint's config; nothing if it has none."""
    text = lookup(checkpoint, "meta.cfg", lookup(checkpoint, "meta.config"))  # mmdetection 3, and 2
    settings: dict[str, Any] = {}
    try:
        for statement in ast.parse(text if isinstance(text, str) else "").body:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    settings[name] = _literal(value, settings)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        logger.warning("The config in %s is not valid Python, and is ignored.", source)
        return {}
    return settings


def lookup(tree: Any, path: str, default: Any = None) -> Any:
    """The value at a dotted path in nested dicts."""
    for key in path.split("."):
        tree = tree.get(key) if isinstance(tree, Mapping) else None
    return default if tree is None else tree


def _check_supported(settings: Settings) -> None:
    """Refuse a config whose network has our tensors, but computes something else with them."""
    for path, allowed in _FIXED.items():
        value = lookup(settings, path)
        require(value is None or value in allowed, f"its config changes {path}, which is fixed here.")


def _strides_of(settings: Settings) -> tuple[int, ...]:
    """The strides of the config's head."""
    strides = lookup(settings, "model.bbox_head.strides", list(STRIDES))
    require(
        isinstance(strides, list) and is_plain_pyramid(strides),
        f"its model.bbox_head.strides are {strides}, and only those that double through 32 are supported.",
    )
    return tuple(strides)


def is_plain_pyramid(strides: Sequence[int]) -> bool:
    """Whether the levels start at a stage of the ResNet, double, and include its last stage."""
    if STAGE_STRIDES[-1] not in strides or strides[0] not in STAGE_STRIDES:
        return False
    return list(strides) == [strides[0] * 2**level for level in range(len(strides))]


def style_of(settings: Settings, *, has_bottlenecks: bool) -> Style | None:
    """The style that gives the config's strides and pixel normalisation; None if it says neither."""
    strides = (
        lookup(settings, "model.backbone.style", "pytorch") if lookup(settings, "model.backbone") else None
    )
    places = ("model.data_preprocessor", "data_preprocessor", "img_norm_cfg")
    place = next((place for place in places if lookup(settings, f"{place}.mean")), None)
    if place is None:
        return strides
    pixels = lookup(settings, place)
    bgr = not pixels.get("bgr_to_rgb", pixels.get("to_rgb", place == "img_norm_cfg"))
    styles: dict[Style, Any] = {"caffe": CAFFE_PIXELS, "pytorch": PYTORCH_PIXELS}
    for style, ours in styles.items():
        same = bgr == ours.bgr and _close(pixels["mean"], ours.mean) and _close(pixels.get("std"), ours.std)
        if same and (not has_bottlenecks or strides in (style, None)):  # basic blocks stride alike in both
            return style
    raise InputError(
        f"its {strides}-style backbone takes {'BGR' if bgr else 'RGB'} pixels with a normalisation that is "
        f"not supported. The caffe style takes {CAFFE_PIXELS}, and the pytorch style {PYTORCH_PIXELS}."
    )


def _decode_of(settings: Settings, default: DecodeConfig) -> DecodeConfig:
    """The config's `test_cfg`."""
    test = lookup(settings, "model.test_cfg", lookup(settings, "test_cfg"))
    return DecodeConfig(
        score_threshold=lookup(test, "score_thr", default.score_threshold),
        candidates_per_level=_limit(lookup(test, "nms_pre"), default.candidates_per_level),
        iou_threshold=lookup(test, "nms.iou_threshold", default.iou_threshold),
        class_agnostic=lookup(test, "nms.class_agnostic", False),
        max_detections=_limit(lookup(test, "max_per_img"), default.max_detections),
    )


def _resize_of(settings: Settings, default: ResizeConfig) -> ResizeConfig:
    """The size at which the config's test pipeline shows images to the network."""
    multiple = lookup(settings, "model.data_preprocessor.pad_size_divisor", default.pad_multiple)
    steps = lookup(settings, "test_dataloader.dataset.pipeline", lookup(settings, "test_pipeline"))
    for step in steps if isinstance(steps, list) else ():
        match lookup(step, "scale", lookup(step, "img_scale")):
            case [int(first), int(second)]:
                if lookup(step, "type") == "Resize" and not lookup(step, "keep_ratio"):
                    logger.warning("The checkpoint's config stretches images. Here they keep their ratio.")
                short, long = sorted((first, second))
                return ResizeConfig(short_side=short, long_side=long, pad_multiple=multiple)
    return default


def _literal(node: ast.expr, names: Settings) -> Any:
    """The value of a literal or a `dict(...)`, with lists for tuples, and None for anything else."""
    match node:
        case ast.Constant(value=value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(number) | float(number))):
            return -number
        case ast.Name(id=name):
            return names.get(name)
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_literal(item, names) for item in items]
        case ast.Call(func=ast.Name(id="dict"), args=[ast.Dict() as inner]):
            return _literal(inner, names)
        case ast.Call(func=ast.Name(id="dict"), keywords=keywords):
            return {keyword.arg: _literal(keyword.value, names) for keyword in keywords}
        case ast.Dict(keys=keys, values=values):
            pairs = zip(keys, values, strict=True)
            return {key.value: _literal(item, names) for key, item in pairs if isinstance(key, ast.Constant)}
    return None


def _close(values: Any, ours: tuple[float, ...]) -> bool:
    match values:
        case [int() | float(), int() | float(), int() | float()]:
            return np.allclose(values, ours, rtol=0, atol=_PIXEL_TOLERANCE)
    return False


def _limit(value: Any, default: int) -> Any:
    """mmdetection's -1, for no limit, has no fixed shape."""
    return default if value in (None, -1) else value
