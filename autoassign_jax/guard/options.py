"""The options of `oom_guard`. A slip in them must show at once, not on the rare day when memory runs out."""

import dataclasses
import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypedDict

import jax

from autoassign_jax.guard.arrays import flatten
from autoassign_jax.guard.attempts import is_out_of_memory

Argument = int | str  # a position or a name
Split = int | Sequence[Any] | Mapping[Any, Any] | None

BOUND = "self"  # the name of whatever is bound to the function: a method's object, a partial's arguments
REDUCTIONS = ("mean", "sum")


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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Those of `oom_guard`, and one for callers that vouch for their own function."""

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
    rows_are_independent: bool = False  # spares `split` its checks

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
        for axis in flatten(self.split)[0]:
            if type(axis) is not int:
                raise TypeError(f"oom_guard: split must hold axes (integers) or None, not {axis!r}")
        for axis in flatten(self.out_axes)[0]:
            if type(axis) is not int and not (isinstance(axis, str) and axis in REDUCTIONS):
                raise TypeError(
                    f'oom_guard: out_axes must hold axes (integers), "mean", "sum" or None, not {axis!r}'
                )

    @property
    def kept(self) -> Sequence[Argument]:
        """The arguments that are never cast."""
        return [self.keep_precision] if isinstance(self.keep_precision, int | str) else self.keep_precision

    def for_function(self, fn: Callable[..., Any]) -> Self:
        """These options, with each argument of `fn` that they pick under both its position and its name."""
        try:
            parameters = inspect.signature(fn).parameters.values()
        except ValueError:  # some compiled functions have no signature
            parameters = inspect.signature(lambda *args, **kwargs: None).parameters.values()
        kinds = {each.kind for each in parameters}
        positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        keyword_only = [each.name for each in parameters if each.kind == each.KEYWORD_ONLY]

        def aliases(argument: Argument) -> tuple[Argument, ...]:
            for pair in enumerate(positional):
                if argument in pair:
                    return pair
            if isinstance(argument, str):
                exists = argument in keyword_only or inspect.Parameter.VAR_KEYWORD in kinds
            else:
                exists = argument >= 0 and inspect.Parameter.VAR_POSITIONAL in kinds
            if not exists:
                names = ", ".join(each.name for each in parameters)
                raise ValueError(f"oom_guard: there is no argument {argument!r} among ({names})")
            return (argument,)

        kept: list[Argument] = []
        for argument in self.kept:
            is_bound = argument == BOUND and BOUND not in positional
            kept += [BOUND] if is_bound else aliases(argument)
        split = dict(enumerate(self.split)) if isinstance(self.split, Sequence) else self.split
        if isinstance(split, Mapping):
            split = {alias: axes for argument, axes in split.items() for alias in aliases(argument)}
        return dataclasses.replace(self, keep_precision=kept, split=split)
