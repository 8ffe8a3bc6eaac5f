"""Recognising that memory ran out, and trying one fallback after another. The trainer uses this too.

XLA has no exception class for a shortage, and its status is no guide: memory runs out under INTERNAL
and UNKNOWN too, and RESOURCE_EXHAUSTED also covers disks, quotas and a kernel's own limits.
So an error must come from the runtime, report a shortage, and not be about something else.
"""

import dataclasses
import gc
import inspect
import re
import traceback
import warnings
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import jax

T = TypeVar("T")

PLAIN = "plain"
_SEVERAL_PROCESSES = (
    "Nothing was retried: this is one process of several, and if it retried alone the others "
    "would hang in their collectives. Use smaller inputs in every process."
)


# What marks a plain RuntimeError or ValueError as the runtime's: a status, or a driver's code.
_FROM_RUNTIME = re.compile(
    r"\b(RESOURCE_EXHAUSTED|Resource exhausted|INTERNAL|Internal|UNKNOWN|Unknown):"
    r"|\b(CU|HIP)[A-Z]*_(ERROR|STATUS|ALLOC)_|\b(cuda|hip)Error[A-Z]|\bjaxlib/|\[(metal::malloc|METAL)\]"
)
_SHORTAGE = re.compile(
    r"""out[ _-]?of[ _-]?(device[ _])?memory | \boom\ when\b | bad_alloc
    | (insufficient|not\ enough)\ (\w+\ ){0,2}(memory|hbm)
    | alloc(ation)?[ _]fail | ErrorMemoryAllocation
    | (failed\ to|unable\ to|could\ not|couldn't|cannot)\ alloc(ate)?\b
      .{0,40}?(\d\ ?(bytes|[KMGT]?i?B)\b|memory|buffer|scratch|work\ ?(space|area))
    | \[metal::malloc\]  # the allocator of Apple's GPUs
    | (greater\ than|larger\ than|exceeds)\ (the\ )?max(imum)?\ (\w+\ )?(buffer|allocation)\ size
    | YNNPACK\ operation\ failed:\ error\b  # all that a CPU kernel says when it gets no scratch memory
    | resource[ _]exhausted.*(memory|hbm|allocat)""",
    re.IGNORECASE | re.VERBOSE,
)
_OTHER_RESOURCE = re.compile(
    r"""\b(vmem|smem|cmem|tmem|spmem|sflag|registers|quota|disk|ENOSPC|pthread_create)\b
    | (shared|tensor|pinned|pinned[ _]host)\ memory | no\ space\ left | message\ larger""",
    re.IGNORECASE | re.VERBOSE,
)
# A TPU names the memory that ran out; its report then goes on to list the other kinds as well.
_MEMORY_SPACE = re.compile(r"(?:memory\s+space\s+|\bspace=)(hbm|\w*mem|sflag|host)\b", re.IGNORECASE)
# The runtime also relays the errors of the user's own callbacks and checks, whatever they say.
_RELAYED = re.compile(r"callback error|error calling (python )?callback|^INVALID_ARGUMENT", re.IGNORECASE)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` says that a device's memory ran out, so that a smaller call might fit.

    It is false for a kernel's own limits (vmem, shared memory), full disks, quotas, Python's
    `MemoryError`, and errors from outside JAX that only mention memory.

    Args:
        error: Any exception.
    """
    if not isinstance(error, RuntimeError | ValueError):
        return False
    message = str(error)
    if not (isinstance(error, jax.errors.JaxRuntimeError) or _FROM_RUNTIME.search(message)):
        return False
    line = _shortage_line(message)
    if line is None or _RELAYED.search(message):
        return False
    space = _MEMORY_SPACE.search(message)
    if space:
        return space[1].lower() == "hbm"
    return not _OTHER_RESOURCE.search(line)


def summarize(error: BaseException, width: int = 240) -> str:
    """The line of `error` that says most: the one with the bytes asked for, or else the first."""
    message = str(error).strip()
    line = _shortage_line(message) or f"{type(error).__name__}: {message}".splitlines()[0]
    line = line.strip().rstrip(".")
    return line if len(line) <= width else f"{line[: width // 2]} ... {line[-width // 2 :]}"


def _shortage_line(message: str) -> str | None:
    return next((line for line in message.splitlines() if _SHORTAGE.search(line)), None)


@dataclasses.dataclass(frozen=True)
class Fallback(Generic[T]):
    """Another way to run a computation. `description` completes "retrying ...", and `run` must wait."""

    name: str
    description: str
    run: Callable[[], T]


@dataclasses.dataclass(frozen=True)
class Failure:
    """An attempt that gave no result: its name, and the error in one line."""

    rung: str
    error: str


@dataclasses.dataclass(frozen=True)
class GuardReport:
    """How a guarded call got its result. A guarded function's `last_report()` returns one.

    Attributes:
        rung: What gave the result: "plain" if the call fitted, or else "retry", "split", "chunks",
            "float32", "bfloat16" or "cpu".
        failures: The attempts before it, in order. Each has a `rung`, and an `error` in one line.
        caveat: Empty, unless `tolerance=None` let a result in lower precision pass unchecked.
    """

    rung: str = PLAIN
    failures: tuple[Failure, ...] = ()
    caveat: str = ""


class OutOfMemoryError(jax.errors.JaxRuntimeError):
    """Raised when memory ran out and no fallback helped. Its `__cause__` is the first error.

    Attributes:
        failures: The attempts, in order. Each has a `rung`, and an `error` in one line.
    """

    failures: tuple[Failure, ...] = ()


class OutOfMemoryWarning(RuntimeWarning):
    """Issued for each fallback, and when the guard is under `jit`, `grad` or `vmap`, where it cannot work."""


class Unsuitable(Exception):
    """Raised by a fallback that cannot do this call, with the reason. The next one is tried."""


class Hopeless(Exception):
    """Raised in place of the next fallback when none can help, with advice."""


def warn(message: str) -> None:
    """Issue an `OutOfMemoryWarning` that points at the first caller outside the guard."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, OutOfMemoryWarning, stacklevel=level)


def run_with_fallbacks(
    first: Callable[[], T],
    fallbacks: Iterable[Fallback[T]],
    *,
    what: str,
    advice: str,
    is_oom: Callable[[Exception], bool] = is_out_of_memory,
    notify: Callable[[str], None] = warn,
    first_name: str = PLAIN,
) -> tuple[T, GuardReport]:
    """Run `first`, then one fallback after another for as long as memory runs out.

    A fallback is asked for only when it is needed, after the failed attempt's buffers have been freed,
    and is announced by one line to `notify`. Other errors pass through. When none is left,
    or this is one process of several, `OutOfMemoryError` is raised with the `advice`.
    """
    remaining = iter(fallbacks)
    name, run = first_name, first
    failures: list[Failure] = []
    cause: Exception | None = None
    while True:
        try:
            return run(), GuardReport(name, tuple(failures))
        except Unsuitable as reason:
            failures.append(Failure(name, str(reason)))
            outcome = "could not be run that way"
        except Exception as error:
            if not is_oom(error):
                raise
            failures.append(Failure(name, summarize(error)))
            outcome = "ran out of memory"
            _drop_frames(error)
            cause = error if cause is None else cause
        gc.collect()  # arrays in reference cycles hold device memory until this runs
        try:
            if jax.process_count() > 1:
                raise Hopeless(_SEVERAL_PROCESSES)
            fallback = next(remaining, None)
        except Hopeless as reason:
            fallback, advice = None, str(reason)
        if fallback is None:
            raise _final_error(what, failures, advice) from cause
        notify(f"{what} {outcome} ({failures[-1].error}); retrying {fallback.description}")
        name, run = fallback.name, fallback.run


def _drop_frames(error: Exception) -> None:
    """Turn the traceback into text: its frames would keep the failed attempt's buffers alive."""
    error.add_note("Raised at:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip())
    error.__traceback__ = error.__cause__ = error.__context__ = None


def _final_error(what: str, failures: list[Failure], advice: str) -> OutOfMemoryError:
    attempts = "".join(f"  {failure.rung}: {failure.error}\n" for failure in failures)
    error = OutOfMemoryError(f"{what} ran out of memory. Attempts:\n{attempts}{advice}")
    error.failures = tuple(failures)
    return error
