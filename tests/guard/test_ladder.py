import pickle
import weakref

import jax
import jax.numpy as jnp
import pytest

from autoassign_jax.guard import Fallback as Rung
from autoassign_jax.guard import OutOfMemoryError, is_out_of_memory
from autoassign_jax.guard import run_with_fallbacks as climb
from tests.guard.shortage import exhaust, rungs_tried


def test_rungs_are_pulled_only_when_needed_and_each_is_announced():
    def rungs():
        yield Rung("a", "one way", exhaust)
        yield Rung("b", "another way", lambda: 7)
        pytest.fail("pulled a rung too many")

    lines = []
    result, report = climb(exhaust, rungs(), what="the step", advice="", notify=lines.append)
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

    assert climb(first, [Rung("a", "", lambda: buffers[0]())], what="f", advice="", notify=print)[0] is None


def test_the_final_error_lists_the_attempts_and_is_chained_to_the_first():
    with pytest.raises(OutOfMemoryError, match=rf"(?s)plain: .*{2**50} bytes.*a: .*Try less") as caught:
        climb(exhaust, [Rung("a", "", exhaust)], what="f", notify=print, advice="Try less.")
    error = caught.value
    assert type(error.__cause__) is jax.errors.JaxRuntimeError
    assert "in exhaust" in error.__cause__.__notes__[-1]
    assert is_out_of_memory(error)
    assert rungs_tried(pickle.loads(pickle.dumps(error))) == ["plain", "a"]


def test_one_process_of_several_never_retries(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(OutOfMemoryError, match="one process of several") as caught:
        climb(exhaust, [Rung("a", "", lambda: 1)], what="f", advice="")
    assert rungs_tried(caught.value) == ["plain"]
