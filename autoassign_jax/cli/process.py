"""Settings for the whole process. The command line may make them; importing the library makes none."""

import ctypes
import io
import logging
import os
import platform
import sys

from autoassign_jax.files import cache_directory

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MALLOC_SETTINGS = (
    (_M_TRIM_THRESHOLD, -1),
    (_M_ARENA_MAX, 1),
    (_M_MMAP_THRESHOLD, 32 * 2**20),  # the most that an older glibc accepts
    (_M_MMAP_THRESHOLD, 512 * 2**20),
)
"""Freed memory is kept, since every page that is given back faults again in the next step. Blocks of 512 MiB
are not: a small allocation in the hole that one leaves would make the next take as much memory again."""


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, so that lines appear above a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        try:
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)
        except OSError:  # a closed pipe or a full disk must not end the run
            self.handleError(record)


def show_log() -> None:
    """Print the package's log on stderr. A name that the terminal cannot show is escaped."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("autoassign_jax")
    logger.handlers, logger.propagate = [_StderrHandler()], False
    logger.setLevel(logging.INFO)
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs the traceback of each error it raises
    sys.unraisablehook = _show_unraisable


def _show_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    """When one of a checkpoint's reads fails, the others finish after Orbax has closed its event loop."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def tune_process() -> None:
    """Keep compiled programs between runs, and freed memory between steps. Call it before importing JAX."""
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_directory() / "compiled"))
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        for option, value in _MALLOC_SETTINGS:
            ctypes.CDLL(None).mallopt(option, value)
