"""CSV with a row per box."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from autoassign_jax.data.limits import MAX_TABLE_BYTES
from autoassign_jax.data.problems import Problems
from autoassign_jax.errors import InputError, require
from autoassign_jax.formats.csv_header import Layout, find_layout, plain_heading, records
from autoassign_jax.formats.csv_numbers import decimal_mark, plain_number
from autoassign_jax.formats.folders import is_image
from autoassign_jax.formats.geometry import Corners, around_centre
from autoassign_jax.formats.rows import (
    BoxRow,
    ImageRow,
    Reader,
    Row,
    class_name,
    stated_size,
    warn_of_shape,
)
from autoassign_jax.formats.splits import by_file, split_named
from autoassign_jax.formats.text import flag, number, read_text, sniff
from autoassign_jax.formats.together import read_together

SUFFIXES = (".csv", ".tsv")

_ONLY_CLASS = "object"
_NO_VALUE = ("", "nan", "na", "n/a", "null", "none")
_NO_OBJECT = ("background", "negative", "empty", "no finding")
_WHOLE_FLOAT = re.compile(r"(\d+)\.0")
"""How pandas writes class numbers in a column that has gaps."""

Values = dict[str, str]


def find_files(files: Sequence[Path]) -> list[Path]:
    """The tables of boxes among `files`."""
    tables = [file for file in files if file.suffix.lower() in SUFFIXES]
    return [file for file in tables if find_layout(sniff(file).decode(errors="replace"))]


def find_splits(files: Sequence[Path], root: Path) -> dict[str, Reader]:
    """A split per file, or per value of a `split` column."""
    return read_together(by_file(files, root), _read, keeps_numbers=True)


def _read(file: Path, problems: Problems) -> Iterator[Row]:
    text = read_text(file, MAX_TABLE_BYTES, problems)
    layout = find_layout(text)
    if layout is None:
        raise InputError("It needs a header such as filename,class,xmin,ymin,xmax,ymax, and a row per box.")
    _check_header(layout, file, problems)
    mark = _decimal_mark(text, layout)
    images: dict[tuple[str, str], ImageRow] = {}
    for line, cells in _body(text, layout):
        with problems.catching("bad annotation", file, f"line {line}"):
            values = _values(cells, layout, mark)
            key = values["image"], values.get("split", "")
            if key not in images:
                images[key] = _image(values, layout, file)
                yield images[key]
            corners = _corners(values, layout)
            if corners:
                name = values.get("class", _ONLY_CLASS)
                name = name.removesuffix(".0") if _WHOLE_FLOAT.fullmatch(name) else name
                yield BoxRow(images[key], line, class_name(name), corners, flag(values.get("crowd")))
            elif values.get("class", "").lower() not in (*_NO_VALUE, *_NO_OBJECT):
                warn_of_shape("a class without coordinates", images[key], line, problems)


def _check_header(layout: Layout, file: Path, problems: Problems) -> None:
    headings = list(map(plain_heading, layout.header or []))
    for place in layout.places.values() if headings else ():
        require(
            headings.count(headings[place]) == 1, f"Two columns are called {headings[place]}. Rename one."
        )
    if "class" not in layout.places:
        message = f"It has no column called class or label, so every box is an {_ONLY_CLASS!r}."
        problems.warn("no class names", file, "", message)


def _body(text: str, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """The rows without the title, comments, and the headers of tables that were joined."""
    for line, cells in records(text, layout.separator):
        is_short = len(cells) == 1 or (cells[0].startswith("#") and len(cells) < layout.width)
        is_comment = is_short and not is_image(cells[0])
        if line >= layout.first_line and cells != layout.header and not is_comment:
            yield line, cells


def _decimal_mark(text: str, layout: Layout) -> str | None:
    places = sorted(layout.places[column] for column in _numeric_columns(layout) & layout.places.keys())
    return decimal_mark(row[place] for _, row in _body(text, layout) for place in places if place < len(row))


def _numeric_columns(layout: Layout) -> set[str]:
    return {*layout.box, "width", "height"} - {"bbox"}


def _values(cells: Sequence[str], layout: Layout, mark: str | None) -> Values:
    if any(cells[layout.width :]):
        raise InputError(
            f"It has more cells than there are columns. Quote any value with a {layout.separator!r}."
        )
    values = {column: cells[place] if place < len(cells) else "" for column, place in layout.places.items()}
    require(values["image"], "It names no image.")
    numeric = _numeric_columns(layout) & values.keys() if mark else ()
    return values | {column: plain_number(values[column], mark) for column in numeric}


def _image(values: Values, layout: Layout, file: Path) -> ImageRow:
    height, width = (values.get(side, "") for side in ("height", "width"))
    image = ImageRow(
        reference=values["image"],
        file=file,
        noun="line",
        size=None if height.lower() in _NO_VALUE else stated_size(height, width),
        in_fractions=None,
        split=split_named(values.get("split", "")),
    )
    if layout.box[0] in ("x", "bbox"):
        image.assumed_format = "xywh"
    elif not layout.header:
        image.assumed_format = "xyxy"
    return image


def _corners(values: Values, layout: Layout) -> Corners | None:
    """None for the row of an image without boxes. Where the format is assumed, the numbers as written."""
    texts = [values[column] for column in layout.box]
    if "bbox" in layout.box:
        texts = re.findall(r"[^][(),;\s]+", values["bbox"])
    if all(text.lower() in _NO_VALUE for text in texts):
        return None
    require(len(texts) == 4 and all(texts), "A box needs four numbers.")
    x, y, third, fourth = map(number, texts)
    if "cx" in layout.box:
        return around_centre(x, y, third, fourth)
    if "x1" in layout.box and "w" in layout.box:
        return x, y, x + third, y + fourth
    return x, y, third, fourth
