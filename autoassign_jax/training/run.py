"""Opening a run: its data, schedule and folder, and the point that it starts or goes on from."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterator
from pathlib import Path

import jax

from autoassign_jax.config.model import ModelConfig
from autoassign_jax.config.records import from_record, to_record, with_fields
from autoassign_jax.config.training import Config
from autoassign_jax.data.dataset import Dataset
from autoassign_jax.data.plan import BatchPlan
from autoassign_jax.errors import TrainingError
from autoassign_jax.training import run_folder
from autoassign_jax.training.checkpoints import Checkpoint, Checkpoints, Progress
from autoassign_jax.training.datasets import data_digest, load_datasets
from autoassign_jax.training.hosts import (
    check_same_everywhere,
    from_leader,
    is_leader,
    join_hosts,
    training_devices,
)
from autoassign_jax.training.memory import fitted, preferred_plan
from autoassign_jax.training.schedule import Schedule
from autoassign_jax.training.state import TrainState, to_host
from autoassign_jax.training.step import MemoryPlan
from autoassign_jax.training.stepper import Stepper
from autoassign_jax.weights.initial import initial_model
from autoassign_jax.weights.tensors import tensors_of

logger = logging.getLogger(__name__)


class Run:
    """All that the loop works with. Making one checks the input, and compiles nothing."""

    def __init__(self, config: Config, folder: Path) -> None:
        self.config, self.folder = config, folder
        self._devices = training_devices(config.batch_size)
        train, val = load_datasets(config.data, seed=config.seed)
        self.val: Dataset = val
        self.plan = BatchPlan(train, config.data, batch_size=config.batch_size, seed=config.seed)
        self.schedule = Schedule.of(config, self.plan.steps_per_epoch)
        self.checkpoints = Checkpoints(folder / "checkpoints", keep=config.runtime.keep_checkpoints)
        digest = data_digest(train, val)
        check_same_everywhere(config, digest)
        from_leader(lambda: run_folder.check_same_run(folder, config, digest))
        self._loaded: Checkpoint | None = from_leader(self._last_good)
        self._first = self._loaded.progress
        from_leader(lambda: run_folder.record_run(folder, config, digest))

    def first_stepper(self) -> Stepper:
        """A run goes on with the memory plan that it had, so that it repeats exactly."""
        shape = max(self.plan.shapes, key=math.prod)
        memory = preferred_plan(self.config, shape)
        if self._first.memory and self._first.setting == self._setting():
            memory = MemoryPlan(**self._first.memory)
            if memory.bfloat16 or memory.on_cpu:
                logger.warning(
                    "This run once ran out of memory, and goes on %s. To choose anew, change "
                    "--runtime.micro-batch-size.",
                    "on the CPU" if memory.on_cpu else "in bfloat16",
                )
        stepper = Stepper(self.config, _architecture(self._first.architecture, self.config), memory)
        if self._first.step == self.schedule.total_steps:
            return stepper
        if len(self._devices) < jax.device_count():
            logger.warning("Some devices stay idle: make batch_size a multiple of %d.", jax.device_count())
        logger.info(
            "Training for %d steps of %d images, on %d x %s. The run folder is %s.",
            *(
                self.schedule.total_steps,
                self.config.batch_size,
                stepper.mesh.size,
                stepper.platform,
                self.folder,
            ),
        )
        return fitted(stepper, shape, self.plan.max_boxes)

    def start(self, stepper: Stepper) -> tuple[TrainState, Progress]:
        """The last good state on the devices: the newest intact checkpoint, or else the initial weights."""
        (progress, arrays), self._loaded = self._loaded or from_leader(self._last_good), None
        state = stepper.restored_state(arrays) if progress.step else stepper.new_state(arrays)
        memory = dataclasses.asdict(stepper.memory)
        return state, dataclasses.replace(progress, memory=memory, setting=self._setting())

    def save(self, state: TrainState, progress: Progress) -> None:
        if is_leader():
            self.checkpoints.save(Checkpoint(progress, to_host(state)))

    def _last_good(self) -> Checkpoint:
        if checkpoint := self.checkpoints.newest():
            logger.info("Resuming from the checkpoint of step %d.", checkpoint.progress.step)
            return checkpoint
        model = initial_model(self.config, self.val.class_names)
        return Checkpoint(Progress(architecture=to_record(model.config)), tensors_of(model))

    def _setting(self) -> dict[str, object]:
        wishes = ("micro_batch_size", "remat", "precision_fallback")
        devices = {"devices": len(self._devices), "device_kind": self._devices[0].device_kind}
        return devices | {name: getattr(self.config.runtime, name) for name in wishes}


@contextlib.contextmanager
def open_run(config: Config) -> Iterator[Run]:
    """The run of `config`, with its folder locked until the last checkpoint is complete."""
    to_record(config)  # refuses a function that has no name to be stored by
    join_hosts(config.runtime)
    folder = Path(config.out).expanduser().absolute()
    with contextlib.ExitStack() as stack:
        from_leader(lambda: stack.enter_context(run_folder.claimed(folder)))
        try:
            run = Run(config, folder)
            stack.callback(run.checkpoints.wait)
            yield run
        except OSError as error:
            raise TrainingError(
                f"The run in {folder} cannot go on: {error}. Its checkpoints are intact. If the disk is "
                "full, make room; the same command then goes on."
            ) from error


def _architecture(record: dict, config: Config) -> ModelConfig:
    """A stored architecture. A custom backbone is stored by name, and its code comes from `config`."""
    plain = from_record(ModelConfig, record | {"backbone": record["backbone"] | {"build": None}})
    return with_fields(plain, {"backbone.build": record["backbone"]["build"] and config.model.backbone.build})
