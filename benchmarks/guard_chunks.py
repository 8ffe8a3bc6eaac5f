"""The guard's chunks beside the plain call and chunking by hand, for the table in docs/performance.md.

The shortage is imitated, so that the plain call can be measured too, and the guard remembers its program.
Memory is the larger of the compiler's figure for temporaries, which omits the scratch memory of kernels, and
of the rise in the process's resident size (on Linux). The three take turns, and the median time counts.
Exits with 1 if the guard needs over an eighth of the plain call's memory, or 1.3 times the time by hand.
"""

import ctypes
import functools
import re
import statistics
import sys
import time
import timeit
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

from autoassign_jax import OutOfMemoryWarning, oom_guard
from autoassign_jax.guard import chunks
from benchmarks import pages
from benchmarks.guard_workloads import WORKLOADS, Workload

MEMORY_GOAL, TIME_GOAL = 1 / 8, 1.3
ROUNDS = 7


def peak_mebibytes(call: Callable[[], None]) -> float:
    def peak() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    time.sleep(0.5)  # XLA frees the last call's memory in the background
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak()
    call()
    return (peak() - before) / 1024


def compare(workload: Workload) -> tuple[list[str], bool]:
    """A row of the table, and whether it meets both goals."""
    plain, by_hand, args = jax.jit(workload.plain), jax.jit(workload.by_hand), workload.args

    @oom_guard(remember=True)
    def guarded(*args: Any) -> Any:
        if not isinstance(args[-1], jax.core.Tracer):
            jnp.zeros(2**48).block_until_ready()  # 1 PiB
        return plain(*args)

    with mock.patch.object(chunks, "bytes_needed", wraps=chunks.bytes_needed) as analysed:
        guarded(*args)
    programs = [fn.lower(*args).compile() for fn in (plain, by_hand)] + [analysed.call_args_list[0].args[0]]

    def run(fn: Any) -> None:
        jax.block_until_ready(fn(*args))

    sides = [functools.partial(run, fn) for fn in (plain, by_hand, guarded)]
    rounds = [[timeit.timeit(side, number=1) for side in sides] for _ in range(1 + ROUNDS)]
    temporaries = [program.memory_analysis().temp_size_in_bytes / 2**20 for program in programs]
    memory = list(map(max, temporaries, map(peak_mebibytes, sides)))
    seconds = [statistics.median(times[1:]) for times in zip(*rounds, strict=True)]
    share, ratio = memory[2] / memory[0], seconds[2] / seconds[1]
    row = [
        workload.title,
        " / ".join(f"{each:,.0f}" for each in memory),
        f"1/{1 / share:.0f}",
        " / ".join(f"{each:.2f}" for each in seconds),
        f"{ratio:.2f}x",
    ]
    return row, guarded.last_report().rung == "chunks" and share <= MEMORY_GOAL and ratio <= TIME_GOAL


def main() -> int:
    warnings.simplefilter("ignore", OutOfMemoryWarning)
    rows, goals_met = zip(*(compare(make()) for make in WORKLOADS), strict=True)
    header = ("Call", "MiB: plain / by hand / guard", "Of the plain call's", "Seconds", "Of the time by hand")
    table = pages.markdown_table(header, rows)
    pages.publish("performance.md", "chunks", f"On {pages.machine()}:\n\n{table}")
    return int(not all(goals_met))


if __name__ == "__main__":
    sys.exit(main())
