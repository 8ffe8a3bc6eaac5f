"""Three steps of the recipe's optimiser."""

from collections.abc import Sequence
from pathlib import Path

import mmdet_peer as peer  # must precede mmdet

# isort: split
import numpy as np
import torch
from inputs import LOSSES, Rng, batch_instances, ground_truth, random_boxes, save
from mmdet.registry import PARAM_SCHEDULERS
from networks import as_loaded, picture


def official_warmup(steps: int) -> np.ndarray:
    cfg = peer.config()
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=cfg.optim_wrapper.optimizer.lr)
    warmup = PARAM_SCHEDULERS.build({**cfg.param_scheduler[0], "optimizer": optimizer})
    rates = []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        warmup.step()
    return np.array(rates)


def write_train_steps(
    rng: Rng, model: torch.nn.Module, path: Path, shapes: Sequence[tuple[int, int]]
) -> None:
    # Stronger decay and a shorter warm-up than the official ones, so that both show in 3 steps.
    base_lr, weight_decay, warmup_steps = 0.01, 0.05, 4
    cfg = peer.config()
    cfg.optim_wrapper.optimizer.update(lr=base_lr, weight_decay=weight_decay)
    model.train()
    wrapper = peer.build_optimizer(model, cfg)
    warmup = PARAM_SCHEDULERS.build({**cfg.param_scheduler[0], "end": warmup_steps, "optimizer": wrapper})

    boxes = [
        random_boxes(rng, n, 16, min(120, *shape), shape) for n, shape in zip((5, 3), shapes, strict=True)
    ]
    pictures = [picture(rng, shape, b) for shape, b in zip(shapes, boxes, strict=True)]
    gt = ground_truth(rng, boxes, model.bbox_head.num_classes)
    images = np.zeros((2, *(-(-np.max(shapes, 0) // 32) * 32), 3), np.uint8)
    for canvas, p in zip(images, pictures, strict=True):
        canvas[: p.shape[0], : p.shape[1]] = p

    logs, rates = [], []
    for _ in range(3):
        samples = [peer.sample(shape, g) for shape, g in zip(shapes, batch_instances(gt), strict=True)]
        rates.append(wrapper.get_lr()["lr"][0])
        logs.append(
            model.train_step({"inputs": [as_loaded(p) for p in pictures], "data_samples": samples}, wrapper)
        )
        warmup.step()

    decay = {id(p): g["weight_decay"] for g in wrapper.optimizer.param_groups for p in g["params"]}
    trained = {name: p for name, p in model.named_parameters() if id(p) in decay}
    arrays = {
        "images": images,
        "image_shape": np.array(shapes, np.int32),
        **gt,
        "base_lr": base_lr,
        "momentum": cfg.optim_wrapper.optimizer.momentum,
        "weight_decay": weight_decay,
        "warmup_steps": warmup_steps,
        "warmup_start_factor": cfg.param_scheduler[0].start_factor,
        "learning_rates": np.array(rates),
        "official_learning_rates": official_warmup(1002),
        **{k: np.array([log[k].item() for log in logs], np.float32) for k in LOSSES},
        "trainable_names": np.array(list(trained)),
        "decayed_names": np.array([name for name, p in trained.items() if decay[id(p)] > 0]),
        **{f"after/{k}": v.numpy() for k, v in model.state_dict().items() if "num_batches" not in k},
    }
    save(path, arrays)
