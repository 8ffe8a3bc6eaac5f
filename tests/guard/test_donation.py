"""State that a step donates outlives a failed attempt. test_real_memory.py has a real one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from autoassign_jax import OutOfMemoryError, oom_guard
from tests.guard.shortage import assert_close, exhaust, expects_fallbacks, host, normal, poisoned

pytestmark = expects_fallbacks
X = normal(256, 4)


def update(state, x):
    return {"w": state["w"] - 0.01 * jnp.tanh(x @ x.T) @ state["w"], "key": jax.random.split(state["key"])[0]}


step = jax.jit(update, donate_argnums=0)


def new_state():
    return {"w": X + 1, "key": jax.random.key(0)}


def fails_after_donating(state, x):
    result = step(state, x)
    if not isinstance(x, jax.core.Tracer) and x.devices() != {host()}:
        exhaust()
    return result


@pytest.mark.parametrize(("chunks", "rung"), [(True, "chunks"), (False, "cpu")])
def test_a_step_that_fails_after_donating_is_rescued(chunks, rung):
    guarded = oom_guard(fails_after_donating, chunks=chunks, host=host())
    assert_close(guarded(new_state(), X), update(new_state(), X))
    assert guarded.last_report().rung == rung


@pytest.mark.parametrize("wrap", [lambda fn: fn, lambda fn: lambda *args: fn(*args)], ids=["jit", "wrapped"])
def test_when_nothing_helps_the_state_is_as_it_was(wrap):
    hopeless = jax.jit(lambda state: jax.tree.map(poisoned, state), donate_argnums=0)
    state = [X + 1, jax.device_put(X + 2, jax.devices()[0])]
    with pytest.raises(OutOfMemoryError):
        oom_guard(wrap(hopeless))(state)
    assert_close(state, [X + 1, X + 2])
    assert [array.committed for array in state] == [False, True]


def test_a_call_that_fits_still_donates_and_soon_copies_nothing(monkeypatch):
    guarded, first = oom_guard(step), new_state()
    second = guarded(first, X)
    monkeypatch.setattr(type(X), "copy", lambda self: pytest.fail("copied"))
    third = guarded(second, X)
    assert first["w"].is_deleted() and second["w"].is_deleted()
    assert_close(third, update(update(new_state(), X), X))


def test_a_later_failure_is_survived_too():
    fails = [False, True, False]

    def wrapper(state, x):
        return (fails_after_donating if fails.pop() else step)(state, x)

    guarded = oom_guard(wrapper)
    assert_close(guarded(guarded(new_state(), X), X), update(update(new_state(), X), X))
    assert guarded.last_report().rung == "retry"


def test_state_that_a_method_keeps_in_self_is_updated_once():
    class Trainer:
        def __init__(self):
            self.state, self.steps, self.step = new_state(), 0, fails_after_donating

        @oom_guard(host=host())
        def train(self, x):
            self.steps += 1
            self.state = self.step(self.state, x)

    trainer = Trainer()
    trainer.train(X)
    assert trainer.steps == 1
    assert_close(trainer.state, update(new_state(), X))


def test_donated_nnx_state_is_rescued():
    @nnx.jit(donate_argnums=0)
    def decay(model, x):
        model.kernel[...] *= 1 - jnp.tanh(x @ x.T).mean()

    def wrapper(model, x):
        decay(model, x)
        return None if isinstance(x, jax.core.Tracer) else exhaust()

    got, want = (nnx.Linear(2, 2, rngs=nnx.Rngs(0)) for _ in range(2))
    oom_guard(wrapper)(got, X)
    oom_guard(decay)(want, X)
    assert_close(nnx.state(got), nnx.state(want))


def test_a_jitted_method_and_a_wrapper_of_a_jitted_function_are_protected_too():
    class Stepper:
        run = jax.jit(lambda self, x: poisoned(x), static_argnums=0, donate_argnums=1)

    inner = nnx.jit(lambda x: poisoned(x), donate_argnums=0)
    for fn in (Stepper().run, functools.wraps(inner)(lambda x: inner(x))):
        x = X + 1
        with pytest.raises(OutOfMemoryError):
            oom_guard(fn)(x)
        assert_close(x, X + 1)


def test_donation_that_the_guard_cannot_see_is_named():
    hidden = {"step": step}
    with pytest.raises(OutOfMemoryError, match="argument 0 was donated"):
        oom_guard(lambda state, x: (hidden["step"](state, x), exhaust()))(new_state(), np.asarray(X))
