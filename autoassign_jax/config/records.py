"""Configs as JSON records. Functions are stored as text, and never imported from one."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from autoassign_jax.config.functions import describe
from autoassign_jax.errors import InputError, require

T = TypeVar("T")


def to_record(config: Any, prefix: str = "") -> dict[str, Any]:
    """A config as nested dicts of JSON values."""
    record: dict[str, Any] = {}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if callable(value):
            value = describe(value, prefix + field.name)
        elif dataclasses.is_dataclass(value):
            value = to_record(value, f"{prefix}{field.name}.")
        record[field.name] = list(value) if isinstance(value, tuple) else value
    return record


def from_record(kind: type[T], record: Any) -> T:
    """The inverse of `to_record`, for a config without functions. Missing fields get their defaults."""
    require(isinstance(record, Mapping), f"a {kind.__name__} must be a JSON object, not {record!r}.")
    types: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    unknown = sorted(record.keys() - types.keys())
    if unknown:
        raise InputError(f"{kind.__name__} has no field {unknown[0]!r}. A newer autoassign-jax may know it.")
    values = {
        name: from_record(types[name], value) if dataclasses.is_dataclass(types[name]) else value
        for name, value in record.items()
    }
    return kind(**values)


def flatten(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of a record with its dotted name, such as "model.backbone.depth"."""
    for name, value in record.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def nested(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`."""
    record: dict[str, Any] = {}
    for path, value in fields.items():
        *sections, name = path.split(".")
        inner = record
        for section in sections:
            inner = inner.setdefault(section, {})
        inner[name] = value
    return record


def functions_of(config: Any, prefix: str = "") -> dict[str, Any]:
    """The callables of a config, by their dotted names."""
    found = {}
    for name, value in vars(config).items():
        if callable(value):
            found[prefix + name] = value
        elif dataclasses.is_dataclass(value):
            found |= functions_of(value, f"{prefix}{name}.")
    return found


def with_fields(config: T, values: Mapping[str, Any]) -> T:
    """A copy of `config` with the fields of these dotted names replaced."""
    changes, sections = {}, dict[str, dict[str, Any]]()
    for path, value in values.items():
        name, _, rest = path.partition(".")
        if rest:
            sections.setdefault(name, {})[rest] = value
        else:
            changes[name] = value
    changes |= {name: with_fields(getattr(config, name), inner) for name, inner in sections.items()}
    return dataclasses.replace(config, **changes)  # type: ignore[type-var]
