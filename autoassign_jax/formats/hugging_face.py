"""The metadata.jsonl of a Hugging Face image folder: a line per image, with its "objects"."""

import io
import re
import reprlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from autoassign_jax.data.problems import MAX_TABLE_BYTES, Problems
from autoassign_jax.errors import InputError, require
from autoassign_jax.formats.rows import BoxRow, ImageRow, Reader, Row, read_together
from autoassign_jax.formats.splits import by_file, by_folder
from autoassign_jax.formats.text import parse_json, read_text, sniff
from autoassign_jax.formats.values import (
    Fields,
    as_fields,
    as_list,
    as_text,
    class_name,
    first_of,
    flag,
    number,
)

_KEY = re.compile(rb'"objects"\s*:', re.IGNORECASE)
_BOX_KEYS = ("bbox", "bboxes", "boxes")
_CLASS_KEYS = ("category_name", "categories", "category", "labels", "label", "category_id")


def find_files(files: Sequence[Path]) -> list[Path]:
    """The JSON Lines files among `files` that hold objects."""
    return [file for file in files if file.suffix.lower() == ".jsonl" and _KEY.search(sniff(file))]


def find_splits(files: Sequence[Path], root: Path) -> dict[str, Reader]:
    """The splits that the folders' names give, or a split per file where files have names of their own."""
    group = by_folder if all(file.stem.lower() == "metadata" for file in files) else by_file
    return read_together(group(files, root), _read, keeps_numbers=True)


def _read(file: Path, problems: Problems) -> Iterator[Row]:
    text = read_text(file, MAX_TABLE_BYTES, problems)
    require(not text.startswith("["), "It is one JSON list. Write each image's object on a line of its own.")
    # Not splitlines(), which also breaks at characters that a JSON string may hold.
    lines = io.StringIO(text, newline=None)
    for line_number, line in enumerate(lines, 1):
        if line.strip() and not line.lstrip().startswith(("//", "#")):
            with problems.catching("bad image entry", file, f"line {line_number}"):
                content = parse_json(line.rstrip().encode(), file, first_line=line_number)
                yield from _image_rows(as_fields(content), file)


def _image_rows(fields: Fields, file: Path) -> Iterator[Row]:
    name = as_text(first_of(fields, "file_name", "image_file_name"))
    require(name, "It names no image.")
    image = ImageRow(reference=name, file=file, noun="object", in_fractions=None, assumed_format="xywh")
    image.is_unlabelled = fields.get("objects") is None
    yield image
    for position, (box, label, crowd) in enumerate(_objects(first_of(fields, "objects")), 1):
        if not isinstance(box, list) or len(box) != 4:
            raise InputError(f"A box must be four numbers, not {reprlib.repr(box)}.")
        first, second, third, fourth = map(number, box)
        yield BoxRow(image, position, class_name(label), (first, second, third, fourth), flag(crowd))


def _objects(objects: object) -> list[tuple[object, object, object]]:
    """The box, the class and the crowd flag of each, from a list of objects or an object of lists."""
    if not objects or isinstance(objects, list):
        listed = map(as_fields, as_list(objects or None))
        return [
            (first_of(own, *_BOX_KEYS), first_of(own, *_CLASS_KEYS), own.get("iscrowd")) for own in listed
        ]
    columns = as_fields(objects)
    boxes, labels = as_list(first_of(columns, *_BOX_KEYS)), as_list(first_of(columns, *_CLASS_KEYS))
    crowds = as_list(columns.get("iscrowd")) or [False] * len(boxes)
    require(len(boxes) == len(labels) == len(crowds), 'The lists in its "objects" differ in length.')
    return list(zip(boxes, labels, crowds, strict=True))
