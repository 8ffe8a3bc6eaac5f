"""Training and prediction on a GPU or TPU, on made-up batches. It needs JAX, Flax, optax and NumPy alone.

python -m benchmarks.accelerator [--batch-size 8]
"""

import argparse
import json
import multiprocessing
import time
from collections.abc import Callable

import jax
import numpy as np
from flax import nnx

from autoassign_jax import AutoAssign, Detections, ModelConfig, decode
from autoassign_jax.training.step import MemoryPlan
from benchmarks import synthetic, workload


def seconds_per_call(call: Callable[[], object], steps: int) -> float:
    """As the training loop does, it waits for the last call only."""
    jax.block_until_ready(call())
    started = time.perf_counter()
    jax.block_until_ready([call() for _ in range(steps)])
    return (time.perf_counter() - started) / steps


def prediction(model: AutoAssign, batch_size: int) -> Callable[[], object]:
    graph, state = nnx.split(model)
    sizes = np.tile(np.int32([workload.HEIGHT, workload.WIDTH]), (batch_size, 1))
    inputs = jax.device_put((state, workload.images(batch_size), sizes))

    @jax.jit
    def predict(state: nnx.State, images: jax.Array, sizes: jax.Array) -> Detections:
        return decode(nnx.merge(graph, state)(images, sizes), sizes)

    return lambda: predict(*inputs)


def measure(work: str, dtype: str, batch_size: int, steps: int) -> None:
    model, device = AutoAssign(ModelConfig(dtype=dtype), rngs=nnx.Rngs(0)), jax.devices()[0]
    if work == "training":
        memory = MemoryPlan(micro_batch_size=batch_size)
        call = synthetic.SyntheticTraining(model, batch_size * jax.device_count(), memory)
    else:
        call = prediction(model, batch_size)
    speed = batch_size / seconds_per_call(call, steps)
    result = {
        "device": device.device_kind,
        "work": work,
        "dtype": dtype,
        "images_per_second": round(speed, 2),
    }
    if stats := device.memory_stats():
        result["peak_mib"] = stats["peak_bytes_in_use"] // 2**20
    if work == "training":
        peak = synthetic.peak_flops(2048 if device.platform == "cpu" else 8192, dtype)
        result["share_of_peak"] = round(speed * synthetic.flops_per_image(model.config, "xla") / peak, 2)
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=8, help="images per device")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    for work in ("training", "prediction"):
        for dtype in ("float32", "bfloat16"):  # a process each, since a device's peak memory cannot be reset
            options = work, dtype, arguments.batch_size, arguments.steps
            process = multiprocessing.get_context("spawn").Process(target=measure, args=options)
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(process.exitcode)
