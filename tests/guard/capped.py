"""Guarded calls under a real memory cap. Run as a process of its own, it prints what happened."""

import json
import resource

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from autoassign_jax.guard import oom_guard

# Too little for 256 MiB, and enough for 128 MiB beside the 65 MiB or so that XLA takes in a call.
# XLA aborts the process, and raises nothing, if its own working memory is what reaches the cap.
HEADROOM = 232 * 2**20

# Two programs each, or XLA would fuse the large array away.
outer = jax.jit(lambda x: x[:, None] * x[None, :])
sample = jax.jit(lambda table: table[::256, ::256])
overlap = jax.jit(lambda a, b: a[:, None, :] * b[None, :, :])
count = jax.jit(lambda pixels: pixels.sum(-1))


@oom_guard
def products(x):
    return sample(outer(x))  # 256 MiB in float32 for 8192 values


@oom_guard(split=(0, None))
def mask_matrix(a, b):
    return count(overlap(a, b))  # 1 GiB for 256 masks of 4096 pixels


def loss(weights, batch):
    return jnp.mean(jnp.tanh(batch @ weights) ** 2)  # 500 MiB of activations for 16000 rows


accumulated = oom_guard(jax.jit(jax.value_and_grad(loss)), split=(None, 0), out_axes="mean")


def gradient_in_numpy(weights, batch):
    """The same in float64, a few rows at a time."""
    total = np.zeros(weights.shape)
    for rows in np.array_split(batch.astype("float64"), 128):
        hidden = np.tanh(rows @ weights)
        total += rows.T @ (2 * hidden * (1 - hidden**2))
    return total / (len(batch) * weights.shape[1])


def cap_memory():
    """Leave the next call `HEADROOM`, whatever the compiler has kept from earlier ones."""
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + HEADROOM, hard))


def main():
    jax.config.update("jax_platforms", "cpu")
    x = np.linspace(1, 2, 8192, dtype="float32")
    masks = (np.random.default_rng(0).random((256, 4096)) < 0.5).astype("float32")
    exact = masks @ masks.T
    for dtype in (jnp.float32, jnp.bfloat16):  # start the thread pools before measuring
        products(jnp.asarray(x[:1024], dtype))
    mask_matrix(masks[:8], masks[:8])
    weights = np.random.default_rng(1).normal(size=(4, 8192)).astype("float32")
    batch = np.random.default_rng(2).normal(size=(16000, 4)).astype("float32")  # the last pieces are short
    exact_gradient = gradient_in_numpy(weights, batch)
    accumulated(weights, batch[:64])

    cap_memory()
    table = products(jnp.asarray(x))
    error = float(np.abs(np.asarray(table) / np.outer(x[::256], x[::256]) - 1).max())
    cap_memory()
    matrix = mask_matrix(jnp.asarray(masks), jnp.asarray(masks))
    cap_memory()
    _, grads = accumulated(jnp.asarray(weights), jnp.asarray(batch))
    gradient_error = float(np.abs(np.asarray(grads) - exact_gradient).max() / np.abs(exact_gradient).max())
    outcome = {
        "gradient": [accumulated.last_report().rung, str(grads.dtype), gradient_error],
        "products": [products.last_report().rung, str(table.dtype), error],
        "masks": [mask_matrix.last_report().rung, str(matrix.dtype), np.array_equal(matrix, exact)],
    }
    print(json.dumps(outcome))


if __name__ == "__main__":
    main()
