"""Watching the steps: their numbers go to the history and the progress bar; a divergence stops the run."""

import contextlib
import datetime
import logging
import math
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Self, TypeVar

import jax
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column

from autoassign_jax.data.plan import BatchPlan
from autoassign_jax.errors import TrainingError
from autoassign_jax.training.history import History, Line
from autoassign_jax.training.hosts import from_leader, is_leader
from autoassign_jax.training.schedule import Schedule
from autoassign_jax.training.step import StepMetrics

logger = logging.getLogger(__name__)

T = TypeVar("T")

SECONDS_BETWEEN_LINES = 20
"""How often progress is printed where there is no terminal for a bar."""
SMOOTHING = 0.1


class Monitor:
    """Collects each step's metrics without waiting for the device, until `collect` asks for them."""

    def __init__(self, folder: Path, schedule: Schedule, plan: BatchPlan, start: int) -> None:
        self._schedule, self._plan = schedule, plan
        self._history = History(folder, start) if is_leader() else None
        self._pending: dict[int, StepMetrics] = {}
        self._lines: list[Line] = []
        self._skipped_in_a_row = 0
        self._since, self._waited, self._printed = time.perf_counter(), 0.0, -math.inf
        self._seconds_per_step: float | None = None
        self._console = Console(stderr=True, force_jupyter=False, quiet=not is_leader())
        text = TextColumn("{task.description}", table_column=Column())  # it wraps in a narrow terminal
        columns = BarColumn(bar_width=10), MofNCompleteColumn(table_column=Column(no_wrap=True)), text
        self._bar = Progress(*columns, console=self._console, disable=not self._console.is_terminal)
        self._task = self._bar.add_task("", total=schedule.total_steps, completed=start)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
        if self._history:
            with contextlib.suppress(OSError):  # every line was flushed, or has already raised this
                self._history.close()

    def timed(self, batches: Iterator[T]) -> Iterator[T]:
        """`batches`, noting how long the loop waits for them."""
        started = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - started
            yield batch
            started = time.perf_counter()

    def add(self, step: int, metrics: StepMetrics) -> None:
        self._pending[step] = metrics

    def collect(self) -> None:
        """Wait for the steps so far. Raises `TrainingError` after too many skipped ones in a row."""
        pending, self._pending = jax.device_get(self._pending), {}
        seconds = time.perf_counter() - self._since
        speed = {
            "images_per_second": len(pending) * self._plan.batch_size / seconds,
            "input_wait": self._waited / seconds,
        }
        for step, metrics in pending.items():
            line = self._line(step, metrics) | speed
            if not metrics.applied or self._schedule.logs_after(step):
                self._lines.append(line)
            self._skipped_in_a_row = 0 if metrics.applied else self._skipped_in_a_row + 1
            if self._skipped_in_a_row >= self._schedule.config.runtime.max_skipped_steps:
                self.write({})
                raise TrainingError(
                    f"The loss or its gradient was not finite in {self._skipped_in_a_row} steps in a row, up "
                    f"to step {step}. None of them changed the weights; metrics.jsonl names their images. "
                    "In a new --out, try a lower optimizer.learning_rate, a longer schedule.warmup_steps or "
                    "optimizer.clip_norm, and look at the data with `autoassign check-data`."
                )
        self._show(line, seconds / len(pending))
        self.restart_clock()

    def write(self, evaluation: Mapping[str, float], *, sync: bool = False) -> None:
        """Write the collected lines. The last also gets the figures of its step's `evaluation`."""
        lines, self._lines = self._lines, []
        if evaluation:
            lines[-1] |= evaluation

        def append() -> None:
            assert self._history
            for line in lines:
                self._history.append(line)
            if sync:
                self._history.sync()

        from_leader(append)

    def restart_clock(self) -> None:
        """Leave the time since the last step out of the speed."""
        self._since, self._waited = time.perf_counter(), 0.0

    def _line(self, step: int, metrics: StepMetrics) -> Line:
        numbers = {
            "loss": metrics.losses.total,
            **{f"loss_{name}": value for name, value in metrics.losses._asdict().items()},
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

    def _show(self, line: Line, seconds_per_step: float) -> None:
        past = self._seconds_per_step or seconds_per_step
        self._seconds_per_step = past + SMOOTHING * (seconds_per_step - past)
        step, total = line["step"], self._schedule.total_steps
        loss, pos, neg, center = (
            math.nan if line[key] is None else line[key]
            for key in ("loss", "loss_pos", "loss_neg", "loss_center")
        )
        left = datetime.timedelta(seconds=round((total - step) * self._seconds_per_step))
        text = (
            f"loss {loss:.3f} (pos {pos:.2f}, neg {neg:.2f}, centre {center:.2f}), "
            f"{self._plan.batch_size / self._seconds_per_step:.3g} images/s, {left} left"
        )
        self._bar.update(self._task, completed=step, description=text)
        if self._bar.disable and (step == total or time.monotonic() - self._printed >= SECONDS_BETWEEN_LINES):
            self._console.out(f"Step {step}/{total}: {text}", highlight=False)
            self._printed = time.monotonic()
