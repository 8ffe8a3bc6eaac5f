"""The loss_* cases: head outputs and boxes, with the losses and their gradients."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import mmdet_peer as peer  # must precede mmdet

# isort: split
import numpy as np
import torch
from inputs import (
    HEIGHT,
    LOSSES,
    MAP_KEYS,
    NO_BOXES,
    WIDTH,
    Arrays,
    Rng,
    batch_instances,
    edit,
    ground_truth,
    head_inputs,
    predictions,
    random_boxes,
    save,
    tiny_boxes,
)


def loss_cases(rng: Rng) -> Iterator[tuple[str, Arrays]]:
    def some(*counts: int) -> list[np.ndarray]:
        return [random_boxes(rng, n) for n in counts]

    def make(boxes: Sequence[np.ndarray], classes: int = 4, labels: Any = None, **kwargs: float) -> Arrays:
        gt = ground_truth(rng, boxes, classes, labels)
        return {
            **gt,
            **predictions(rng, gt, classes, **kwargs),
            "prior_mean": np.zeros((classes, 2), np.float32),
            "prior_sigma": np.ones((classes, 2), np.float32),
            "force_topk": False,
            "values_trusted": True,
            "grads_trusted": True,
        }

    def learned(case: Arrays) -> Arrays:
        shape = case["prior_mean"].shape
        mean, sigma = rng.normal(0, 0.4, shape), rng.uniform(0.5, 1.8, shape)
        return {**case, "prior_mean": mean.astype(np.float32), "prior_sigma": sigma.astype(np.float32)}

    def extreme(size: float) -> Arrays:
        case = make(some(4, 3))
        for name in ("cls_logits", "objectness_logits"):
            case = edit(case, name, lambda x, _: rng.choice([-size, size], x.shape))
        return case

    def with_tiny(one_point: bool = False) -> list[np.ndarray]:
        mixed = np.concatenate([random_boxes(rng, 2), tiny_boxes(rng, 1, one_point), random_boxes(rng, 1)])
        return [mixed, tiny_boxes(rng, 2, one_point)]

    def on_grid(n: int) -> np.ndarray:
        corner = 8 * rng.integers(0, 8, (n, 2))
        return np.concatenate([corner, corner + 8 * rng.integers(2, 9, (n, 2))], 1)

    yield "typical", make(some(5, 3))
    yield "no_boxes", make([NO_BOXES, NO_BOXES])
    yield "one_empty_image", make(some(0, 4))
    yield "box_without_points", make(with_tiny())
    yield "only_boxes_without_points", make([tiny_boxes(rng, 2), tiny_boxes(rng, 1)])
    yield "box_with_one_point", make(with_tiny(one_point=True))
    yield "edges_on_grid", make([on_grid(4), on_grid(3)])

    nested = np.array([[20, 20, 110, 100], [50, 35, 140, 115], [60, 45, 95, 85]])
    overlap = make([nested + rng.uniform(-6, 6, (3, 4)) for _ in range(2)], labels=[[1, 1, 1], [2, 0, 2]])
    yield "same_class_overlap", overlap
    order = [2, 1, 0, *range(3, 12)]
    yield (
        "same_class_overlap_reversed",
        {**overlap, **{k: overlap[k][:, order] for k in ("gt_boxes", "gt_labels")}},
    )

    yield "duplicate_boxes", make([b[[0, 1, 0]] for b in some(2, 2)], labels=[[1, 2, 1], [0, 2, 3]])
    yield "300_boxes", make(some(300, 7))
    yield "logits_pm6", extreme(6)
    yield "logits_pm30", {**extreme(30), "values_trusted": False, "grads_trusted": False}
    yield "logits_pm100", {**extreme(100), "values_trusted": False, "grads_trusted": False}
    faint = edit(make(some(4, 3)), "cls_logits", lambda x, _: rng.normal(-30, 0.5, x.shape))
    yield "logits_minus30", {**faint, "grads_trusted": False}

    zero_rate = np.array([1.0, 0.4]).reshape(2, 1, 1, 1)
    yield (
        "zero_distances",
        edit(make(some(3, 4)), "box_distances", lambda x, _: x * (rng.random(x.shape) >= zero_rate)),
    )
    perfect = make([np.round(b) for b in some(3, 2)], noise=0.0, hit_rate=0.3)
    blur = np.array([0.0, 0.25]).reshape(2, 1, 1, 1)  # IoU is exactly 1 in the first image only
    yield (
        "perfect_distances",
        edit(perfect, "box_distances", lambda x, _: x * np.exp(rng.normal(0, blur, x.shape))),
    )
    yield "force_topk", {**learned(make(with_tiny())), "force_topk": True}
    yield "uneven_batch", make(some(1, 12, 0, 5))
    yield "learned_prior", learned(make(some(6, 5)))
    yield "one_class", make(some(5, 3), classes=1)
    yield "80_classes", learned(make(some(9, 6), classes=80))
    whole = np.array([[0, 0, WIDTH, HEIGHT]])
    yield "whole_image_box", make([whole, np.concatenate([random_boxes(rng, 2), whole])])

    start = edit(make(some(5, 3)), "cls_logits", lambda x, _: rng.normal(np.log(0.02 / 0.98), 0.3, x.shape))
    start = edit(start, "objectness_logits", lambda x, _: rng.normal(0, 0.3, x.shape))
    yield "initial_state", edit(start, "box_distances", lambda x, s: s * rng.normal(4, 0.3, x.shape))

    junk = make(some(12, 12))  # the unused slots hold plausible boxes, in between the real ones
    yield "junk_in_padding", {**junk, "gt_valid": np.stack([rng.permutation(12) < n for n in (5, 3)])}


def run_loss(case: Arrays, dtype: torch.dtype) -> Arrays:
    head = peer.build_head(len(case["prior_mean"]), force_topk=case["force_topk"], stacked_convs=1).to(dtype)
    head.center_prior.load_state_dict({k: torch.from_numpy(case[f"prior_{k}"]) for k in ("mean", "sigma")})
    leaves = {k: torch.tensor(case[k], dtype=dtype, requires_grad=True) for k in MAP_KEYS}
    gts = batch_instances(case, dtype)
    losses = head.loss_by_feat(*head_inputs(leaves), gts, [{} for _ in gts])
    sum(losses.values()).backward()
    leaves.update(prior_mean=head.center_prior.mean, prior_sigma=head.center_prior.sigma)
    grads = {f"grad_{k}": torch.zeros_like(v) if v.grad is None else v.grad for k, v in leaves.items()}
    return {k: v.detach().numpy() for k, v in {**losses, **grads}.items()}


def write_losses(rng: Rng, out: Path, only: Collection[str] | None) -> None:
    for name, case in loss_cases(rng):
        if only and name not in only:
            continue
        single, double = run_loss(case, torch.float32), run_loss(case, torch.float64)
        for key, value in single.items():  # whatever is marked trusted must not depend on precision
            if case["values_trusted" if key in LOSSES else "grads_trusted"]:
                assert np.abs(value - double[key]).max() <= 1e-3 * np.abs(double[key]).max() + 1e-7, (
                    name,
                    key,
                )
        save(out / f"loss_{name}.npz", {**case, **single, **{f"{k}_f64": double[k] for k in LOSSES}})
