"""mmdetection's side of `benchmarks.compare`."""

import numpy as np

from benchmarks import workload
from benchmarks.reference import mmdet_peer as peer
from benchmarks.workers import Job, serve

# isort: split
import torch

SHAPE = workload.HEIGHT, workload.WIDTH


def weights(path: str) -> Job:
    """Write the initial weights that both sides then load."""
    torch.manual_seed(0)
    config = peer.config()
    model = peer.build_detector(config)
    for name, parameter in model.backbone.named_parameters():
        if name.endswith("bn3.weight"):  # they start at 0, which would switch every residual branch off
            torch.nn.init.constant_(parameter, 0.2)
    torch.save({"state_dict": model.state_dict(), "meta": {"cfg": config.pretty_text}}, path)
    return lambda: 0.0


def step(path: str) -> Job:
    config, model = peer.config(), _detector(path)
    config.optim_wrapper.optimizer.lr = workload.FIRST_RATE
    optimizer = peer.build_optimizer(model, config)
    images, truth = _images(workload.BATCH), _truth(workload.TYPICAL_BOXES)

    def job() -> float:
        samples = [peer.sample(SHAPE, boxes) for boxes in truth]
        return model.train_step({"inputs": images, "data_samples": samples}, optimizer)["loss"].item()

    return job


def network(path: str) -> Job:
    model, images = _detector(path).eval(), _images(1)

    @torch.no_grad()
    def job() -> float:
        inputs = model.data_preprocessor({"inputs": images}, False)["inputs"]
        return model(inputs, mode="tensor")[1][-1].mean().item()

    return job


def loss(boxes: str) -> Job:
    head, truth = peer.build_head(workload.CLASSES), _truth(int(boxes))
    outputs = [[_nchw(x).requires_grad_() for x in maps] for maps in workload.head_outputs(workload.BATCH)]
    inputs = [*(x for maps in outputs for x in maps), *head.center_prior.parameters()]

    def job() -> float:
        total = sum(head.loss_by_feat(*outputs, truth, [{} for _ in truth]).values())
        torch.autograd.grad(total, inputs)
        return total.item()

    return job


def _detector(path: str) -> torch.nn.Module:
    model = peer.build_detector(peer.config())
    model.load_state_dict(torch.load(path, weights_only=True)["state_dict"])
    return model


def _images(batch: int) -> list[torch.Tensor]:
    return list(_nchw(workload.images(batch)[..., ::-1]))  # it reads BGR


def _truth(count: int) -> list:
    return list(map(peer.instances, *workload.ground_truth(workload.BATCH, count)))


def _nchw(x: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(x.transpose(0, 3, 1, 2)))


if __name__ == "__main__":
    serve({job.__name__: job for job in (weights, step, network, loss)})
