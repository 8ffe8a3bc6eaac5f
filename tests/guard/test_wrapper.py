import functools
import gc
import inspect
import subprocess
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from autoassign_jax import GuardReport, OutOfMemoryError, OutOfMemoryWarning, oom_guard
from tests.guard.shortage import (
    at_most,
    exhaust,
    expects_fallbacks,
    host,
    in_bfloat16,
    never,
    on_host,
    only_if,
    poisoned,
    rungs_tried,
    unchecked,
    unchunked,
)

pytestmark = expects_fallbacks


def double(x: jax.Array, scale: float = 2.0) -> jax.Array:
    """Twice x."""
    return x * scale


@pytest.mark.parametrize("guard", [oom_guard, oom_guard(), oom_guard(cpu=False)])
def test_name_docstring_and_signature_are_kept(guard):
    guarded = guard(double)
    assert (guarded.__name__, guarded.__doc__) == ("double", "Twice x.")
    assert inspect.signature(guarded) == inspect.signature(double)


@pytest.mark.filterwarnings("error")
def test_a_call_that_fits_runs_once_on_the_very_same_arguments():
    calls = []
    guarded = oom_guard(lambda *args, **kwargs: calls.append((args, kwargs)) or args)
    assert guarded.last_report() is None
    x = {1: jnp.ones(2), "unsortable": None}
    assert guarded(x, fn="text")[0] is x
    assert calls == [((x,), {"fn": "text"})]
    assert guarded.last_report() == GuardReport("plain", ())


def test_other_errors_pass_through_after_one_call():
    calls, error = [], ValueError("out of memory, says the user")

    def fail():
        calls.append(1)
        raise error

    with pytest.raises(ValueError) as caught:
        oom_guard(fail)()
    assert caught.value is error
    assert calls == [1]


def test_each_fallback_warns_once_at_the_callers_line_and_the_error_lists_all():
    with (
        pytest.warns(OutOfMemoryWarning) as seen,
        pytest.raises(OutOfMemoryError, match="may help") as caught,
    ):
        oom_guard(only_if(never, double), split=0)(jnp.ones(4))
    assert rungs_tried(caught.value) == ["plain", "retry", "split", "split", "chunks", "bfloat16", "cpu"]
    assert [warning.filename for warning in seen] == [__file__] * 6


def test_every_fallback_can_be_switched_off():
    with pytest.raises(OutOfMemoryError) as caught:
        oom_guard(only_if(never, double), retry=False, chunks=False, bfloat16=False, cpu=False)(jnp.ones(4))
    assert rungs_tried(caught.value) == ["plain"]


def test_an_error_that_appears_only_on_waiting_is_caught():
    guarded = unchecked(lambda x: {"y": [poisoned(x) if x.dtype == jnp.float32 else x + 1]})
    np.testing.assert_array_equal(guarded(jnp.ones(2))["y"][0], [2, 2])
    assert guarded.last_report().rung == "bfloat16"


def test_a_passing_shortage_is_cured_by_the_retry_and_not_remembered():
    outcomes = iter([False, True, True])
    guarded = oom_guard(only_if(lambda _: next(outcomes), double), remember=True)
    assert [(guarded(jnp.ones(2)), guarded.last_report().rung)[1] for _ in range(2)] == ["retry", "plain"]


def test_a_warning_made_an_error_stops_the_fallback():
    calls = []
    with warnings.catch_warnings(action="error"), pytest.raises(OutOfMemoryWarning):
        oom_guard(oom_guard(lambda: calls.append(1) or exhaust()))()
    assert calls == [1]


def test_the_users_predicate_replaces_the_classifier():
    def picky(x):
        if x.dtype == jnp.float32:
            raise MemoryError
        return x + 1

    assert unchecked(picky, is_oom=lambda error: isinstance(error, MemoryError))(jnp.ones(())) == 2


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, lambda f: lambda x: jax.vmap(f)(x[None])[0]])
def test_under_a_transformation_it_warns_and_passes_through(transform):
    with pytest.warns(OutOfMemoryWarning, match="outermost"):
        assert transform(oom_guard(double))(jnp.ones(())) == 2


def test_a_guard_inside_a_guard_does_not_complain_of_the_outer_ones_trace():
    with pytest.warns(OutOfMemoryWarning) as seen:
        oom_guard(only_if(in_bfloat16, oom_guard(double)))(jnp.ones(2))
    assert not any("outermost" in str(warning.message) for warning in seen)


def test_an_input_that_holds_a_failure_is_named():
    with pytest.raises(OutOfMemoryError, match="argument 'x' is the result of an earlier") as caught:
        oom_guard(double)(x=poisoned(jnp.ones(2)))
    assert rungs_tried(caught.value) == ["plain"]


def test_a_result_that_holds_a_donated_array_is_returned_as_by_the_plain_call():
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    new, old = oom_guard(lambda x: (step(x), x))(jnp.ones(2))
    assert (new.tolist(), old.is_deleted()) == ([2, 2], True)


def halve_in_place(batch, extra, attempts):
    attempts.append(len(attempts))
    batch["x"] = batch["x"] / 2
    return batch["x"] + batch.pop("offset") + extra.pop()


def test_arguments_that_a_failed_attempt_changed_are_put_back():
    def fails_once(batch, extra, attempts):
        result = halve_in_place(batch, extra, attempts)
        return result if len(attempts) > 1 else exhaust()

    batch, extra, attempts = {"x": jnp.full(2, 8.0), "offset": 1}, [jnp.ones(2)], []
    assert oom_guard(fails_once)(batch, extra, attempts=attempts).tolist() == [6, 6]
    assert (list(batch), batch["x"].tolist(), extra, attempts) == (["x"], [4, 4], [], [0, 1])


def test_changes_to_a_moved_copy_of_an_argument_reach_the_caller():
    batch, extra = {"x": jnp.full(2, 8.0), "offset": 1}, [jnp.ones(2)]
    result = unchunked(only_if(on_host, halve_in_place), host=host())(batch, extra, [])
    assert (result.tolist(), list(batch), batch["x"].tolist(), extra) == ([6, 6], ["x"], [4, 4], [])
    assert batch["x"].devices() == {jax.devices()[0]}


def test_static_and_class_methods_are_guarded():
    class Scaler:
        scale = 3.0

        @oom_guard
        @staticmethod
        def twice(x):
            return only_if(in_bfloat16, double)(x)

        @oom_guard
        @classmethod
        def thrice(cls, x):
            return only_if(in_bfloat16, double)(x, cls.scale)

    for owner in (Scaler, Scaler()):
        assert (owner.twice(jnp.ones(())), owner.thrice(jnp.ones(()))) == (2, 3)
        assert owner.twice.last_report().rung == owner.thrice.last_report().rung == "bfloat16"


def test_methods_are_guarded():
    class Scaler:
        scale = 3.0

        @oom_guard(split={"x": 0})
        def apply(self, x):
            return only_if(at_most(2), double)(x, self.scale)

    scaler = Scaler()
    np.testing.assert_array_equal(scaler.apply(jnp.arange(4.0)), [0, 3, 6, 9])
    assert scaler.apply.last_report().rung == "split"


def test_static_arguments_and_dict_order_survive_every_fallback():
    @functools.partial(jax.jit, static_argnums=(1, 2, 3))
    def jitted(x, mode, shape, then):
        return then(x.reshape(shape)) if mode == "on" else x

    def fn(parts, **static):
        return {"z": jitted(jnp.concatenate(list(parts.values())), *static.values()), "a": "text"}

    for fits in (in_bfloat16, on_host):
        guarded = unchunked(only_if(fits, fn), host=host())
        result = guarded({"b": jnp.ones(1), "a": jnp.zeros(1)}, mode="on", shape=(1, 2), a_then=jnp.negative)
        assert list(result) == ["z", "a"]
        assert result["z"].tolist() == [[-1, 0]]


def test_fallbacks_are_remembered_only_on_request_and_per_signature():
    for remember, again in [(False, ["plain", "retry", "split"]), (True, [])]:
        guarded = oom_guard(only_if(at_most(2), double), split=0, remember=remember)
        guarded(jnp.ones(8))
        np.testing.assert_array_equal(guarded(jnp.arange(8.0)), 2 * np.arange(8))
        assert (guarded.last_report().rung, rungs_tried(guarded.last_report())) == ("split", again)
        guarded(jnp.ones(2))
        assert guarded.last_report().rung == "plain"


def test_a_remembered_fallback_that_fails_leads_on_to_the_next():
    fits = [in_bfloat16]
    guarded = oom_guard(only_if(lambda given: fits[0](given), double), remember=True, host=host())
    guarded(jnp.ones(2))
    fits[0] = on_host
    guarded(jnp.ones(2))
    assert (guarded.last_report().rung, rungs_tried(guarded.last_report())) == ("cpu", ["bfloat16"])
    with pytest.raises(OutOfMemoryError, match="earlier computation"):
        guarded(poisoned(jnp.ones(2)))


def test_threads_get_their_own_results_reports_and_default_device():
    needs = {1: lambda _: True, 2: in_bfloat16, 3: on_host}
    guarded = oom_guard(only_if(lambda given: needs[given[0].size](given), double), host=host())
    together = threading.Barrier(3, timeout=60)

    def work(size):
        together.wait()
        result = guarded(jnp.ones(size))
        together.wait()
        return guarded.last_report().rung, float(result.sum()), result.devices()

    with ThreadPoolExecutor(3) as pool:
        outcomes = list(pool.map(work, needs))
    home = {jax.devices()[0]}
    assert outcomes == [("plain", 2, home), ("bfloat16", 4, home), ("cpu", 6, home)]


@pytest.mark.parametrize("fits", [lambda _: True, in_bfloat16, on_host, at_most(1)])
def test_the_guard_keeps_no_array_alive(fits):
    guarded = oom_guard(only_if(fits, double), host=host(), split=0, remember=True)
    x = jnp.ones(2)
    gc.disable()
    try:
        references = [weakref.ref(x), weakref.ref(guarded(x))]
        del x
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bf16": False}, "bf16"),
        ({"cpu": "no"}, "True or False"),
        ({"chunks": 8}, "True or False"),
        ({"tolerance": -0.1}, "None or a number from 0"),
        ({"tolerance": float("nan")}, "None or a number from 0"),
        ({"tolerance": True}, "None or a number from 0"),
        ({"host": "cpu"}, "must be a device"),
        ({"is_oom": True}, "function of the error"),
        ({"split": True}, "must hold axes"),
        ({"split": "x"}, "must hold axes"),
        ({"split": "mean"}, "must hold axes"),
        ({"out_axes": (0, "max")}, '"mean", "sum" or None, not \'max\''),
        ({"split": (0, 0, 0)}, "no argument 2"),
        ({"split": {"y": 0}}, "no argument 'y'"),
        ({"keep_precision": "boxes"}, "no argument 'boxes'"),
    ],
)
def test_wrong_options_are_refused_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        oom_guard(double, **options)


def test_what_cannot_be_guarded_is_refused_and_a_function_without_signature_is_not():
    with pytest.raises(TypeError, match="takes a function"):
        oom_guard(jnp.ones(2))
    with pytest.raises(TypeError, match="returns before it runs"):
        oom_guard(lambda: (yield))
    assert oom_guard(max, split=(0, 0))(1, 2) == 2


@pytest.mark.slow
def test_it_loads_and_falls_back_with_nothing_but_jax():
    program = """
import sys, jax, jax.numpy as jnp
before = {name.partition(".")[0] for name in sys.modules}
from autoassign_jax import oom_guard
assert oom_guard(lambda x: 2 * x + jnp.zeros(2**48)[0])(jnp.ones(())) == 2
added = {name.partition(".")[0] for name in sys.modules} - before - sys.stdlib_module_names
assert added == {"autoassign_jax"}, added
"""
    subprocess.run([sys.executable, "-c", program], check=True)
