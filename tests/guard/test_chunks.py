"""The chunks fallback gives the plain call's result, from a program in which nothing large is whole."""

import collections
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from autoassign_jax import GuardReport, OutOfMemoryError, oom_guard
from tests.guard.programs import STEPS, random_program
from tests.guard.shortage import assert_close, exhaust, expects_fallbacks, never, normal, only_if, rungs_tried

pytestmark = expects_fallbacks
POINTS, OTHERS = normal(512, 4), normal(384, 4)
SGD = optax.sgd(0.1, momentum=0.9)


def in_chunks(fn, **options):
    """`fn` on a device where nothing but chunks can run."""
    return oom_guard(only_if(never, fn), retry=False, bfloat16=False, cpu=False, **options)


@pytest.fixture
def compiled(monkeypatch):
    """The programs that are compiled to be analysed."""
    programs, original = [], jax.stages.Lowered.compile
    monkeypatch.setattr(
        jax.stages.Lowered, "compile", lambda self: programs.append(original(self)) or programs[-1]
    )
    return programs


def temporary_bytes(program):
    return program.memory_analysis().temp_size_in_bytes


def density(points, others, width=1.0):
    return jnp.exp(-((points[:, None] - others[None]) ** 2).sum(-1) / width).mean(1)


@pytest.mark.slow
@pytest.mark.parametrize("block", range(4))
def test_random_programs_give_the_plain_result(block):
    seeds, stepped_aside = range(block, 2 * len(STEPS), 4), []
    for seed in seeds:
        fn, args, names = random_program(seed)
        try:
            got = in_chunks(jax.jit(fn))(*args)
        except OutOfMemoryError as error:  # three steps can leave no axis to cut along
            assert "chunks gain nothing" in error.failures[-1].error, names
            stepped_aside.append(names)
        else:
            assert_close(got, jax.jit(fn)(*args), 1e-4)
    assert len(stepped_aside) <= len(seeds) // 8


def attention(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def contrastive_loss(a, b):
    logits = a @ b.T
    return -sum(jnp.diag(jax.nn.log_softmax(logits, axis)).mean() for axis in (0, 1))


def leave_one_out(x):
    distances = ((x[:, None] - x[None]) ** 2).sum(-1)
    return jnp.fill_diagonal(distances, jnp.inf, inplace=False).argmin(1)


def picked_log_probability(weights, x):
    return jax.nn.log_softmax(x @ weights)[jnp.arange(len(x)), jnp.arange(len(x)) * 3].mean()


CALLS = {
    "leave-one-out neighbours": (leave_one_out, [POINTS]),
    "a symmetrised matrix": (lambda a, b: (lambda s: (s + s.T).max(1))(jnp.tanh(a @ b.T)), [POINTS, -POINTS]),
    "the gradient of attention": (
        jax.grad(lambda *qkv: (attention(*qkv) ** 2).sum(), (0, 1, 2)),
        [normal(1, 512, 2, 4, seed=seed) for seed in range(3)],
    ),
    "a contrastive loss": (jax.value_and_grad(contrastive_loss), [POINTS, POINTS[::-1]]),
    "a prime number of rows": (jax.value_and_grad(picked_log_probability), [normal(4, 2000), normal(509, 4)]),
    "sampling": (lambda x: jax.random.categorical(jax.random.key(1), x, shape=(700,)), [normal(600)]),
    "the five nearest in many dimensions": (
        lambda x: jnp.argsort(jnp.linalg.norm(x[:, None] - x[None], axis=-1))[:, :5],
        [normal(512, 32)],
    ),
    "keys as a result": (
        lambda keys, x: jax.vmap(jax.random.fold_in)(keys, (x @ x.T).argmax(1)),
        [jax.random.split(jax.random.key(0), 512), POINTS],
    ),
    "a matrix inside a loop": (
        lambda a: jax.lax.fori_loop(0, 3, lambda _, u: -jax.nn.logsumexp(a @ a.T + u, 1), a[:, 0]),
        [POINTS],
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_needs_an_eighth_of_its_memory_and_gives_the_same(name, compiled):
    fn, args = CALLS[name]
    assert_close(in_chunks(jax.jit(fn))(*args), jax.jit(fn)(*args))
    assert temporary_bytes(compiled[0]) < temporary_bytes(jax.jit(fn).lower(*args).compile()) / 8


def test_plain_python_around_nested_jits_keeps_its_structure_and_types():
    def fn(data, *, mode):
        values = jax.jit(lambda a: jax.jit(density)(a, data["others"]))(data["points"])
        return {"z": values.astype("float16"), "a": [mode, jnp.full(2, 1.0), data["points"]], "n": 3}

    data = {"points": POINTS, "others": OTHERS}
    guarded = oom_guard(only_if(never, fn))
    got, want = guarded(data, mode="text"), fn(data, mode="text")
    assert (guarded.last_report().rung, rungs_tried(guarded.last_report())) == ("chunks", ["plain", "retry"])
    assert (list(got), got["n"], got["a"][0]) == (["z", "a", "n"], 3, "text")
    assert got["a"][1].weak_type and got["a"][2] is POINTS and not got["z"].committed
    assert_close(got["z"], want["z"], 1e-3)


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_it_computes_in_the_calls_own_precision_on_its_own_device(dtype):
    def fn(x):
        return (abs(x[:, None] - x[None]) * 0.5 < 1).astype(x.dtype).sum(1), (x[:, None] * x[None]).sum(0)

    with jax.enable_x64():
        x = jax.device_put(
            (1.7e9 * (dtype == "float64") + np.arange(999) / 7).astype(dtype), jax.devices()[1]
        )
        got, want = in_chunks(fn)(x), fn(x)
        assert_close(got, want, 4 * float(jnp.finfo(dtype).eps))
        assert got[0].devices() == {jax.devices()[1]}


def test_what_numpy_computes_in_float64_is_not_rounded_first():
    def fn(scale, times):
        seconds = jnp.asarray(times - times[0])
        return (abs(seconds[:, None] - seconds[None]) < scale).sum(1)

    times = 1.7e9 + np.random.default_rng(0).uniform(0, 100, 500)

    def limited(scale, times):
        return only_if(never, lambda scale: fn(scale, times))(scale)

    assert_close(oom_guard(limited, cpu=False)(jnp.ones(()), times), fn(jnp.ones(()), times))


class Linen(nn.Module):
    batch_norm: bool

    @nn.compact
    def __call__(self, x):
        for layer in range(3):
            x = nn.Conv(8, (3, 3), use_bias=False)(x)
            x = nn.BatchNorm(use_running_average=False)(x) if self.batch_norm else nn.GroupNorm(2)(x)
            x = nn.Dropout(0.1, deterministic=False)(nn.gelu(x))
            x = nn.avg_pool(x, (2, 2), (2, 2)) if layer else x
        return nn.Dense(3)(x.reshape(len(x), -1))


IMAGES, LABELS = normal(64, 12, 12, 2), jnp.arange(64) % 3


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@pytest.mark.slow
@pytest.mark.parametrize("batch_norm", [False, True])
def test_a_linen_step_is_exact_with_dropout_and_with_batch_norm(batch_norm, compiled):
    model, key = Linen(batch_norm), jax.random.key(0)
    variables = jax.jit(model.init)({"params": key, "dropout": key}, IMAGES)

    @jax.jit
    def step(params, opt_state, images, labels):
        def loss(params):
            logits, new = model.apply(variables | {"params": params}, images, rngs=key, mutable="batch_stats")
            return cross_entropy(logits, labels), new

        (value, new), grads = jax.value_and_grad(loss, has_aux=True)(params)
        updates, opt_state = SGD.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, value, new

    args = variables["params"], SGD.init(variables["params"]), IMAGES, LABELS
    assert_close(in_chunks(step)(*args), step(*args), 1e-4)
    assert temporary_bytes(compiled[0]) < temporary_bytes(step.lower(*args).compile()) / 8


def test_the_gradient_of_a_deep_network_is_accumulated_in_one_loop(compiled):
    def loss(layers, x):
        for weights in layers:
            x = jnp.tanh(x @ weights)
        return (x**2).mean()

    widths = [4, 64, 8, 64, 2, 64, 64, 1]  # the narrow layers need no loop, and must not end it
    layers = [normal(*shape) / shape[0] ** 0.5 for shape in itertools.pairwise(widths)]
    assert_close(in_chunks(jax.grad(loss))(layers, normal(2048, 4)), jax.grad(loss)(layers, normal(2048, 4)))
    assert compiled[0].as_text().count(" while(") == 1


@pytest.mark.parametrize("transform", [nnx.jit, lambda step: step], ids=["jit", "eager"])
def test_an_nnx_step_updates_the_callers_objects_once(transform):
    def new():
        rngs = nnx.Rngs(0)
        norm, dropout = nnx.BatchNorm(64, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
        first = nnx.Linear(4, 64, use_bias=False, rngs=rngs)
        model = nnx.Sequential(first, norm, nnx.relu, dropout, nnx.Linear(64, 3, rngs=rngs))
        return model, nnx.Optimizer(model, SGD, wrt=nnx.Param)

    @transform
    def step(model, optimizer, x):
        value, grads = nnx.value_and_grad(lambda model: cross_entropy(model(x), jnp.arange(512) % 3))(model)
        optimizer.update(model, grads)
        return value

    got, want, guarded = new(), new(), in_chunks(step, remember=True)
    for _ in range(2):
        assert_close(guarded(*got, POINTS), step(*want, POINTS))
    assert_close(nnx.state(got), nnx.state(want), 1e-4)


def test_weights_that_a_call_only_reads_are_not_copied():
    model = nnx.Linear(4, 256, rngs=nnx.Rngs(0))
    kernel, forward = model.kernel.get_raw_value(), nnx.jit(lambda model, x: jnp.tanh(model(x)).sum(1))
    got = in_chunks(forward)(model, POINTS)
    assert model.kernel.get_raw_value() is kernel
    assert_close(got, forward(model, POINTS))


@pytest.mark.slow
def test_an_equinox_step_is_exact():
    eqx = pytest.importorskip("equinox")
    keys = jax.random.split(jax.random.key(0), 3)
    layers = [eqx.nn.Conv2d(2, 16, 3, key=keys[0]), eqx.nn.Lambda(jax.nn.relu), eqx.nn.MaxPool2d(2, 2)]
    layers += [
        eqx.nn.Conv2d(16, 4, 3, key=keys[1]),
        eqx.nn.Lambda(jnp.ravel),
        eqx.nn.Linear(36, 3, key=keys[2]),
    ]

    @eqx.filter_jit
    def step(model, images):
        grads = eqx.filter_grad(lambda model: cross_entropy(jax.vmap(model)(images), LABELS))(model)
        return eqx.apply_updates(model, jax.tree.map(jnp.negative, grads))

    args = eqx.nn.Sequential(layers), IMAGES.transpose(0, 3, 1, 2)
    assert_close(*(eqx.filter(fn(*args), eqx.is_array) for fn in (in_chunks(step), step)))


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: x * 2, "nothing that is large beside its result"),
        (lambda x: x @ x.T, "nothing that is large beside its result"),
        (lambda x: jnp.linalg.eigvalsh(x @ x.T, symmetrize_input=False), "no rule to cut eigh"),
    ],
)
def test_where_it_gains_nothing_it_says_why_and_steps_aside(fn, reason):
    with pytest.raises(OutOfMemoryError, match=f"chunks: chunks gain nothing: .*{reason}"):
        in_chunks(jax.jit(fn))(POINTS)


def test_it_steps_aside_for_what_a_trace_would_lose():
    history = []
    with pytest.raises(OutOfMemoryError, match="chunks: it stores a value"):
        in_chunks(lambda x: history.append(density(x, x)))(POINTS)
    with pytest.raises(OutOfMemoryError, match=r"chunks: it cannot be traced .*TracerBool"):
        in_chunks(lambda x: density(x, x) if x[0, 0] > 0 else x)(POINTS)


def test_a_module_that_a_helper_closes_over_survives_the_failed_trace():
    model, forward = nnx.MultiHeadAttention(1, 4, decode=False, rngs=nnx.Rngs(0)), nnx.jit(lambda m, x: m(x))
    want = forward(model, POINTS)
    with pytest.raises(OutOfMemoryError, match="pass its NNX objects as arguments"):
        in_chunks(lambda x: forward(model, x))(POINTS)
    assert_close(in_chunks(forward)(model, POINTS), want)


def test_changes_to_an_argument_reach_the_caller():
    def step(state):
        state["nested"]["value"] += density(state.pop("points"), OTHERS)

    state = {"points": POINTS, "nested": {"value": jnp.ones(512)}}
    in_chunks(step)(state)
    assert_close(state, {"nested": {"value": 1 + density(POINTS, OTHERS)}})


def test_callbacks_run_once_and_in_order():
    seen = []

    def fn(x):
        values = density(x, x)
        jax.debug.callback(lambda total: seen.append(float(total)), values.sum(), ordered=True)
        jax.debug.callback(lambda: seen.append("last"), ordered=True)
        return values

    in_chunks(jax.jit(fn))(POINTS)
    jax.effects_barrier()
    assert seen == [pytest.approx(density(POINTS, POINTS).sum()), "last"]


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("is_named", [False, True], ids=["by its input", "by out_shardings"])
def test_a_sharded_call_gets_the_plain_calls_sharding(axis_type, is_named):
    rows = NamedSharding(jax.make_mesh((2,), ("data",), axis_types=(axis_type,)), P("data"))
    fn, x = (
        (jax.jit(density, out_shardings=rows), POINTS)
        if is_named
        else (jax.jit(density), jax.device_put(POINTS, rows))
    )
    got, want = in_chunks(fn)(x, OTHERS), fn(x, OTHERS)
    assert_close(got, want)
    assert got.sharding.is_equivalent_to(want.sharding, 1)


def test_a_remembered_program_is_not_compiled_again_and_holds_no_stale_value(compiled):
    settings = {"others": OTHERS, "shift": 0.0, "reduce": jnp.sin}

    def fn(x, width):
        return settings["reduce"](density(x, settings["others"], width) + settings["shift"])

    guarded = in_chunks(fn, remember=True)
    guarded(POINTS, 1.0)
    count = len(compiled)
    settings.update(others=-OTHERS, shift=0.5)
    assert_close(guarded(POINTS * 2, 3.0), fn(POINTS * 2, 3.0))
    assert (guarded.last_report(), len(compiled)) == (GuardReport("chunks"), count)
    settings.update(reduce=jnp.cos)
    assert_close(guarded(POINTS, 1.0), fn(POINTS, 1.0))


def test_a_remembered_call_makes_jax_compile_nothing():
    events = collections.Counter()

    def count(event, _duration, **_):
        events[event] += 1

    guarded, widths = in_chunks(jax.jit(density), remember=True), [2.0, 3.0]
    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        for compiles in (True, False):
            events.clear()
            guarded(POINTS, OTHERS, widths.pop())
            assert bool(events["/jax/core/compile/backend_compile_duration"]) == compiles
    finally:
        jax.monitoring.unregister_event_duration_listener(count)


def test_chunks_follow_a_remembered_split_of_a_call_with_a_module():
    most_rows = 4

    def plain(model, x):
        y = model(x)
        return jnp.tanh(y[:, :, None] * y[:, None, :]).sum((1, 2))

    def on_shrinking_device(model, x):
        if not isinstance(x, jax.core.Tracer) and len(x) > most_rows:
            exhaust()
        return plain(model, x)

    model, x = nnx.Linear(4, 1024, rngs=nnx.Rngs(0)), jnp.ones((8, 4))
    guarded = oom_guard(on_shrinking_device, split={"x": 0}, cpu=False, remember=True)
    guarded(model, x)
    assert guarded.last_report().rung == "split"
    most_rows = 0
    assert_close(guarded(model, x), plain(model, x))
    assert guarded.last_report().rung == "chunks"
