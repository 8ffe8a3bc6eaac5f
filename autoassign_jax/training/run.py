"""A run under way: how far it has come, and what it does between steps."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Generator

import jax

from autoassign_jax.config.training import Config
from autoassign_jax.data.loader import Pipeline
from autoassign_jax.data.prefetch import meanwhile
from autoassign_jax.models.features import KeptFeatures
from autoassign_jax.models.tensors import blank_model, with_weights
from autoassign_jax.progress import spinner
from autoassign_jax.remote import Place
from autoassign_jax.signals import StopRequest
from autoassign_jax.splits import RunData
from autoassign_jax.structures import Batch
from autoassign_jax.training.checkpoints import Checkpoint
from autoassign_jax.training.compiled_step import CompiledStep, fitted, preferred_plan
from autoassign_jax.training.hosts import gather, is_leader, training_devices
from autoassign_jax.training.initial import initial_checkpoint
from autoassign_jax.training.monitor import Monitor, watch_features
from autoassign_jax.training.schedule import Schedule
from autoassign_jax.training.step import MemoryPlan, TrainState, stored_weights
from autoassign_jax.training.store import RunStore
from autoassign_jax.training.validation import Evaluated, LostImagesError, validate
from autoassign_jax.weights.folder import stored_architecture

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainResult:
    """A finished run, as `train` returns it.

    Attributes:
        folder: The run folder, which `Detector.load` opens. For a run on gs://, it is an `etils.epath.Path`.
        metrics: COCO's 12 figures for the saved model on the validation set: "AP" (mAP), "AP50" and so on.
    """

    folder: Place
    metrics: dict[str, float]


class Run:
    """All that the loop works with, for a resolved config. Making one compiles nothing."""

    def __init__(self, config: Config, store: RunStore, data: RunData, start: Checkpoint) -> None:
        self.config, self.store, self._val = config, store, data.val
        self.progress = start.progress
        self.architecture = stored_architecture(start.progress.architecture, config.model)
        extractor = None
        if config.data.cached_views:
            weights = stored_weights(start.arrays) if start.progress.step else start.arrays
            extractor = with_weights(
                blank_model(self.architecture, config.data.resize), weights
            ).feature_extractor()
        self.pipeline = Pipeline(data.train, config, extractor)
        self._val_features = None
        if extractor and config.runtime.evaluations > 1:
            self._val_features = KeptFeatures(extractor, self.pipeline.room)
        self.schedule = Schedule.of(
            config, self.pipeline.plan.steps_per_epoch, has_cache=extractor is not None
        )
        self._devices = training_devices(config.batch_size)
        self._start: Checkpoint | None = start
        self._evaluated: Evaluated | None = None
        self._saved_at = time.monotonic()

    def first_step(self) -> CompiledStep:
        """The step that fits in memory. A run resumes with the plan that it had, so as to repeat exactly."""
        largest = self.pipeline.largest_batch()
        memory = preferred_plan(self.config, largest)
        if self.progress.memory and self.progress.setting == self._setting():
            memory = MemoryPlan(**self.progress.memory)
            if memory.bfloat16 or memory.on_cpu:
                logger.warning(
                    "This run once ran out of memory, and resumes %s. To choose anew, change "
                    "--runtime.micro-batch-size.",
                    "on the CPU" if memory.on_cpu else "in bfloat16",
                )
        step = CompiledStep(self.config, self.architecture, memory)
        if not self.remaining_steps():
            return step
        if len(self._devices) < jax.device_count():
            logger.warning("Some devices stay idle: make batch_size a multiple of %d.", jax.device_count())
        length = f"{self.schedule.total_steps} steps of {self.config.batch_size} images"
        devices = f"{step.mesh.size} x {step.platform}"
        logger.info("Training for %s, on %s. The run folder is %s.", length, devices, self.store.folder)
        # Compiling leaves cores idle. On an accelerator, other work would mislead the compiler's timings.
        starts_features = step.platform == "cpu" and self._copies_to_fill()
        features = meanwhile(self.pipeline.fill_cache()) if starts_features else contextlib.nullcontext()
        with spinner("Compiling the training step", shown=is_leader()), features:
            return fitted(step, largest)

    def last_good_state(self, step: CompiledStep) -> TrainState:
        """Go back to the newest intact checkpoint, or else to the initial weights."""
        start, self._start = self._start, None
        if start is None:  # an earlier attempt has used it up
            start = self.store.last_checkpoint() or initial_checkpoint(self.config, self._val.class_names)
            self.progress = start.progress
        memory = dataclasses.asdict(step.memory)
        self.progress = dataclasses.replace(self.progress, memory=memory, setting=self._setting())
        self._evaluated, self._saved_at = None, time.monotonic()
        self.store.rewind_history(self.progress.step)
        return step.restored_state(start.arrays) if self.progress.step else step.new_state(start.arrays)

    def remaining_steps(self) -> range:
        return range(self.progress.step + 1, self.schedule.total_steps + 1)

    def batches(self) -> contextlib.closing[Generator[Batch, None, None]]:
        """This host's rows of the remaining steps' batches."""
        batches = self.pipeline.batches(
            start=self.progress.step,
            total_steps=self.schedule.total_steps,
            host_index=jax.process_index(),
            host_count=jax.process_count(),
        )
        return contextlib.closing(batches)

    def fill_cache(self) -> None:
        """Compute the frozen features first, so that all steps take as long, and tell the time left."""
        if copies := self._copies_to_fill():
            with contextlib.closing(self.pipeline.fill_cache()) as work:
                watch_features(work, copies)

    def monitor(self) -> Monitor:
        return Monitor(self.schedule, self.pipeline.plan, self.store.log, start=self.progress.step)

    def pauses_after(self, step: int, request: StopRequest) -> bool:
        """Several hosts pause together, at the steps that log. One alone can also do so for a checkpoint."""
        wants_checkpoint = bool(request.number) or self._is_checkpoint_due()
        return self.schedule.logs_after(step) or (jax.process_count() == 1 and wants_checkpoint)

    def evaluate(self, state: TrainState, step: int) -> dict[str, float]:
        """COCO's figures on the validation set. The model is saved too, if the run keeps this one."""
        try:
            result = self._evaluated = self._validate(state, step)
        except LostImagesError:
            self.save(state, step, wait=True)
            raise
        ap = result.evaluation.metrics["AP"]
        if self.progress.best_ap is None or ap >= self.progress.best_ap:
            self.progress = dataclasses.replace(self.progress, best_step=step, best_ap=ap)
        is_kept = self.config.keep == "last" or self.progress.best_step == step
        self.store.save_evaluation(result, with_model=is_kept)
        return result.evaluation.metrics

    def forget_best(self) -> None:
        self.progress = dataclasses.replace(self.progress, best_step=None, best_ap=None)

    def agree_to_save(self, step: int, request: StopRequest) -> tuple[int, bool]:
        """The signal that any host got, or 0, and whether there is to be a checkpoint of this step."""
        signals, dues = zip(*gather((request.number, self._is_checkpoint_due())), strict=True)
        return max(signals), any(signals) or any(dues) or self.schedule.evaluates_after(step)

    def save(self, state: TrainState, step: int, *, wait: bool) -> None:
        self.progress = dataclasses.replace(self.progress, step=step)
        self.store.save_checkpoint(self.progress, state, keep=self.config.runtime.keep_checkpoints, wait=wait)
        self._saved_at = time.monotonic()

    def finish(self, take_step: CompiledStep, state: TrainState) -> TrainResult:
        """Make sure that the folder describes the weights that the run keeps, and draw its pictures."""
        step, best, result = self.progress.step, self.progress.best_step, self._evaluated
        is_saved = result is not None
        if self.config.keep == "best" and best is not None and best != step:
            is_saved, checkpoint = False, self.store.checkpoint(best)
            if checkpoint:
                step, state, result = best, take_step.restored_state(checkpoint.arrays), None
        result = result or self._validate(state, step)
        if not is_saved:
            self.store.save_evaluation(result, with_model=True)
        self.store.finish(
            result, self.pipeline.plan.dataset, self._val, with_report=self.config.runtime.report
        )
        return TrainResult(folder=self.store.folder, metrics=result.evaluation.metrics)

    def _copies_to_fill(self) -> int:
        return self.pipeline.copies_to_fill(len(self.remaining_steps()), host_count=jax.process_count())

    def _validate(self, state: TrainState, step: int) -> Evaluated:
        return validate(state, step, self.architecture, self._val, self.config, self._val_features)

    def _is_checkpoint_due(self) -> bool:
        return time.monotonic() - self._saved_at >= 60 * self.config.runtime.checkpoint_minutes

    def _setting(self) -> dict[str, object]:
        wishes = ("micro_batch_size", "remat", "precision_fallback")
        devices = {"devices": len(self._devices), "device_kind": self._devices[0].device_kind}
        return devices | {name: getattr(self.config.runtime, name) for name in wishes}
