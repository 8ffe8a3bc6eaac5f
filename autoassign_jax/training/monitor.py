"""Watching the steps: their numbers become lines of the history and a progress bar, or stop the run."""

import collections
import contextlib
import datetime
import logging
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

import jax

from autoassign_jax.data.plan import BatchPlan
from autoassign_jax.data.prefetch import usable_cores, worker_count
from autoassign_jax.errors import TrainingError
from autoassign_jax.progress import has_terminal, progress_bar
from autoassign_jax.training.history import Line
from autoassign_jax.training.hosts import is_leader
from autoassign_jax.training.schedule import Schedule
from autoassign_jax.training.step import StepMetrics

logger = logging.getLogger(__name__)

T = TypeVar("T")

STARVED_SHARE, STARVED_SECONDS = 0.2, 20
"""A warning comes once the devices have waited for input for this share of so long a stretch."""
SECONDS_BETWEEN_LINES = 20
"""Without a terminal, a line is printed this often in place of the bar."""
RECENT_LINES = 15
"""The speed shown is the median of so many lines, which leaves out those that waited for the compiler."""


class Monitor:
    """Collects each step's metrics without waiting for the device, until `collect` asks for them.

    Args:
        schedule: The run's.
        plan: Names the images of a step that is skipped.
        log: Takes the lines that led to a divergence.
        start: The steps that were taken before.
        clock: Gives the time in seconds.
    """

    def __init__(
        self,
        schedule: Schedule,
        plan: BatchPlan,
        log: Callable[[list[Line]], None],
        *,
        start: int = 0,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._schedule, self._plan, self._log, self._clock = schedule, plan, log, clock
        self._pending: dict[int, StepMetrics] = {}
        self._last: StepMetrics | None = None
        self._skipped_in_a_row = 0
        self._since, self._waited = clock(), 0.0
        self._stretch, self._stretch_waited = 0.0, 0.0
        self._may_warn = not schedule.has_cache  # else the input may be the backbone's work
        self._recent_speeds = collections.deque[float](maxlen=RECENT_LINES)
        self._printed_at = -math.inf
        self._bar = progress_bar("", schedule.total_steps, completed=start, shown=is_leader())

    def __enter__(self) -> Self:
        self._update_bar = self._bar.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._bar.__exit__(*error)

    def timed(self, batches: Iterator[T]) -> Iterator[T]:
        """`batches`, noting how long the loop waits for them. A wait is free if the device is still busy."""
        started = self._clock()
        for batch in batches:
            if self._last is not None and self._last.loss.is_ready():  # type: ignore[attr-defined]
                self._waited += self._clock() - started
            yield batch
            started = self._clock()

    def add(self, step: int, metrics: StepMetrics) -> None:
        self._pending[step] = self._last = metrics

    def collect(self) -> list[Line]:
        """Wait for the steps so far, and give the lines to log. Too many skipped steps stop the run."""
        pending, self._pending = jax.device_get(self._pending), {}
        seconds = self._clock() - self._since
        speed = {
            "images_per_second": len(pending) * self._plan.batch_size / seconds,
            "input_wait": self._waited / seconds,
        }
        self._warn_if_starved(seconds)
        lines = []
        for step, metrics in pending.items():
            line = self._line(step, metrics) | speed
            if not metrics.applied or self._schedule.logs_after(step):
                lines.append(line)
            self._skipped_in_a_row = 0 if metrics.applied else self._skipped_in_a_row + 1
            if self._skipped_in_a_row >= self._schedule.config.runtime.max_skipped_steps:
                self._log(lines)
                raise TrainingError(
                    f"The loss or its gradient was not finite in {self._skipped_in_a_row} steps in a row, up "
                    f"to step {step}. None of them changed the weights; metrics.jsonl names their images. "
                    "In a new --out, try a lower optimizer.learning_rate, a longer schedule.warmup_steps or "
                    "optimizer.clip_norm, and look at the data with `autoassign check-data`."
                )
        self._show(line)
        return lines

    def restart_clock(self) -> None:
        """Leave the time since the last step out of the speed."""
        self._since, self._waited = self._clock(), 0.0

    def _warn_if_starved(self, seconds: float) -> None:
        self._stretch, self._stretch_waited = self._stretch + seconds, self._stretch_waited + self._waited
        if self._stretch < STARVED_SECONDS:
            return
        share, self._stretch, self._stretch_waited = self._stretch_waited / self._stretch, 0.0, 0.0
        if self._may_warn and share > STARVED_SHARE:
            self._may_warn = False
            logger.warning(
                "Training waits for input %.0f%% of the time, with %d workers on %d cores. Give it more "
                "cores and --data.workers, or put the data on a faster disk.",
                *(100 * share, worker_count(self._plan.config), usable_cores()),
            )

    def _line(self, step: int, metrics: StepMetrics) -> Line:
        numbers = {
            "loss": metrics.loss,
            **{f"loss_{name}": value for name, value in metrics.terms.items()},
            "gradient_norm": metrics.gradient_norm,
        }
        line: Line = {"step": step} | {
            key: float(x) if math.isfinite(x) else None for key, x in numbers.items()
        }
        line["lr"] = self._schedule.learning_rate(step - 1)
        if not metrics.applied:
            names = [self._plan.dataset[index].name for index in self._plan.batch(step - 1)[1].tolist()]
            logger.warning(
                "Step %d is skipped: its loss or gradient is not finite. Its images: %s", step, names
            )
            line |= {"skipped": True, "images": names}
        return line

    def _show(self, line: Line) -> None:
        step, total = line["step"], self._schedule.total_steps
        self._recent_speeds.append(line["images_per_second"])
        speed = statistics.median_high(self._recent_speeds)
        text = f"{_losses(line)}, {speed:.3g} images/s"
        self._update_bar(completed=step, description=text)
        if step < total and len(self._recent_speeds) == 1:  # the first step is too slow to judge by
            _print_progress(f"Step {step}/{total}: {_losses(line)}")
        elif step == total or self._clock() - self._printed_at >= SECONDS_BETWEEN_LINES:
            _print_progress(f"Step {step}/{total}: {text}", (total - step) * self._plan.batch_size / speed)
            self._printed_at = self._clock()


def watch_features(
    work: Iterable[int], copies: int, *, clock: Callable[[], float] = time.perf_counter
) -> None:
    """Do the work of filling the feature cache. Each part of it gives the number of copies that it added."""
    logger.info("Computing the backbone's features for %d copies of the training images.", copies)
    done, printed_at, done_then = 0, clock(), 0
    with progress_bar("Computing features", copies, shown=is_leader()) as update:
        for count in work:
            done += count
            update(advance=count)
            seconds = clock() - printed_at
            if seconds >= SECONDS_BETWEEN_LINES and done > done_then:
                _print_progress(f"Features {done}/{copies}", (copies - done) * seconds / (done - done_then))
                printed_at, done_then = clock(), done


def _print_progress(text: str, seconds_left: float | None = None) -> None:
    """A line in place of the bar, where there is no terminal."""
    if is_leader() and not has_terminal():
        with contextlib.suppress(OSError):  # Ctrl-C ends a `| tee` too, and the run has yet to save
            left = "" if seconds_left is None else f", {datetime.timedelta(seconds=round(seconds_left))} left"
            print(text + left, file=sys.stderr, flush=True)


def _losses(line: Line) -> str:
    values = {name: math.nan if x is None else x for name, x in line.items() if name.startswith("loss")}
    total = values.pop("loss")
    terms = ", ".join(f"{name.removeprefix('loss_')} {value:.2f}" for name, value in values.items())
    return f"loss {total:.3f} ({terms})" if terms else f"loss {total:.3f}"
