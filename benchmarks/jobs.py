"""Our side of `benchmarks.compare`, in a process that is set up as the command line's is."""

from autoassign_jax.cli.main import tune_process

tune_process()

import jax  # noqa: E402
import numpy as np  # noqa: E402
from flax import nnx  # noqa: E402

import autoassign_jax as aa  # noqa: E402
from autoassign_jax.training.step import MemoryPlan  # noqa: E402
from benchmarks import synthetic, workload  # noqa: E402
from benchmarks.workers import Job, serve  # noqa: E402

SIZES = np.int32([[workload.HEIGHT, workload.WIDTH]])


def step(path: str, remat: str = "") -> Job:
    memory = MemoryPlan(micro_batch_size=1, remat=bool(remat))  # as the trainer chooses at this size
    training = synthetic.SyntheticTraining(aa.Detector.load(path).model, workload.BATCH, memory)
    return lambda: float(training().loss)


def compilation(path: str) -> Job:
    """Tracing and compiling the step. Only the first call does any work."""
    model, memory = aa.Detector.load(path).model, MemoryPlan(micro_batch_size=1)
    training = synthetic.SyntheticTraining(model, workload.BATCH, memory)
    return lambda: float(training.compiled().memory_analysis().temp_size_in_bytes)


def network(path: str) -> Job:
    graph, state = nnx.split(aa.Detector.load(path).model)
    forward = jax.jit(lambda state, *inputs: nnx.merge(graph, state)(*inputs))
    inputs = jax.device_put((state, workload.images(1), SIZES))
    return lambda: float(np.mean(np.asarray(jax.block_until_ready(forward(*inputs)).box_distances[-1])))


def features() -> Job:
    vit = aa.build_model(aa.load_config("finetune_auto"), ["any"]).backbone.vit
    pixels = jax.device_put(workload.normalized_square())
    return lambda: float(np.abs(np.asarray(vit(pixels))[..., -vit.norm.num_features :]).mean())


def decode() -> Job:
    """Every class at every point is above the threshold."""
    outputs = jax.device_put(
        aa.HeadOutputs(*map(tuple, workload.head_outputs(1, class_logit=0)), grid=aa.Grid())
    )
    return lambda: float(np.sum(np.asarray(aa.decode(outputs, SIZES).valid)))


def loss(boxes: str) -> Job:
    outputs = aa.HeadOutputs(*map(tuple, workload.head_outputs(workload.BATCH)), grid=aa.Grid())
    prior = aa.CenterPrior(*(np.full((workload.CLASSES, 2), value, np.float32) for value in (0, 1)))
    inputs = jax.device_put((outputs, prior, synthetic.targets(workload.BATCH, int(boxes))))
    with_gradient = jax.jit(jax.value_and_grad(lambda *x: aa.autoassign_loss(*x).total, argnums=(0, 1)))
    return lambda: float(jax.block_until_ready(with_gradient(*inputs))[0])


if __name__ == "__main__":
    serve({job.__name__: job for job in (step, compilation, network, features, decode, loss)})
