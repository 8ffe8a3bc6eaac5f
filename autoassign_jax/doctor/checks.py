"""Checks on the first device. Each returns what it found, or raises."""

import dataclasses
import time
import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from autoassign_jax.config.model import ModelConfig
from autoassign_jax.config.training import Config
from autoassign_jax.guard import OutOfMemoryWarning, oom_guard
from autoassign_jax.losses.autoassign import autoassign_loss
from autoassign_jax.mmdet.checkpoint import read_checkpoint
from autoassign_jax.models.autoassign import AutoAssign
from autoassign_jax.models.tensors import tensors_of
from autoassign_jax.structures import Batch, CenterPrior, HeadOutputs, Targets
from autoassign_jax.training.compiled_step import CompiledStep
from autoassign_jax.training.memory import fitted
from autoassign_jax.training.step import MemoryPlan

TOLERANCE = 1e-4
"""Of an array's difference from mmdetection's, as a share of its largest value."""
TOO_MANY_FLOATS = 2**48
"""One pebibyte."""
IMAGES, BOXES, TIMED_STEPS, RATE = 2, 7, 5, 1e-5
FULL_SHAPE, CPU_SHAPE = (800, 1344), (256, 384)


class CheckError(Exception):
    """A result is wrong."""


def loss_numbers() -> str:
    case = np.load(_reference("loss_typical.npz"))
    targets = Targets(case["gt_boxes"], case["gt_labels"], case["gt_valid"])

    def inputs(prefix: str) -> tuple[HeadOutputs, CenterPrior]:
        return _head_outputs(case, prefix), CenterPrior(
            case[f"{prefix}prior_mean"], case[f"{prefix}prior_sigma"]
        )

    def total(inputs: tuple[HeadOutputs, CenterPrior]) -> Any:
        losses = autoassign_loss(*inputs, targets)
        return losses.total, losses

    found = jax.jit(jax.grad(total, has_aux=True))(inputs(""))
    return _compared(found, (inputs("grad_"), [case[f"loss_{term}"] for term in found[1]._fields]))


def network_numbers() -> str:
    case = np.load(_reference("tiny_pytorch.npz"))
    model = read_checkpoint(_reference("tiny_pytorch.pth"), Config()).model
    image, (_, height, width, _) = case["image"], case["network_input"].shape
    padded = np.pad(image, [(0, height - image.shape[0]), (0, width - image.shape[1]), (0, 0)])
    with jax.default_matmul_precision("highest"):
        found = jax.jit(model)(padded[None], np.array([image.shape[:2]], np.int32))
    return _compared(found, _head_outputs(case, ""))


def guard_recovers() -> str:
    def on_small_device(x: jax.Array) -> jax.Array:
        if x.dtype == jnp.float32 and not isinstance(x, jax.core.Tracer):
            jnp.zeros(TOO_MANY_FLOATS).block_until_ready()
        return (x[:, None] * x[None]).max(1)

    x = jnp.linspace(0, 2, 256)
    for expected, tolerance in (("chunks", 0), ("bfloat16", 0.02)):
        guarded = oom_guard(on_small_device, chunks=expected == "chunks")
        with warnings.catch_warnings(action="ignore", category=OutOfMemoryWarning):
            result = guarded(x)
        report = guarded.last_report()
        rung = report and report.rung
        is_right = np.allclose(result, 2 * x, rtol=tolerance, atol=0)
        if (rung, result.dtype, result.devices()) != (expected, x.dtype, x.devices()) or not is_right:
            raise CheckError(f"the rung {rung} gave {result!r} on {result.devices()}")
    return "it knew the device's error, and recovered in chunks and in bfloat16"


def step_speed(dtype: str) -> str:
    """The recipe's step on noise. A CPU gets smaller images."""
    device, rng = jax.local_devices()[0], np.random.default_rng(0)
    shape = CPU_SHAPE if device.platform == "cpu" else FULL_SHAPE
    corners = rng.uniform(0, min(shape) / 2, (IMAGES, BOXES, 2)).astype(np.float32)
    labels = np.zeros((IMAGES, BOXES), np.int32)
    targets = Targets(np.concatenate([corners, corners + min(shape) / 3], axis=2), labels, labels == 0)
    images = rng.integers(0, 256, (IMAGES, *shape, 3), np.uint8)
    batch = Batch(images, np.array([shape] * IMAGES, np.int32), targets, np.arange(IMAGES, dtype=np.int32))

    model = AutoAssign(ModelConfig(dtype=dtype), rngs=nnx.Rngs(0))  # type: ignore[arg-type]
    step = CompiledStep(
        Config(batch_size=IMAGES), model.config, MemoryPlan(micro_batch_size=IMAGES), devices=[device]
    )
    step = fitted(step, shape, BOXES)
    (batch,) = step.prefetch([batch])
    state, metrics = jax.block_until_ready(step(step.new_state(tensors_of(model)), batch, RATE, 0))
    started = time.perf_counter()
    for _ in range(TIMED_STEPS):
        state, metrics = step(state, batch, RATE, 0)
    if not metrics.applied:  # which waits for the device
        raise CheckError("the loss or its gradient is not finite")
    seconds = (time.perf_counter() - started) / TIMED_STEPS
    was_fitted = step.memory != MemoryPlan(micro_batch_size=IMAGES)
    plan = f", with {dataclasses.asdict(step.memory)}" * was_fitted
    return f"{IMAGES / seconds:.3g} images/s, in batches of {IMAGES} x {shape[0]} x {shape[1]}{plan}"


def _head_outputs(case: Any, prefix: str) -> HeadOutputs:
    levels = range(len(ModelConfig().strides))
    return HeadOutputs(*(tuple(case[f"{prefix}{name}_{n}"] for n in levels) for name in HeadOutputs._fields))


def _compared(found: Any, wanted: Any) -> str:
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True)
    worst = np.max([abs(np.asarray(x) - y).max() / (abs(y).max() or 1) for x, y in pairs])
    if not worst <= TOLERANCE:
        raise CheckError(f"it differs from mmdetection by {worst:.1e}, and {TOLERANCE:.0e} is allowed")
    return f"within {worst:.1e} of mmdetection"


def _reference(name: str) -> Path:
    """The installed package holds these files of tests/golden."""
    installed = Path(__file__).with_name(name)
    return installed if installed.exists() else Path(__file__).parents[2] / "tests" / "golden" / name
