"""Write docs/api.md and docs/configuration.md from the docstrings.

python -m docs.reference
"""

import dataclasses
import functools
import inspect
import re
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import docstring_parser

import autoassign_jax as aa

NOTICE = "<!-- Written from the docstrings by `python -m docs.reference`. Edit those, and not this page. -->"
API_INTRODUCTION = """\
These names are imported from `autoassign_jax`, and `help(NAME)` describes their arguments and fields. Every
submodule is private. A name is loaded on first use, so the configs import no JAX. `AUTO` is the
"auto" of a config's field, typed so that a type checker accepts it for a number.

Images are RGB from 0 to 255, with the channels last. Boxes are x1, y1, x2, y2 in pixels, and sizes are height
and width. Labels count from 0, and there is no background class."""
CONFIG_INTRODUCTION = """\
This page lists every field of a `Config` with its default. [Training](training.md#configs) shows how to set
them in a file or with a flag."""
API_SECTIONS = {
    "Training": "train TrainResult load_config Config resolve build_model batches InputError TrainingError",
    "Prediction and evaluation": """
        Detector Detector.load Detector.predict Detector.stream Detector.save Prediction
        Prediction.to_supervision draw_boxes evaluate export_detector""",
    "Data": "open_dataset generate_scenes Dataset Dataset.from_arrays Dataset.select Sample",
    "The network": "AutoAssign AutoAssign.__call__ BackboneSpec FPN Head HeadOutputs Grid decode Detections",
    "The loss and the assignment": """
        autoassign_loss dw_loss Targets CenterPrior Losses loss_normalizers Normalizers assignment_weights
        assign Detector.assign Assignment draw_assignment""",
    "Running out of memory": "oom_guard GuardReport OutOfMemoryWarning OutOfMemoryError is_out_of_memory",
}
FOR_READERS_OF_LABELS = {"Dataset": {"samples", "problems"}, "Sample": {"read_image", "origin", "look"}}
"""Attributes that the package's own readers fill in, and that are not public."""


def api_page() -> str:
    """A table for each topic, with the call and the summary of each public name."""
    parts = [NOTICE, "# API", API_INTRODUCTION]
    for title, names in API_SECTIONS.items():
        parts += [f"## {title}", api_table(names.split())]
    return "\n\n".join(parts) + "\n"


def api_table(names: Iterable[str]) -> str:
    rows = [f"| {name} | {summary} |" for name, summary in map(api_row, names)]
    return "\n".join(["| Name | What it is |", "|---|---|", *rows])


def api_row(name: str) -> tuple[str, str]:
    value = functools.reduce(getattr, name.split("."), aa)
    summary = first_paragraph(inspect.getdoc(value))
    if value is aa.Config:
        parts = [type(section).__name__ for path, section in sections(aa.Config()) if path]
        return "`Config`", f"{summary} [Its sections](configuration.md) are {as_code(parts)}."
    if inspect.isclass(value) and issubclass(value, Exception):
        return f"`{name}({value.__base__.__name__})`", summary
    if inspect.isclass(value) and attributes(value):
        fields = [field for field in attributes(value) if field not in FOR_READERS_OF_LABELS.get(name, ())]
        is_record = dataclasses.is_dataclass(value) or issubclass(value, tuple)
        call = name if is_record else name + parameters(value)
        return f"`{call}`", f"{summary} Its fields are {as_code(fields)}."
    return f"`{name}{parameters(value)}`", summary


def parameters(function: Any) -> str:
    """The names of the parameters in brackets, as in "(config, *, rngs)"."""
    signature = inspect.signature(function.__init__ if inspect.isclass(function) else function)
    bare = [inspect.Parameter(name, parameter.kind) for name, parameter in signature.parameters.items()]
    return str(inspect.Signature([parameter for parameter in bare if parameter.name != "self"]))


def configuration_page() -> str:
    """A list for each section of the config, with the default and the meaning of each field."""
    parts = [NOTICE, "# Configuration", CONFIG_INTRODUCTION]
    for path, section in sections(aa.Config()):
        kind = type(section)
        meanings = attributes(kind)
        items = [
            field_item(field, meanings[field.name])
            for field in dataclasses.fields(section)
            if not dataclasses.is_dataclass(field.default)
        ]
        parts.append(f"## `{'.'.join(path) or 'Config'}`")
        parts.append(f"`{kind.__name__}`: {first_paragraph(inspect.getdoc(kind))}")
        parts.append("\n".join(items))
    return "\n\n".join(parts) + "\n"


def field_item(field: dataclasses.Field, meaning: str) -> str:
    """The field with its default and its meaning, and then its special values if the meaning omits any."""
    item = f"- `{field.name}={as_literal(field.default)}`: {meaning}"
    choices = [as_literal(value) for value in special_values(field.type)]
    if all(choice in meaning for choice in choices):
        return item
    if choices == [as_literal(aa.AUTO)]:
        return f"{item} It may be {as_code(choices)}."
    return f"{item} The choices are {as_code(choices)}."


def special_values(annotation: Any) -> list[Any]:
    """The choices of a `Literal`, or the "auto" of a field that the data can decide."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return list(arguments)
    if origin is typing.Annotated:
        return [aa.AUTO] if aa.AUTO in arguments else []
    return [value for argument in arguments for value in special_values(argument)]


def sections(config: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """A config and all that are nested in it, each with its path."""
    yield path, config
    for field in dataclasses.fields(config):
        if dataclasses.is_dataclass(field.default):
            yield from sections(field.default, (*path, field.name))


def attributes(kind: type) -> dict[str, str]:
    """The first paragraph on each attribute, from the class's docstring or from the one below the field."""
    docstring = docstring_parser.parse_from_object(kind, docstring_parser.DocstringStyle.GOOGLE)
    return {
        name: first_paragraph(entry.description)
        for entry in docstring.params
        for name in entry.arg_name.split(", ")
        if entry.args[0] == "attribute" and not name.startswith("_")
    }


def first_paragraph(text: str) -> str:
    return " ".join(text.split("\n\n")[0].split())


def as_literal(value: Any) -> str:
    """A default as Python code, with double quotes and at most four decimals."""
    return re.sub(r"\d\.\d{5,}", lambda number: f"{float(number[0]):.4f}", repr(value).replace("'", '"'))


def as_code(names: Iterable[str]) -> str:
    """The names as in "`a`, `b` and `c`"."""
    *first, last = (f"`{name}`" for name in names)
    return f"{', '.join(first)} and {last}" if first else last


PAGES = {"api.md": api_page, "configuration.md": configuration_page}

if __name__ == "__main__":
    for name, write in PAGES.items():
        Path(__file__).with_name(name).write_text(write(), "utf-8")
