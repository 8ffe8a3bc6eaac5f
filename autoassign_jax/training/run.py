"""A run: its data, schedule and folder, how far it has come, and what it does between steps."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Generator

import jax

from autoassign_jax.config.records import to_record
from autoassign_jax.config.training import Config
from autoassign_jax.data.loader import train_batches
from autoassign_jax.data.plan import BatchPlan
from autoassign_jax.errors import require
from autoassign_jax.inference.runner import images_per_device
from autoassign_jax.models.tensors import Tensors, tensors_of
from autoassign_jax.progress import spinner
from autoassign_jax.remote import Place
from autoassign_jax.structures import Batch
from autoassign_jax.training import run_folder
from autoassign_jax.training.checkpoints import Checkpoint, Checkpoints, Progress
from autoassign_jax.training.collectives import from_leader, gather, is_leader
from autoassign_jax.training.compiled_step import CompiledStep
from autoassign_jax.training.datasets import RunData
from autoassign_jax.training.features import caches_features, feature_extractor
from autoassign_jax.training.hosts import training_devices
from autoassign_jax.training.initial import build_model
from autoassign_jax.training.memory import fitted, preferred_plan
from autoassign_jax.training.outputs import TrainResult, write_evaluation, write_pictures
from autoassign_jax.training.schedule import Schedule
from autoassign_jax.training.signals import StopRequest
from autoassign_jax.training.state import TrainState, to_stored
from autoassign_jax.training.step import MemoryPlan
from autoassign_jax.training.validation import Evaluated, LostImagesError, validate
from autoassign_jax.weights.folder import stored_architecture

logger = logging.getLogger(__name__)


class Run:
    """All that the loop works with. Making one compiles nothing."""

    def __init__(
        self, config: Config, folder: Place, data: RunData, start: Checkpoint, change: run_folder.RunChange
    ) -> None:
        self.config, self.folder, self._data, self._val = config, folder, data, data.val
        self.plan = BatchPlan(
            data.train, config.data, batch_size=config.batch_size, seed=config.seed, tile=config.decode.tile
        )
        self.schedule = Schedule.of(config, self.plan.steps_per_epoch)
        self.plan.total_steps = self.schedule.total_steps
        self.checkpoints = Checkpoints(folder / "checkpoints", keep=config.runtime.keep_checkpoints)
        self._devices = training_devices(config.batch_size)
        self.progress = start.progress
        self._unplaced: Tensors | None = start.arrays
        self._architecture = stored_architecture(self.progress.architecture, config.model)
        self.is_cached = caches_features(self.config, self._architecture)
        self._accept(change)
        self._evaluated: Evaluated | None = None
        self._saved_at = time.monotonic()

    def first_step(self) -> CompiledStep:
        """The step that fits in memory. A run resumes with the plan that it had, so as to repeat exactly."""
        shape = max(self.plan.shapes, key=math.prod)
        memory = preferred_plan(self.config, shape)
        if self.progress.memory and self.progress.setting == self._setting():
            memory = MemoryPlan(**self.progress.memory)
            if memory.bfloat16 or memory.on_cpu:
                logger.warning(
                    "This run once ran out of memory, and resumes %s. To choose anew, change "
                    "--runtime.micro-batch-size.",
                    "on the CPU" if memory.on_cpu else "in bfloat16",
                )
        step = CompiledStep(self.config, self._architecture, memory)
        if not self.remaining_steps():
            return step
        if len(self._devices) < jax.device_count():
            logger.warning("Some devices stay idle: make batch_size a multiple of %d.", jax.device_count())
        logger.info(
            "Training for %d steps of %d images, on %d x %s. The run folder is %s.",
            *(self.schedule.total_steps, self.config.batch_size, step.mesh.size, step.platform, self.folder),
        )
        with spinner("Compiling the training step", shown=is_leader()):
            return fitted(step, shape, self.plan.max_boxes)

    def last_good_state(self, step: CompiledStep) -> TrainState:
        """The newest intact checkpoint, or else the initial weights, on the devices."""
        if self._unplaced is None:
            from_leader(self.checkpoints.wait)
            self.progress, self._unplaced = from_leader(
                lambda: starting_point(self.config, self.folder, self._data)
            )
        arrays, self._unplaced, self._evaluated = self._unplaced, None, None
        memory = dataclasses.asdict(step.memory)
        self.progress = dataclasses.replace(self.progress, memory=memory, setting=self._setting())
        self._saved_at = time.monotonic()
        return step.restored_state(arrays) if self.progress.step else step.new_state(arrays)

    def remaining_steps(self) -> range:
        return range(self.progress.step + 1, self.schedule.total_steps + 1)

    def batches(self, state: TrainState) -> contextlib.closing[Generator[Batch, None, None]]:
        """This host's rows of the remaining steps' batches."""
        hosts = {"host_index": jax.process_index(), "host_count": jax.process_count()}
        views_at_once = images_per_device()
        extract = (
            feature_extractor(self._architecture, state, batch_size=views_at_once) if self.is_cached else None
        )
        batches = train_batches(self.plan, start_step=self.progress.step, extract=extract, **hosts)
        return contextlib.closing(batches)

    def pauses_after(self, step: int, request: StopRequest) -> bool:
        """Several hosts pause together, at the steps that log. One alone can also do so for a checkpoint."""
        wants_checkpoint = bool(request.number) or self._is_checkpoint_due()
        return self.schedule.logs_after(step) or (jax.process_count() == 1 and wants_checkpoint)

    def evaluate(self, state: TrainState, step: int) -> dict[str, float]:
        """COCO's figures on the validation set. The model is saved too, if the run keeps this one."""
        try:
            result = self._evaluated = validate(state, step, self._architecture, self._val, self.config)
        except LostImagesError:
            self.save(state, step, wait=True)
            raise
        ap = result.evaluation.metrics["AP"]
        if self.progress.best_ap is None or ap >= self.progress.best_ap:
            self.progress = dataclasses.replace(self.progress, best_step=step, best_ap=ap)
        is_kept = self.config.keep == "last" or self.progress.best_step == step
        from_leader(lambda: write_evaluation(self.folder, result, with_model=is_kept))
        return result.evaluation.metrics

    def agree_to_save(self, step: int, request: StopRequest) -> tuple[int, bool]:
        """The signal that any host got, or 0, and whether there is to be a checkpoint of this step."""
        signals, dues = zip(*gather((request.number, self._is_checkpoint_due())), strict=True)
        return max(signals), any(signals) or any(dues) or self.schedule.evaluates_after(step)

    def save(self, state: TrainState, step: int, *, wait: bool) -> None:
        """Write a checkpoint in the background, or `wait` until it is on disk."""
        self.progress = dataclasses.replace(self.progress, step=step)
        if is_leader():
            self.checkpoints.save(Checkpoint(self.progress, to_stored(state)))
        self._saved_at = time.monotonic()
        if wait:
            from_leader(self.checkpoints.wait)

    def finish(self, step: CompiledStep, state: TrainState) -> TrainResult:
        """Make sure that the folder describes the weights that the run keeps, and draw its pictures."""
        from_leader(self.checkpoints.wait)
        kept_step, best = self.progress.step, self.progress.best_step
        is_written = self._evaluated is not None
        if self.config.keep == "best" and best is not None and best != kept_step:
            is_written, checkpoint = False, from_leader(lambda: self.checkpoints.read(best))
            if checkpoint:
                kept_step, state, self._evaluated = best, step.restored_state(checkpoint.arrays), None
        result = self._evaluated or validate(state, kept_step, self._architecture, self._val, self.config)
        if not is_written:
            from_leader(lambda: write_evaluation(self.folder, result, with_model=True))
        from_leader(lambda: run_folder.mark_finished(self.folder))
        from_leader(lambda: write_pictures(self.folder, result, self._val, report=self.config.runtime.report))
        return TrainResult(folder=self.folder, metrics=result.evaluation.metrics)

    def _accept(self, change: run_folder.RunChange) -> None:
        """Check that a run which has changed can go on from its checkpoint."""
        advice = f"choose another --out, with --init-from {self.folder} to start from this run's weights."
        done, classes = self.progress.step, self._architecture.num_classes
        require(
            classes == len(self._val.class_names),
            f"The run in {self.folder} has {classes} classes, and the data now has "
            f"{len(self._val.class_names)}. For a new run, {advice}",
        )
        if change.is_longer:
            require(
                self.schedule.total_steps > done,
                f"The run in {self.folder} has finished its {done} steps. Give more --steps than that, or "
                f"{advice}",
            )
            logger.info("The finished run goes on%s.", ", with changed data" * change.has_other_data)
        if change.has_other_data:  # the AP so far is that of other labels
            self.progress = dataclasses.replace(self.progress, best_step=None, best_ap=None)

    def _is_checkpoint_due(self) -> bool:
        return time.monotonic() - self._saved_at >= 60 * self.config.runtime.checkpoint_minutes

    def _setting(self) -> dict[str, object]:
        wishes = ("micro_batch_size", "remat", "precision_fallback")
        devices = {"devices": len(self._devices), "device_kind": self._devices[0].device_kind}
        return devices | {name: getattr(self.config.runtime, name) for name in wishes}


def starting_point(config: Config, folder: Place, data: RunData) -> Checkpoint:
    """The newest intact checkpoint, or else the initial weights."""
    checkpoint = Checkpoints(folder / "checkpoints", keep=config.runtime.keep_checkpoints).newest()
    if checkpoint:
        logger.info("Resuming from the checkpoint of step %d.", checkpoint.progress.step)
        return checkpoint
    model = build_model(config, data.val.class_names)
    return Checkpoint(Progress(architecture=to_record(model.config)), tensors_of(model))
