"""What `autoassign doctor` reports: the versions and devices, and checks on the first device.

The report is meant to be passed on, so it has no path, user name or host name.
"""

import collections
import dataclasses
import functools
import importlib.metadata
import os
import platform
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from autoassign_jax.config.model import ModelConfig
from autoassign_jax.config.training import Config
from autoassign_jax.data.prefetch import usable_cores
from autoassign_jax.geometry import Grid
from autoassign_jax.guard import OutOfMemoryWarning, oom_guard
from autoassign_jax.inference.detector import Detector
from autoassign_jax.losses.autoassign import autoassign_loss
from autoassign_jax.models.autoassign import AutoAssign
from autoassign_jax.models.tensors import tensors_of
from autoassign_jax.ops.process import free_bytes
from autoassign_jax.structures import Batch, CenterPrior, HeadOutputs, Targets
from autoassign_jax.training.compiled_step import CompiledStep, fitted
from autoassign_jax.training.step import MemoryPlan

TOLERANCE = 1e-4
"""Of an array's difference from mmdetection's, as a share of its largest value."""
TOO_MANY_FLOATS = 2**48
"""One pebibyte."""
IMAGES, BOXES, TIMED_STEPS, RATE = 2, 7, 5, 1e-5
FULL_SHAPE, CPU_SHAPE = (800, 1344), (256, 384)

_PACKAGES = ("autoassign-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
_PLUGINS = ("jax-cuda", "jax-rocm", "jax-metal", "libtpu", "nvidia-cudnn", "nvidia-nccl")
_SETTINGS = ("JAX_PLATFORMS", "JAX_DEFAULT_MATMUL_PRECISION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


class CheckError(Exception):
    """A result is wrong."""


def report(*, times_step: bool) -> bool:
    """Whether every check passes. Each line is printed at once, so a crash leaves those before it."""
    for name, value in _versions().items():
        print(f"{name}: {value}", flush=True)
    if not _passes("Devices", _devices):
        return False
    checks: dict[str, Callable[[], str]] = {
        "Loss and gradients": _loss_numbers,
        "Network": _network_numbers,
        "oom_guard": _guard_recovers,
    }
    if times_step:
        checks["Training step in float32"] = functools.partial(_step_speed, "float32")
    if times_step and jax.default_backend() != "cpu":
        checks["Training step in bfloat16"] = functools.partial(_step_speed, "bfloat16")
    results = [_passes(name, check) for name, check in checks.items()]
    return all(results)


def _passes(name: str, check: Callable[[], str]) -> bool:
    """A check returns what it found, or raises."""
    try:
        print(f"{name}: {check()}", flush=True)
    except Exception as error:  # whatever the driver or the compiler raises is the finding
        message = " ".join(str(error).replace(str(Path.home()), "~").split())
        print(f"{name}: FAILED with {type(error).__name__}: {message}", flush=True)
        return False
    return True


def _versions() -> dict[str, str]:
    installed = {
        (package.name or "").lower().replace("_", "-"): package.version
        for package in importlib.metadata.distributions()
    }
    names = *_PACKAGES, *sorted(name for name in installed if name.startswith(_PLUGINS))
    return {
        "System": f"{platform.system()} {platform.machine()}, {usable_cores()} cores",
        "Python": platform.python_version(),
        **{name: installed.get(name, "not installed") for name in names},
        **{name: os.environ[name] for name in _SETTINGS if name in os.environ},
    }


def _devices() -> str:
    kinds = collections.Counter(device.device_kind for device in jax.local_devices())
    text = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    free = free_bytes(jax.local_devices()[0])
    if free is not None:
        text += f", with {free / 2**30:.1f} GiB free on the first"
    if jax.default_backend() == "cpu" and Path("/dev/nvidiactl").exists():
        text += '. JAX does not use the NVIDIA GPU: install ".[cuda]" or ".[cuda13]"'
    return text


def _loss_numbers() -> str:
    case = np.load(_reference("loss_typical.npz"))
    targets = Targets(case["gt_boxes"], case["gt_labels"], case["gt_valid"])

    def inputs(prefix: str) -> tuple[HeadOutputs, CenterPrior]:
        prior = CenterPrior(case[f"{prefix}prior_mean"], case[f"{prefix}prior_sigma"])
        return _head_outputs(case, prefix), prior

    def total(inputs: tuple[HeadOutputs, CenterPrior]) -> Any:
        losses = autoassign_loss(*inputs, targets)
        return losses.total, losses

    gradients, losses = jax.jit(jax.grad(total, has_aux=True))(inputs(""))
    wanted_losses = [case[f"loss_{term}"] for term in losses._fields]
    return _compared((gradients, losses), (inputs("grad_"), wanted_losses))


def _network_numbers() -> str:
    case = np.load(_reference("tiny_pytorch.npz"))
    model = Detector.load(_reference("tiny_pytorch.pth")).model
    image = case["image"]
    _, height, width, _ = case["network_input"].shape
    padded = np.pad(image, [(0, height - image.shape[0]), (0, width - image.shape[1]), (0, 0)])
    with jax.default_matmul_precision("highest"):
        found = jax.jit(model)(padded[None], np.array([image.shape[:2]], np.int32))
    return _compared(found, _head_outputs(case, ""))


def _guard_recovers() -> str:
    def on_small_device(x: jax.Array) -> jax.Array:
        if x.dtype == jnp.float32 and not isinstance(x, jax.core.Tracer):
            jnp.zeros(TOO_MANY_FLOATS).block_until_ready()
        return (x[:, None] * x[None]).max(1)

    x = jnp.linspace(0, 2, 256)
    for expected, tolerance in (("chunks", 0), ("bfloat16", 0.02)):
        guarded = oom_guard(on_small_device, chunks=expected == "chunks")
        with warnings.catch_warnings(action="ignore", category=OutOfMemoryWarning):
            result = guarded(x)
        recovery = guarded.last_report()
        rung = recovery and recovery.rung
        is_right = np.allclose(result, 2 * x, rtol=tolerance, atol=0)
        if (rung, result.dtype, result.devices()) != (expected, x.dtype, x.devices()) or not is_right:
            raise CheckError(f"the fallback {rung} gave {result!r} on {result.devices()}")
    return "it knew the device's error, and recovered in chunks and in bfloat16"


def _step_speed(dtype: Literal["float32", "bfloat16"]) -> str:
    """The COCO config's step on noise. A CPU gets smaller images."""
    device, rng = jax.local_devices()[0], np.random.default_rng(0)
    shape = CPU_SHAPE if device.platform == "cpu" else FULL_SHAPE
    corners = rng.uniform(0, min(shape) / 2, (IMAGES, BOXES, 2)).astype(np.float32)
    labels = np.zeros((IMAGES, BOXES), np.int32)
    targets = Targets(np.concatenate([corners, corners + min(shape) / 3], axis=2), labels, labels == 0)
    images = rng.integers(0, 256, (IMAGES, *shape, 3), np.uint8)
    batch = Batch(images, np.array([shape] * IMAGES, np.int32), targets, np.arange(IMAGES, dtype=np.int32))

    model = AutoAssign(ModelConfig(dtype=dtype), rngs=nnx.Rngs(0))
    unsplit = MemoryPlan(micro_batch_size=IMAGES)
    step = CompiledStep(Config(batch_size=IMAGES), model.config, unsplit, devices=[device])
    step = fitted(step, batch)
    (batch,) = step.prefetch([batch])
    state, metrics = jax.block_until_ready(step(step.new_state(tensors_of(model)), batch, RATE, 0))
    started = time.perf_counter()
    for _ in range(TIMED_STEPS):
        state, metrics = step(state, batch, RATE, 0)
    if not metrics.applied:  # which waits for the device
        raise CheckError("the loss or its gradient is not finite")
    seconds = (time.perf_counter() - started) / TIMED_STEPS
    plan = "" if step.memory == unsplit else f", with {dataclasses.asdict(step.memory)}"
    return f"{IMAGES / seconds:.3g} images/s, in batches of {IMAGES} x {shape[0]} x {shape[1]}{plan}"


def _head_outputs(case: Any, prefix: str) -> HeadOutputs:
    levels = range(len(ModelConfig().strides))
    names = "cls_logits", "box_distances", "objectness_logits"
    cls_logits, box_distances, objectness_logits = (
        tuple(case[f"{prefix}{name}_{level}"] for level in levels) for name in names
    )
    return HeadOutputs(cls_logits, box_distances, objectness_logits, grid=Grid())


def _compared(found: Any, wanted: Any) -> str:
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True)
    worst = np.max([abs(np.asarray(x) - y).max() / (abs(y).max() or 1) for x, y in pairs])
    if not worst <= TOLERANCE:
        raise CheckError(f"it differs from mmdetection by {worst:.1e}, and {TOLERANCE:.0e} is allowed")
    return f"within {worst:.1e} of mmdetection"


def _reference(name: str) -> Path:
    """The installed package holds these files of tests/golden."""
    installed = Path(__file__).with_name("doctor") / name
    return installed if installed.exists() else Path(__file__).parents[1] / "tests" / "golden" / name
