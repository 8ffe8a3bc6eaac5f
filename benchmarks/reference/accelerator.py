"""mmdetection's side of `benchmarks.accelerator`: its training step on a GPU, on the same batch.

python -m benchmarks.reference.accelerator [--batch-size 8]
"""

import argparse
import json
import time

from benchmarks import workload
from benchmarks.reference import mmdet_peer as peer

# isort: split
import torch

WARM_UP_STEPS = 5
"""cuDNN chooses its kernels in these."""


def measure(dtype: str, batch_size: int, steps: int) -> None:
    torch.backends.cudnn.benchmark = True
    config = peer.config()
    config.optim_wrapper.optimizer.lr = workload.FIRST_RATE
    model = peer.build_detector(config).cuda()
    optimizer = peer.build_optimizer(model, config)
    images = list(torch.from_numpy(workload.images(batch_size)).permute(0, 3, 1, 2).contiguous().cuda())
    truth = map(peer.instances, *workload.ground_truth(batch_size, workload.TYPICAL_BOXES))
    samples = [peer.sample(workload.FULL_SIZE, boxes.cuda()) for boxes in truth]

    def step() -> None:
        batch = model.data_preprocessor({"inputs": images, "data_samples": samples}, True)
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype == "bfloat16"):
            outputs = model(batch["inputs"], mode="tensor")
        outputs = [[x.float() for x in maps] for maps in outputs]  # its loss refuses mixed precision
        truth = [sample.gt_instances for sample in batch["data_samples"]]
        losses = model.bbox_head.loss_by_feat(*outputs, truth, [{} for _ in truth])
        optimizer.update_params(sum(losses.values()))

    def seconds_for(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            step()
        torch.cuda.synchronize()
        return time.perf_counter() - started

    seconds_for(WARM_UP_STEPS)
    torch.cuda.reset_peak_memory_stats()
    result = {
        "device": torch.cuda.get_device_name(),
        "work": "training",
        "dtype": dtype,
        "images_per_second": round(batch_size * steps / seconds_for(steps), 2),
        "peak_mib": torch.cuda.max_memory_allocated() // 2**20,
    }
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    for dtype in ("float32", "bfloat16"):
        measure(dtype, arguments.batch_size, arguments.steps)
