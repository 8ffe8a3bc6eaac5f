"""Export as an mmdetection 3 checkpoint, with the config that builds the same detector there."""

import logging
import pprint
from pathlib import Path
from typing import Any

import numpy as np

from autoassign_jax.config.method import DecodeConfig, LossConfig
from autoassign_jax.config.model import ModelConfig
from autoassign_jax.errors import require
from autoassign_jax.inference.detector import Detector
from autoassign_jax.mmdet.checkpoint import is_plain_pyramid
from autoassign_jax.mmdet.names import mmdet_name, to_mmdet
from autoassign_jax.mmdet.pth import write_pth
from autoassign_jax.models.resnet import BOTTLENECK_DEPTHS, BOTTLENECK_EXPANSION, STAGE_STRIDES

logger = logging.getLogger(__name__)


def export_mmdet(detector: Detector, path: Path, config_path: Path) -> None:
    """Write the checkpoint, and its config both into it and as a file."""
    config = detector.model.config.resolved()
    state = to_mmdet(detector.model)
    _require_expressible(config, detector.decode)
    if config.center_prior != "per_class":
        logger.warning(
            "mmdetection learns a centre prior per class, so each gets a copy of the %s one.",
            config.center_prior,
        )
    if detector.decode.voting_iou is not None:
        logger.warning("mmdetection has no box voting, so its boxes will lie a little differently.")
    for field, values in detector.model.prior._asdict().items():
        state[mmdet_name(f"prior_{field}", config)] = np.asarray(values)
    settings = _settings(detector).items()
    text = "".join(
        f"{name} = {pprint.pformat(value, width=100, sort_dicts=False)}\n" for name, value in settings
    )
    classes = {"classes": detector.class_names, "category_ids": detector.category_ids}
    meta = {"cfg": text, "dataset_meta": classes, "min_score": float(detector.min_score)}
    config_path.write_text(text, encoding="utf-8")
    write_pth(path, {"meta": meta, "state_dict": state})


def _require_expressible(config: ModelConfig, decode: DecodeConfig) -> None:
    backbone = config.backbone
    obstacles = {
        "a head without objectness": not config.objectness,
        'norm="layer"': config.norm == "layer",
        f"the strides {config.strides}": not is_plain_pyramid(config.strides),
        f"points with an offset of {config.point_offset:g}": config.point_offset != 0,
        'decode.threshold_on="score"': decode.threshold_on == "score",
        'center_prior="none"': config.center_prior == "none",
        f"GroupNorm with {config.norm_groups} groups in a backbone of width {backbone.width}": (
            not backbone.has_batch_norm and (backbone.width or 0) % config.norm_groups != 0
        ),
    }
    for obstacle, is_met in obstacles.items():
        require(not is_met, f"mmdetection cannot hold {obstacle}. Export the model as stablehlo or onnx.")


def _settings(detector: Detector) -> dict[str, Any]:
    """A config for inference that inherits from no other."""
    pipeline = [
        {"type": "LoadImageFromFile"},
        {
            "type": "Resize",
            "scale": (detector.resize.long_side, detector.resize.short_side),
            "keep_ratio": True,
        },
        {
            "type": "PackDetInputs",
            "meta_keys": ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor"),
        },
    ]
    dataset = {"type": "CocoDataset", "metainfo": {"classes": detector.class_names}, "pipeline": pipeline}
    return {"default_scope": "mmdet", "model": _model(detector), "test_dataloader": {"dataset": dataset}}


def _model(detector: Detector) -> dict[str, Any]:
    config = detector.model.config.resolved()
    backbone, decode = config.backbone, detector.decode
    group_norm = {"type": "GN", "num_groups": config.norm_groups, "eps": config.norm_epsilon}
    batch_norm = {"type": "BN", "requires_grad": False, "eps": config.norm_epsilon}
    agnostic = {"class_agnostic": True} if decode.class_agnostic else {}
    pretrained = backbone.has_batch_norm
    first_stage = (backbone.width or 0) * (BOTTLENECK_EXPANSION if backbone.depth in BOTTLENECK_DEPTHS else 1)
    return {
        "type": "AutoAssign",
        "data_preprocessor": {
            "type": "DetDataPreprocessor",
            "mean": list(backbone.pixels.mean),
            "std": list(backbone.pixels.std),
            "bgr_to_rgb": not backbone.pixels.bgr,
            "pad_size_divisor": detector.resize.pad_multiple,
        },
        "backbone": {
            "type": "ResNet",
            "depth": backbone.depth,
            "base_channels": backbone.width,
            "style": backbone.style,
            "frozen_stages": backbone.frozen_stages if pretrained else -1,
            "norm_cfg": batch_norm if pretrained else group_norm,
        },
        "neck": {
            "type": "FPN",
            "in_channels": [first_stage << stage for stage in range(4)],
            "out_channels": config.channels,
            "start_level": STAGE_STRIDES.index(config.strides[0]),
            "add_extra_convs": "on_input",
            "num_outs": len(config.strides),
            "relu_before_extra_convs": True,
        },
        "bbox_head": {
            "type": "AutoAssignHead",
            "num_classes": config.num_classes,
            "in_channels": config.channels,
            "feat_channels": config.channels,
            "stacked_convs": config.tower_depth,
            "strides": list(config.strides),
            "norm_cfg": group_norm,
            "loss_bbox": {"type": "GIoULoss", "loss_weight": LossConfig().box_weight},
        },
        "test_cfg": {
            "nms_pre": decode.candidates_per_level,
            "min_bbox_size": 0,
            "score_thr": decode.score_threshold,
            "nms": {"type": "nms", "iou_threshold": decode.iou_threshold, **agnostic},
            "max_per_img": decode.max_detections,
        },
    }
