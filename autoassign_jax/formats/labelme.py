"""LabelMe's JSON, a file per image, as LabelMe and X-AnyLabeling write it.

The image must exist as a file, since `imageData` is not read.
"""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from autoassign_jax.data.file_names import base_name
from autoassign_jax.data.problems import Problems
from autoassign_jax.formats.folders import whole_folders
from autoassign_jax.formats.rows import BoxRow, ImageRow, Reader, Row, read_together, warn_of_shape
from autoassign_jax.formats.splits import by_folder
from autoassign_jax.formats.text import read_json, sniff
from autoassign_jax.formats.values import (
    Corners,
    around_centre,
    around_points,
    as_fields,
    as_list,
    as_text,
    class_name,
    flag,
    stated_size,
)

_KEY = re.compile(rb'"shapes"\s*:\s*\[|"imagePath"\s*:', re.IGNORECASE)
_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_NO_OBJECTS = ("__ignore__", "_background_")


def find_files(files: Sequence[Path]) -> list[Path]:
    """The LabelMe files among `files`."""
    return whole_folders(files, ".json", lambda file: _KEY.search(sniff(file)))


def find_splits(files: Sequence[Path], root: Path) -> dict[str, Reader]:
    """The splits that the folders' names give."""
    return read_together(by_folder(files, root), _read)


def _read(file: Path, problems: Problems) -> Iterator[Row]:
    content = read_json(file, problems)
    page = as_fields(content) if isinstance(content, dict) else {}
    if "shapes" not in page:
        problems.warn("other JSON file", file, "", 'It has no "shapes", so it is left out.')
        return
    image = ImageRow(
        reference=base_name(as_text(page.get("imagepath")) or file.stem),
        file=file,
        noun="shape",
        size=stated_size(page.get("imageheight"), page.get("imagewidth")),
        has_own_file=True,
    )
    boxes: dict[object, BoxRow] = {}
    for position, entry in enumerate(as_list(page["shapes"]), 1):
        with problems.catching("bad annotation", file, f"shape {position}"):
            shape = as_fields(entry)
            kind = as_text(shape.get("shape_type")).lower() or "polygon"
            if kind in _WITHOUT_AREA:
                warn_of_shape(kind, image, position, problems)
                continue
            name, corners = class_name(shape.get("label")), _corners(kind, shape.get("points"))
            if name in _NO_OBJECTS:
                warn_of_shape(name, image, position, problems)
                continue
            # Polygons of one class and group are the visible parts of one object.
            group = as_text(shape.get("group_id"))
            key = (name, group) if kind == "polygon" and group else position
            if key in boxes:
                known = boxes[key].corners
                corners = around_points([corners[:2], corners[2:], known[:2], known[2:]])
            boxes[key] = BoxRow(image, position, name, corners, flag(shape.get("difficult")))
    yield image
    yield from boxes.values()


def _corners(kind: str, points: Any) -> Corners:
    x1, y1, x2, y2 = around_points(points)
    if kind != "circle":
        return x1, y1, x2, y2
    x, y, _, _ = around_points(points[:1])  # the centre, which a point on the rim follows
    diameter = 2 * math.hypot(x2 - x1, y2 - y1)
    return around_centre(x, y, diameter, diameter)
