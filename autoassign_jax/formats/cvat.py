"""CVAT's own XML, which it calls "CVAT for images 1.1"."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from autoassign_jax.data.problems import MAX_TABLE_BYTES, Problems
from autoassign_jax.errors import require
from autoassign_jax.formats.rows import BoxRow, ClassRow, ImageRow, Reader, Row, read_together, warn_of_shape
from autoassign_jax.formats.splits import by_file, split_named
from autoassign_jax.formats.text import read_xml, sniff, text_at
from autoassign_jax.formats.values import (
    Corners,
    around_ellipse,
    around_points,
    around_rotated,
    class_name,
    number,
    stated_size,
)

_ROOT_TAG = re.compile(rb"<(\w+:)?annotations[\s>]", re.IGNORECASE)
_WITH_AREA = ("box", "polygon", "ellipse", "mask")
_WITHOUT_AREA = ("points", "polyline", "skeleton", "cuboid")


def find_files(files: Sequence[Path]) -> list[Path]:
    """The CVAT files among `files`."""
    return [file for file in files if file.suffix.lower() == ".xml" and _ROOT_TAG.search(sniff(file))]


def find_splits(files: Sequence[Path], root: Path) -> dict[str, Reader]:
    """A split per file, or per subset of a project."""
    return read_together(by_file(files, root), _read)


def _read(file: Path, problems: Problems) -> Iterator[Row]:
    root = read_xml(file, MAX_TABLE_BYTES, problems)
    require(root.find("track") is None, "It holds the tracks of a video. Export it as `CVAT for images`.")
    require(root.find("image") is not None, "It has no <image>. Export it as `CVAT for images`.")
    for label in root.iterfind("meta//labels/label"):
        if text_at(label, "type") not in (*_WITHOUT_AREA, "tag"):
            yield ClassRow(class_name(text_at(label, "name")))
    for position, element in enumerate(root.iterfind("image"), 1):
        with problems.catching("bad image entry", file, f"image {position}"):
            yield from _image_rows(element, file, problems)


def _image_rows(element: Element, file: Path, problems: Problems) -> Iterator[Row]:
    name, subset = element.get("name", "").strip(), element.get("subset", "").strip()
    require(name, "It needs a name.")
    image = ImageRow(
        reference=f"{subset}/{name}" if subset else name,  # a project has a folder of images per subset
        file=file,
        noun="shape",
        size=stated_size(element.get("height"), element.get("width")),
        split=None if subset == "default" else split_named(subset),
    )
    yield image
    for position, shape in enumerate(element, 1):
        if shape.tag in _WITHOUT_AREA:
            warn_of_shape(shape.tag, image, position, problems)
        elif shape.tag in _WITH_AREA:
            with problems.catching("bad annotation", file, f"shape {position} ({name})"):
                yield BoxRow(image, position, class_name(shape.get("label")), _corners(shape))


def _corners(shape: Element) -> Corners:
    def numbers(*keys: str) -> list[float]:
        require(all(key in shape.attrib for key in keys), f"A <{shape.tag}> needs {', '.join(keys)}.")
        return [number(shape.get(key)) for key in keys]

    degrees = number(shape.get("rotation") or 0)
    if shape.tag == "box":
        x1, y1, x2, y2 = numbers("xtl", "ytl", "xbr", "ybr")
        return around_rotated((x1, y1, x2, y2), degrees)
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = numbers("cx", "cy", "rx", "ry")
        return around_ellipse(x, y, radius_x, radius_y, degrees)
    if shape.tag == "mask":
        x, y, width, height = numbers("left", "top", "width", "height")
        return x, y, x + width, y + height
    return around_points([point.split(",") for point in shape.get("points", "").split(";") if point.strip()])
