"""The `oom_guard` decorator."""

import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypedDict, TypeVar, Unpack, cast, overload

import jax
from jax.extend import core

from autoassign_jax.guard.call import Call, is_tracing
from autoassign_jax.guard.classify import is_out_of_memory
from autoassign_jax.guard.donation import Donations
from autoassign_jax.guard.ladder import PLAIN, GuardReport, warn
from autoassign_jax.guard.memory import Memory
from autoassign_jax.guard.modules import Snapshot, attributes_of, neighbour_finder
from autoassign_jax.guard.options import Arguments, Options, Split
from autoassign_jax.guard.recovery import Recovery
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


class Keywords(TypedDict, total=False):
    """The options of `oom_guard`, for editors and type checkers."""

    retry: bool
    split: Split
    out_axes: Any
    chunks: bool
    bfloat16: bool
    tolerance: float | None
    keep_precision: int | str | Sequence[int | str]
    cpu: bool
    host: Any
    restore_dtype: bool
    restore_device: bool
    remember: bool
    is_oom: Callable[[Exception], bool]


class Decorator(Protocol):
    """The type of `oom_guard(**options)`."""

    def __call__(self, fn: Callable[P, R], /) -> Guarded[P, R]: ...


@overload
def oom_guard(fn: Callable[P, R], /, **options: Unpack[Keywords]) -> Guarded[P, R]: ...
@overload
def oom_guard(fn: None = None, /, **options: Unpack[Keywords]) -> Decorator: ...
def oom_guard(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    retry: bool = True,
    split: Split = None,
    out_axes: Any = 0,
    chunks: bool = True,
    bfloat16: bool = True,
    tolerance: float | None = 0.02,
    keep_precision: int | str | Sequence[int | str] = (),
    cpu: bool = True,
    host: Any = None,
    restore_dtype: bool = True,
    restore_device: bool = True,
    remember: bool = False,
    is_oom: Callable[[Exception], bool] = is_out_of_memory,
) -> Any:
    """Let a JAX call finish when the device runs out of memory. Put it outside `jit`, `grad` and `vmap`.

    The guarded function waits for its result. If memory ran out it warns, and tries in turn: the same call
    again; the call in chunks that it finds in the traced program; lower precision, if the result proves
    close and no state is rounded; the CPU. If nothing helps it raises `OutOfMemoryError`. `fn` may be run
    and traced several times.

    Args:
        fn: A function, method or module. Without it, a decorator is returned.
        retry: Whether to collect garbage and try the same call again.
        split: The batch axes, like `vmap`'s `in_axes`: one for all arguments, a tuple by position, or a
            dict by name. `fn` is then called on pieces of the batch before chunks are tried.
        out_axes: How to join the results of pieces, for the whole result or each part of it: the batch
            axis, "mean" or "sum" for one over the batch, or None for a part that ignores the batch.
        chunks: Whether to run the traced call so that no large intermediate is ever whole.
        bfloat16: Whether to try lower precision: float32 for float64 inputs, then bfloat16.
        tolerance: The error allowed in lower precision, for each output: the norm of the error over the
            norm of the output less its mean. With None, that result is returned unchecked.
        keep_precision: The names or positions of arguments that are never cast.
        cpu: Whether to try the CPU, at full precision.
        host: The device to use in place of the CPU.
        restore_dtype: Whether to cast results back after a call in lower precision.
        restore_device: Whether to move results back after a call on the CPU, or a sharded one in pieces.
        remember: Whether later calls start at the rung that worked, and keep its compiled program.
        is_oom: A function of an exception that says whether to fall back.

    Returns:
        A function with the signature of `fn`, whose results have the dtypes and devices of the plain call.
        Its `last_report()` returns a `GuardReport` on the latest call.

    Example:
        Gradient accumulation, whenever the whole batch does not fit:

        >>> def loss(weights, batch):
        ...     return jnp.mean((batch @ weights) ** 2)
        >>> gradient = oom_guard(jax.jit(jax.value_and_grad(loss)), remember=True)
        >>> value, grads = gradient(jnp.ones(3), jnp.ones((8, 3)))
        >>> float(value), gradient.last_report().rung
        (9.0, 'plain')
    """
    options = Options(
        retry=retry,
        split=split,
        out_axes=out_axes,
        chunks=chunks,
        bfloat16=bfloat16,
        tolerance=tolerance,
        keep_precision=keep_precision,
        cpu=cpu,
        host=host,
        restore_dtype=restore_dtype,
        restore_device=restore_device,
        remember=remember,
        is_oom=is_oom,
    )
    return functools.partial(guard, options=options) if fn is None else guard(fn, options)


def guard(fn: Callable[P, R], options: Options) -> Guarded[P, R]:
    """`oom_guard`, with its options in one object."""
    if isinstance(fn, staticmethod | classmethod):
        return cast(Guarded[P, R], type(fn)(guard(fn.__func__, options)))
    if not callable(fn):
        raise TypeError(f"oom_guard takes a function, and options by keyword, not {type(fn).__name__}")
    what = getattr(fn, "__name__", type(fn).__name__)
    if inspect.isgeneratorfunction(fn) or inspect.iscoroutinefunction(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError(f"oom_guard cannot guard {what}, which returns before it runs: guard what it calls")
    arguments = Arguments(fn, options)
    neighbours = neighbour_finder(fn)
    bound_attributes = attributes_of(getattr(fn, "__self__", fn))
    donations = Donations(fn)
    latest = threading.local()
    memory = Memory()

    @functools.wraps(fn, updated=("__dict__",) if inspect.isfunction(fn) else ())
    def guarded(*args: Any, **kwargs: Any) -> Any:
        latest.report = None
        if core.get_opaque_trace_state() != _NOT_TRACING:
            if not is_tracing.get():
                warn(f"oom_guard cannot protect {what} under jit, grad or vmap: put the guard outermost")
            return fn(*args, **kwargs)
        given = [*args, *kwargs.values()]
        attributes = bound_attributes + attributes_of(args[0]) if args else bound_attributes
        snapshot = Snapshot(given, attributes, neighbours)
        attempt = plain if donations.is_possible is False else donations.protected(plain, given, attributes)
        failure = None
        recovery = None if memory.is_empty else recover(args, kwargs, snapshot)
        if recovery is None or recovery.start == PLAIN:  # a call that fits pays for no part of the ladder
            try:
                result = attempt(args, kwargs, snapshot)
                latest.report = _FITTED
                return result
            except Exception as error:
                if not options.is_oom(error):
                    raise
                failure = error
            recovery = recover(args, kwargs, snapshot)
        result, latest.report = recovery.run(
            functools.partial(attempt, args, kwargs, snapshot), failure, what
        )
        return result

    def recover(args: Any, kwargs: Any, snapshot: Snapshot) -> Recovery:
        call = Call(fn, args, kwargs, snapshot, may_donate=bool(donations.is_possible))
        return Recovery(call, arguments, options, memory)

    def plain(args: Any, kwargs: Any, snapshot: Snapshot) -> R:
        try:
            result = wait(fn(*args, **kwargs))
            snapshot.wait_for_updates()
        except Exception as error:
            if options.is_oom(error):
                snapshot.roll_back()
            raise
        return result

    vars(guarded)["last_report"] = lambda: getattr(latest, "report", None)
    return cast(Guarded[P, R], guarded)
