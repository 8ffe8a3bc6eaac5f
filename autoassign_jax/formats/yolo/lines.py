"""The lines of YOLO's label files: boxes, polygons, or boxes with keypoints."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from autoassign_jax.data.file_names import base_name
from autoassign_jax.data.problems import (
    Problems,
)
from autoassign_jax.errors import InputError
from autoassign_jax.formats.rows import BoxRow, ImageRow
from autoassign_jax.formats.text import read_box_lines
from autoassign_jax.formats.values import Corners, around_centre, number
from autoassign_jax.formats.yolo.label_files import ListedImage
from autoassign_jax.formats.yolo.names import DataYaml, Names

_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*")
"""A spreadsheet's error, such as #DIV/0!, starts none."""
_LARGEST_FRACTION = 2.0
"""Boxes may reach past the edge, but a value above this is in pixels."""
_BOX_LENGTHS = (4, 5)
"""A fifth value is a confidence or a track's id."""
_NO_SHAPE = (
    "A line must be `class x_centre y_centre width height`, or a class and a polygon. If keypoints follow "
    "the box, add `kpt_shape` to data.yaml."
)
_MARGIN = 0.02
"""How far a keypoint may lie outside its box, and a box outside its image."""
_MOST = 0.7
"""The share of a pose data set's lines that, at the least, keep all their keypoints inside the box."""
_SOME = 0.2
"""The share of telling lines that chance does not give a set of polygons."""


class _Evidence(NamedTuple):
    """What speaks for keypoints in a line of more than five numbers."""

    file: Path
    length: int
    has_flags: bool
    """Every third number after the box is a visibility: 0, 1 or 2."""
    is_certain: bool
    """It has flags that no polygon could have."""
    fits: bool
    """Its first four numbers are a box around the other points."""
    is_telling: bool
    """It fits, but its third and fourth number, as a point, do not. A polygon's second corner would."""


class _Line(NamedTuple):
    """A line, which is read both as a box and as a polygon until its split has shown which is right."""

    row: BoxRow
    """With the box that its first four numbers are."""
    as_polygon: Corners | None = None
    evidence: _Evidence | None = None
    """None for a line that can only be a box."""


def labelled_rows(
    listed: Sequence[ListedImage],
    label_files: Mapping[str, Path],
    names: Mapping[Path, Names],
    description: DataYaml | None,
    problems: Problems,
) -> Iterator[ImageRow | BoxRow]:
    """The listed images, then their boxes. `names` has the class names for each folder of label files."""
    has_keypoints = description.has_keypoints if description else None
    lines: list[_Line] = []
    without_file, has_empty_files = [], False
    for entry in listed:
        path = entry.path or entry.name
        file = label_files.get(path)
        image = ImageRow(
            reference=entry.name,
            file=file or Path(path),
            noun="line",
            in_fractions=True,
            found=entry.found,
            name=base_name(entry.name),
        )
        yield image
        if file:
            own = list(_read_lines(image, names[file.parent], problems, has_keypoints=bool(has_keypoints)))
            lines += own
            has_empty_files = has_empty_files or not own
        elif entry.path:
            without_file.append(image)

    # In Ultralytics' layout a background needs no file. But where backgrounds have empty files, or most
    # images have none, the labelling is not done.
    are_backgrounds = description and not has_empty_files and len(without_file) <= len(label_files)
    fate = "It counts as background" if are_backgrounds else "It counts as unlabelled, and is not trained on"
    for image in without_file:
        image.is_unlabelled = not are_backgrounds
        message = f"{fate}. Give it a .txt file, which is empty for an image without objects."
        problems.warn("image without a label file", image.file, "", message)

    undecided = [line.evidence for line in lines if line.evidence and has_keypoints is None]
    yield from _box_rows(lines, _lengths_with_keypoints(undecided, problems), problems)


def _box_rows(lines: Iterable[_Line], pose_lengths: set[int], problems: Problems) -> Iterator[BoxRow]:
    """A long line is a box with keypoints if it has one of `pose_lengths`, and else a polygon."""
    for row, as_polygon, evidence in lines:
        if evidence is None or evidence.length in pose_lengths:
            yield row
        elif as_polygon:
            row.corners = as_polygon
            yield row
        else:
            problems.error("bad annotation", row.image.file, f"line {row.entry}", _NO_SHAPE)


def _read_lines(image: ImageRow, names: Names, problems: Problems, *, has_keypoints: bool) -> Iterator[_Line]:
    with problems.catching("bad annotation file", image.file, ""):
        for line_number, line in read_box_lines(image.file, problems):
            text = _COMMENT.sub("", line).strip()
            if not text:
                continue
            with problems.catching("bad annotation", image.file, f"line {line_number}"):
                name, values = _parse_line(text, names, has_keypoints=has_keypoints)
                row = BoxRow(image, line_number, name, around_centre(*values[:4]))
                if len(values) == 4:
                    yield _Line(row)
                else:
                    yield _Line(row, _around_polygon(values), _weigh(values, image.file))


def _parse_line(line: str, names: Names, *, has_keypoints: bool) -> tuple[str, list[float]]:
    """The class name, and the numbers after it."""
    words = [word.strip(",") for word in line.replace(";", " ").split()]
    category, *values = map(number, words if len(words) > 1 else line.split(","))
    if not category.is_integer() or int(category) not in names:
        raise InputError(f"Class {category:g} has no name. Add it to the class names, or correct the line.")
    if has_keypoints or len(values) in _BOX_LENGTHS:
        values = values[:4]
    if len(values) < 4:
        raise InputError(_NO_SHAPE)
    if max(map(abs, values)) > _LARGEST_FRACTION:
        raise InputError("Coordinates must be fractions of the image's size. Divide pixels by that size.")
    return names[int(category)], values


def _around_polygon(values: Sequence[float]) -> Corners | None:
    xs, ys = values[0::2], values[1::2]
    return (min(xs), min(ys), max(xs), max(ys)) if len(xs) == len(ys) else None


def _weigh(values: Sequence[float], file: Path) -> _Evidence:
    """The evidence in the numbers after a line's class."""
    box, rest = values[:4], values[4:]
    flags = set(rest[2::3]) if len(rest) % 3 == 0 else set()
    has_flags = bool(flags) and flags <= {0, 1, 2}
    is_certain = has_flags and (2 in flags or len(rest) % 2 == 1)
    fits = any(len(rest) % step == 0 and _holds(box, rest[0::step], rest[1::step]) for step in (2, 3))
    is_telling = fits and (has_flags or not _holds(box, box[2:3], box[3:4]))
    return _Evidence(file, len(values), has_flags, is_certain, fits, is_telling)


def _holds(box: Sequence[float], xs: Sequence[float], ys: Sequence[float]) -> bool:
    """Whether a centre and a size are a box inside the image, around all the points but those at 0, 0."""
    x1, y1, x2, y2 = around_centre(*box)
    is_box = -_MARGIN <= x1 < x2 <= 1 + _MARGIN and -_MARGIN <= y1 < y2 <= 1 + _MARGIN
    points = ((x, y) for x, y in zip(xs, ys, strict=True) if x or y)
    return is_box and all(
        x1 - _MARGIN <= x <= x2 + _MARGIN and y1 - _MARGIN <= y <= y2 + _MARGIN for x, y in points
    )


def _lengths_with_keypoints(lines: Sequence[_Evidence], problems: Problems) -> set[int]:
    """The lengths of the lines that hold keypoints. Every object of a pose data set has as many."""
    found = [line for line in lines if line.is_certain] or _by_geometry(lines, problems)
    if found:
        message = (
            "Lines such as its own are read as a box and keypoints. To say so, add `kpt_shape` to data.yaml. "
            "If they are polygons, add `task: segment`."
        )
        problems.warn("keypoints", found[0].file, "", message)
    return {line.length for line in found}


def _by_geometry(lines: Sequence[_Evidence], problems: Problems) -> list[_Evidence]:
    """Lines that show the split to hold keypoints, where no visibility flag does. Doubt is reported."""
    if len({line.length for line in lines}) != 1:
        return []
    telling = [line for line in lines if line.is_telling]
    most_fit = sum(line.fits for line in lines) >= _MOST * len(lines)
    many_tell = len(telling) >= max(2, _SOME * len(lines)) or all(line.has_flags for line in lines)
    if telling and most_fit and many_tell:
        return telling
    if not (most_fit or many_tell):
        return []
    message = (
        "Lines such as its own are read as polygons. To say so, add `task: segment` to data.yaml. "
        "If they are a box and keypoints, add `kpt_shape`."
    )
    problems.warn("polygons or keypoints", lines[0].file, "", message)
    return []
