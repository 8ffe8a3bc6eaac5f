"""Compile the recipe's step with the real GPU and TPU compilers, on a machine that has neither.

python -m benchmarks.compile_for [h100] [v5e]

It writes the rows of docs/performance.md. benchmarks/compilers.txt lists what to install. The H100 takes
about a minute, and the TPU a quarter of an hour and 6 GB.
"""

import argparse
import json
import os
import re
from typing import Any

# Before JAX is imported. libtpu would otherwise ask the cloud's metadata server what it runs on.
os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "XLA_FLAGS": os.environ.get("XLA_FLAGS", "") + " --xla_gpu_autotune_level=0",
}

import jax
import numpy as np
from jax.experimental import topologies

from autoassign_jax import CenterPrior, Config, Grid, HeadOutputs, ModelConfig, autoassign_loss
from autoassign_jax.structures import Batch
from autoassign_jax.training.compiled_step import CompiledStep
from autoassign_jax.training.step import MemoryPlan
from benchmarks import pages, synthetic, workload

NAMES = {"h100": "One H100", "v5e": "TPU v5e-8"}
SLOTS = 96
"""What the boxes of COCO's images are padded to."""
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}"""


def devices_of(target: str) -> list[Any]:
    """Descriptions of devices, which can be compiled for but not run on."""
    if target == "v5e":
        return topologies.get_topology_desc("v5e:2x4", "tpu").devices
    jax.devices()  # loads the plug-in
    return topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices


def compiled_step(target: str, model: ModelConfig, shape: tuple[int, int], slots: int) -> Any:
    devices = devices_of(target)
    config = Config(batch_size=workload.BATCH * len(devices))
    step = CompiledStep(config, model, MemoryPlan(micro_batch_size=workload.BATCH), devices=devices)
    return step.compiled(Batch.abstract(config.batch_size, shape, slots))


def compiled_loss(target: str, boxes: int) -> Any:
    """The loss and its gradient for full-size images, each with so many boxes."""
    outputs = HeadOutputs(*map(tuple, workload.head_outputs(workload.BATCH)), grid=Grid())
    prior = CenterPrior(*np.ones((2, workload.CLASSES, 2), np.float32))
    gradient = jax.value_and_grad(lambda *inputs: autoassign_loss(*inputs).total, (0, 1))
    on_device = jax.jit(gradient, in_shardings=jax.sharding.SingleDeviceSharding(devices_of(target)[0]))
    return on_device.lower(outputs, prior, synthetic.targets(workload.BATCH, boxes)).compile()


def figures(compiled: Any) -> dict[str, Any]:
    """What the compiler says of a program. It counts the body of a loop once."""
    lines, cost = compiled.as_text().splitlines(), compiled.cost_analysis() or {}

    def calling(operations: str) -> list[str]:
        return [line for line in lines if re.search(rf" ({operations})\(", line)]

    loops = calling("while")
    to_host = calling("send|recv|infeed|outfeed|conditional")  # a GPU asks the host which branch to take
    to_host += [line for line in calling("custom-call") if re.search('target="[^"]*(callback|Host)', line)]
    return {
        "temporary_gib": compiled.memory_analysis().temp_size_in_bytes / 2**30,
        "tflop": cost.get("flops", 0) / 1e12,
        "gb_moved": cost.get("bytes accessed", 0) / 1e9,
        "loops": len(loops),
        "open_loops": sum("known_trip_count" not in line for line in loops),
        "host_transfers": len(to_host),
        "collective_mb": [_megabytes(line) for line in calling(r"(all-\w+|reduce-scatter)(-start)?")],
    }


def _megabytes(instruction: str) -> float:
    """The size of its results."""
    results, total = re.split(r" (?:all-|reduce-scatter)", instruction.partition(" = ")[2])[0], 0
    for bits, sides in re.findall(r"\b[a-z]+(\d+)\[([\d,]*)\]", results):
        size = int(bits) // 8
        for side in filter(None, sides.split(",")):
            size *= int(side)
        total += size
    return total / 1e6


def publish(target: str, found: dict[str, Any]) -> None:
    sizes = found["collective_mb"]
    cells = (
        f"{found['temporary_gib']:.2f} GiB",
        f"{found['tflop']:.1f} TFLOP" if found["tflop"] > 0 else "not given",
        f"{found['gb_moved']:.1f} GB" if found["gb_moved"] > 0 else "not given",
        f"{found['loops']}" + (f", {found['open_loops']} of unknown length" if target == "h100" else ""),
        str(found["host_transfers"]),
        f"{len(sizes)}, of {sum(sizes):.0f} MB in all" if sizes else "0",
    )
    header = "Target", "Temporary memory", "Work", "Bytes moved", "Loops", "Host transfers", "Collectives"
    pages.publish("performance.md", target, pages.markdown_table(header, [(NAMES[target], *cells)]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=" or ".join(NAMES))
    for target in parser.parse_args().targets or NAMES:
        shape = workload.HEIGHT, workload.WIDTH
        found = figures(compiled_step(target, ModelConfig(dtype="bfloat16"), shape, SLOTS))
        print(json.dumps(found))
        publish(target, found)
