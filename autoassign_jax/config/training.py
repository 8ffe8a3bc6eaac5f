"""A whole run: model, data, optimiser, schedule and how it is carried out."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

from autoassign_jax.config.data import DataConfig
from autoassign_jax.config.fields import (
    OrAuto,
    Validated,
    at_least,
    between,
    non_empty,
    positive,
    such_that,
)
from autoassign_jax.config.method import DecodeConfig, LossConfig
from autoassign_jax.config.model import ModelConfig
from autoassign_jax.errors import require

CODE_FIELDS = (
    "model.backbone.build",
    "loss.method",
    "loss.positive_term",
    "loss.negative_term",
    "loss.box_loss",
    "data.augment.transform",
    "optimizer.build",
)
"""The fields of a `Config` that hold functions."""
PACKAGED = "packaged"
"""The `init_head` that comes with the package."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Validated):
    """The optimiser.

    Attributes:
        name: SGD with momentum, AdamW, or Muon for kernels of 32 or more inputs and outputs, with AdamW
            for the rest.
        build: A function that returns any optax transformation, such as `optax.lion`. It gets each step's
            `learning_rate`, and replaces `name`, `momentum`, `beta2` and `weight_decay`.
        learning_rate: The peak learning rate, which the schedule warms up to and decays from. "auto" suits
            Muon, and is higher for a short run.
        backbone_rate_factor: The backbone learns at this multiple of the learning rate.
        momentum: SGD's momentum, or AdamW's beta 1.
        beta2: AdamW's beta 2.
        weight_decay: It applies to everything but the scales and biases of the built-in norm layers.
        clip_norm: Gradient clipping: scale the gradient down to at most this global norm.
        average_decay: Keep an exponential moving average (EMA) of the weights, with this decay per step,
            and evaluate and save that.

    Example:
        >>> adamw = OptimizerConfig(name="adamw", learning_rate=1e-3, average_decay=0.999)
        >>> lion = OptimizerConfig(build=functools.partial(optax.lion, weight_decay=0.1), learning_rate=1e-4)
    """

    _prefix = "optimizer."

    name: Literal["sgd", "adamw", "muon"] = "sgd"
    build: Callable[..., Any] | None = None
    learning_rate: OrAuto[float] = positive(0.01)
    backbone_rate_factor: float = at_least(1.0, 0)
    momentum: float = such_that(0.9, lambda value: 0 <= value < 1, "at least 0 and less than 1")
    beta2: float = such_that(0.999, lambda value: 0 <= value < 1, "at least 0 and less than 1")
    weight_decay: float = at_least(1e-4, 0)
    clip_norm: float | None = positive(None)
    average_decay: float | None = between(None, 0, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScheduleConfig(Validated):
    """How long training lasts, and the learning rate schedule.

    Attributes:
        epochs: The number of passes over the training set. "auto" lets the size of the set decide `steps`,
            unless they are given. As a flag, it overrules the config's `steps`, `min_steps` and `max_steps`.
        steps: Train for so many steps instead, with the drops rescaled. The warm-up shrinks in proportion, to
            at most a tenth of the run.
        usual_steps: What "auto" gives a few hundred photos on a CPU. Other lengths are in proportion.
        min_steps: A small data set gets more epochs, to reach this many steps.
        max_steps: A large data set gets fewer epochs, to stay within this many steps.
        warmup_steps: The learning rate rises linearly for so many steps.
        min_warmup_steps: Rescaling never shortens the warm-up below this.
        warmup_start_factor: The first learning rate, as a share of the peak.
        decay: "drops" is a step decay, and "cosine" a cosine decay to 0.
        drops: The fractions of the run after which the rate is multiplied by `drop_factor`.
        drop_factor: What each drop multiplies the rate by.

    Example:
        >>> short = ScheduleConfig(steps=2000, warmup_steps=100, decay="cosine")
    """

    _prefix = "schedule."

    epochs: OrAuto[int] = positive(12)
    steps: OrAuto[int | None] = positive(None)
    usual_steps: int = positive(540)
    min_steps: int = positive(1)
    max_steps: int | None = positive(None)
    warmup_steps: int = at_least(1000, 0)
    min_warmup_steps: int = at_least(50, 0)
    warmup_start_factor: float = between(0.001, 0, 1)
    decay: Literal["drops", "cosine"] = "drops"
    drops: tuple[float, ...] = such_that(
        (8 / 12, 11 / 12),
        lambda drops: all(0 < drop <= 1 for drop in drops),
        "fractions of the run, above 0 and at most 1",
    )
    drop_factor: float = between(0.1, 0, 1)

    def within_limits(self, steps: int) -> int:
        """`steps`, brought between `min_steps` and `max_steps`.

        Example:
            >>> ScheduleConfig(max_steps=500).within_limits(800)
            500
        """
        steps = max(steps, self.min_steps)
        return min(steps, self.max_steps or steps)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RuntimeConfig(Validated):
    """How a run is carried out. These fields may change when it resumes.

    Attributes:
        micro_batch_size: Gradient accumulation: the number of images that a device works on at once. None
            picks what fits in memory.
        remat: Gradient checkpointing: recompute activations in the backward pass. It takes less memory and
            more time, and gives the same result.
        precision_fallback: Whether a step that fits in no exact way may switch to mixed precision.
        log_every: The steps between lines of metrics.jsonl. None is 1 in a run of up to 2,000 steps, and
            otherwise 50.
        evaluations: The number of evaluations, evenly spaced, with the last at the end. Without cached
            features there is at most one per epoch. "auto" makes it 3, or fewer where they would take long.
        checkpoint_minutes: The time between checkpoints, besides those at each evaluation.
        keep_checkpoints: How many of the latest checkpoints are kept, besides the best. At least 2.
        max_skipped_steps: So many steps in a row with a non-finite loss or gradient stop the run.
        report: Whether the run ends by writing report.html.
        coordinator: HOST:PORT of process 0 in a run on several hosts. Slurm and Cloud TPU need none.
        num_processes: The number of processes in such a run.
        process_id: This process's number, from 0.
        peer_timeout_seconds: A process exits when another has been silent for this long.

    Example:
        >>> least_memory = RuntimeConfig(micro_batch_size=1, remat=True)
    """

    _prefix = "runtime."

    micro_batch_size: int | None = positive(None)
    remat: bool = False
    precision_fallback: bool = True
    log_every: int | None = positive(None)
    evaluations: OrAuto[int] = positive(12)
    checkpoint_minutes: float = at_least(10.0, 0)
    keep_checkpoints: int = at_least(3, 2)
    max_skipped_steps: int = positive(10)
    report: bool = True
    coordinator: str | None = None
    num_processes: int | None = positive(None)
    process_id: int | None = at_least(None, 0)
    peer_timeout_seconds: int = positive(100)

    def _check(self) -> None:
        flags = self.coordinator, self.num_processes, self.process_id
        require(
            flags.count(None) in (0, 3) and (self.process_id or 0) < (self.num_processes or 1),
            "runtime.coordinator, runtime.num_processes and runtime.process_id go together, and process ids "
            f"count from 0. They are {flags}.",
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(Validated):
    """Everything that defines a training run. The model and its training default to mmdetection's.

    Some fields may be "auto", which leaves them to the data: see `resolve`.

    Attributes:
        out: The run folder.
        seed: It decides the initial weights, the order of the images and the augmentation.
        batch_size: The images in one step, over all devices. The learning rate does not follow it. "auto" is
            the least multiple of the devices from `min_images_per_step` up, and on a GPU or TPU from 8 up.
        min_images_per_step: The least that an automatic batch size may be.
        init_from: A trained detector to fine-tune: a run folder, a saved model or an mmdetection .pth.
        init_head: A pretrained pyramid and head for the backbone: a run or a saved model of the `pretrain`
            config, or "packaged" for the one that comes with the package, if one fits. None starts them
            from random weights. `init_from` overrules it.
        teacher: A trained detector with the same classes to learn from: a run or a saved model. The head
            starts from the teacher's, unless `init_from` is given, and the teacher labels `data.unlabelled`.
        keep: Which weights become the saved model: the last, or those with the best validation AP.
        model: The network.
        loss: The training method.
        decode: How the network's outputs become detections.
        data: The data set and the input pipeline.
        optimizer: The optimiser.
        schedule: The length of the run, and the learning rate schedule.
        runtime: Memory, logging, checkpoints and hosts. These fields may change when a run resumes.

    Example:
        >>> config = Config(out="runs/mine", batch_size=8, data=DataConfig(path="my_export"))
        >>> dataclasses.replace(config, seed=1).batch_size
        8
    """

    out: str = non_empty("runs/autoassign")
    seed: int = between(0, 0, 2**31 - 1)
    batch_size: OrAuto[int] = positive(16)
    min_images_per_step: int = positive(2)
    init_from: str | None = non_empty(None)
    init_head: str | None = non_empty(None)
    teacher: str | None = non_empty(None)
    keep: Literal["last", "best"] = "last"
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
    decode: DecodeConfig = DecodeConfig()
    data: DataConfig = DataConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    runtime: RuntimeConfig = RuntimeConfig()

    def _check(self) -> None:
        require(
            self.teacher or not self.data.unlabelled,
            "data.unlabelled needs a detector to label the images. Train one on your labelled images first, "
            "and give it with --teacher RUN.",
        )
