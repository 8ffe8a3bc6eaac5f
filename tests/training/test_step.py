"""The training step against mmdetection's, and against itself under every memory plan."""

import dataclasses
import functools
import re

import jax
import jax.extend
import numpy as np
import pytest
from flax import nnx

import autoassign_jax as aa
from autoassign_jax.mmdet.names import to_mmdet
from autoassign_jax.models.tensors import names_of, tensors_of, with_weights
from autoassign_jax.structures import Batch
from autoassign_jax.training.compiled_step import CompiledStep
from autoassign_jax.training.optimizer import make_optimizer
from autoassign_jax.training.schedule import Schedule
from autoassign_jax.training.step import MemoryPlan, to_stored
from tests.losses.cases import random_case, recorded_targets
from tests.training.runs import TINY
from tests.weights.detectors import GOLDEN

pytestmark = pytest.mark.slow


def check_three_steps(checkpoint, steps, convolution, *, remat=False):
    case, model = (
        np.load(steps),
        aa.Detector.load(checkpoint, config=aa.ModelConfig(convolution=convolution)).model,
    )
    config = aa.Config(
        batch_size=2,
        optimizer=aa.OptimizerConfig(
            learning_rate=case["base_lr"].item(),
            momentum=case["momentum"].item(),
            weight_decay=case["weight_decay"].item(),
        ),
        schedule=aa.ScheduleConfig(warmup_steps=case["warmup_steps"].item()),
    )
    stepper = CompiledStep(config, model.config, MemoryPlan(micro_batch_size=1, remat=remat))
    sizes, indices = case["image_shape"].astype(np.int32), np.zeros(2, np.int32)
    (batch,) = stepper.prefetch([Batch(case["images"], sizes, recorded_targets(case), indices)])
    before, state = to_mmdet(model), stepper.new_state(tensors_of(model))
    for step in range(3):
        state, metrics = stepper(state, batch, Schedule.of(config, 100).learning_rate(step), 0)
        expected = [case[f"loss_{name}"][step] for name in ("pos", "neg", "center")]
        np.testing.assert_allclose(list(metrics.terms.values()), expected, rtol=1e-4)

    after = to_mmdet(with_weights(model, state.weights))
    moved = {name for name in after if not np.array_equal(after[name], before[name])}
    assert moved == set(case["trainable_names"])
    for name in moved:
        want = case[f"after/{name}"]
        assert np.linalg.norm(after[name] - want) <= 1e-2 * np.linalg.norm(want - before[name]), name


def test_three_steps_with_rematerialisation_match_mmdetection():
    check_three_steps(GOLDEN / "tiny_pytorch.pth", GOLDEN / "tiny_pytorch_steps.npz", "auto", remat=True)


@pytest.mark.parametrize("convolution", ["xla", "matmul"])
def test_three_steps_of_a_resnet_50_match_mmdetection(shared, convolution):
    check_three_steps(shared("golden/model_small.pth"), shared("golden/train_steps.npz"), convolution)


@functools.cache
def tiny_stepper(micro_batch_size):
    config = dataclasses.replace(aa.load_config(TINY), batch_size=8)  # 4 on each of the two devices
    return CompiledStep(config, config.model, MemoryPlan(micro_batch_size=micro_batch_size))


@functools.cache
def one_step(micro_batch_size, *, first_box=None):
    stepper = tiny_stepper(micro_batch_size)
    state = stepper.new_state(tensors_of(aa.AutoAssign(stepper.architecture, rngs=nnx.Rngs(0))))
    before, targets = to_stored(state), random_case(0, batch=8, size=(64, 64))[2]
    targets.valid[1:3] = False
    if first_box:
        targets.boxes[0, 0], targets.valid[0, 0] = first_box, True
    images = np.random.default_rng(0).integers(0, 256, (8, 64, 64, 3), np.uint8)
    (batch,) = stepper.prefetch(
        [Batch(images, np.full((8, 2), 60, np.int32), targets, np.zeros(8, np.int32))]
    )
    new, metrics = stepper(state, batch, 1.0, 0.5)
    assert all(x.is_deleted() for x in jax.tree.leaves(state.params))
    return before, to_stored(new), metrics


@pytest.mark.parametrize("size", [1, 2])
def test_micro_batches_give_the_update_of_the_whole_batch(size):
    (before, want, whole), (_, got, parts) = one_step(4), one_step(size)
    np.testing.assert_allclose(list(parts.terms.values()), list(whole.terms.values()), rtol=1e-5)
    assert whole.applied and whole.gradient_norm > 0.1
    for name in want:
        assert abs(got[name] - want[name]).max() <= 1e-4 * abs(want[name] - before[name]).max() + 1e-6, name


def test_a_step_that_is_not_finite_changes_nothing():
    before, after, metrics = one_step(4, first_box=(np.nan, 8, 40, 40))
    assert not metrics.applied
    for name in before:
        np.testing.assert_array_equal(after[name], before[name], err_msg=name)


def test_the_devices_add_up_their_gradients_once_however_many_micro_batches_there_are():
    stepper = tiny_stepper(1)
    traced = stepper.trace(Batch.abstract(8, (64, 64), 8))

    def summed(jaxpr, times):
        for equation in jaxpr.eqns:
            if equation.primitive.name.startswith("psum"):
                yield times * sum(x.aval.size for x in equation.invars)
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from summed(inner, times * equation.params.get("length", 1))

    parameters = sum(np.prod(x.shape) for x in traced.args_info[0][0].params.values())
    assert parameters <= sum(summed(traced.jaxpr.jaxpr, 1)) < parameters + 20


def test_muon_evens_out_a_kernels_singular_values_and_leaves_the_rest_to_adam():
    config = aa.ModelConfig(
        backbone=aa.BackboneConfig(weights=None, depth=18, width=4), channels=32, num_classes=3
    )
    model, rng = aa.AutoAssign(config, rngs=nnx.Rngs(0)), np.random.default_rng(0)
    params = {name: x for name, x in tensors_of(model).items() if name in names_of(model, nnx.Param)}
    grads = {name: rng.normal(size=x.shape).astype(np.float32) for name, x in params.items()}
    tower = next(name for name, x in params.items() if x.shape == (3, 3, 32, 32))
    grads[tower] *= np.geomspace(1, 20, 32, dtype=np.float32)[None, None, None]
    optimizer = make_optimizer(model, aa.OptimizerConfig(name="muon", weight_decay=0), 0.1)
    updates, _ = jax.jit(optimizer.update)(grads, optimizer.init(params), params)

    left, _, right = np.linalg.svd(grads[tower].reshape(-1, 32), full_matrices=False)
    along_gradient = left.T @ np.reshape(updates[tower], (-1, 32)) @ right.T / (-0.1 * 0.2 * len(left) ** 0.5)
    np.testing.assert_allclose(along_gradient, np.eye(32), atol=0.35)  # the iteration stops at 0.68 to 1.2
    sizes = updates["head.classes.kernel"] / -np.sign(grads["head.classes.kernel"])
    assert sizes.min() > 0.1 and sizes.std() < 1e-4


@pytest.mark.parametrize(("platform", "dtype"), [("cuda", "float32"), ("tpu", "bfloat16")])
def test_the_step_lowers_for_accelerators_with_native_convolutions_and_no_callback(platform, dtype):
    model = aa.ModelConfig(backbone=aa.BackboneConfig(depth=18), tower_depth=1, dtype=dtype)
    stepper = CompiledStep(aa.Config(batch_size=2), model, MemoryPlan(micro_batch_size=1))
    lowered = stepper.trace(Batch.abstract(2, (256, 256), 8)).lower(lowering_platforms=(platform,))
    text = lowered.as_text()
    convolutions = re.findall(r"stablehlo\.convolution.*x(\w+)>", text)
    assert set(convolutions) == {"bf16" if dtype == "bfloat16" else "f32"}
    assert not re.search(r"custom_call @\w*callback|inlineable =", text)
    assert not re.search(r"dot_general.*[<x](64|128|256|512)x", text)  # none is over channels
    assert {x.dtype.name for x in jax.tree.leaves(lowered.out_info)} == {"float32", "bool"}
