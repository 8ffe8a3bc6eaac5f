"""Trying one remedy after another until a computation fits. The guard and the trainer share it."""

import dataclasses
import gc
import inspect
import traceback
import warnings
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import jax

from autoassign_jax.guard.classify import is_out_of_memory, summarize

T = TypeVar("T")

PLAIN = "plain"
_ADVICE = "Use smaller inputs, or delete arrays that are no longer needed."
_SEVERAL_PROCESSES = (
    "Nothing was retried: this is one process of several, and if it retried alone the others "
    "would hang in their collectives. Use smaller inputs in every process."
)


@dataclasses.dataclass(frozen=True)
class Rung(Generic[T]):
    """One remedy. `description` completes "retrying ...", and `run` waits for its result."""

    name: str
    description: str
    run: Callable[[], T]


@dataclasses.dataclass(frozen=True)
class Failure:
    """An attempt that gave no result: the rung's name, and the error in one line."""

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

    Example:
        >>> guarded = oom_guard(jnp.sum)
        >>> total = guarded(jnp.ones(3))
        >>> guarded.last_report()
        GuardReport(rung='plain', failures=(), caveat='')
    """

    rung: str = PLAIN
    failures: tuple[Failure, ...] = ()
    caveat: str = ""


class OutOfMemoryError(jax.errors.JaxRuntimeError):
    """Raised when memory ran out and no fallback helped. Its `__cause__` is the first error.

    Attributes:
        failures: The attempts, in order. Each has a `rung`, and an `error` in one line.

    Example:
        >>> too_large = oom_guard(lambda: jnp.zeros(2**48), retry=False, cpu=False)  # 1 PiB
        >>> try:
        ...     too_large()
        ... except OutOfMemoryError as error:
        ...     print([failure.rung for failure in error.failures])
        ['plain', 'chunks']
    """

    failures: tuple[Failure, ...] = ()


class OutOfMemoryWarning(RuntimeWarning):
    """Issued for each fallback, and when the guard is under `jit`, `grad` or `vmap`, where it cannot work.

    Attributes:
        args: The message, which says what ran out of memory and what is tried next.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=OutOfMemoryWarning):
        ...     try:
        ...         oom_guard(lambda: jnp.zeros(2**48))()  # 1 PiB
        ...     except OutOfMemoryWarning as warning:
        ...         print(str(warning).split("; ")[-1])
        retrying after freeing memory
    """


class Unsuitable(Exception):
    """Raised by a rung that cannot do this call, with the reason. The climb goes on."""


class Hopeless(Exception):
    """Raised in place of the next rung when none can help, with advice. The climb ends."""


def warn(message: str) -> None:
    """Issue an `OutOfMemoryWarning` that points at the first caller outside the guard."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, OutOfMemoryWarning, stacklevel=level)


def climb(
    first: Callable[[], T],
    rungs: Iterable[Rung[T]],
    *,
    what: str,
    is_oom: Callable[[Exception], bool] = is_out_of_memory,
    notify: Callable[[str], None] = warn,
    advice: str = _ADVICE,
    first_name: str = PLAIN,
) -> tuple[T, GuardReport]:
    """Run `first`, then one rung after another for as long as memory runs out.

    A rung is pulled only when it is needed, after the failed attempt's buffers have been freed,
    and is announced by one line to `notify`. Other errors pass through. When no rung is left,
    or this is one process of several, `OutOfMemoryError` is raised.
    """
    remaining = iter(rungs)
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
            rung = next(remaining, None)
        except Hopeless as reason:
            rung, advice = None, str(reason)
        if rung is None:
            raise _final_error(what, failures, advice) from cause
        notify(f"{what} {outcome} ({failures[-1].error}); retrying {rung.description}")
        name, run = rung.name, rung.run


def _drop_frames(error: Exception) -> None:
    """Turn the traceback into text: its frames would keep the failed attempt's buffers alive."""
    error.add_note("Raised at:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip())
    error.__traceback__ = error.__cause__ = error.__context__ = None


def _final_error(what: str, failures: list[Failure], advice: str) -> OutOfMemoryError:
    attempts = "".join(f"  {failure.rung}: {failure.error}\n" for failure in failures)
    error = OutOfMemoryError(f"{what} ran out of memory. Attempts:\n{attempts}{advice}")
    error.failures = tuple(failures)
    return error
