"""Jobs in processes of their own, which take turns: a noisy machine then slows all of them alike."""

import contextlib
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
Job = Callable[[], float]
"""Does the work once, and returns a number that both sides must agree on."""


class Measured(NamedTuple):
    seconds: float
    """The median of the timed calls."""
    first_seconds: float
    """The untimed first call, with any compilation."""
    peak_mib: float
    value: float
    """What the first call returned."""


def serve(jobs: Mapping[str, Callable[..., Job]]) -> None:
    """Set up the job that the command line names, and do it once for each line of input."""
    with contextlib.redirect_stdout(sys.stderr):
        job = jobs[sys.argv[1]](*sys.argv[2:])
    for _ in sys.stdin:
        started = time.perf_counter()
        value = job()
        seconds = time.perf_counter() - started
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
            2**20 if sys.platform == "darwin" else 2**10
        )
        print(json.dumps([seconds, peak, value]), flush=True)


def alternate(
    commands: Sequence[Sequence[object]], *, rounds: int, environment: Mapping[str, str] = {}
) -> list[Measured]:
    """Start a server with each command, one after the other, then time them in turns."""

    def call(process: subprocess.Popen) -> list[float]:
        print(file=process.stdin, flush=True)
        return json.loads(process.stdout.readline() or sys.exit(f"{process.args} failed."))

    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    with contextlib.ExitStack() as stack:
        processes, firsts = [], []
        for command in commands:
            process = subprocess.Popen(list(map(str, command)), env={**os.environ, **environment}, **options)
            processes.append(stack.enter_context(process))
            firsts.append(call(process))
        timed = zip(*([call(process) for process in processes] for _ in range(rounds)), strict=True)
    return [
        Measured(statistics.median(seconds for seconds, _, _ in calls), first[0], calls[-1][1], first[2])
        for first, calls in zip(firsts, timed, strict=True)
    ]
