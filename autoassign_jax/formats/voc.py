"""Pascal VOC XML, as the challenge, labelImg, CVAT, Roboflow, Label Studio and FiftyOne write it.

Corners are taken as written, with no shift by one pixel, and an object's <part> is no box.
"""

import collections
import contextlib
import math
import re
import string
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from autoassign_jax.data.file_names import base_name, fold, image_stem
from autoassign_jax.data.problems import MAX_LABEL_BYTES, MAX_LIST_BYTES, Problems
from autoassign_jax.errors import InputError, require
from autoassign_jax.formats.folders import whole_folders
from autoassign_jax.formats.rows import (
    BoxRow,
    ClassRow,
    ImageRow,
    Reader,
    Row,
    read_together,
    warn_of_rotation,
)
from autoassign_jax.formats.splits import STANDARD, by_folder, split_of_name
from autoassign_jax.formats.text import read_lines, read_xml, sniff, text_at
from autoassign_jax.formats.values import (
    Corners,
    around_centre,
    around_points,
    around_rotated,
    class_name,
    flag,
    number,
    stated_size,
)

_ROOT_TAG = re.compile(rb"<(\w+:)?annotation[\s>/]", re.IGNORECASE)
_CVAT_TAG = re.compile(rb"<annotations[\s>]")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_PER_CLASS_ROW = re.compile(r".*\s(-1|0|1)")
_UNLISTED = "unlisted"


def find_files(files: Sequence[Path]) -> list[Path]:
    """The VOC files among `files`."""
    return whole_folders(files, ".xml", _looks_like_voc)


def _looks_like_voc(file: Path) -> bool:
    text = sniff(file)
    return bool(_ROOT_TAG.search(text)) and not _CVAT_TAG.search(text)


def find_splits(xml_files: Sequence[Path], root: Path, files: Sequence[Path] = ()) -> dict[str, Reader]:
    """The splits that the lists among `files` give, or else those that the folders' names give."""
    members: dict[str, list[Path]] = collections.defaultdict(list)
    notes: dict[str, Problems] = collections.defaultdict(Problems)
    for file in files:
        base = _listed_folder(file) if file.suffix == ".txt" else None
        if base:
            kind = split_of_name(file.stem)
            name = kind if kind in STANDARD and file.stem.isalpha() else file.stem
            listed = _read_list(file, base, xml_files, notes[name])
            if listed:
                members[name] += listed

    shared_notes = Problems()
    seen = {file for listed in members.values() for file in listed}
    if not seen:
        members = by_folder(xml_files, root)
    for file in xml_files:
        if seen and file not in seen:
            members[_UNLISTED].append(file)
            message = "No list in ImageSets names it, so training leaves it out. Add it to train.txt."
            shared_notes.warn("image in no split", file, "", message)
    declared = _read_label_map(files, shared_notes)
    for name in members:
        notes[name] += shared_notes
    return read_together(members, _read, declared=declared, notes=notes)


def _listed_folder(file: Path) -> Path | None:
    """The folder whose annotations `file` lists, if it is a list."""
    folder = file.parent.parent if fold(file.parent.name) == "main" else file.parent
    return folder.parent if fold(folder.name) == "imagesets" else None


def _read_list(path: Path, base: Path, xml_files: Sequence[Path], problems: Problems) -> list[Path]:
    lines = {n: line for n, line in enumerate(read_lines(path, MAX_LIST_BYTES, problems), 1) if line}
    if "_" in path.stem and all(map(_PER_CLASS_ROW.fullmatch, lines.values())):  # such as cat_train.txt
        return []
    by_ending = collections.defaultdict(list)
    for file in sorted(xml_files, key=lambda file: len(file.parts)):
        if file.is_relative_to(base):
            by_ending[fold(file.stem)].append(file)
            by_ending[f"{file.parent.name}/{file.stem}"].append(file)
    listed = []
    for line_number, line in lines.items():
        name = image_stem(line.replace("\\", "/").removesuffix(".xml"))
        found = by_ending.get(fold(base_name(name)), [])
        if len(found) > 1:
            namesakes = by_ending.get("/".join(name.split("/")[-2:]), []) if "/" in name else found
            found = [file for file in namesakes if file.with_suffix("").as_posix().endswith(f"/{name}")][:1]
        if not found:
            message = "It has no XML file, and is left out. An image without objects needs one too."
            problems.warn("listed image without annotations", path, f"line {line_number} ({line})", message)
        listed += found
    return listed


def _read_label_map(files: Sequence[Path], problems: Problems) -> list[ClassRow]:
    """The classes of the labelmap.txt that CVAT writes."""
    path = next((file for file in files if file.name == "labelmap.txt"), None)
    lines = read_lines(path, MAX_LABEL_BYTES, problems) if path else []
    names = [line.rsplit(":", 3)[0].strip() for line in lines if not line.startswith("#")]
    return [ClassRow(class_name(name)) for name in names if name]


def _read(file: Path, problems: Problems) -> Iterator[Row]:
    root = read_xml(file, MAX_LABEL_BYTES, problems)
    if root.tag != "annotation":
        problems.warn("other XML file", file, "", "Its root is not <annotation>, so it is left out.")
        return
    image = ImageRow(
        reference=base_name(text_at(root, "filename")) or file.stem,
        file=file,
        noun="object",
        size=stated_size(text_at(root, "size/height"), text_at(root, "size/width")),
        has_own_file=True,
    )
    yield image
    for position, element in enumerate(root.findall("object") + root.findall("objects/object"), 1):
        # LabelMe's web tool keeps the polygons that were deleted.
        if text_at(element, "deleted") != "1" or element.find("bndbox") is not None:
            with problems.catching("bad annotation", file, f"object {position}"):
                yield _box(image, element, position, problems)


def _box(image: ImageRow, element: Element, position: int, problems: Problems) -> BoxRow:
    require(text_at(element, "name"), "It has no <name>.")
    corners, degrees = _corners(element), _rotation(element)
    if degrees:
        warn_of_rotation(image.file, problems)
    name, is_difficult = class_name(text_at(element, "name")), flag(text_at(element, "difficult"))
    return BoxRow(image, position, name, around_rotated(corners, degrees), is_difficult)


def _corners(element: Element) -> Corners:
    """From <bndbox>, or else from roLabelImg's <robndbox>, or else from a <polygon>."""
    texts = [text_at(element, f"bndbox/{corner}") for corner in _CORNERS]
    if all(texts):
        x1, y1, x2, y2 = map(number, texts)
        return x1, y1, x2, y2
    texts = [text_at(element, f"robndbox/{key}") for key in ("cx", "cy", "w", "h", "angle")]
    if all(texts):
        x, y, width, height, angle = map(number, texts)
        return around_rotated(around_centre(x, y, width, height), math.degrees(angle))
    # Tools write <x1>, <y1>, <x2> and so on, or an <x> and a <y> for each point.
    parts = element.findall("polygon//*")
    xs, ys = ([part.text for part in parts if part.tag.rstrip(string.digits) == axis] for axis in "xy")
    require(
        xs and len(xs) == len(ys),
        "It needs a <bndbox> with <xmin>, <ymin>, <xmax> and <ymax>, or a <polygon>.",
    )
    return around_points(list(zip(xs, ys, strict=True)))


def _rotation(element: Element) -> float:
    """In degrees. CVAT writes it as an attribute of the upright box."""
    for attribute in element.iterfind("attributes/attribute"):
        if text_at(attribute, "name") == "rotation":
            with contextlib.suppress(InputError):  # a user's own attribute of that name
                return number(text_at(attribute, "value"))
    return 0.0
