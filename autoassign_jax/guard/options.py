"""The options of `oom_guard`, and which arguments they refer to."""

import dataclasses
import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from autoassign_jax.guard.classify import is_out_of_memory
from autoassign_jax.guard.trees import flatten

Argument = int | str  # a position or a name

BOUND = "self"  # the name of whatever is bound to the function: a method's object, a partial's arguments
REDUCTIONS = ("mean", "sum")
Split = int | Sequence[Any] | Mapping[Any, Any] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """See `oom_guard`."""

    retry: bool = True
    split: Split = None
    out_axes: Any = 0
    chunks: bool = True
    bfloat16: bool = True
    tolerance: float | None = 0.02
    keep_precision: Argument | Sequence[Argument] = ()
    cpu: bool = True
    host: Any = None
    restore_dtype: bool = True
    restore_device: bool = True
    remember: bool = False
    is_oom: Callable[[Exception], bool] = is_out_of_memory
    rows_are_independent: bool = False  # the package's own word, which spares `split` its checks

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is bool and not isinstance(value, bool):
                raise TypeError(f"oom_guard: {field.name} must be True or False, not {value!r}")
        is_number = isinstance(self.tolerance, numbers.Real) and not isinstance(self.tolerance, bool)
        if not (self.tolerance is None or (is_number and 0 <= self.tolerance < math.inf)):
            raise ValueError(f"oom_guard: tolerance must be None or a number from 0, not {self.tolerance!r}")
        if not (self.host is None or isinstance(self.host, jax.Device)):
            raise TypeError(f"oom_guard: host must be a device, as jax.devices('cpu')[0], not {self.host!r}")
        if not callable(self.is_oom):
            raise TypeError(f"oom_guard: is_oom must be a function of the error, not {self.is_oom!r}")
        for axis in flatten(self.split, lambda _: False)[0]:
            if type(axis) is not int:
                raise TypeError(f"oom_guard: split must hold axes (integers) or None, not {axis!r}")
        for axis in flatten(self.out_axes, lambda _: False)[0]:
            if type(axis) is not int and not (isinstance(axis, str) and axis in REDUCTIONS):
                raise TypeError(
                    f'oom_guard: out_axes must hold axes (integers), "mean", "sum" or None, not {axis!r}'
                )


class Arguments:
    """Applies the options that pick arguments, whether those are passed by position or by name."""

    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        try:
            parameters = list(inspect.signature(fn).parameters.values())
        except ValueError:  # some compiled functions have no signature
            parameters = list(inspect.signature(lambda *args, **kwargs: None).parameters.values())
        self._positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        keep, split = options.keep_precision, options.split
        self._kept = {keep} if isinstance(keep, int | str) else set(keep)
        self._every_axis = split if isinstance(split, int) else None
        self._axes: dict[Any, Any] = dict(split) if isinstance(split, Mapping) else {}
        if isinstance(split, Sequence):
            self._axes = dict(enumerate(split))
        # A slip must show now, not on the rare day when memory runs out.
        for argument in (*(self._kept - {BOUND}), *self._axes):
            if not self._exists(argument, parameters):
                names = ", ".join(p.name for p in parameters)
                raise ValueError(f"oom_guard: there is no argument {argument!r} among ({names})")

    def _exists(self, argument: Argument, parameters: list[inspect.Parameter]) -> bool:
        if isinstance(argument, str):
            return any(
                p.kind == p.VAR_KEYWORD or (p.name == argument and p.kind != p.VAR_POSITIONAL)
                for p in parameters
            )
        unlimited = any(p.kind == p.VAR_POSITIONAL for p in parameters)
        return argument >= 0 and (unlimited or argument < len(self._positional))

    def _aliases(self, argument: Argument) -> tuple[Argument, ...]:
        return next((pair for pair in enumerate(self._positional) if argument in pair), (argument,))

    def keeps_precision(self, argument: Argument) -> bool:
        return not self._kept.isdisjoint(self._aliases(argument))

    def axes(self, argument: Argument) -> Any:
        """The batch axis of `argument`, a pytree of them, or None."""
        named = (self._axes[alias] for alias in self._aliases(argument) if alias in self._axes)
        return next(named, self._every_axis)
