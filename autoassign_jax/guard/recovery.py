"""The guard's remedies for one call. Those that keep the result exact come before those that round."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from autoassign_jax.guard.batch import Batch
from autoassign_jax.guard.call import Call
from autoassign_jax.guard.chunks import CHUNKS, run_in_chunks
from autoassign_jax.guard.classify import summarize
from autoassign_jax.guard.ladder import PLAIN, GuardReport, Hopeless, Rung, Unsuitable, climb
from autoassign_jax.guard.memory import SPLIT, Memory
from autoassign_jax.guard.options import Argument, Arguments, Options
from autoassign_jax.guard.placement import on_host
from autoassign_jax.guard.precision import CASTS, in_lower_precision, places_to_cast
from autoassign_jax.guard.split import Splitter
from autoassign_jax.guard.state import UpdatesState

# How functions refuse a dtype or a shape. A real fault shows again on the CPU, and is raised from there.
_REFUSALS = (TypeError, ValueError, RuntimeError, AssertionError, FloatingPointError)
_RETRY = "retry"


class Recovery:
    """The way down the ladder for one call. `start` names the rung that `memory` holds for it."""

    def __init__(self, call: Call, arguments: Arguments, options: Options, memory: Memory) -> None:
        self._call = call
        self._arguments = arguments
        self._options = options
        self._memory = memory if options.remember else Memory()
        self._batch = None if options.split is None else Batch(call, arguments)
        self._unsuitable: set[str] = set()
        self.start, self._state, size = memory.recall(call, self._batch)
        self._splitter = self._batch and Splitter(call, self._batch, options, self._memory, size)

    def run(self, plain: Callable[[], Any], failure: Exception | None, what: str) -> tuple[Any, GuardReport]:
        """Climb from the plain call's `failure`, or without one from the rung that is remembered."""
        options = self._options
        first = Rung(PLAIN, "", functools.partial(_raise, failure) if failure else plain)
        remaining = self._rungs(plain)
        if failure is None:
            resumed = itertools.dropwhile(lambda rung: rung.name != self.start, self._rungs(plain))
            with contextlib.suppress(StopIteration, Hopeless):  # the plain call will show what is wrong
                first, remaining = next(resumed), resumed
        result, report = climb(
            first.run,
            remaining,
            what=what,
            is_oom=options.is_oom,
            advice=_advice(options),
            first_name=first.name,
        )
        if report.rung != _RETRY:
            size = self._splitter.size if self._splitter else 0
            self._memory.keep(self._call, report.rung, self._state, self._batch, size)
        if report.rung in CASTS and options.tolerance is None:
            report = dataclasses.replace(report, caveat=f"unchecked: computed in {report.rung}")
        return result, report

    def _rungs(self, plain: Callable[[], Any]) -> Iterator[Rung[Any]]:
        call, options = self._call, self._options
        if options.retry:
            yield self._careful(Rung(_RETRY, "after freeing memory", plain))
        for rung in self._splitter.rungs() if self._splitter else ():
            yield self._careful(rung, _REFUSALS)
            if SPLIT in self._unsuitable:
                break
        if self.start == SPLIT and SPLIT in self._unsuitable:  # a batch of this length may yet fit whole
            yield self._careful(Rung(PLAIN, "in one piece", plain))
        if options.chunks:
            run = functools.partial(run_in_chunks, call, self._memory, options.is_oom)
            yield self._careful(Rung(CHUNKS, "in chunks", run), (Exception,))
        yield from self._casts(keep=self._state)
        if options.cpu:
            run = functools.partial(on_host, call, options.host, restore=options.restore_device)
            yield self._careful(Rung("cpu", f"on {options.host or 'the CPU'}, which may be slow", run))
        if self._state:  # last, since full-precision weights widen the activations again in most models
            yield from self._casts(keep=self._state)
        call.require_sound_inputs()  # for its advice, which is better than the general one

    def _casts(self, keep: frozenset[Argument]) -> Iterator[Rung[Any]]:
        call, options = self._call, self._options
        for dtype in CASTS if options.bfloat16 else ():
            candidates = places_to_cast(call, self._arguments, dtype, keep)
            if not candidates:
                continue
            how = f"in mixed precision (all but its state in {dtype})" if keep else f"in {dtype}"
            how += ", which changes the result" if options.tolerance is None else ", if that proves close"
            run = functools.partial(in_lower_precision, call, candidates, dtype, options, self._memory)
            yield self._careful(Rung(dtype, how, run), _REFUSALS)

    def _careful(self, rung: Rung[Any], refusals: tuple[type[Exception], ...] = ()) -> Rung[Any]:
        """`rung`, made to leave NNX state as it found it unless it succeeds."""
        self._call.require_sound_inputs()
        return Rung(rung.name, rung.description, functools.partial(self._attempt, rung, refusals))

    def _attempt(self, rung: Rung[Any], refusals: tuple[type[Exception], ...]) -> Any:
        try:
            return rung.run()
        except Exception as error:
            self._call.snapshot.roll_back()
            if isinstance(error, UpdatesState):
                self._state |= error.owners
            refused = isinstance(error, refusals) and not self._options.is_oom(error)
            if refused or isinstance(error, Unsuitable):
                self._unsuitable.add(rung.name)
            if refused and not isinstance(error, Unsuitable):
                raise Unsuitable(summarize(error)) from None
            raise


def _raise(error: Exception) -> Any:
    raise error


def _advice(options: Options) -> str:
    """What is left to try when every rung has failed."""
    ideas = ["use smaller inputs", "delete arrays that are no longer needed"]
    if options.split is None:
        ideas.append('name the batch axes with split= (and out_axes="mean" to accumulate gradients)')
    if options.cpu:
        ideas.append("pass arrays as arguments, since those a function closes over are not cast or moved")
    if options.cpu and options.restore_device:
        ideas.append("set restore_device=False if it is the result that does not fit")
    return f"What may help: {'; '.join(ideas)}."
