"""Orbax's `CheckpointManager`, set up for one process and a local folder, and kept out of the user's log."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from absl import logging as absl_logging

from autoassign_jax.models.tensors import Tensors


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Drop Orbax's lines below a warning, of which each checkpoint has dozens.

    Orbax logs through absl, which gives the root logger a handler if it has none. That one is taken away
    again, since the program's own `logging.basicConfig` would otherwise do nothing.
    """

    def is_wanted(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING or "orbax" not in record.pathname

    absl, root = absl_logging.get_absl_logger(), logging.getLogger()
    had_handlers = bool(root.handlers)
    absl.addFilter(is_wanted)
    try:
        yield
    finally:
        absl.removeFilter(is_wanted)
        if not had_handlers:
            root.handlers.clear()


with _quietly():
    import orbax.checkpoint as ocp


def save_step(
    folder: Path, step: int, arrays: Tensors, record: dict[str, Any], *, keep: int, best: list[int]
) -> None:
    """Write a checkpoint. Then delete the others, but for the last `keep` and the steps in `best`."""
    policies = ocp.checkpoint_managers
    kept = policies.AnyPreservationPolicy([policies.LatestN(keep), policies.CustomSteps(best)])
    items = ocp.args.Composite(state=ocp.args.PyTreeSave(arrays), progress=ocp.args.JsonSave(record))
    with _quietly(), _LoneManager(folder, kept) as manager:
        manager.save(step, args=items, force=True)


def restore_arrays(folder: Path, step: int) -> Tensors:
    with _quietly(), _LoneManager(folder) as manager:
        return manager.restore(step, args=ocp.args.Composite(state=ocp.args.PyTreeRestore())).state


class _LoneManager(ocp.CheckpointManager):
    """It does not wait for other hosts, since the leader alone reads and writes."""

    def __init__(self, folder: Path, kept: Any = None) -> None:
        process = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
        trees = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
        handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
        handlers.add("state", ocp.args.PyTreeSave, trees)
        handlers.add("state", ocp.args.PyTreeRestore, trees)
        handlers.add("progress", ocp.args.JsonSave, ocp.JsonCheckpointHandler(multiprocessing_options=alone))
        options = ocp.CheckpointManagerOptions(
            preservation_policy=kept,
            multiprocessing_options=alone,
            create=False,
            save_root_metadata=False,
            enable_async_checkpointing=False,  # the caller's thread also does the checksum and the upload
            lightweight_initialize=True,  # or one damaged checkpoint would keep the others from opening
        )
        super().__init__(folder.absolute(), options=options, handler_registry=handlers)

    def reached_preemption(self, step: int) -> bool:
        return False  # a run handles signals itself, and has switched off the service that Orbax would ask
