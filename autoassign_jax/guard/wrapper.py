"""The `oom_guard` decorator."""

import contextlib
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, cast, overload

import jax
from jax.extend import core

from autoassign_jax.guard.call import Call, tracing_for_shapes
from autoassign_jax.guard.ladder import PLAIN, GuardReport, Hopeless, Rung, climb, warn
from autoassign_jax.guard.modules import Snapshot, node_finder
from autoassign_jax.guard.options import Arguments, Options
from autoassign_jax.guard.rungs import RETRY, advice, rungs
from autoassign_jax.guard.trees import wait

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
S = TypeVar("S")
R_co = TypeVar("R_co", covariant=True)

_FITTED = GuardReport()
with jax.core.eval_context():  # in case this module is first imported under a transformation
    _NOT_TRACING = core.get_opaque_trace_state()


class Guarded(Protocol[P, R_co]):
    """The type of a guarded function or method."""

    __name__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def last_report(self) -> GuardReport | None:
        """How this thread's latest call went. None if it raised, was traced, or there was none."""

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(self: Callable[Concatenate[S, Q], R], instance: S, owner: type, /) -> "Guarded[Q, R]": ...


@overload
def oom_guard(fn: Callable[P, R], /, **options: Any) -> Guarded[P, R]: ...
@overload
def oom_guard(**options: Any) -> Callable[[Callable[P, R]], Guarded[P, R]]: ...
def oom_guard(fn: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make `fn` fall back when a device runs out of memory. Put it outside `jit`, `grad` and `vmap`.

    The guarded function waits for its result. If memory ran out it warns, and tries in turn: the
    same call again; the call in pieces; with bfloat16 inputs; on the CPU. Results get the dtypes
    and devices of the plain call, and `.last_report()` tells which rung gave them. If nothing
    helps it raises `OutOfMemoryError`. `fn` may be run and traced several times.

    Args:
        fn: a function, method or module. Without it, a decorator is returned.
        retry: collect garbage and try again as is. Default True.
        split: the batch axes, like `vmap`'s `in_axes`: one for all arguments, a tuple by position,
            or a dict by name. Rows must not depend on each other. Default None: never split.
        out_axes: where the batch is in the result; None for parts that do not depend on it. Default 0.
        bfloat16: try with floating inputs cast to bfloat16, which changes results. Default True.
        keep_precision: names or positions of arguments that are never cast.
        cpu: try on the CPU, at full precision. Default True.
        host: the device to use in place of the CPU.
        restore_dtype: cast results back after the bfloat16 rung. Default True.
        restore_device: move results back after the CPU and split rungs. Default True.
        remember: start calls with the same shapes at the rung that worked before. Default False.
        is_oom: which errors to fall back on. Default `is_out_of_memory`.
    """
    checked = Options(**options)
    return functools.partial(_guard, options=checked) if fn is None else _guard(fn, checked)


def _guard(fn: Callable[P, R], options: Options) -> Guarded[P, R]:
    if isinstance(fn, staticmethod | classmethod):
        return cast(Guarded[P, R], type(fn)(_guard(fn.__func__, options)))
    if not callable(fn):
        raise TypeError(f"oom_guard takes a function, and options by keyword, not {type(fn).__name__}")
    what = getattr(fn, "__name__", type(fn).__name__)
    if inspect.isgeneratorfunction(fn) or inspect.iscoroutinefunction(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError(f"oom_guard cannot guard {what}, which returns before it runs: guard what it calls")
    arguments, find_nodes, ideas = Arguments(fn, options), node_finder(fn), advice(options)
    latest = threading.local()
    remembered: dict[Hashable, str] = {}  # a call's signature -> the description of the rung that worked

    @functools.wraps(fn, updated=("__dict__",) if inspect.isfunction(fn) else ())
    def guarded(*args: Any, **kwargs: Any) -> Any:
        latest.report = None
        if core.get_opaque_trace_state() != _NOT_TRACING:
            if not tracing_for_shapes.get():
                warn(f"oom_guard cannot protect {what} under jit, grad or vmap: put the guard outermost")
            return fn(*args, **kwargs)
        given = [*args, *kwargs.values()]
        snapshot = Snapshot(find_nodes(given), given)
        failure = None
        if not remembered:  # a call that fits pays for no part of the ladder
            try:
                result = plain(args, kwargs, snapshot)
                latest.report = _FITTED
                return result
            except Exception as error:
                if not options.is_oom(error):
                    raise
                failure = error
        result, latest.report = recover(args, kwargs, snapshot, failure)
        return result

    def plain(args: Any, kwargs: Any, snapshot: Snapshot) -> R:
        try:
            result = wait(fn(*args, **kwargs))
            snapshot.wait_for_updates()
        except Exception as error:
            if options.is_oom(error):
                snapshot.roll_back()
            raise
        return result

    def recover(
        args: Any, kwargs: Any, snapshot: Snapshot, failure: Exception | None
    ) -> tuple[R, GuardReport]:
        """Climb from the plain call's `failure`, or without one from the rung that is remembered."""
        again = functools.partial(plain, args, kwargs, snapshot)
        signature, tried = None, Rung(PLAIN, "", functools.partial(_raise, failure) if failure else again)

        def fallbacks(start: str | None = None) -> Iterator[Rung[R]]:
            nonlocal signature, tried
            call = Call(fn, args, kwargs, snapshot)
            signature = call.signature() if options.remember else None
            for rung in itertools.dropwhile(
                lambda rung: start not in (None, rung.description), rungs(call, again, arguments, options)
            ):
                tried = rung
                yield rung

        remaining = fallbacks()
        if not failure and (start := remembered.get(Call(fn, args, kwargs, snapshot).signature())):
            with contextlib.suppress(StopIteration, Hopeless):  # the plain call will show what is wrong
                next(resumed := fallbacks(start))
                remaining = resumed
        result, report = climb(
            tried.run, remaining, what=what, is_oom=options.is_oom, advice=ideas, first_name=tried.name
        )
        if options.remember and report.rung not in (PLAIN, RETRY):
            remembered[signature] = tried.description
        return result, report

    vars(guarded)["last_report"] = lambda: getattr(latest, "report", None)
    return cast(Guarded[P, R], guarded)


def _raise(error: Exception) -> Any:
    raise error
