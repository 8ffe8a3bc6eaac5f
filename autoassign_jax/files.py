"""Where cached files go, and writing files safely: whole or not at all, and one process at a time."""

import contextlib
import logging
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

logger = logging.getLogger(__name__)


def cache_directory() -> Path:
    """`$AUTOASSIGN_CACHE`, or `autoassign-jax` in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("AUTOASSIGN_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "autoassign-jax"


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write a file to. It replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex[:8]}.tmp{path.suffix}")
    try:
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text to `path`, all of it or none."""
    with atomic_path(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a lock between processes, saying so if that means waiting. A killed process lets go."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        logger.info("Waiting for another process that holds %s.", path)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
