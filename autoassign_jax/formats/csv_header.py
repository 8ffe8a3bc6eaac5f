"""Where the table of a CSV file starts, and what its columns hold."""

import contextlib
import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterator, Sequence

from autoassign_jax.errors import InputError
from autoassign_jax.formats.folders import is_image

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
_NUMBER = re.compile(r"[-+]?[\d.,]+")


@dataclasses.dataclass(frozen=True)
class Layout:
    """How to read a table."""

    separator: str
    first_line: int
    header: list[str] | None
    width: int
    box: tuple[str, ...]
    """The columns that give the box."""
    places: dict[str, int]
    """The position of each column that is read."""


def records(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells of each row that is not empty."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            if any(cells):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"Line {reader.line_num} is not valid CSV ({error}). Check its quotes.") from None


def find_layout(text: str) -> Layout | None:
    """None unless the text holds a table of boxes. A title may stand above it."""
    for separator in _SEPARATORS:
        with contextlib.suppress(InputError):
            rows = list(itertools.islice(records(text, separator), _SEARCHED_ROWS))
            layouts = (_with_header(separator, line, cells) for line, cells in rows)
            layout = next(filter(None, layouts), None) or _without_header(separator, rows)
            if layout:
                return layout
    return None


def plain_heading(cell: str) -> str:
    """A heading without letter case, spaces, punctuation and a unit in brackets."""
    return re.sub(r"\(\w*\)|[^a-z0-9]", "", cell.lower())


def _with_header(separator: str, line: int, header: list[str]) -> Layout | None:
    headings = list(map(plain_heading, header))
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
    return Layout(separator, line, header, len(header), box, places) if box and "image" in places else None


def _without_header(separator: str, rows: Sequence[tuple[int, list[str]]]) -> Layout | None:
    # A full row that is no box is a header that we do not know, and guessing would overrule it.
    line, cells = next(((line, cells) for line, cells in rows if len(cells) > 5 and any(cells[1:])), (0, []))
    if len(cells) not in (6, 8) or not is_image(cells[0]):
        return None
    if not all(map(_NUMBER.fullmatch, cells[1:5])) or _NUMBER.fullmatch(cells[5]):
        return None
    line = next(line for line, own in rows if is_image(own[0]))
    places = {column: place for place, column in enumerate(_WITHOUT_HEADER)}
    return Layout(separator, line, None, len(cells), _CORNERS, places)
