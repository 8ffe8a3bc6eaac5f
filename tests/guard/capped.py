"""Guarded calls under a real memory cap. `python -m tests.guard.capped NAME` prints what happened."""

import json
import resource
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from autoassign_jax import OutOfMemoryError, oom_guard
from benchmarks import guard_workloads

# Too little for 256 MiB, and enough for 128 MiB beside the 65 MiB or so that XLA takes in a call.
# XLA aborts the process, and raises nothing, if its own working memory is what reaches the cap.
HEADROOM = 232 * 2**20

# A program of its own, so that XLA cannot fuse the large array away.
kernel = jax.jit(lambda x: jnp.exp(-((x[:, None] - x[None, :]) ** 2)))


def loss(weights, batch):
    return jnp.mean(jnp.tanh(batch @ weights) ** 2)


def normal(*shape):
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape), "float32")


def call(name):
    """A function, its arguments, and the guard's options."""
    if name == "bfloat16":
        return lambda x: kernel(x).mean(1), [normal(8192)], {"chunks": False}
    if name == "split":
        options = {"split": (None, 0), "out_axes": "mean"}
        return jax.jit(jax.value_and_grad(loss)), [normal(4, 8192), normal(16000, 4)], options
    if name == "donated":
        step = jax.jit(lambda w, x: w - 1e-3 * jnp.tanh(x[:, :1] * x[:, :1].T) @ w, donate_argnums=0)
        return step, [normal(12288, 8), normal(12288, 4)], {}
    if name == "large_result":
        return jax.jit(lambda a, b: a @ b.T), [normal(8192, 64)] * 2, {"split": (0, None)}
    workload = getattr(guard_workloads, name)()
    # Under `jit`, the newest XLA fuses attention so that it fits.
    return workload.plain if name == "attention" else jax.jit(workload.plain), workload.args, {}


def under_a_cap(fn, args, options):
    """The rung and the largest relative error of an output, or the attempts that failed."""
    want = [np.array(leaf) for leaf in jax.tree.leaves(fn(*jax.tree.map(jnp.copy, args)))]
    guarded, limits = oom_guard(fn, **options), resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + HEADROOM, limits[1]))
    try:
        got = jax.tree.leaves(guarded(*args))
    except OutOfMemoryError as error:
        return {failure.rung: failure.error for failure in error.failures}
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)
    errors = [
        np.linalg.norm(one - other) / np.linalg.norm(other) for one, other in zip(got, want, strict=True)
    ]
    return guarded.last_report().rung, float(max(errors))


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update(
        "jax_cpu_enable_async_dispatch", False
    )  # so that a call's memory is free when it returns
    warnings.simplefilter("ignore")
    print(json.dumps(under_a_cap(*call(sys.argv[1]))))


if __name__ == "__main__":
    main()
