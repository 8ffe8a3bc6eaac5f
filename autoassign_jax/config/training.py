"""A whole run: model, data, optimiser, schedule and how it is carried out."""

import dataclasses
from typing import Literal

from autoassign_jax.config.data import DataConfig
from autoassign_jax.config.model import DecodeConfig, LossConfig, ModelConfig
from autoassign_jax.config.validation import Validated, at_least, between, non_empty, positive, such_that
from autoassign_jax.errors import require


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Validated):
    """The update rule."""

    _prefix = "optimizer."

    name: Literal["sgd", "adamw"] = "sgd"
    learning_rate: float = positive(0.01)
    backbone_rate_factor: float = at_least(1.0, 0)
    """The backbone learns at this multiple of the learning rate."""
    momentum: float = such_that(0.9, lambda value: 0 <= value < 1, "at least 0 and less than 1")
    """SGD's momentum, or AdamW's beta 1."""
    beta2: float = such_that(0.999, lambda value: 0 <= value < 1, "at least 0 and less than 1")
    weight_decay: float = at_least(1e-4, 0)
    """Applies to everything but the scales and biases of norm layers."""
    clip_norm: float | None = positive(None)
    """Scale the gradient down to at most this global norm."""
    average_decay: float | None = between(None, 0, 1)
    """Evaluate and save a moving average of the weights, with this decay per step."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScheduleConfig(Validated):
    """How long training lasts, and the learning rate on the way."""

    _prefix = "schedule."

    epochs: int = positive(12)
    steps: int | None = positive(None)
    """Train for so many steps instead, with the warm-up and the drops rescaled."""
    min_steps: int = positive(1)
    """A small data set gets more epochs, to reach this many steps."""
    max_steps: int | None = positive(None)
    """A large data set gets fewer epochs, to stay within this many steps."""
    warmup_steps: int = at_least(1000, 0)
    min_warmup_steps: int = at_least(50, 0)
    """Rescaling never shortens the warm-up below this."""
    warmup_start_factor: float = between(0.001, 0, 1)
    decay: Literal["drops", "cosine"] = "drops"
    drops: tuple[float, ...] = such_that(
        (8 / 12, 11 / 12),
        lambda drops: all(0 < drop <= 1 for drop in drops),
        "fractions of the run, above 0 and at most 1",
    )
    """The fractions of the run after which the rate is multiplied by `drop_factor`."""
    drop_factor: float = between(0.1, 0, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RuntimeConfig(Validated):
    """How a run is carried out. These may change when it resumes."""

    _prefix = "runtime."

    micro_batch_size: int | None = positive(None)
    """Images that a device works on at once. None picks what fits in memory."""
    remat: bool = False
    """Recompute activations in the backward pass: less memory, more time, the same result."""
    precision_fallback: bool = True
    """Whether a step that does not fit in any exact way may compute in bfloat16."""
    log_every: int | None = positive(None)
    """Steps between lines of metrics.jsonl. None is every step of a short run, and 50 otherwise."""
    evaluations: int = positive(12)
    """Evaluations in the run, evenly spaced, at most one per epoch. The last is at the end."""
    checkpoint_minutes: float = at_least(10.0, 0)
    """Time between checkpoints, besides those at each evaluation."""
    keep_checkpoints: int = at_least(3, 2)
    """How many of the latest checkpoints are kept, besides the best."""
    max_skipped_steps: int = positive(10)
    """So many steps in a row with a non-finite loss or gradient stop the run."""
    report: bool = True
    """Whether the run ends by writing report.html."""
    coordinator: str | None = None
    """HOST:PORT of process 0 in a run on several hosts. Slurm and Cloud TPU need none."""
    num_processes: int | None = positive(None)
    process_id: int | None = at_least(None, 0)
    peer_timeout_seconds: int = positive(100)
    """A process exits when another has been silent for this long."""

    def _check(self) -> None:
        flags = self.coordinator, self.num_processes, self.process_id
        require(
            flags.count(None) in (0, 3) and (self.process_id or 0) < (self.num_processes or 1),
            "runtime.coordinator, runtime.num_processes and runtime.process_id go together, and process ids "
            f"count from 0. They are {flags}.",
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(Validated):
    """Everything that defines a training run. The defaults are the reference recipe's."""

    out: str = non_empty("runs/autoassign")
    """The run folder."""
    seed: int = between(0, 0, 2**31 - 1)
    batch_size: int = positive(16)
    """Images per step, over all devices."""
    init_from: str | None = non_empty(None)
    """Start from this trained detector: a run folder, a saved model or an mmdetection .pth."""
    keep: Literal["last", "best"] = "last"
    """Which weights become the saved model: the last, or those with the best validation AP."""
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
    decode: DecodeConfig = DecodeConfig()
    data: DataConfig = DataConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    runtime: RuntimeConfig = RuntimeConfig()
