"""Narrow detectors with random weights: their checkpoints, features and detections."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mmdet_peer as peer  # must precede mmdet

# isort: split
import mmengine
import numpy as np
import torch
from decoding import detections, is_stable
from inputs import (
    MAP_KEYS,
    Rng,
    nhwc,
    random_boxes,
    save,
)
from mmengine.config import Config


def random_detector(rng: Rng, cfg: Config) -> torch.nn.Module:
    """Every tensor is random, so that no mix-up between two of them goes unnoticed."""
    model = peer.build_detector(cfg)

    def fill(tensor: torch.Tensor, values: Any) -> None:
        tensor.data.copy_(torch.as_tensor(values))

    conv = None
    for name, m in model.named_modules():
        if isinstance(m, torch.nn.Conv2d):
            conv = m
            fill(m.weight, rng.normal(0, m.weight[0].numel() ** -0.5, m.weight.shape))
            if m.bias is not None:
                fill(m.bias, rng.normal(0, 0.2, m.bias.shape))
        elif isinstance(m, (torch.nn.BatchNorm2d, torch.nn.GroupNorm)):
            n, closes_block = len(m.weight), name.endswith("bn3")
            fill(m.weight, rng.uniform(0.7, 1.4, n) * (0.5 if closes_block else 1))
            fill(m.bias, rng.normal(0 if closes_block else 0.2, 0.15, n))
        if isinstance(m, torch.nn.BatchNorm2d):
            # Tiny variances in the frozen first stage make BN's epsilon matter.
            unit = 60.0 if name == "backbone.bn1" else 0.01 if ".layer1." in name else 1.0
            conv.weight.data *= min(unit, 1.0)
            fill(m.running_mean, rng.normal(0, 0.15, n) * unit)
            fill(m.running_var, rng.uniform(0.6, 1.4, n) * unit**2)
    head = model.bbox_head
    for tower in (head.cls_convs, head.reg_convs):  # small activations make GN's epsilon matter
        tower[-1].conv.weight.data *= 0.25
        tower[-1].conv.bias.data *= 0.25
    for m, shift in ((head.conv_cls, -3.0), (head.conv_reg, 1.0)):  # some scores pass, some distances clamp
        m.weight.data = 1.3 * (m.weight.data - m.weight.data.mean((2, 3), keepdim=True))
        m.bias.data += shift
    for m in head.scales:
        fill(m.scale, rng.uniform(0.7, 1.3))
    fill(head.center_prior.mean, rng.normal(0, 0.3, head.center_prior.mean.shape))
    fill(head.center_prior.sigma, rng.uniform(0.7, 1.5, head.center_prior.sigma.shape))
    return model


def picture(rng: Rng, shape: Sequence[int], boxes: np.ndarray) -> np.ndarray:
    """An RGB image: coloured rectangles and noise."""
    image = np.zeros((*shape, 3)) + rng.uniform(40, 215, 3)
    for x1, y1, x2, y2 in boxes.astype(int):
        image[y1:y2, x1:x2] = rng.uniform(0, 255, 3)
    return np.clip(image + rng.normal(0, 30, image.shape), 0, 255).astype(np.uint8)


def as_loaded(rgb: np.ndarray) -> torch.Tensor:
    """What mmdet's data pipeline hands over: uint8, channels first, BGR."""
    return torch.from_numpy(rgb[..., ::-1].transpose(2, 0, 1).copy())


def write_checkpoint(
    model: torch.nn.Module, path: Path, *, cfg: Config | None = None, legacy: bool = False
) -> None:
    meta = {
        "epoch": 12,
        "iter": 1200,
        "experiment_name": path.stem.removesuffix("_legacy"),
        "mmengine_version": mmengine.__version__,
        "dataset_meta": {
            "classes": ("ant", "bee", "cat"),
            "palette": [(200, 0, 0), (0, 200, 0), (0, 0, 200)],
        },
        **({"cfg": cfg.pretty_text} if cfg else {}),
    }
    torch.save(
        {"meta": meta, "state_dict": model.state_dict()}, path, _use_new_zipfile_serialization=not legacy
    )


@torch.no_grad()
def write_outputs(rng: Rng, model: torch.nn.Module, path: Path, shape: tuple[int, int]) -> None:
    model.eval()
    for _ in range(200):
        image = picture(rng, shape, random_boxes(rng, 8, 20, min(120, *shape), shape))
        data = {"inputs": [as_loaded(image)], "data_samples": [peer.sample(shape)]}
        inputs = model.data_preprocessor(data, False)["inputs"]
        stages = model.backbone(inputs)
        pyramid = model.neck(stages)
        arrays = {
            "image": image,
            "image_shape": np.array([shape], np.int32),
            "scale_factor": np.ones((1, 2)),
            "network_input": nhwc(inputs),
            **{f"backbone_c{i + 2}": nhwc(x) for i, x in enumerate(stages)},
            **{f"fpn_p{i + 3}": nhwc(x) for i, x in enumerate(pyramid)},
            **dict(zip(MAP_KEYS, (nhwc(x) for maps in model.bbox_head(pyramid) for x in maps), strict=True)),
        }
        if (arrays["box_distances_0"] == 0).any() and is_stable(rng, model.bbox_head, arrays):
            save(path, {**arrays, **detections([model.test_step(data)[0].pred_instances])})
            return
    raise RuntimeError("no stable image found; try another seed")
