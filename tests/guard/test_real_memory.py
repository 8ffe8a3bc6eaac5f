import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from autoassign_jax import OutOfMemoryWarning, oom_guard
from benchmarks.guard_workloads import WORKLOADS


@pytest.fixture(scope="module")
def under_a_cap():
    """A function from the name of a call in capped.py to what happened."""
    if sys.platform != "linux":
        pytest.skip("only Linux caps memory with RLIMIT_DATA")
    with subprocess.Popen(
        [sys.executable, "-m", "tests.guard.capped"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"XLA_FLAGS": ""},  # the memory of a program that is compiled as a user's is
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:

        def ask(name):
            print(name, file=server.stdin, flush=True)
            answer = json.loads(server.stdout.readline())
            assert answer is not None, "the process failed: see its standard error"
            return answer

        yield ask


@pytest.mark.slow
@pytest.mark.parametrize("name", [*(make.__name__ for make in WORKLOADS), "donated"])
def test_under_a_memory_cap_a_call_finishes_in_chunks_with_no_option(name, under_a_cap):
    rung, error = under_a_cap(name)
    assert rung == "chunks" and error < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tolerance"), [("split", 1e-5), ("bfloat16", 0.02)])
def test_under_a_memory_cap_the_other_fallbacks_cure_real_failures(name, tolerance, under_a_cap):
    rung, error = under_a_cap(name)
    assert rung == name and error < tolerance


@pytest.mark.slow
def test_a_result_that_cannot_fit_is_refused_before_any_piece_runs(under_a_cap):
    failures = under_a_cap("large_result")
    for rung in ("split", "chunks", "bfloat16"):
        assert failures[rung] == "there is no room to hold its result of 268,435,456 bytes"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rung", "options"),
    [
        ("split", {"split": 0}),
        ("chunks", {}),
        ("bfloat16", {"chunks": False}),
        ("cpu", {"chunks": False, "bfloat16": False}),
    ],
)
def test_a_real_gpu_is_exhausted_and_the_call_still_succeeds(rung, options):
    gpu = jax.devices()[0]
    spread = jax.jit(lambda x: jnp.broadcast_to(x[:, None], (len(x), 2**17)))  # 512 KiB a row in float32
    last = jax.jit(lambda table: table[:, -1] * 2)
    x = jax.device_put(np.arange(2**12, dtype="float32") % 128, gpu)  # so 2 GiB, and 1 GiB in bfloat16

    for part in (x, x[: len(x) // 2], x.astype(jnp.bfloat16)):  # autotuning needs memory of its own
        last(spread(part)).block_until_ready()

    # Leave 1.5 GiB, so that what overflows the GPU still fits any host.
    stats = gpu.memory_stats()
    ballast = jnp.zeros(((stats["bytes_limit"] - stats["bytes_in_use"]) // 2**20 - 1536, 2**18), device=gpu)
    guarded = oom_guard(lambda x: last(spread(x)), **options)
    try:
        ballast.block_until_ready()
        with pytest.warns(OutOfMemoryWarning):
            result = guarded(x)
    finally:
        ballast.delete()
    assert guarded.last_report().rung == rung
    assert result.devices() == {gpu}
    np.testing.assert_array_equal(result, 2 * np.asarray(x), strict=True)
