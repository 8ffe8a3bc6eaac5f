"""The rows of YOLO's label files: boxes, polygons, or boxes with keypoints."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from autoassign_jax.data.problems import Problems
from autoassign_jax.errors import InputError
from autoassign_jax.formats.folders import base_name
from autoassign_jax.formats.geometry import Corners, around_centre
from autoassign_jax.formats.rows import BoxRow, ClassRow, ImageRow, Row
from autoassign_jax.formats.text import number, read_box_lines
from autoassign_jax.formats.yolo_keypoints import Evidence, lengths_with_keypoints, weigh
from autoassign_jax.formats.yolo_pairs import Listed

_LARGEST_FRACTION = 2.0
"""Boxes may reach past the edge, but a value above this is in pixels."""
_BOX_LENGTHS = (4, 5)
"""A fifth value is a confidence or a track's id."""
_NO_SHAPE = (
    "A line must be `class x_centre y_centre width height`, or a class and a polygon. If keypoints follow "
    "the box, add `kpt_shape` to data.yaml."
)

Names = Mapping[int, str]


class _Line(NamedTuple):
    """A line, read both ways until the whole split has shown which is right."""

    row: BoxRow
    """With the box that its first four numbers are."""
    as_polygon: Corners | None = None
    evidence: Evidence | None = None
    """None for a line that can only be a box."""


def read_labels(
    listed: Sequence[Listed],
    label_files: Mapping[str, Path],
    names: Names,
    names_by_folder: Mapping[Path, Names],
    problems: Problems,
    *,
    has_keypoints: bool | None = None,
    may_omit_files: bool = False,
) -> Iterator[Row]:
    """The rows of the listed images. `names` serves the label folders that have none of their own.

    With `may_omit_files`, as in Ultralytics' layout, a background image needs no label file.
    """
    yield from (ClassRow(name, key) for key, name in names.items())
    known = set(names.values())
    further = [name for own in names_by_folder.values() for name in own.values() if name not in known]
    yield from (ClassRow(name, key) for key, name in enumerate(dict.fromkeys(further), max(names) + 1))

    lines: list[_Line] = []
    without_file, has_empty_files = [], False
    for name, found in listed:
        path = found[0] if len(found) == 1 else name
        file = label_files.get(path)
        image = ImageRow(
            reference=name,
            file=file or Path(path),
            noun="line",
            in_fractions=True,
            found=found,
            name=base_name(name),
        )
        yield image
        if file:
            own = names_by_folder.get(file.parent, names)
            boxes = list(_read_lines(image, own, problems, has_keypoints=bool(has_keypoints)))
            lines += boxes
            has_empty_files = has_empty_files or not boxes
        elif len(found) == 1:
            without_file.append(image)

    # Where backgrounds have empty files, or most images have no file, the labelling is not done.
    are_backgrounds = may_omit_files and not has_empty_files and len(without_file) <= len(label_files)
    for image in without_file:
        image.is_unlabelled = not are_backgrounds
        fate = (
            "It counts as background" if are_backgrounds else "It counts as unlabelled, and is not trained on"
        )
        message = f"{fate}. Give it a .txt file, which is empty for an image without objects."
        problems.warn("image without a label file", image.file, "", message)

    undecided = [line.evidence for line in lines if line.evidence and has_keypoints is None]
    pose_lengths = lengths_with_keypoints(undecided, problems)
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
            text = line.partition("#")[0].strip()
            if not text:
                continue
            with problems.catching("bad annotation", image.file, f"line {line_number}"):
                name, values = _parse(text, names, has_keypoints=has_keypoints)
                row = BoxRow(image, line_number, name, around_centre(*values[:4]))
                if len(values) == 4:
                    yield _Line(row)
                else:
                    yield _Line(row, _around_polygon(values), weigh(values, image.file))


def _parse(line: str, names: Names, *, has_keypoints: bool) -> tuple[str, list[float]]:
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
