"""The frame of `autoassign COMMAND`: it sets up the process, runs the command, and words expected errors.

The command line may change the settings of the whole process. Importing the library changes none. A command
imports JAX only after it has parsed its flags, so that `--help` is quick.
"""

import contextlib
import importlib
import importlib.metadata
import io
import logging
import os
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from rich.console import Console
from rich.table import Table

from autoassign_jax.data.problems import printable
from autoassign_jax.errors import InputError, TrainingError
from autoassign_jax.files import cache_directory
from autoassign_jax.ops.process import keep_freed_memory

logger = logging.getLogger(__name__)

COMMANDS = {
    "train": "Train, evaluate and save a detector. Repeat the command to resume",
    "eval": "Score models or results files on a data set, and analyse their errors",
    "predict": "Find objects in images and videos, and write pre-labels",
    "check-data": "Show what a data set holds, and every problem with it",
    "prepare-coco": "Build COCO 2017 as a TFDS data set",
    "export": "Write a model as StableHLO, ONNX or an mmdetection checkpoint",
    "doctor": "Check this machine's devices and numbers, for a bug report",
}
_INTERRUPTED = 130
_USAGE = "\n".join(
    [
        "usage: autoassign COMMAND [OPTIONS]\n",
        *(f"  {name:14}{job}" for name, job in COMMANDS.items()),
        "\n`autoassign COMMAND --help` lists its options. `autoassign --version` gives the version.",
    ]
)


def run(argv: Sequence[str] | None = None) -> NoReturn:
    """`main`, and then the end of the process."""
    status = main(argv)
    if status == _INTERRUPTED:  # XLA may still be compiling, and would crash the interpreter's shutdown
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 2 for bad input, 1 for a run that cannot go on, 130 for Ctrl-C."""
    command, *arguments = (sys.argv[1:] if argv is None else argv) or [""]
    if command in ("-h", "--help"):
        print(_USAGE)
        return 0
    if command == "--version":
        print(f"autoassign {_version()}")
        return 0
    if command not in COMMANDS:
        print(f"There is no command {command!r}.\n{_USAGE}" if command else _USAGE, file=sys.stderr)
        return 2
    _show_log()
    tune_process()
    try:
        return importlib.import_module(f"autoassign_jax.cli.{command.replace('-', '_')}").main(arguments)
    except (InputError, TrainingError) as error:
        logger.error("%s", error)
        return 2 if isinstance(error, InputError) else 1
    except RuntimeError as error:
        from autoassign_jax.guard import OutOfMemoryError  # imports JAX, which --help does without

        if not isinstance(error, OutOfMemoryError):
            raise
        logger.error("%s", error)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        return 1


def _version() -> str:
    try:
        return importlib.metadata.version("autoassign-jax")
    except importlib.metadata.PackageNotFoundError:  # run from a clone
        project = Path(__file__).parents[2] / "pyproject.toml"
        return tomllib.loads(project.read_text("utf-8"))["project"]["version"]


def tune_process() -> None:
    """Keep compiled programs between runs, and freed memory between steps. Call it before importing JAX."""
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_directory() / "compiled"))
    keep_freed_memory()


def print_table(rows: Sequence[Sequence[str]], *, headings: Sequence[str] | None = None) -> None:
    """Print a column of labels and columns of figures. No cell is cut, wrapped, or read as markup."""
    table = Table(*map(printable, headings or rows[0]), show_header=bool(headings), box=None, pad_edge=False)
    for column in table.columns[1:]:
        column.justify = "right"
    for row in rows:
        table.add_row(*map(printable, row))
    Console(width=sys.maxsize, markup=False, emoji=False, highlight=False, force_jupyter=False).print(table)


def _show_log() -> None:
    """Print the package's log on stderr. A name that the terminal cannot show is escaped."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.stderr is sys.__stderr__ and sys.stderr is not None:
        buffer = io.BufferedWriter(_ForgivingFile(sys.stderr.fileno(), "w", closefd=False))
        sys.stderr = io.TextIOWrapper(buffer, sys.stderr.encoding, "backslashreplace", line_buffering=True)
    package = logging.getLogger("autoassign_jax")
    package.handlers, package.propagate = [_StderrHandler()], False
    package.setLevel(logging.INFO)
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs the traceback of each error it raises
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # a damaged TIFF gets one message, ours
    sys.unraisablehook = _show_unraisable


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


def _show_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    """When one of a checkpoint's reads fails, the others finish after Orbax has closed its event loop."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)
