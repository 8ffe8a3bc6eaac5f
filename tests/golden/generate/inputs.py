"""Random boxes and head outputs, and their way between NumPy and mmdetection."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import mmdet_peer as peer  # must precede mmdet

# isort: split
import numpy as np
import torch
from mmengine.structures import InstanceData

Arrays = dict[str, Any]
Rng = np.random.Generator

HEIGHT, WIDTH = 128, 160
MAPS = ("cls_logits", "box_distances", "objectness_logits")
MAP_KEYS = tuple(f"{name}_{level}" for name in MAPS for level in range(5))
LOSSES = ("loss_pos", "loss_neg", "loss_center")
NO_BOXES = np.zeros((0, 4))


def save(path: Path, arrays: Arrays) -> None:
    np.savez_compressed(path, **arrays)


def nhwc(x: torch.Tensor) -> np.ndarray:
    return np.ascontiguousarray(x.detach().permute(0, 2, 3, 1).numpy())


def head_inputs(tensors: dict[str, torch.Tensor]) -> list[list[torch.Tensor]]:
    """NHWC maps by name -> mmdet's three lists of NCHW maps."""
    return [[tensors[f"{name}_{i}"].permute(0, 3, 1, 2).contiguous() for i in range(5)] for name in MAPS]


def random_boxes(
    rng: Rng, n: int, lo: float = 10, hi: float = 110, shape: Sequence[int] = (HEIGHT, WIDTH)
) -> np.ndarray:
    size = np.exp(rng.uniform(np.log(lo), np.log(hi), (n, 2)))
    corner = rng.random((n, 2)) * (np.array(shape[::-1]) - size)
    return np.concatenate([corner, corner + size], 1)


def tiny_boxes(rng: Rng, n: int, one_point: bool = False) -> np.ndarray:
    """Boxes between grid points, or around one point that only the finest level has."""
    point = 8 * (2 * rng.integers(0, 7, (n, 2)) + 1)
    if one_point:
        return np.concatenate([point - rng.uniform(2, 7, (n, 2)), point + rng.uniform(2, 7, (n, 2))], 1)
    return np.concatenate([point + rng.uniform(0.5, 2.5, (n, 2)), point + rng.uniform(5, 7.5, (n, 2))], 1)


def ground_truth(
    rng: Rng, boxes: Sequence[np.ndarray], classes: int, labels: Sequence[Any] | None = None
) -> Arrays:
    slots = max(12, *map(len, boxes))
    gt = {
        "gt_boxes": np.zeros((len(boxes), slots, 4), np.float32),
        "gt_labels": np.zeros((len(boxes), slots), np.int32),
        "gt_valid": np.zeros((len(boxes), slots), bool),
    }
    for i, b in enumerate(boxes):
        gt["gt_boxes"][i, : len(b)] = b
        gt["gt_labels"][i, : len(b)] = rng.integers(0, classes, len(b)) if labels is None else labels[i]
        gt["gt_valid"][i, : len(b)] = True
    return gt


def predictions(rng: Rng, gt: Arrays, classes: int, noise: float = 0.25, hit_rate: float = 0.6) -> Arrays:
    """Half-trained head outputs: some points inside each box predict it roughly."""
    batch, out = len(gt["gt_boxes"]), {}
    for level, (stride, (h, w)) in enumerate(
        zip(peer.STRIDES, peer.level_shapes(HEIGHT, WIDTH), strict=True)
    ):
        cls = rng.normal(-3, 1.5, (batch, h, w, classes))
        dist = stride * np.exp(rng.normal(0.5, 0.6, (batch, h, w, 4)))
        y, x = np.mgrid[:h, :w] * stride
        for i, j in np.argwhere(gt["gt_valid"]):
            x1, y1, x2, y2 = gt["gt_boxes"][i, j]
            exact = np.stack([x - x1, y - y1, x2 - x, y2 - y], -1)
            hit = (exact.min(-1) > 0) & (rng.random((h, w)) < hit_rate)
            dist[i][hit] = (exact * np.exp(rng.normal(0, noise, exact.shape)))[hit]
            cls[i, hit, gt["gt_labels"][i, j]] = rng.normal(0.5, 1.5, hit.sum())
        for name, value in zip(MAPS, (cls, dist, rng.normal(0, 1.5, (batch, h, w, 1))), strict=True):
            out[f"{name}_{level}"] = value.astype(np.float32)
    return out


def edit(case: Arrays, name: str, change: Callable[[np.ndarray, int], np.ndarray]) -> Arrays:
    """A copy of `case` with `change(map, stride)` applied to one map at every level."""
    new = {
        f"{name}_{i}": change(case[f"{name}_{i}"], s).astype(np.float32) for i, s in enumerate(peer.STRIDES)
    }
    return {**case, **new}


def batch_instances(case: Arrays, dtype: torch.dtype = torch.float32) -> list[InstanceData]:
    rows = zip(case["gt_boxes"], case["gt_labels"], case["gt_valid"], strict=True)
    return [peer.instances(boxes[valid], labels[valid], dtype) for boxes, labels, valid in rows]
