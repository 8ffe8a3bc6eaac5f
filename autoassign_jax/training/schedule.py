"""What happens at which step: the learning rate, logging and evaluation."""

import dataclasses
import math
from typing import Self

from autoassign_jax.config.training import Config

SHORT_RUN_STEPS = 2000
"""Up to this length, a run logs every step."""
LONG_RUN_LOG_EVERY = 50
AVERAGE_RAMP_STEPS = 10
CACHED_ROUND = 20
"""Cached features make an evaluation cheap, so one may follow any multiple of so many steps."""
MAX_RESCALED_WARMUP = 0.1
"""The most of a run that a rescaled warm-up takes, above its least length."""


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A config's schedule, in the steps of one data set."""

    config: Config
    steps_per_epoch: int
    total_steps: int
    warmup_steps: int
    has_cache: bool

    @classmethod
    def of(cls, config: Config, steps_per_epoch: int, *, has_cache: bool = False) -> Self:
        wanted = config.schedule
        total, warmup = wanted.within_limits(wanted.epochs * steps_per_epoch), wanted.warmup_steps
        if wanted.steps is not None:
            rescaled = round(wanted.steps * min(warmup / total, MAX_RESCALED_WARMUP))
            total, warmup = wanted.steps, min(warmup, max(rescaled, wanted.min_warmup_steps))
        return cls(config, steps_per_epoch, total, warmup, has_cache)

    def learning_rate(self, step: int) -> float:
        """The rate of the update that follows `step` earlier ones."""
        wanted = self.config.schedule
        ramp = min(step / (self.warmup_steps - 1), 1) if self.warmup_steps > 1 else 1
        factor = wanted.warmup_start_factor + (1 - wanted.warmup_start_factor) * ramp
        if wanted.decay == "cosine":
            factor *= (1 + math.cos(math.pi * step / self.total_steps)) / 2
        else:
            factor *= wanted.drop_factor ** sum(step / self.total_steps >= drop for drop in wanted.drops)
        return self.config.optimizer.learning_rate * factor

    def average_decay(self, step: int) -> float:
        """The decay of the weight average. It starts low, so that the initial weights soon fade."""
        return min(self.config.optimizer.average_decay or 0, step / (step + AVERAGE_RAMP_STEPS))

    def logs_after(self, steps: int) -> bool:
        default = 1 if self.total_steps <= SHORT_RUN_STEPS else LONG_RUN_LOG_EVERY
        return (
            steps == 1
            or steps % (self.config.runtime.log_every or default) == 0
            or self.evaluates_after(steps)
        )

    def evaluates_after(self, steps: int) -> bool:
        """True at the end of the run, and at the ends of evenly spaced rounds, or epochs, before it."""
        length = CACHED_ROUND if self.has_cache else self.steps_per_epoch
        rounds, count = self.total_steps // length, self.config.runtime.evaluations
        done, within = divmod(steps, length)
        is_due = within == 0 and 0 < done < rounds and done * count // rounds > (done - 1) * count // rounds
        return is_due or steps == self.total_steps
