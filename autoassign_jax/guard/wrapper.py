"""`oom_guard`, and the way of one guarded call down its fallbacks."""

import dataclasses
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import (
    Any,
    Concatenate,
    NamedTuple,
    NoReturn,
    ParamSpec,
    Protocol,
    Self,
    TypeVar,
    Unpack,
    cast,
    overload,
)

import jax
from jax.extend import core

from autoassign_jax.guard.attempts import (
    PLAIN,
    Fallback,
    GuardReport,
    Hopeless,
    Unsuitable,
    is_out_of_memory,
    run_with_fallbacks,
    summarize,
    warn,
)
from autoassign_jax.guard.call import Call, is_tracing
from autoassign_jax.guard.chunks import run_in_chunks
from autoassign_jax.guard.cpu import run_on_cpu
from autoassign_jax.guard.options import Argument, Keywords, Options, Split
from autoassign_jax.guard.precision import CASTS, UpdatesState, places_to_cast, run_in_lower_precision
from autoassign_jax.guard.snapshot import Donations, Snapshot, attributes_of, neighbour_finder
from autoassign_jax.guard.split import SplitArguments, run_in_pieces

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
S = TypeVar("S")
R_co = TypeVar("R_co", covariant=True)

# How functions refuse a dtype or a shape. A real fault shows again on the CPU, and is raised from there.
_REFUSALS = (TypeError, ValueError, RuntimeError, AssertionError, FloatingPointError)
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
        remember: Whether later calls start at the fallback that worked, and keep its compiled program.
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
    options = options.for_function(fn)
    neighbours = neighbour_finder(fn)
    bound_attributes = attributes_of(getattr(fn, "__self__", fn))
    donations = Donations(fn)
    latest = threading.local()
    starts: dict[Hashable, _Start] = {}  # these two stay empty without `remember`
    programs: dict[Hashable, Any] = {}

    @functools.wraps(fn, updated=("__dict__",) if inspect.isfunction(fn) else ())
    def guarded(*args: Any, **kwargs: Any) -> Any:
        latest.report = None
        if core.get_opaque_trace_state() != _NOT_TRACING:
            if not is_tracing.get():
                warn(f"oom_guard cannot protect {what} under jit, grad or vmap: put the guard outermost")
            return fn(*args, **kwargs)
        attributes = bound_attributes + attributes_of(args[0]) if args else bound_attributes
        snapshot = Snapshot([*args, *kwargs.values()], attributes, neighbours)
        recovery = recover(args, kwargs, snapshot) if starts else None
        failure = None
        if recovery is None or recovery.start.name == PLAIN:  # a call that fits pays for no fallback
            try:
                if donations.is_possible is False:
                    result = snapshot.run(fn, args, kwargs)
                else:
                    result = donations.run(args, kwargs, snapshot)
                latest.report = _FITTED
                return result
            except Exception as error:
                if not options.is_oom(error):
                    raise
                failure = error
            snapshot.roll_back()
            recovery = recover(args, kwargs, snapshot)
        result, latest.report = recovery.run(what, failure)
        return result

    def recover(args: Any, kwargs: Any, snapshot: Snapshot) -> "_Recovery":
        cache = programs if options.remember else {}
        call = Call(fn, args, kwargs, options, snapshot, bool(donations.is_possible), cache)
        plain = functools.partial(donations.run, args, kwargs, snapshot, is_retry=True)
        return _Recovery(call, plain, starts)

    vars(guarded)["last_report"] = lambda: getattr(latest, "report", None)
    return cast(Guarded[P, R], guarded)


class _Start(NamedTuple):
    """What `remember` keeps of the fallback that worked."""

    name: str = PLAIN
    state: frozenset[Argument] = frozenset()  # the arguments that the call updates
    piece_size: int = 0


class _Recovery:
    """The fallbacks of one call. `starts` has those that worked for earlier calls, by their signatures."""

    def __init__(self, call: Call, plain: Callable[[], Any], starts: dict[Hashable, _Start]) -> None:
        self._call = call
        self._plain = plain
        self._starts = starts
        self._batch = SplitArguments(call)
        self.start = self._recall()
        self._state = self.start.state
        self._piece_size = self.start.piece_size
        self._was_refused = False  # whether the latest fallback was unsuitable, and not just too large

    def run(self, what: str, failure: Exception | None) -> tuple[Any, GuardReport]:
        """Go on from the plain call's `failure`, or without one from the fallback that is remembered."""
        options = self._call.options
        if failure is None:
            first, remaining = self._resumed()
        else:
            first, remaining = Fallback(PLAIN, "", functools.partial(_raise, failure)), self._fallbacks()
        result, report = run_with_fallbacks(
            first.run,
            remaining,
            what=what,
            advice=_advice(options),
            is_oom=options.is_oom,
            first_name=first.name,
        )
        if options.remember and report.rung != "retry":
            self._remember(report.rung)
        if report.rung in CASTS and options.tolerance is None:
            report = dataclasses.replace(report, caveat=f"unchecked: computed in {report.rung}")
        return result, report

    def _fallbacks(self) -> Iterator[Fallback[Any]]:
        """In order. Each is made only when the one before it has failed."""
        call, options = self._call, self._call.options
        if options.retry:
            yield self._fallback("retry", "after freeing memory", self._plain)
        if options.split is not None:
            yield from self._splits()
        if options.chunks:
            yield self._fallback("chunks", "in chunks", lambda: run_in_chunks(call), (Exception,))
        yield from self._casts()
        if options.cpu:
            where = options.host or "the CPU"
            yield self._fallback("cpu", f"on {where}, which may be slow", lambda: run_on_cpu(call))
        if self._state:  # last, since full-precision weights widen the activations again in most models
            yield from self._casts()
        call.require_sound_inputs()  # for its advice, which is better than the general one

    def _splits(self) -> Iterator[Fallback[Any]]:
        """Pieces that are half as long each time."""
        batch = self._batch
        if batch.problem:
            yield self._fallback("split", "in pieces", lambda: _raise(Unsuitable(batch.problem)))
        for size in batch.piece_sizes(at_most=self.start.piece_size or batch.length - 1):
            self._piece_size = size
            run = functools.partial(run_in_pieces, self._call, batch, size)
            yield self._fallback("split", f"in pieces of {size} (of {batch.length})", run, _REFUSALS)
            if self._was_refused:
                break
        if self._was_refused and self.start.name == "split":  # a batch of this length may yet fit whole
            yield self._fallback(PLAIN, "in one piece", self._plain)

    def _casts(self) -> Iterator[Fallback[Any]]:
        """Ever lower precision, for all but the arguments that have turned out to be state."""
        call, state = self._call, self._state
        caveat = "which changes the result" if call.options.tolerance is None else "if that proves close"
        for dtype in CASTS if call.options.bfloat16 else ():
            places = places_to_cast(call, dtype, state)
            if places:
                how = f"in mixed precision (all but its state in {dtype})" if state else f"in {dtype}"
                run = functools.partial(run_in_lower_precision, call, places, dtype)
                yield self._fallback(dtype, f"{how}, {caveat}", run, _REFUSALS)

    def _fallback(
        self, name: str, description: str, run: Callable[[], Any], refusals: tuple[type[Exception], ...] = ()
    ) -> Fallback[Any]:
        self._call.require_sound_inputs()
        return Fallback(name, description, functools.partial(self._attempt, run, refusals))

    def _attempt(self, run: Callable[[], Any], refusals: tuple[type[Exception], ...] = ()) -> Any:
        """`run`, which is undone unless it succeeds. Its `refusals` only mean that it does not suit."""
        self._was_refused = False
        try:
            return run()
        except Exception as error:
            self._call.snapshot.roll_back()
            if isinstance(error, UpdatesState):
                self._state |= error.owners
            if isinstance(error, Unsuitable):
                self._was_refused = True
            elif isinstance(error, refusals) and not self._call.options.is_oom(error):
                self._was_refused = True
                raise Unsuitable(summarize(error)) from None
            raise

    def _resumed(self) -> tuple[Fallback[Any], Iterator[Fallback[Any]]]:
        """The fallback that is remembered, and those after it."""
        remaining = itertools.dropwhile(lambda each: each.name != self.start.name, self._fallbacks())
        try:
            return next(remaining), remaining
        except (StopIteration, Hopeless):  # the plain call will show what is wrong
            return Fallback(PLAIN, "", functools.partial(self._attempt, self._plain)), self._fallbacks()

    def _recall(self) -> _Start:
        """A size of piece holds for batches of any greater length."""
        if self._call.signature in self._starts:
            return self._starts[self._call.signature]
        splits = [self._starts[key] for key in self._batch.signatures if key in self._starts]
        return next((start for start in splits if start.piece_size < self._batch.length), _Start())

    def _remember(self, name: str) -> None:
        for key in self._batch.signatures:
            if name == "split":
                self._starts[key] = _Start(name, piece_size=self._piece_size)
            else:
                self._starts.pop(key, None)
        if name not in (PLAIN, "split"):
            self._starts[self._call.signature] = _Start(name, self._state)


def _raise(error: Exception) -> NoReturn:
    raise error


def _advice(options: Options) -> str:
    """What is left to try when every fallback has failed."""
    ideas = ["use smaller inputs", "delete arrays that are no longer needed"]
    if options.split is None:
        ideas.append('name the batch axes with split= (and out_axes="mean" to accumulate gradients)')
    if options.cpu:
        ideas.append("pass arrays as arguments, since those a function closes over are not cast or moved")
    if options.cpu and options.restore_device:
        ideas.append("set restore_device=False if it is the result that does not fit")
    return f"What may help: {'; '.join(ideas)}."
