"""`train`, and the training loop."""

import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from autoassign_jax.config.training import Config
from autoassign_jax.data.dataset import Dataset
from autoassign_jax.errors import require
from autoassign_jax.signals import StopRequest, end_as_signalled
from autoassign_jax.training.compiled_step import CompiledStep, recovering
from autoassign_jax.training.hosts import is_leader
from autoassign_jax.training.opening import IfTaken, open_run
from autoassign_jax.training.run import Run, TrainResult

logger = logging.getLogger(__name__)

Callback = Callable[[int, dict[str, Any]], object]


def train(
    config: Config,
    *,
    train_data: Dataset | None = None,
    val_data: Dataset | None = None,
    callbacks: Iterable[Callback] = (),
    if_taken: IfTaken = "refuse",
) -> TrainResult:
    """Train, evaluate and save a detector in the folder `config.out`. To resume a run, call it again.

    Args:
        config: The whole run.
        train_data: The training set, in place of the one that `config.data` names.
        val_data: The validation set. With `train_data` alone, `config.data.val_fraction` is held out.
        callbacks: Functions that are called as `callback(step, metrics)` for each line of metrics.jsonl,
            with the losses and, after an evaluation, the AP. With several hosts, only the first calls them.
        if_taken: What to do if the folder holds another run: "refuse", take a "new_folder" with a number, or
            "continue" a finished run with more steps on other images, as `--resume` does.

    Returns:
        The run folder, and the metrics of the saved model.

    Raises:
        InputError: The config or the data is wrong.
        TrainingError: The run diverges, or its folder cannot be written.

    Example:
        >>> config = load_config("quickstart")
        >>> config = dataclasses.replace(config, out="runs/two_steps", schedule=ScheduleConfig(steps=2))
        >>> scenes, seen = generate_scenes(10, seed=0), []
        >>> result = train(config, train_data=scenes, callbacks=[lambda step, metrics: seen.append(step)])
        >>> seen, "AP50" in result.metrics
        ([1, 2], True)
    """
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [None]
    require(all(map(callable, listed)), "callbacks must be a list of functions that take (step, metrics).")
    with open_run(config, train_data, val_data, if_taken=if_taken) as run:
        # If memory runs out, the loop starts again from the last checkpoint with a step that needs less.
        return recovering(functools.partial(training_loop, run, callbacks=listed), run.first_step())


def training_loop(run: Run, take_step: CompiledStep, *, callbacks: Sequence[Any]) -> TrainResult:
    """Take the run's remaining steps, from its last checkpoint or its initial weights."""
    schedule = run.schedule
    state = run.last_good_state(take_step)
    run.fill_cache()
    with run.batches() as batches, run.monitor() as monitor, StopRequest() as request:
        on_devices = monitor.timed(take_step.prefetch(batches))
        for step, batch in zip(run.remaining_steps(), on_devices, strict=False):
            rate, decay = schedule.learning_rate(step - 1), schedule.average_decay(step - 1)
            state, metrics = take_step(state, batch, rate, decay)
            monitor.add(step, metrics)
            if not run.pauses_after(step, request):
                continue  # nothing has waited for the device, or for other hosts

            lines = monitor.collect()
            if schedule.evaluates_after(step):
                lines[-1] |= run.evaluate(state, step)

            signal, saves = run.agree_to_save(step, request)
            run.store.log(lines, sync=saves)
            if saves:
                run.save(state, step, wait=bool(signal))

            for line in lines if is_leader() else ():
                for callback in callbacks:
                    callback(line["step"], dict(line))
            if signal:
                logger.warning("Stopped, and saved at step %d. To resume, run the same command again.", step)
                end_as_signalled(signal)
            monitor.restart_clock()

    return run.finish(take_step, state)
