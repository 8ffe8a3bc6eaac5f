"""CSV with a row per box, as tools write it and as spreadsheets save it."""

import contextlib
import csv
import dataclasses
import functools
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from autoassign_jax.data.file_names import is_image
from autoassign_jax.data.problems import MAX_TABLE_BYTES, Problems
from autoassign_jax.errors import InputError, require
from autoassign_jax.formats.rows import BoxRow, ImageRow, Reader, Row, read_together, warn_of_shape
from autoassign_jax.formats.splits import by_file, split_named
from autoassign_jax.formats.text import read_text, sniff
from autoassign_jax.formats.values import Corners, around_centre, class_name, flag, number, stated_size

SUFFIXES = (".csv", ".tsv")

# The headings of each column, the likeliest first, without letter case, spaces and punctuation.
_HEADINGS = {
    "x1": "xmin x1 left xtl minx bboxxmin bboxleft bboxx1",
    "y1": "ymin y1 top ytl miny bboxymin bboxtop bboxy1",
    "x2": "xmax x2 right xbr maxx bboxxmax bboxright bboxx2",
    "y2": "ymax y2 bottom ybr maxy bboxymax bboxbottom bboxy2",
    "cx": "xcenter xcentre centerx centrex cx xc",
    "cy": "ycenter ycentre centery centrey cy yc",
    "x": "bboxx boxx x",
    "y": "bboxy boxy y",
    "w": "bboxwidth boxwidth bboxw boxw bw w width",
    "h": "bboxheight boxheight bboxh boxh bh h height",
    "bbox": "bbox box boundingbox",
    "image": "filename imagefilename imagepath filepath imagename imagefile imgname imgpath image path file "
    "img imageid frame photo name",
    "class": "classname labelname categoryname class label category labels name species tag object "
    "classid categoryid labelid",
    "width": "imagewidth imgwidth width",
    "height": "imageheight imgheight height",
    "crowd": "iscrowd isgroupof difficult ignore",
    "split": "split subset",
}
_CORNERS = ("x1", "y1", "x2", "y2")
_BOX_COLUMNS = (_CORNERS, ("x1", "y1", "w", "h"), ("cx", "cy", "w", "h"), ("x", "y", "w", "h"), ("bbox",))
_OTHER_COLUMNS = ("image", "class", "width", "height", "crowd", "split")
_WITHOUT_HEADER = ("image", *_CORNERS, "class", "width", "height")
"""As RetinaNet's CSV has them, with the size that SKU-110K adds."""
_SEPARATORS = ",;\t|"
_SEARCHED_ROWS = 50

_ONLY_CLASS = "object"
_NO_VALUE = ("", "nan", "na", "n/a", "null", "none")
_NO_OBJECT = ("background", "negative", "empty", "no finding")
_WHOLE_FLOAT = re.compile(r"(\d+)\.0")
"""How pandas writes class numbers in a column that has gaps."""
_NUMBER = re.compile(r"[-+]?[\d.,]+")
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}([,'\s]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([.'\s]\d{3})+(,\d*)?"),
}
"""A number with its thousands set apart, by its decimal mark."""
_LAST_MARK = re.compile(r"[-+]?[\d.,'\s]*([.,])\d+")

_Values = dict[str, str]
"""A row's cells, by what their columns hold."""


@dataclasses.dataclass(frozen=True)
class _Layout:
    """How to read a table."""

    separator: str
    first_line: int
    header: list[str] | None
    width: int
    """The number of columns."""
    box: tuple[str, ...]
    """The columns that give the box."""
    places: dict[str, int]
    """The position of each column that is read."""

    @functools.cached_property
    def numeric_columns(self) -> set[str]:
        """Those that hold one number each."""
        return ({*self.box, "width", "height"} - {"bbox"}) & self.places.keys()


def find_files(files: Sequence[Path]) -> list[Path]:
    """The tables of boxes among `files`."""
    tables = [file for file in files if file.suffix.lower() in SUFFIXES]
    return [file for file in tables if _find_layout(sniff(file).decode(errors="replace"))]


def find_splits(files: Sequence[Path], root: Path) -> dict[str, Reader]:
    """A split per file, or per value of a `split` column."""
    return read_together(by_file(files, root), _read, keeps_numbers=True)


def _read(file: Path, problems: Problems) -> Iterator[Row]:
    text = read_text(file, MAX_TABLE_BYTES, problems)
    layout = _find_layout(text)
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


def _records(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells of each row that is not empty."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            if any(cells):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"Line {reader.line_num} is not valid CSV ({error}). Check its quotes.") from None


def _find_layout(text: str) -> _Layout | None:
    """None unless the text holds a table of boxes. A title may stand above it."""
    for separator in _SEPARATORS:
        with contextlib.suppress(InputError):
            rows = list(itertools.islice(_records(text, separator), _SEARCHED_ROWS))
            layouts = (_with_header(separator, line, cells) for line, cells in rows)
            layout = next(filter(None, layouts), None) or _without_header(separator, rows)
            if layout:
                return layout
    return None


def _with_header(separator: str, line: int, header: list[str]) -> _Layout | None:
    headings = list(map(_plain_heading, header))
    choices = {
        column: [headings.index(heading) for heading in known.split() if heading in headings]
        for column, known in _HEADINGS.items()
    }
    box = next((own for own in _BOX_COLUMNS if all(choices[column] for column in own)), ())
    places: dict[str, int] = {}
    for column in (*box, *_OTHER_COLUMNS):  # `width` is the image's only where the box does not need it
        free = [place for place in choices[column] if place not in places.values()]
        if free:
            places[column] = free[0]
    return _Layout(separator, line, header, len(header), box, places) if box and "image" in places else None


def _without_header(separator: str, rows: Sequence[tuple[int, list[str]]]) -> _Layout | None:
    # A full row that is no box is a header that we do not know, and guessing would overrule it.
    line, cells = next(((line, cells) for line, cells in rows if len(cells) > 5 and any(cells[1:])), (0, []))
    if len(cells) not in (6, 8) or not is_image(cells[0]):
        return None
    if not all(map(_NUMBER.fullmatch, cells[1:5])) or _NUMBER.fullmatch(cells[5]):
        return None
    line = next(line for line, own in rows if is_image(own[0]))
    places = {column: place for place, column in enumerate(_WITHOUT_HEADER)}
    return _Layout(separator, line, None, len(cells), _CORNERS, places)


def _plain_heading(cell: str) -> str:
    """A heading without letter case, spaces, punctuation and a unit in brackets."""
    return re.sub(r"\(\w*\)|[^a-z0-9]", "", cell.lower())


def _check_header(layout: _Layout, file: Path, problems: Problems) -> None:
    headings = list(map(_plain_heading, layout.header or []))
    for place in layout.places.values() if headings else ():
        require(
            headings.count(headings[place]) == 1, f"Two columns are called {headings[place]}. Rename one."
        )
    if "class" not in layout.places:
        message = f"It has no column called class or label, so every box is an {_ONLY_CLASS!r}."
        problems.warn("no class names", file, "", message)


def _body(text: str, layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    """The rows without the title, comments, and the headers of tables that were joined."""
    for line, cells in _records(text, layout.separator):
        is_short = len(cells) == 1 or (cells[0].startswith("#") and len(cells) < layout.width)
        is_comment = is_short and not is_image(cells[0])
        if line >= layout.first_line and cells != layout.header and not is_comment:
            yield line, cells


def _decimal_mark(text: str, layout: _Layout) -> str | None:
    """That of the first number that shows it. 12,5 does, but 1,234 could be a thousand and more."""
    places = sorted(layout.places[column] for column in layout.numeric_columns)
    cells = (row[place] for _, row in _body(text, layout) for place in places if place < len(row))
    for cell in cells:
        match = _LAST_MARK.fullmatch(cell)
        if match and not _GROUPED["." if match[1] == "," else ","].fullmatch(cell):
            return match[1]
    return None


def _values(cells: Sequence[str], layout: _Layout, mark: str | None) -> _Values:
    if any(cells[layout.width :]):
        raise InputError(
            f"It has more cells than there are columns. Quote any value with a {layout.separator!r}."
        )
    values = {column: cells[place] if place < len(cells) else "" for column, place in layout.places.items()}
    require(values["image"], "It names no image.")
    return values | {column: _plain_number(values[column], mark) for column in layout.numeric_columns}


def _plain_number(cell: str, mark: str | None) -> str:
    """A cell with a decimal point, and with no separator of thousands."""
    if mark is None or cell.isdigit():
        return cell
    if _GROUPED[mark].fullmatch(cell):
        cell = re.sub(rf"[^-\d{mark}]", "", cell)
    elif mark == "," and "." in cell:
        raise InputError(f"{cell!r} has a point, where other numbers have decimal commas. Use one of them.")
    return cell.replace(mark, ".")


def _image(values: _Values, layout: _Layout, file: Path) -> ImageRow:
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


def _corners(values: _Values, layout: _Layout) -> Corners | None:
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
