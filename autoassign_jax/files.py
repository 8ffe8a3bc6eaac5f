"""Where cached files go, and writing files safely: whole or not at all, and one process at a time."""

import contextlib
import errno
import itertools
import logging
import os
import re
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import filelock

if TYPE_CHECKING:
    from autoassign_jax.remote import Place

logger = logging.getLogger(__name__)

LEASE_SECONDS = 30.0
"""Where the system has no locks, the holder renews a lease. One that stays unrenewed for so long is over."""
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def cache_directory() -> Path:
    """`$AUTOASSIGN_CACHE`, or `autoassign-jax` in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("AUTOASSIGN_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "autoassign-jax"


@contextlib.contextmanager
def atomic_path(path: "Place") -> Iterator[Path]:
    """Yield a local, temporary path to write a file to. It replaces `path` if the block succeeds."""
    if not isinstance(path, Path):
        from autoassign_jax.remote import copy_file  # `--help` does without its imports

        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, path.name)
            copy_file(Path(folder, path.name), path)
        return
    with atomic_paths([path], overwrite=True) as (temporary,):
        yield temporary


@contextlib.contextmanager
def atomic_paths(paths: Sequence[Path], *, overwrite: bool) -> Iterator[list[Path]]:
    """`atomic_path` for local files that belong together: none appears until all are written.

    Without `overwrite`, it raises `FileExistsError` and leaves all as they are if one exists by then.
    """
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
    temporaries = [path.with_name(f".{uuid.uuid4().hex[:8]}.tmp{path.suffix}") for path in paths]
    try:
        yield temporaries
        for temporary in temporaries:
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
        with contextlib.ExitStack() as on_error:
            for path in () if overwrite else paths:
                path.touch(exist_ok=False)  # of two processes, only one can
                on_error.callback(path.unlink)
            for temporary, path in zip(temporaries, paths, strict=True):
                temporary.replace(path)
            on_error.pop_all()
    finally:
        for temporary in temporaries:
            temporary.unlink(missing_ok=True)


def remove_temporaries(folder: Path, suffix: str) -> None:
    """Delete what `atomic_path` left of such files in a process that was killed."""
    for path in folder.glob(f".{'[0-9a-f]' * 8}.tmp{suffix}"):
        path.unlink(missing_ok=True)


def write_text(path: "Place", text: str) -> None:
    """Write UTF-8 text to `path`, all of it or none."""
    with atomic_path(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def folder_suffixes(folder: "Place") -> Iterator[str]:
    """The endings that number a folder: "", "-2", "-3" and so on, for the caller to try until one is free.

    Those of existing folders come first, since one may hold the unfinished work of this very command.
    """
    numbered = re.compile(rf"{re.escape(folder.name)}(?:-([2-9]|[1-9][0-9]+))?")
    matches = (numbered.fullmatch(path.name) for path in folder.parent.glob("*"))
    existing = sorted(int(match[1] or 1) for match in matches if match)
    unused = (number for number in itertools.count(1) if number not in existing)
    for number in itertools.chain(existing, unused):
        yield f"-{number}" if number > 1 else ""


@contextlib.contextmanager
def locked(path: Path, *, waits: bool = True) -> Iterator[None]:
    """Hold a lock between processes. A killed process lets go.

    If another has it, this says so and `waits`, or else raises `filelock.Timeout`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    lock, patience = _lock_for(path)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        if not (waits or patience):
            raise
        logger.info("Waiting for another process that holds %s.", path)
        lock.acquire(timeout=-1 if waits else patience)
    try:
        yield
    finally:
        lock.release()


def _lock_for(path: Path) -> tuple[filelock.BaseFileLock, float]:
    """A lock that this file system supports, and how long one can outlive its holder."""
    lock = filelock.FileLock(path, fallback_to_soft=False)
    try:
        with lock.acquire(timeout=0):
            pass
    except filelock.Timeout:
        pass
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        lease = filelock.SoftFileLease(path.with_name(f"{path.name}.lease"), lease_duration=LEASE_SECONDS)
        return lease, 1.5 * LEASE_SECONDS
    return lock, 0
