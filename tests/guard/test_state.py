"""What a call updates is never rounded, and what it only reads still is. Results go unchecked here."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

from autoassign_jax import GuardReport, OutOfMemoryError, OutOfMemoryWarning
from tests.guard.shortage import (
    arrays,
    exhaust,
    expects_fallbacks,
    host,
    in_bfloat16,
    on_host,
    only_if,
    rungs_tried,
    unchecked,
    unchunked,
)

pytestmark = expects_fallbacks
ADAM = optax.adam(1e-4)
X, Y, W, V = (np.random.default_rng(seed).normal(size=(8, 8)).astype("float32") for seed in range(4))


def anywhere_else(given):
    return in_bfloat16(given) or on_host(given)


def limited(fn, traceable):
    """`fn`, out of memory but in bfloat16 or on the host."""

    def call(*args, **kwargs):
        if not traceable:
            np.asarray(arrays((args, kwargs))[-1])
        return only_if(anywhere_else, fn)(*args, **kwargs)

    return call


def new_params():
    return {"w": jnp.array(W), "v": jnp.array(V)}


def loss(params, x):
    return jnp.mean((jax.nn.relu(x @ params["w"]) @ params["v"] - Y) ** 2)


@jax.jit
def adam_step(params, opt_state, x):
    value, grads = jax.value_and_grad(loss)(params, x)
    updates, opt_state = ADAM.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, value


def as_dict(params, opt_state, x):
    return dict(zip(("params", "opt", "loss"), adam_step(params, opt_state, x), strict=True))


def skipping_and_scanning(params, opt_state, x):
    def one(carry, rows):
        return jax.lax.cond(
            jnp.isfinite(rows).all(), lambda: adam_step(*carry, rows)[:2], lambda: carry
        ), None

    return jax.lax.scan(one, (params, opt_state), x[None])[0]


def assert_equal_trees(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def assert_went_to_the_cpu(guarded):
    report = guarded.last_report()
    assert (report.rung, rungs_tried(report)) == ("cpu", ["plain", "retry", "bfloat16"])
    assert "must keep its precision" in report.failures[-1].error


@pytest.mark.parametrize("traceable", [True, False])
@pytest.mark.parametrize(
    "step",
    [adam_step, as_dict, jax.jit(adam_step, donate_argnums=(0, 1)), jax.jit(skipping_and_scanning)],
    ids=["tuple", "dict", "donated", "cond in scan"],
)
def test_an_adam_step_on_pytrees_applies_the_plain_update(step, traceable):
    def run(step):
        return step(new_params(), ADAM.init(new_params()), jnp.array(X))

    guarded = unchecked(limited(step, traceable), host=host())
    assert_equal_trees(run(guarded), run(step))
    assert_went_to_the_cpu(guarded)


@pytest.mark.parametrize("traceable", [True, False])
def test_a_train_state_passed_by_keyword_is_not_rounded(traceable):
    step = jax.jit(lambda state, x: state.apply_gradients(grads=jax.grad(loss)(state.params, x)))
    state = TrainState.create(apply_fn=None, params=new_params(), tx=ADAM)
    guarded = unchecked(limited(step, traceable), host=host())
    with pytest.warns(OutOfMemoryWarning) as seen:
        assert_equal_trees(guarded(state=state, x=X), step(state, X))
    assert "it updates argument 'state'" in str(seen[-1].message)


def new_model(optimiser=ADAM):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.relu, nnx.Linear(8, 8, rngs=rngs))
    return model, nnx.Optimizer(model, optimiser, wrt=nnx.Param)


def nnx_step(model, optimizer, x):
    optimizer.update(model, nnx.grad(lambda model: jnp.mean((model(x) - Y) ** 2))(model))


@pytest.mark.parametrize("traceable", [True, False])
@pytest.mark.parametrize(
    "step", [nnx.jit(nnx_step), nnx.jit(nnx_step, donate_argnums=(0, 1))], ids=["jit", "donated"]
)
def test_an_adam_step_with_nnx_applies_the_plain_update(step, traceable):
    got, want = new_model(), new_model()
    guarded = unchecked(limited(step, traceable), host=host())
    guarded(*got, jnp.array(X))
    step(*want, X)
    assert_equal_trees(nnx.state(got), nnx.state(want))
    assert_went_to_the_cpu(guarded)


def test_a_step_that_closes_over_its_model_and_optimiser_applies_the_plain_update():
    (model, optimizer), want, step = new_model(), new_model(), nnx.jit(nnx_step)
    guarded = unchecked(
        lambda x: only_if(anywhere_else, functools.partial(step, model, optimizer))(x), host=host()
    )
    guarded(jnp.array(X))
    step(*want, X)
    assert_equal_trees(nnx.state((model, optimizer)), nnx.state(want))
    assert_went_to_the_cpu(guarded)


@pytest.mark.parametrize(("traceable", "rung"), [(True, "cpu"), (False, "bfloat16")])
def test_an_nnx_update_too_small_for_bfloat16_to_show_is_not_lost(traceable, rung):
    def decay(model, x):
        model.kernel[...] *= 0.9999

    model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    want = model.kernel[...] * 0.9999
    guarded = unchecked(limited(decay, traceable), host=host())
    guarded(model, jnp.array(X))
    np.testing.assert_array_equal(model.kernel[...], want, strict=True)
    assert guarded.last_report().rung == rung


def test_running_statistics_keep_their_precision_while_the_rest_is_cast():
    class Counter(nnx.Module):
        def __init__(self):
            self.weight = nnx.Param(jnp.ones(2))
            self.total = nnx.BatchStat(jnp.float32(1001))  # bfloat16 has only 1000 and 1004

    seen = []

    @nnx.jit
    def count(counter, x):
        seen.append((counter.weight.dtype, x.dtype))
        counter.total[...] += x @ counter.weight[...]

    counter = Counter()
    unchecked(only_if(in_bfloat16, count))(counter, jnp.ones(2))
    assert (counter.total[...], seen[-1]) == (1003, (jnp.bfloat16, jnp.bfloat16))


UPDATES = {
    "a large gradient step": lambda w, x: w - jax.grad(lambda w: jnp.sum((x @ w) ** 2))(w),
    "a moving average": lambda w, x: 0.5 * w + 0.5 * jnp.sin(x),
    "a projected step": lambda w, x: jnp.clip(w + 0.5 * (x @ w), -1, 1),
    "a normalised step": lambda w, x: (w - 1e-3 * x) / jnp.linalg.norm(w - 1e-3 * x) * jnp.linalg.norm(w),
    "a proximal step": lambda w, x: jnp.sign(w - 1e-3 * x) * jax.nn.relu(abs(w - 1e-3 * x) - 1e-4),
    "a multiplicative step": lambda w, x: w * jnp.exp(-1e-3 * x),
    "a small sum": lambda w, x: w + jnp.sin(1e-3 * x),
    "a decay": lambda w, x: w * 0.999,
    "a written row": lambda w, x: w.at[0, :2].set(x[0, :2] / 9),
    "a loop": lambda w, x: jax.lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] - x), (0, w))[1],
}


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_a_bare_array_that_is_updated_is_not_rounded(update):
    update = jax.jit(update)
    guarded = unchecked(only_if(anywhere_else, update), host=host())
    assert_equal_trees(guarded(jnp.array(W), jnp.array(X)), update(W, X))
    assert_went_to_the_cpu(guarded)


@pytest.mark.parametrize("traceable", [True, False])
def test_an_accumulator_that_starts_at_zero_is_not_rounded(traceable):
    def accumulate(totals, x):
        return {"sum": totals["sum"] + x.sum(0)}

    guarded = unchecked(limited(accumulate, traceable), host=host())
    assert_equal_trees(guarded({"sum": jnp.zeros(8)}, jnp.array(X)), {"sum": jnp.array(X).sum(0)})


def test_a_bare_array_is_not_rounded_by_a_step_that_cannot_be_traced():
    guarded = unchecked(limited(lambda w, x: w - 1e-4 * x, traceable=False), host=host())
    assert_equal_trees(guarded(jnp.array(W), jnp.array(X)), jnp.array(W) - 1e-4 * jnp.array(X))


def with_penalty(params, x):
    return loss(params, x) + 0.1 * jnp.sum(params["w"] ** 2), x.sum()


COMPUTATIONS = {
    "a multiple": lambda params, x: x * 2,
    "a multiple of a dict": lambda params, x: jax.tree.map(lambda w: w * 2, params),
    "a multiple added": lambda params, x: x * 2 + params["w"].T,
    "a constant added": lambda params, x: x + jnp.ones(x.shape, x.dtype),
    "a square matrix product": lambda params, x: x @ x.T,
    "a residual block": lambda params, x: x + jax.nn.gelu(x @ params["w"]) @ params["v"],
    "a gradient": jax.value_and_grad(with_penalty, has_aux=True),
    "a gradient by the input": lambda params, x: jax.grad(lambda x: jnp.mean((x - params["w"]) ** 2))(x),
}


@pytest.mark.parametrize("fn", COMPUTATIONS.values(), ids=COMPUTATIONS)
def test_a_function_that_only_computes_from_its_inputs_is_cast(fn):
    def even_when_traced(params, x):
        if x.dtype == jnp.float32:
            exhaust()
        return fn(params, x)

    fn = jax.jit(fn)
    for function in (only_if(in_bfloat16, fn), even_when_traced):
        guarded = unchecked(function)
        guarded(new_params(), jnp.array(X))
        assert guarded.last_report().rung == "bfloat16"


def test_the_weights_of_an_nnx_module_are_cast_even_if_tracing_runs_out_of_memory():
    @unchecked
    def predict(model, x):
        if model.kernel.dtype == jnp.float32:
            exhaust()
        return nnx.jit(type(model).__call__)(model, x)

    predict(nnx.Linear(8, 8, rngs=nnx.Rngs(0)), jnp.array(X))
    assert predict.last_report().rung == "bfloat16"


def test_weights_that_pass_through_unchanged_come_back_unrounded():
    guarded = unchecked(only_if(in_bfloat16, jax.jit(lambda params, x: (params, loss(params, x)))))
    assert_equal_trees(guarded(new_params(), jnp.array(X))[0], new_params())


def test_state_named_in_keep_precision_gives_mixed_precision():
    params = new_params()
    guarded = unchecked(only_if(in_bfloat16, adam_step), keep_precision=(0, 1))
    rounded_batch = jnp.array(X, jnp.bfloat16)
    assert_equal_trees(
        guarded(params, ADAM.init(params), X), adam_step(params, ADAM.init(params), rounded_batch)
    )


@pytest.mark.parametrize("cpu", [True, False])
def test_a_step_that_the_cpu_cannot_take_runs_in_mixed_precision(cpu):
    params = new_params()
    want = adam_step(params, ADAM.init(params), jnp.array(X, jnp.bfloat16))
    guarded = unchecked(only_if(in_bfloat16, adam_step), cpu=cpu, remember=True)
    with pytest.warns(OutOfMemoryWarning) as seen:
        assert_equal_trees(guarded(params, ADAM.init(params), X), want)
    assert "in mixed precision" in str(seen[-1].message)
    assert_equal_trees(guarded(params, ADAM.init(params), X), want)
    assert guarded.last_report() == GuardReport("bfloat16", caveat="unchecked: computed in bfloat16")


def test_an_nnx_step_that_the_cpu_cannot_take_runs_in_mixed_precision():
    got, want, step = new_model(), new_model(), nnx.jit(nnx_step)
    unchecked(only_if(in_bfloat16, step), cpu=False)(*got, jnp.array(X))
    step(*want, jnp.array(X, jnp.bfloat16))
    assert_equal_trees(nnx.state(got), nnx.state(want))


def test_float64_state_is_not_rounded_to_float32():
    with jax.enable_x64(), pytest.raises(OutOfMemoryError, match="float32: it updates argument 0"):
        step = only_if(lambda given: given[0].dtype != "float64", lambda w, g: w - 1e-9 * g)
        unchecked(step)(jnp.ones(2), jnp.ones(2))


def test_every_remembered_step_is_exact():
    guarded = unchecked(only_if(anywhere_else, adam_step), host=host(), remember=True)
    got = want = new_params(), ADAM.init(new_params())
    for _ in range(3):
        got, want = guarded(*got, X)[:2], adam_step(*want, X)[:2]
    assert_equal_trees(got, want)
    assert (guarded.last_report().rung, guarded.last_report().failures) == ("cpu", ())


def test_a_step_that_is_within_the_tolerance_is_still_not_rounded():
    guarded = unchunked(only_if(anywhere_else, adam_step), host=host(), tolerance=1.0)
    args = new_params(), ADAM.init(new_params()), jnp.array(X)
    assert_equal_trees(guarded(*args), adam_step(*args))
    assert_went_to_the_cpu(guarded)


def test_a_ref_is_not_written_in_lower_precision():
    total = jax.new_ref(jnp.zeros(8))

    def accumulate(x):
        total[...] += x.sum(0)

    with pytest.raises(OutOfMemoryError, match="bfloat16: it updates `self` or a `Ref`"):
        unchecked(only_if(in_bfloat16, accumulate), cpu=False)(jnp.array(X))
    assert not total[...].any()
