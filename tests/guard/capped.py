"""Guarded calls under a real memory cap. For each name on its input, this prints what happened, as JSON.

Each call gets a process of its own, since XLA keeps memory. Forking them spares importing JAX each time.
"""

import json
import os
import resource
import sys
import time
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

# The batch of each of the benchmark's workloads, and a part of it that is still well beyond the cap.
ROWS = {
    "nearest_neighbours": (8192, 6144),
    "matrix_nms": (10240, 8192),
    "attention": (6144, 4096),
    "cross_entropy_gradient": (4096, 2048),
    "adam_step": (256, 128),
}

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
    length, rows = ROWS[name]
    args = jax.tree.map(lambda x: x[:rows] if x.shape[:1] == (length,) else x, workload.args)
    # Under `jit`, the newest XLA fuses attention so that it fits.
    return workload.plain if name == "attention" else jax.jit(workload.plain), args, {}


def in_use():
    return psutil.Process().memory_info().data


def plain_result(fn, args):
    """As NumPy arrays, once the call's memory is free again, which would otherwise be added to the cap.

    If an input is still being copied, XLA runs the call on another thread, which frees it only later.
    """
    before = in_use()
    result = [np.array(leaf) for leaf in jax.tree.leaves(fn(*jax.tree.map(jnp.copy, args)))]
    before += sum(array.nbytes for array in result)
    deadline = time.monotonic() + 60
    while in_use() > before + HEADROOM:
        assert time.monotonic() < deadline, "XLA kept the plain call's memory"
        time.sleep(0.01)
    return result


def under_a_cap(fn, args, options):
    """The fallback and the largest relative error of an output, or the attempts that failed."""
    want = plain_result(fn, args)
    guarded, limits = oom_guard(fn, **options), resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (in_use() + HEADROOM, limits[1]))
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
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        if os.fork() == 0:  # safe, since this process never starts XLA
            print(json.dumps(under_a_cap(*call(line.strip()))), flush=True)
            os._exit(0)
        _, status = os.wait()
        if status:
            print("null", flush=True)


if __name__ == "__main__":
    main()
