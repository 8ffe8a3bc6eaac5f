"""NNX objects and donated state outlive a failed attempt. test_real_memory.py has a real one."""

import collections
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from autoassign_jax import OutOfMemoryError, OutOfMemoryWarning, oom_guard
from tests.guard.shortage import (
    assert_close,
    at_most,
    exhaust,
    expects_fallbacks,
    host,
    in_bfloat16,
    normal,
    on_host,
    only_if,
    poisoned,
    unchecked,
)

pytestmark = expects_fallbacks
WEIGHT = np.float32(1.001)  # bfloat16 would round it to 1


class Model(nnx.Module):
    def __init__(self):
        self.weight = nnx.Param(jnp.full(2, WEIGHT))
        self.tied = self.weight
        self.total = nnx.BatchStat(jnp.zeros(2))
        self.calls = jnp.zeros((), "int32")
        self.rngs = nnx.Rngs(0)

    def __call__(self, x):
        assert self.tied is self.weight
        self.total[...] += (x * self.weight).sum(0)
        self.calls += 1
        self.rngs()
        return 2 * x * self.weight


def assert_called_once(model, total=4 * WEIGHT, rtol=0.0):
    np.testing.assert_array_equal(model.weight[...], np.full(2, WEIGHT), strict=True)
    np.testing.assert_allclose(model.total[...], np.full(2, total), rtol=rtol, strict=True)
    assert (model.calls, model.rngs.default.count[...]) == (1, 1)
    assert all(x.devices() == {jax.devices()[0]} for x in jax.tree.leaves(model))


def step_that_fails_unless(fits):
    """An `nnx.jit` step. Its failure is asynchronous, and shows only in the state that it wrote."""

    @functools.partial(nnx.jit, static_argnums=2)
    def step(model, x, fail):
        model(poisoned(x) if fail else x)

    return lambda model, x: step(model, x, not (isinstance(x, jax.core.Tracer) or fits([x])))


@pytest.mark.parametrize(("fits", "rung", "rtol"), [(in_bfloat16, "bfloat16", 0.01), (on_host, "cpu", 0)])
def test_state_is_updated_once_in_its_own_dtype_and_place(fits, rung, rtol):
    model, guarded = Model(), unchecked(step_that_fails_unless(fits), host=host(), split=0)
    guarded(model, jnp.ones((4, 2)))
    assert guarded.last_report().rung == rung
    assert_called_once(model, rtol=rtol)


def test_a_module_that_is_closed_over_or_held_by_self_is_restored_too():
    step = step_that_fails_unless(on_host)

    class Trainer:
        model = None

        @unchecked(host=host())
        def train(self, x):
            step(self.model, x)

    model, trainer = Model(), Trainer()
    trainer.model = Model()
    unchecked(lambda x: step(model, x), host=host())(jnp.ones((4, 2)))
    trainer.train(jnp.ones((4, 2)))
    assert_called_once(model)
    assert_called_once(trainer.model)


class Limited(Model):
    def __call__(self, x):
        y = super().__call__(x)
        self.seen = nnx.Intermediate((y,))
        return only_if(in_bfloat16, lambda weight: (y, self))(self.weight[...])

    guarded = unchecked(__call__)


@pytest.mark.parametrize(
    "guard",
    [
        unchecked,
        lambda m: m.guarded,
        lambda m: unchecked(m.__call__),
        lambda m: unchecked(functools.partial(m)),
    ],
    ids=["module", "decorated method", "bound method", "partial"],
)
def test_a_modules_own_parameters_are_cast(guard):
    model = Limited()
    y, returned = guard(model)(jnp.ones((4, 2)))
    assert returned is model
    assert [x.dtype for x in (y, *model.seen.get_value())] == ["float32", "float32"]
    assert_called_once(model, rtol=0.01)


def test_a_module_can_be_kept_out_of_the_cast():
    with pytest.raises(OutOfMemoryError):
        unchecked(Limited(), keep_precision="self")(jnp.ones((4, 2)))


def test_state_is_as_before_when_all_fails_or_the_warning_is_an_error():
    model, step = Model(), step_that_fails_unless(lambda _: False)
    with pytest.raises(OutOfMemoryError):
        unchecked(step)(model, jnp.ones((4, 2)))
    with pytest.raises(OutOfMemoryWarning), warnings.catch_warnings(action="error"):
        unchecked(step)(model, jnp.ones((4, 2)))
    model(jnp.ones((4, 2)))
    assert_called_once(model)


def test_a_module_is_split_over_only_if_it_keeps_its_state():
    linear, x = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), jnp.arange(8.0).reshape(4, 2)
    apply = only_if(at_most(2), nnx.jit(lambda x, model: model(x)))
    guarded = unchecked(apply, split=0, bfloat16=False, cpu=False)
    np.testing.assert_allclose(guarded(x, linear), linear(x), rtol=1e-6)
    with pytest.raises(OutOfMemoryError, match="updates the state"):
        guarded(x, Model())


def test_donated_state_survives_and_donated_copies_do_no_harm():
    step = nnx.jit(lambda model, x: model(x), donate_argnums=0)
    model = Model()
    with pytest.raises(OutOfMemoryError):
        unchecked(lambda model, x: (step(model, x), exhaust()))(model, jnp.ones((4, 2)))
    unchecked(only_if(in_bfloat16, step))(model, jnp.ones((4, 2)))
    assert_called_once(model, rtol=0.01)


@pytest.mark.parametrize("box", [list, collections.namedtuple("Box", "content")._make])
def test_a_module_is_found_in_any_container_and_under_keys_that_cannot_be_sorted(box):
    model, step = Model(), step_that_fails_unless(on_host)
    guarded = unchecked(lambda boxed: step(boxed[0][0], boxed[0]["x"]), host=host())
    guarded(box([{0: model, "x": jnp.ones((4, 2))}]))
    assert_called_once(model)


@pytest.mark.parametrize(("fits", "atol"), [(in_bfloat16, 0.02), (on_host, 0)])
def test_an_optimiser_step_lands_in_the_callers_model_and_optimiser(fits, atol):
    optax = pytest.importorskip("optax")

    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: model(x).sum())(model))

    def trained(step):
        model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.sgd(0.25, momentum=0.5), wrt=nnx.Param)
        step(model, optimizer, jnp.ones((2, 2)))
        return jax.tree.leaves((model, optimizer))

    for got, want in zip(trained(unchecked(only_if(fits, step), host=host())), trained(step), strict=True):
        np.testing.assert_allclose(got, want, atol=atol, strict=True)
        assert got.devices() == want.devices()


def test_a_closure_variable_that_is_not_assigned_yet_does_no_harm():
    guarded = unchecked(lambda early: 1 if early else late)
    assert guarded(True) == 1
    late = 2
    assert guarded(False) == 2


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
