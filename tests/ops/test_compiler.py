"""The transformations that work around XLA and jaxlib do what JAX's own would not."""

import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from flax import nnx

import autoassign_jax as aa
from autoassign_jax.ops.compiler import compiled_once, compiler_options


def test_no_thread_enters_the_cache_of_programs_while_another_compares_layers():
    comparing, most = [], []

    class Setting:
        def __hash__(self):
            return 0

        def __eq__(self, other):
            comparing.append(self)
            time.sleep(0.002)  # lets the other threads run
            most.append(len(comparing))
            comparing.pop()
            return isinstance(other, Setting)

    class Double(nnx.Module):
        def __init__(self):
            self.setting = Setting()

        def __call__(self, x):
            return 2 * x

    with ThreadPoolExecutor(4) as pool:
        inputs = [np.ones(1 + i % 3, np.float32) for i in range(24)]
        results = list(pool.map(lambda x: compiled_once(Double(), x), inputs))
    assert max(most) == 1
    assert [x.tolist() for x in results] == [(2 * x).tolist() for x in inputs]


@pytest.mark.slow
def test_gradient_checkpointing_lowers_the_memory_of_a_gradient():
    config = aa.ModelConfig(num_classes=1, strides=(4,), channels=32, tower_depth=8, convolution="xla")
    head, level = nnx.eval_shape(lambda: aa.Head(config, rngs=nnx.Rngs(0))), np.zeros((1, 64, 64, 32), "f4")

    def need(remat):
        gradient = jax.grad(lambda head, x: sum(y.sum() for y in jax.tree.leaves(head([x], remat=remat))))
        compiled = jax.jit(gradient).lower(head, level).compile(compiler_options("cpu"))
        return compiled.memory_analysis().temp_size_in_bytes

    assert need(remat=True) < 0.75 * need(remat=False)
