"""What the commands print besides their results."""

import io
import logging
import sys
from typing import Any


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, so that lines appear above a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        try:
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)
        except OSError:  # a closed pipe or a full disk must not end the run
            self.handleError(record)


class _ForgivingFile(io.FileIO):
    """What cannot be written is dropped: a closed terminal or pipe must not keep a run from being saved."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def show_log() -> None:
    """Print the package's log on stderr. A name that the terminal cannot show is escaped."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.stderr is sys.__stderr__ and sys.stderr is not None:
        buffer = io.BufferedWriter(_ForgivingFile(sys.stderr.fileno(), "w", closefd=False))
        sys.stderr = io.TextIOWrapper(buffer, sys.stderr.encoding, "backslashreplace", line_buffering=True)
    logger = logging.getLogger("autoassign_jax")
    logger.handlers, logger.propagate = [_StderrHandler()], False
    logger.setLevel(logging.INFO)
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs the traceback of each error it raises
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # a damaged TIFF gets one message, ours
    sys.unraisablehook = _show_unraisable


def _show_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    """When one of a checkpoint's reads fails, the others finish after Orbax has closed its event loop."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)
