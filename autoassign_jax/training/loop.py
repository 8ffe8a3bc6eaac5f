"""The training loop."""

import contextlib
import dataclasses
import functools
import time

import jax

from autoassign_jax.config.training import Config
from autoassign_jax.data.loader import train_batches
from autoassign_jax.training.checkpoints import Progress
from autoassign_jax.training.hosts import from_leader, gather
from autoassign_jax.training.memory import recovering
from autoassign_jax.training.monitor import Monitor
from autoassign_jax.training.results import Evaluated, TrainResult, evaluate, write_evaluation, write_pictures
from autoassign_jax.training.run import Run, open_run
from autoassign_jax.training.signals import StopRequest, stop
from autoassign_jax.training.state import TrainState
from autoassign_jax.training.stepper import Stepper


def train(config: Config) -> TrainResult:
    """Train, evaluate and save a detector in the folder `config.out`. Called again, it goes on from there.

    Raises `InputError` for bad input, before any step is compiled, and `TrainingError` if it cannot go on.
    """
    with open_run(config) as run:
        result = recovering(functools.partial(_train_from_last_good_state, run), run.first_stepper())
        from_leader(lambda: write_evaluation(run.folder, result, with_model=True))
        from_leader(lambda: write_pictures(run.folder, result, run.val, report=config.runtime.report))
        return TrainResult(folder=run.folder, metrics=result.evaluation.metrics)


def _train_from_last_good_state(run: Run, stepper: Stepper) -> Evaluated:
    """Take the remaining steps, and return the weights that the run keeps."""
    config, schedule = run.config, run.schedule
    state, progress = run.start(stepper)
    steps, result, saved_at = range(progress.step + 1, schedule.total_steps + 1), None, time.monotonic()
    batches = train_batches(
        run.plan, start_step=progress.step, host_index=jax.process_index(), host_count=jax.process_count()
    )
    with (
        contextlib.closing(batches),
        StopRequest() as request,
        Monitor(run.folder, schedule, run.plan, progress.step) as monitor,
    ):
        for step, batch in zip(steps, monitor.timed(stepper.prefetch(batches)), strict=False):
            rate, decay = schedule.learning_rate(step - 1), schedule.average_decay(step - 1)
            state, metrics = stepper(state, batch, rate, decay)
            monitor.add(step, metrics)
            # Only a step that logs waits for the device, or for other hosts. One host alone can stop at any.
            if not (
                schedule.logs_after(step)
                or (jax.process_count() == 1 and (request.number or _is_due(saved_at, config)))
            ):
                continue
            monitor.collect()
            progress, result = dataclasses.replace(progress, step=step), None
            if schedule.evaluates_after(step):
                result, progress = _evaluate_and_keep(run, stepper, state, progress)
            signal, is_due = map(max, zip(*gather((request.number, _is_due(saved_at, config))), strict=True))
            saves = bool(result or signal or is_due)
            monitor.write(result.evaluation.metrics if result else {}, sync=saves)
            from_leader(run.checkpoints.raise_if_failed)
            if saves:
                run.save(state, progress)
                saved_at = time.monotonic()
                monitor.restart_clock()
            if signal:
                from_leader(run.checkpoints.wait)
                stop(signal, step)

    from_leader(run.checkpoints.wait)
    best = progress.best_step if config.keep == "best" else None
    if best not in (None, progress.step) and (kept := from_leader(lambda: run.checkpoints.read(best))):
        state, progress, result = stepper.restored_state(kept.arrays), kept.progress, None
    return result or evaluate(state, progress.step, stepper.architecture, run.val, config)


def _evaluate_and_keep(
    run: Run, stepper: Stepper, state: TrainState, progress: Progress
) -> tuple[Evaluated, Progress]:
    result = evaluate(state, progress.step, stepper.architecture, run.val, run.config)
    ap = result.evaluation.metrics["AP"]
    if is_best := progress.best_ap is None or ap >= progress.best_ap:
        progress = dataclasses.replace(progress, best_step=progress.step, best_ap=ap)
    from_leader(lambda: write_evaluation(run.folder, result, with_model=is_best or run.config.keep == "last"))
    return result, progress


def _is_due(saved_at: float, config: Config) -> bool:
    return time.monotonic() - saved_at >= 60 * config.runtime.checkpoint_minutes
