"""The decode_* cases: head outputs, with their detections."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import mmdet_peer as peer  # must precede mmdet

# isort: split
import numpy as np
import torch
from inputs import (
    HEIGHT,
    MAP_KEYS,
    WIDTH,
    Arrays,
    Rng,
    edit,
    ground_truth,
    head_inputs,
    predictions,
    random_boxes,
    save,
)
from mmengine.structures import InstanceData


def detections(results: Sequence[InstanceData]) -> Arrays:
    out = {
        "det_boxes": np.zeros((len(results), 100, 4), np.float32),
        "det_scores": np.zeros((len(results), 100), np.float32),
        "det_labels": np.zeros((len(results), 100), np.int32),
        "det_valid": np.zeros((len(results), 100), bool),
    }
    for i, r in enumerate(results):
        for key, value in zip(out, (r.bboxes.numpy(), r.scores.numpy(), r.labels.numpy(), True), strict=True):
            out[key][i, : len(r)] = value
    return out


def run_decode(head: torch.nn.Module, case: Arrays) -> Arrays:
    metas = [
        {"img_shape": tuple(shape.tolist()), "scale_factor": tuple(scale.tolist())}
        for shape, scale in zip(case["image_shape"], case["scale_factor"], strict=True)
    ]
    maps = head_inputs({k: torch.from_numpy(case[k]) for k in MAP_KEYS})
    return detections(head.predict_by_feat(*maps, batch_img_metas=metas, rescale=True))


def is_stable(rng: Rng, head: torch.nn.Module, case: Arrays) -> bool:
    """True if noise well above rounding error changes neither the detections nor their order."""
    want = run_decode(head, case)
    for _ in range(8):
        noisy = {k: (case[k] * rng.normal(1, 2e-5, case[k].shape)).astype(np.float32) for k in MAP_KEYS}
        got = run_decode(head, {**case, **noisy})
        if (got["det_labels"] != want["det_labels"]).any() or not np.allclose(
            got["det_boxes"], want["det_boxes"], atol=0.1
        ):
            return False
    return True


def decode_cases(rng: Rng) -> Iterator[tuple[str, Arrays]]:
    def make(count: int = 4, classes: int = 4, lo: float = 10, shift: float = 0, **kwargs: float) -> Arrays:
        gt = ground_truth(rng, [random_boxes(rng, count, lo) for _ in range(2)], classes)
        case = edit(
            predictions(rng, gt, classes, **kwargs), "cls_logits", lambda x, _: np.where(x < -1, x + shift, x)
        )
        return {
            **case,
            "image_shape": np.array([[HEIGHT, WIDTH]] * 2, np.int32),
            "scale_factor": np.ones((2, 2)),
        }

    yield "typical", make()
    yield "none_above_threshold", edit(make(), "cls_logits", lambda x, _: rng.uniform(-8, -3, x.shape))
    sparse = make(count=2, shift=-3, hit_rate=0.2)  # low objectness: final scores fall under the threshold
    yield "low_objectness", edit(sparse, "objectness_logits", lambda x, _: x - 3)
    crowded = edit(make(classes=12), "cls_logits", lambda x, _: rng.normal(0, 0.3, x.shape))
    crowded["objectness_logits_0"] += 1  # the level that overflows supplies most detections
    crowded["cls_logits_0"] -= 0.1 * crowded["objectness_logits_0"]  # and the two rankings disagree
    yield "more_than_nms_pre", crowded
    yield "heavy_overlap", make(count=5, classes=2, lo=60, shift=-6, noise=0.2, hit_rate=1.0)
    yield "clipping", {**make(shift=-2), "image_shape": np.array([[97, 155], [125, 70]], np.int32)}
    yield "empty_boxes", edit(make(shift=-2), "box_distances", lambda x, _: x * (rng.random(x.shape) > 0.5))
    resized, original = np.array([[120, 160], [128, 85]], np.int32), np.array([[481, 640], [50, 33]])
    yield "rescale", {**make(shift=-2), "image_shape": resized, "scale_factor": (resized / original)[:, ::-1]}


def write_decodes(rng: Rng, out: Path, only: Collection[str] | None) -> None:
    done: set[str] = set()
    for _ in range(50):
        cases = dict(decode_cases(rng))
        for name in [n for n in cases if n not in done]:
            head = peer.build_head(cases[name]["cls_logits_0"].shape[-1], stacked_convs=1)
            if is_stable(rng, head, cases[name]):
                if not only or name in only:
                    save(out / f"decode_{name}.npz", {**cases[name], **run_decode(head, cases[name])})
                done.add(name)
        if len(done) == len(cases):
            return
    raise RuntimeError("no stable decoding case found; try another seed")
