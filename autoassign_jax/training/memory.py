"""Fitting the step into memory: a first choice from its analysis, and remedies if it runs out anyway."""

import logging
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax

from autoassign_jax.config.training import Config
from autoassign_jax.guard.classify import is_out_of_memory
from autoassign_jax.guard.ladder import OutOfMemoryError, Rung, climb
from autoassign_jax.training.free_memory import free_bytes
from autoassign_jax.training.hosts import gather, largest_divisor, training_devices
from autoassign_jax.training.step import MemoryPlan
from autoassign_jax.training.stepper import Stepper

logger = logging.getLogger(__name__)

T = TypeVar("T")

USABLE_SHARE = 0.8
"""The share of the free memory that a step may plan to use. The rest is for data, evaluation and saves."""
SHRINK = 2
"""What the micro-batch is divided by after memory has run out."""
CPU_PIXELS = 1_100_000
"""A CPU gets no faster with more pixels than this in a micro-batch."""
_ADVICE = "Free the device and go on, or start a new run with a lower data.resize or a smaller model."


def preferred_plan(config: Config, shape: tuple[int, int]) -> MemoryPlan:
    """What the config asks for, or else what is fastest, if memory were no object."""
    devices = training_devices(config.batch_size)
    share = config.batch_size // len(devices)
    fastest = CPU_PIXELS // math.prod(shape) if devices[0].platform == "cpu" else share
    size = largest_divisor(share, at_most=min(config.runtime.micro_batch_size or fastest, share))
    return MemoryPlan(micro_batch_size=size, remat=config.runtime.remat)


def fitted(stepper: Stepper, shape: tuple[int, int], boxes: int) -> Stepper:
    """`stepper`, or one that gives the same result in less memory if its largest step would not fit.

    On a CPU this is the only protection: the kernel kills a process rather than refuse it memory.
    """
    while True:
        excess, memory = max(gather(_excess(stepper, shape, boxes))), stepper.memory
        if excess <= 1 or (memory.micro_batch_size == 1 and memory.remat):
            return stepper
        description, stepper = _exact_remedy(stepper, shrink=excess)
        logger.warning("The step needs more memory than it can have: going on %s.", description)


def _excess(stepper: Stepper, shape: tuple[int, int], boxes: int) -> float:
    """What the step needs, as a multiple of what it may have."""
    try:
        analysis = stepper.compiled(shape, boxes).memory_analysis()
    except jax.errors.JaxRuntimeError as error:  # a TPU's compiler refuses what does not fit
        if is_out_of_memory(error):
            return SHRINK
        raise
    devices = stepper.mesh.local_devices
    free = free_bytes(devices[0])
    need = analysis.temp_size_in_bytes + analysis.argument_size_in_bytes if analysis else 0
    need *= len(devices) if stepper.platform == "cpu" else 1
    return 0 if free is None else need / max(USABLE_SHARE * free, 1)


def recovering(run: Callable[[Stepper], T], stepper: Stepper) -> T:
    """`run(stepper)`, and again with one remedy after another for as long as memory runs out.

    A failed step has used up its state, so `run` must start from the last checkpoint. Batches depend on
    the step number alone, so the weights still see each of them once.
    """

    def is_step_out_of_memory(error: Exception) -> bool:  # evaluation has climbed its own ladder
        return is_out_of_memory(error) and not isinstance(error, OutOfMemoryError)

    result, _ = climb(
        lambda: run(stepper),
        (Rung(name, how, lambda remedy=remedy: run(remedy)) for name, how, remedy in _remedies(stepper)),  # type: ignore[misc]
        what="A training step",
        is_oom=is_step_out_of_memory,
        notify=logger.warning,
        advice=_ADVICE,
    )
    return result


def _remedies(stepper: Stepper) -> Iterator[tuple[str, str, Stepper]]:
    while stepper.memory.micro_batch_size > 1 or not stepper.memory.remat:
        description, stepper = _exact_remedy(stepper, shrink=SHRINK)
        yield description, description, stepper
    is_float32 = stepper.architecture.dtype == "float32" and not stepper.memory.bfloat16
    if is_float32 and stepper.config.runtime.precision_fallback:
        yield "bfloat16", "in bfloat16, which changes the numbers", stepper.with_memory(bfloat16=True)
    if _cpu_differs(stepper):
        yield "cpu", "on the CPU, which is slow", stepper.with_memory(bfloat16=False, on_cpu=True)


def _exact_remedy(stepper: Stepper, *, shrink: float) -> tuple[str, Stepper]:
    if stepper.memory.micro_batch_size == 1:
        return "with rematerialisation", stepper.with_memory(remat=True)
    share = stepper.config.batch_size // stepper.mesh.size
    size = largest_divisor(share, at_most=int(stepper.memory.micro_batch_size / shrink))
    return f"with micro-batches of {size}", stepper.with_memory(micro_batch_size=size)


def _cpu_differs(stepper: Stepper) -> bool:
    try:
        return list(stepper.mesh.devices.flat) != jax.devices("cpu")[:1]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out
        return False
