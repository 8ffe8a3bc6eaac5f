"""Running the command line inside the test's process, which spares it the imports."""

import contextlib
import io
import logging
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from autoassign_jax.cli import main as entry


class Done(NamedTuple):
    stdout: str
    stderr: str


def run_command(*arguments, status=0, until=()):
    """What a command prints. It must end with `status`, unless it raises `until`."""
    logger, out, err = logging.getLogger("autoassign_jax"), io.StringIO(), io.StringIO()
    before = logger.handlers, logger.propagate, logger.level, sys.unraisablehook
    try:
        untuned = mock.patch.object(entry, "tune_process")  # its settings would outlive the test
        with untuned, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            code = entry.main(list(map(str, arguments)))
    except until:
        code = status
    finally:
        logger.handlers, logger.propagate, level, sys.unraisablehook = before
        logger.setLevel(level)
    assert code == status, err.getvalue()
    return Done(out.getvalue(), err.getvalue())


def contents(folder="."):
    """The bytes of each file, to show that a command left them alone."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
