"""The step on real devices: placing its inputs, compiling it for each padded shape, and fitting it in memory.

A first plan comes from the compiler's memory analysis. If memory runs out anyway, fallbacks take over.
"""

import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from autoassign_jax.config.fields import without_auto
from autoassign_jax.config.model import ModelConfig
from autoassign_jax.config.training import Config
from autoassign_jax.errors import TrainingError
from autoassign_jax.guard import Fallback, OutOfMemoryError, is_out_of_memory, run_with_fallbacks
from autoassign_jax.models.tensors import Tensors, bits_of, blank_model
from autoassign_jax.ops import process
from autoassign_jax.ops.compiler import compiler_options
from autoassign_jax.structures import Batch
from autoassign_jax.training.hosts import gather, largest_divisor, training_devices
from autoassign_jax.training.step import (
    AXIS,
    MemoryPlan,
    StepMetrics,
    TrainState,
    from_stored,
    initial_state,
    make_step,
)

logger = logging.getLogger(__name__)

T = TypeVar("T")

USABLE_SHARE = 0.8
"""The share of the free memory that a step may plan to use. The rest is for data, evaluation and saves."""
SHRINK = 2
"""What the micro-batch is divided by after memory has run out."""
CPU_PIXELS = 1_100_000
"""A CPU gets no faster with more pixels than this in a micro-batch."""
_ADVICE = "Free the device and resume, or start a new run with a lower data.resize or a smaller model."
_ADVICE_FOR_SEVERAL = "Resume with a smaller --runtime.micro-batch-size, or with --runtime.remat."
_IN_BFLOAT16 = "in bfloat16, which changes the numbers"


class CompiledStep:
    """Runs the step for one architecture and one memory plan, by default on the run's own devices."""

    def __init__(
        self, config: Config, architecture: ModelConfig, memory: MemoryPlan, *, devices: Sequence[Any] = ()
    ) -> None:
        self.config, self.architecture, self.memory = without_auto(config), architecture, memory
        self._devices = devices or training_devices(self.config.batch_size)
        self.mesh = Mesh(np.array(jax.devices("cpu")[:1] if memory.on_cpu else self._devices), (AXIS,))
        self.platform: str = self.mesh.devices[0].platform
        self._whole = NamedSharding(self.mesh, PartitionSpec())
        self._rows = NamedSharding(self.mesh, PartitionSpec(AXIS))

        dtype = "bfloat16" if memory.bfloat16 else architecture.dtype
        model = blank_model(dataclasses.replace(architecture, dtype=dtype), self.config.data.resize)
        self._initial = jax.jit(
            lambda weights: initial_state(model, weights, config.optimizer), out_shardings=self._whole
        )
        self._abstract_state: TrainState = self._initial.eval_shape(bits_of(model))
        self.jitted = jax.jit(
            make_step(model, self.config, self.mesh, memory),
            in_shardings=(self._whole, self._rows, self._whole, self._whole),
            out_shardings=self._whole,
            donate_argnums=0,
        )
        self._programs: dict[Batch, Any] = {}

    def with_memory(self, **changes: Any) -> Self:
        memory = dataclasses.replace(self.memory, **changes)
        return type(self)(self.config, self.architecture, memory, devices=self._devices)

    def new_state(self, weights: Tensors) -> TrainState:
        """The state before the first step, on the devices."""
        return self._initial(weights)

    def restored_state(self, arrays: Tensors) -> TrainState:
        """A checkpoint's arrays on the devices."""
        return from_stored(_place(arrays, self._whole), like=self._abstract_state)

    def prefetch(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """This host's batches as rows of global arrays, each on its way while the one before is used."""
        ahead = None
        for batch in batches:
            placed = _place(batch, self._rows)
            if ahead is not None:
                yield ahead
            ahead = placed
        if ahead is not None:
            yield ahead

    def __call__(
        self, state: TrainState, batch: Batch, rate: float, decay: float
    ) -> tuple[TrainState, StepMetrics]:
        """Start a step, which uses up `state`. On an accelerator it returns without waiting."""
        result = self.compiled(batch)(state, batch, np.float32(rate), np.float32(decay))
        # On a CPU nothing is gained by running ahead, and queued steps would hold memory and delay Ctrl-C.
        return jax.block_until_ready(result) if self.platform == "cpu" else result

    def trace(self, batch: Batch) -> jax.stages.Traced:
        """Trace the step for a global batch, real or abstract. It raises what the user's functions would."""
        scalar = jax.ShapeDtypeStruct((), np.float32)
        return self.jitted.trace(self._abstract_state, _abstract(batch), scalar, scalar)

    def compiled(self, batch: Batch) -> Any:
        """The program for global batches of the shapes of this one."""
        shapes = _abstract(batch)
        if shapes not in self._programs:
            started = time.perf_counter()
            self._programs[shapes] = self.trace(batch).lower().compile(compiler_options(self.platform))
            process.release_freed_memory()
            seconds = time.perf_counter() - started
            logger.info("The step for %d x %d is ready, after %.0f s.", *batch.images.shape[1:3], seconds)
        return self._programs[shapes]

    def needed_bytes(self, batch: Batch) -> int:
        """The memory that the step takes on each device, or 0 where the compiler does not say."""
        analysis = self.compiled(batch).memory_analysis()
        return analysis.temp_size_in_bytes + analysis.argument_size_in_bytes if analysis else 0

    def free_bytes(self) -> float:
        """The memory that is left on the fullest of this host's devices. CPU devices share theirs."""
        devices = self.mesh.local_devices
        known = [free for free in map(process.free_bytes, devices) if free is not None]
        sharers = len(devices) if self.platform == "cpu" else 1
        return min(known, default=math.inf) / sharers

    @property
    def can_recover(self) -> bool:
        """After one accelerator or host has failed, any others are stuck in the sum of the gradients."""
        return jax.process_count() == 1 and (self.mesh.size == 1 or self.platform == "cpu")


def _place(tree: T, sharding: NamedSharding) -> T:
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), tree)


def _abstract(batch: Batch) -> Batch:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), batch)


def preferred_plan(config: Config, largest: Batch) -> MemoryPlan:
    """What the config asks for, or else what is fastest for the largest batch, if memory were no object."""
    devices = training_devices(config.batch_size)
    share = config.batch_size // len(devices)
    fastest = CPU_PIXELS // math.prod(largest.images.shape[1:3]) if devices[0].platform == "cpu" else share
    size = largest_divisor(share, at_most=min(config.runtime.micro_batch_size or fastest, share))
    return MemoryPlan(micro_batch_size=size, remat=config.runtime.remat)


def fitted(step: CompiledStep, largest: Batch) -> CompiledStep:
    """`step`, or one that gives the same result in less memory if it would not fit with the largest batch.

    On a CPU this is the only protection: the kernel kills a process rather than refuse it memory. So it is
    on several accelerators, where the others would wait for ever for the one that ran out.
    """
    while True:
        excess = max(gather(_excess(step, largest)))
        if excess <= 1:
            return step
        if not _is_smallest(step):
            description, step = _smaller(step, shrink=excess)
        elif step.can_recover or excess * USABLE_SHARE <= 1:
            return step  # it may yet fit, and the numbers change only if they must
        elif _may_lower_precision(step):
            description, step = _IN_BFLOAT16, step.with_memory(bfloat16=True)
        else:
            raise TrainingError(f"A training step does not fit on one of the devices. {_ADVICE}")
        logger.warning("The step needs more memory than it can have: continuing %s.", description)


def _excess(step: CompiledStep, batch: Batch) -> float:
    """What the step needs, as a multiple of what it may have."""
    try:
        return step.needed_bytes(batch) / max(USABLE_SHARE * step.free_bytes(), 1)
    except jax.errors.JaxRuntimeError as error:  # a TPU's compiler refuses what does not fit
        if is_out_of_memory(error):
            return SHRINK
        raise


def recovering(run: Callable[[CompiledStep], T], step: CompiledStep) -> T:
    """`run(step)`, and again with one fallback after another for as long as memory runs out.

    A failed step has used up its state, so `run` must start from the last checkpoint. Batches depend on
    the step number alone, so the weights still see each of them once.
    """

    def is_from_training(error: Exception) -> bool:  # evaluation has tried its own fallbacks
        return is_out_of_memory(error) and not isinstance(error, OutOfMemoryError)

    result, _ = run_with_fallbacks(
        functools.partial(run, step),
        _fallbacks(run, step) if step.can_recover else (),
        what="A training step",
        is_oom=is_from_training,
        notify=logger.warning,
        advice=_ADVICE if step.can_recover else _ADVICE_FOR_SEVERAL,
    )
    return result


def _fallbacks(run: Callable[[CompiledStep], Any], step: CompiledStep) -> Iterator[Fallback]:
    while not _is_smallest(step):
        description, step = _smaller(step, shrink=SHRINK)
        yield Fallback(description, description, functools.partial(run, step))
    if _may_lower_precision(step):
        yield Fallback("bfloat16", _IN_BFLOAT16, functools.partial(run, step.with_memory(bfloat16=True)))
    if _cpu_differs(step):
        on_cpu = step.with_memory(bfloat16=False, on_cpu=True)
        yield Fallback("cpu", "on the CPU, which is slow", functools.partial(run, on_cpu))


def _is_smallest(step: CompiledStep) -> bool:
    return step.memory.micro_batch_size == 1 and step.memory.remat


def _smaller(step: CompiledStep, *, shrink: float) -> tuple[str, CompiledStep]:
    """The next step that gives the same result in less memory, and how it does so."""
    if step.memory.micro_batch_size == 1:
        return "with gradient checkpointing", step.with_memory(remat=True)
    share = step.config.batch_size // step.mesh.size
    size = largest_divisor(share, at_most=int(step.memory.micro_batch_size / shrink))
    return f"with micro-batches of {size}", step.with_memory(micro_batch_size=size)


def _may_lower_precision(step: CompiledStep) -> bool:
    is_float32 = step.architecture.dtype == "float32" and not step.memory.bfloat16
    return is_float32 and step.config.runtime.precision_fallback


def _cpu_differs(step: CompiledStep) -> bool:
    try:
        return list(step.mesh.devices.flat) != jax.devices("cpu")[:1]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out
        return False
