"""What the fields of a config may hold: types, ranges, and "auto" where the data can decide."""

import collections.abc
import dataclasses
import functools
import math
import numbers
import os
import types
import typing
from typing import Annotated, Any, Literal, TypeVar

from autoassign_jax.errors import InputError, require

T = TypeVar("T")

AUTO: Any = "auto"
"""Leaves a field to `resolve`. It is plain text, and typed so that a type checker accepts it for a number."""
OrAuto = Annotated[T, AUTO]
"""A field that may also be "auto". Only `resolve` and `without_auto` see that: the rest sees a `T`."""


def between(default: Any, low: float, high: float) -> Any:
    """A field whose value lies in [low, high], or is None."""
    return such_that(default, lambda value: low <= value <= high, f"between {low:g} and {high:g}")


def at_least(default: Any, low: float) -> Any:
    """A field whose value is `low` or more, or None."""
    return such_that(default, lambda value: value >= low, f"at least {low:g}")


def positive(default: Any) -> Any:
    """A field whose value is above 0, or None."""
    return such_that(default, lambda value: value > 0, "above 0")


def non_empty(default: Any) -> Any:
    """A field whose text is not empty, or None."""
    return such_that(default, bool, "text that is not empty")


def such_that(default: Any, allows: typing.Callable[[Any], bool], wording: str) -> Any:
    """A field whose value `allows` accepts, or None. `wording` completes "... must be"."""
    return dataclasses.field(default=default, metadata={"range": (allows, wording)})


class Validated:
    """Base of the config dataclasses. Lists become tuples and paths strings, so that configs hash."""

    _prefix: typing.ClassVar[str] = ""
    """Where the class sits in a `Config`, so that a message names a field as its flag does."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(typing.cast(Any, self)):
            where, given = self._prefix + field.name, getattr(self, field.name)
            if _is_auto(self, field):
                continue
            try:
                value = _as_type(given, field.type)
            except TypeError:
                raise InputError(f"{where} must be {_describe(field.type)}, not {given!r}.") from None
            if "range" in field.metadata and value is not None:
                allows, wording = field.metadata["range"]
                require(allows(value), f"{where} must be {wording}, not {given!r}.")
            object.__setattr__(self, field.name, value)
        self._check()

    def _check(self) -> None:
        """Raise `InputError` where fields contradict each other."""


def auto_fields(config: Any, prefix: str = "") -> list[str]:
    """The dotted names of the fields that are "auto"."""
    names = []
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if isinstance(value, Validated):
            names += auto_fields(value, f"{prefix}{field.name}.")
        elif _is_auto(config, field):
            names.append(prefix + field.name)
    return names


def without_auto(config: T) -> T:
    """For use without a data set: each field that is "auto" gets its default, or 0 if that is "auto" too."""
    changes: dict[str, Any] = {}
    for field in dataclasses.fields(config):  # type: ignore[arg-type]
        value = getattr(config, field.name)
        if isinstance(value, Validated) and auto_fields(value):
            changes[field.name] = without_auto(value)
        elif _is_auto(config, field):
            changes[field.name] = 0 if field.default == AUTO else field.default
    return dataclasses.replace(config, **changes) if changes else config  # type: ignore[type-var]


def may_be_auto(kind: Any, name: str) -> bool:
    """Whether the field of this dotted name in the config class `kind` accepts "auto"."""
    for part in name.split("."):
        kind = getattr(kind, "__annotations__", {}).get(part)
    return typing.get_origin(kind) is Annotated


def _is_auto(config: Any, field: dataclasses.Field[Any]) -> bool:
    value = getattr(config, field.name)
    return typing.get_origin(field.type) is Annotated and isinstance(value, str) and value == AUTO


def _as_type(value: Any, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return _as_type(value, arguments[0])
    if origin in (types.UnionType, typing.Union):  # always `X | None`
        return None if value is None else _as_type(value, arguments[0])
    if origin is tuple and isinstance(value, list | tuple):
        hints = arguments[:1] * len(value) if arguments[-1] is Ellipsis else arguments
        if len(hints) == len(value):
            return tuple(map(_as_type, value, hints))
    if origin is Literal and value in arguments:
        return arguments[arguments.index(value)]  # NumPy's 50 equals Python's, but JSON cannot store it
    if origin is collections.abc.Callable and callable(value):
        return _hashable(value)
    if hint in (int, float):
        kind = numbers.Integral if hint is int else numbers.Real
        if isinstance(value, kind) and not isinstance(value, bool) and math.isfinite(value):
            return hint(value)
    elif hint is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    elif origin is None and isinstance(value, hint):
        return value
    raise TypeError


def _hashable(function: typing.Callable[..., Any]) -> typing.Callable[..., Any]:
    """A dataclass that is not frozen, or that holds an array, has no hash. A partial of it has."""
    try:
        hash(function)
    except TypeError:
        return functools.partial(function)
    return function


def _describe(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return f'{_describe(arguments[0])}, or "auto"'
    if origin in (types.UnionType, typing.Union):
        return f"{_describe(arguments[0])} or None"
    if origin is Literal:
        return "one of " + ", ".join(map(repr, arguments))
    if origin is not None:
        return "a function" if origin is collections.abc.Callable else f"a {hint}"
    plain = {int: "a whole number", float: "a finite number", str: "text", bool: "True or False"}
    return plain.get(hint, f"made with {hint.__name__}(...)")
