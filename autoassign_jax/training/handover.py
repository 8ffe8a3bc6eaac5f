"""Handing a run to process 0, for hosts that share no disk and get other ranks when they restart."""

import functools
import logging
import shutil
from collections.abc import Callable
from pathlib import Path

import jax

from autoassign_jax.config.run_record import RunRecord
from autoassign_jax.errors import require
from autoassign_jax.files import atomic_path
from autoassign_jax.remote import files_under
from autoassign_jax.training.checkpoints import Checkpoints
from autoassign_jax.training.hosts import from_host, from_leader, gather

logger = logging.getLogger(__name__)


def bring_to_leader(folder: Path, read_record: Callable[[], RunRecord]) -> None:
    """If another host's `folder` has a later checkpoint than the leader's, copy that host's to the leader."""
    if jax.process_count() == 1:
        return
    steps = gather(max(Checkpoints(folder / "checkpoints").steps(), default=0))
    holder = steps.index(max(steps))
    if holder == 0:
        return
    theirs = from_host(holder, read_record).identity
    ours = from_leader(read_record).identity if steps[0] else theirs
    require(
        ours == theirs,
        f"{folder} holds one run on process 0, and another on process {holder}. Delete one of them, or "
        "choose another --out.",
    )
    logger.info("Process %d holds this run up to step %d, so its folder is copied.", holder, steps[holder])
    staging = folder / ".handover"
    from_leader(lambda: shutil.rmtree(staging, ignore_errors=True))
    for name in from_host(holder, lambda: [x for x in files_under(folder) if not x.startswith(".")]):
        data = from_host(holder, (folder / name).read_bytes)
        from_leader(functools.partial(_write, staging / name, data))
    from_leader(lambda: _move_in(staging, folder))


def _write(path: Path, data: bytes) -> None:
    with atomic_path(path) as temporary:
        temporary.write_bytes(data)


def _move_in(staging: Path, folder: Path) -> None:
    """The record comes first and the newest checkpoint last, so that after a kill all is copied again."""
    (folder / "checkpoints").mkdir(exist_ok=True)
    steps = Checkpoints(staging / "checkpoints").steps()
    others = sorted(set(staging.iterdir()) - {staging / "checkpoints"}, key=lambda x: x.name != "config.json")
    for path in (*others, *(staging / "checkpoints" / str(step) for step in steps)):
        target = folder / path.relative_to(staging)
        if target.parent.name == "checkpoints" and target.exists():
            continue
        shutil.rmtree(target, ignore_errors=True)
        path.replace(target)
    shutil.rmtree(staging)
