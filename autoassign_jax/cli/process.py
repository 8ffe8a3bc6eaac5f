"""Settings for the whole process. The command line may make them; importing the library makes none."""

import ctypes
import logging
import os
import platform
import sys

from autoassign_jax.files import cache_directory

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, so that lines appear above a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        try:
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)
        except OSError:  # a closed pipe or a full disk must not end the run
            self.handleError(record)


def show_log() -> None:
    """Print the package's log on stderr."""
    logger = logging.getLogger("autoassign_jax")
    logger.handlers, logger.propagate = [_StderrHandler()], False
    logger.setLevel(logging.INFO)


def tune_process() -> None:
    """Keep compiled programs between runs, and freed memory between steps. Call it before importing JAX."""
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_directory() / "compiled"))
    # XLA allocates a step's gigabytes anew each time. Given back to the system, every page would fault again.
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        for option, value in ((_M_MMAP_MAX, 0), (_M_ARENA_MAX, 1), (_M_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(option, value)
