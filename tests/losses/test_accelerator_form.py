"""The form of the loss that GPUs and TPUs get: its numbers, run on the CPU, and its compiled program."""

import functools
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from autoassign_jax import LossConfig, dw_loss
from tests.losses.cases import gradients_and_losses, random_case
from tests.losses.test_reference import SUBSET, check

MORE_THAN_TWO_CHUNKS = 265


def as_on_a_gpu(function):
    """Runs the program that `function` is lowered to for a GPU, on whatever device there is."""
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    export = jax.export.export(jax.jit(function), platforms=["cuda"], disabled_checks=anywhere)
    programs = {}

    def run(*arguments):
        shapes = tuple(x.shape for x in jax.tree.leaves(arguments))
        if shapes not in programs:
            exported = export(*arguments)
            assert "inlineable" not in exported.mlir_module()  # the mark of the CPU's form
            programs[shapes] = jax.jit(exported.call)
        return programs[shapes](*arguments)

    return run


@pytest.mark.slow
def test_it_matches_mmdetection():
    @functools.cache
    def program(config):
        return as_on_a_gpu(lambda inputs, targets: gradients_and_losses(inputs, targets, config))

    for path in SUBSET:
        check(path, lambda inputs, targets, config: program(config)(inputs, targets))


@pytest.mark.slow
def test_both_forms_agree_on_more_boxes_than_a_chunk_holds():
    def results(outputs, prior, targets):
        dw = jax.value_and_grad(lambda outputs: dw_loss(outputs, targets).total)
        return jax.tree.leaves((gradients_and_losses((outputs, prior), targets, LossConfig()), dw(outputs)))

    case = random_case(0, batch=2, boxes=MORE_THAN_TWO_CHUNKS)
    for got, want in zip(as_on_a_gpu(results)(*case), jax.jit(results)(*case), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * abs(want).max())


PROGRAM = """
import json
from benchmarks.compile_for import compiled_loss, compiled_step, figures
from autoassign_jax import load_config
step = compiled_step("h100", load_config("quickstart").model, (128, 128), 300)
print(json.dumps([figures(step), figures(compiled_loss("h100", 3000))]))
"""


@pytest.mark.slow
@pytest.mark.skipif(
    importlib.util.find_spec("jax_cuda12_plugin") is None, reason="needs what benchmarks/compilers.txt lists"
)
def test_an_h100s_step_never_waits_for_the_host_and_3000_boxes_fit_in_2_gib():
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    step, loss = json.loads(done.stdout)
    assert step["loops"] and (step["open_loops"], step["host_transfers"]) == (0, 0)
    assert 0 < loss["temporary_gib"] < 2 and loss["open_loops"] == 0
