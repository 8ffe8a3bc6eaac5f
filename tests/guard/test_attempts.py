"""Which errors count as a shortage, and how one fallback follows another."""

import json
import pickle
import weakref

import jax
import jax.numpy as jnp
import pytest

from autoassign_jax import OutOfMemoryError, is_out_of_memory, oom_guard
from autoassign_jax.guard import Fallback, run_with_fallbacks
from tests.guard.shortage import exhaust, rungs_tried

XlaError = jax.errors.JaxRuntimeError


def test_every_collected_message_is_classified_rightly(shared):
    kinds = {"XlaRuntimeError": XlaError, "JaxRuntimeError": XlaError}
    kinds |= {"RuntimeError": RuntimeError, "ValueError": ValueError}
    rows = json.loads(shared("oom/messages.json").read_text())
    wrong = [
        r["why"] for r in rows if is_out_of_memory(kinds.get(r["type"], Exception)(r["message"])) != r["oom"]
    ]
    assert rows
    assert wrong == []


def summary_of(fn):
    """The line that the guard reports for a failure of `fn`."""
    with pytest.raises(OutOfMemoryError) as caught:
        oom_guard(fn, retry=False, chunks=False, cpu=False)()
    return caught.value.failures[0].error


def test_a_real_failure_is_recognised_and_its_size_kept():
    assert str(2**50) in summary_of(exhaust)


# The messages below were written for these tests, in the manner of the runtimes'.
@pytest.mark.parametrize(
    "error",
    [
        XlaError("INTERNAL: cublasCreate failed: CUBLAS_STATUS_ALLOC_FAILED"),
        XlaError("INTERNAL: Failed to allocate work area."),
        XlaError("INTERNAL: cudaMallocAsync failed: cudaErrorMemoryAllocation"),
        XlaError("UNKNOWN: ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY"),
        XlaError("RESOURCE_EXHAUSTED: OOM when allocating tensor with shape[8,8]"),
        XlaError("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm.\nProgram vmem requirement 2M"),
        XlaError("INTERNAL: 2 failed:\nShared memory size limit exceeded\nOut of memory allocating 9 bytes"),
        RuntimeError(
            "jaxlib/gpu/solver.cc:37: operation gpusolverDnCreate failed: cuSolver allocation failed"
        ),
        RuntimeError("hipErrorOutOfMemory"),
        XlaError("INTERNAL: YNNPACK operation failed: error"),
        XlaError(
            "INTERNAL: Output count mismatch: expected 2, got 0 (eval: [metal::malloc] Attempting to "
            "allocate 128849018 bytes which is greater than the maximum allowed buffer size of 966 bytes.)"
        ),
        XlaError("INTERNAL: eval: [malloc] Unable to allocate 4096 bytes."),
        XlaError("INTERNAL: a buffer of 20 GB exceeds the maximum buffer size"),
        RuntimeError("[metal::malloc] Resource limit (499000) exceeded."),
        RuntimeError("[METAL] Command buffer execution failed: Insufficient Memory"),
    ],
    ids=str,
)
def test_other_wordings_of_a_shortage_are_recognised(error):
    assert is_out_of_memory(error)


@pytest.mark.parametrize(
    "error",
    [
        XlaError("RESOURCE_EXHAUSTED: Ran out of memory in memory space\nsflag. Used 2.1K of 2.0K"),
        XlaError("RESOURCE_EXHAUSTED: Scoped allocation with size 20M exceeded scoped vmem limit"),
        XlaError("RESOURCE_EXHAUSTED: Failed to allocate 98304 bytes of shared memory"),
        XlaError("RESOURCE_EXHAUSTED: Sent message larger than max (9 vs. 4)"),
        XlaError("RESOURCE_EXHAUSTED: Too many open files"),
        XlaError("INTERNAL: CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES: too many resources requested for launch"),
        XlaError("INTERNAL: Failed to allocate a port"),
        XlaError("INTERNAL: CpuCallback error calling callback: ValueError: ran out of memory"),
        XlaError("INTERNAL: Output count mismatch: expected 2, got 0 (eval: unsupported dtype)"),
        RuntimeError("[METAL] Command buffer execution failed: Caused GPU Timeout Error"),
        RuntimeError("the cache is out of memory"),
        KeyError("RESOURCE_EXHAUSTED: Out of memory"),
        MemoryError(),
    ],
    ids=repr,
)
def test_look_alikes_are_not_retried(error):
    assert not is_out_of_memory(error)


def test_a_summary_is_one_short_line_that_keeps_the_end():
    def fail():
        raise XlaError(f"INTERNAL: failed\n{'hlo ' * 999}Out of memory allocating 77 bytes\nmore")

    summary = summary_of(fail)
    assert len(summary) < 260
    assert summary.endswith("allocating 77 bytes")


def test_fallbacks_are_pulled_only_when_needed_and_each_is_announced():
    def fallbacks():
        yield Fallback("a", "one way", exhaust)
        yield Fallback("b", "another way", lambda: 7)
        pytest.fail("pulled a fallback too many")

    lines = []
    result, report = run_with_fallbacks(exhaust, fallbacks(), what="the step", advice="", notify=lines.append)
    assert (result, report.rung, rungs_tried(report)) == (7, "b", ["plain", "a"])
    assert [line.split("; ")[-1] for line in lines] == ["retrying one way", "retrying another way"]
    assert all(line.startswith("the step ran out of memory") and "\n" not in line for line in lines)


def test_the_failed_attempts_buffers_are_freed_even_from_cycles():
    buffers = []

    def first():
        cycle = [jnp.ones(3)]
        cycle.append(cycle)
        buffers.append(weakref.ref(cycle[0]))
        exhaust()

    assert (
        run_with_fallbacks(
            first, [Fallback("a", "", lambda: buffers[0]())], what="f", advice="", notify=print
        )[0]
        is None
    )


def test_the_final_error_lists_the_attempts_and_is_chained_to_the_first():
    with pytest.raises(OutOfMemoryError, match=rf"(?s)plain: .*{2**50} bytes.*a: .*Try less") as caught:
        run_with_fallbacks(exhaust, [Fallback("a", "", exhaust)], what="f", notify=print, advice="Try less.")
    error = caught.value
    assert type(error.__cause__) is jax.errors.JaxRuntimeError
    assert "in exhaust" in error.__cause__.__notes__[-1]
    assert is_out_of_memory(error)
    assert rungs_tried(pickle.loads(pickle.dumps(error))) == ["plain", "a"]


def test_one_process_of_several_never_retries(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(OutOfMemoryError, match="one process of several") as caught:
        run_with_fallbacks(exhaust, [Fallback("a", "", lambda: 1)], what="f", advice="")
    assert rungs_tried(caught.value) == ["plain"]
