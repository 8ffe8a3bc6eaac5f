"""Apple's Create ML JSON, as Roboflow and labelImg write it. A box is its centre and its size, in pixels."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from autoassign_jax.data.problems import Problems
from autoassign_jax.errors import require
from autoassign_jax.formats.rows import BoxRow, ImageRow, Reader, Row, read_together
from autoassign_jax.formats.splits import by_file, by_folder, split_of_folders
from autoassign_jax.formats.text import find_lists, read_json, sniff
from autoassign_jax.formats.values import (
    around_centre,
    as_fields,
    as_list,
    as_text,
    class_name,
    first_of,
    number,
)

_KEY = re.compile(rb'"coordinates"\s*:\s*\{|"annotations?"\s*:\s*\[\s*\]', re.IGNORECASE)
_IMAGE_KEY = re.compile(rb'"annotations?"\s*:', re.IGNORECASE)


def find_files(files: Sequence[Path]) -> list[Path]:
    """The Create ML files among `files`."""
    return find_lists(files, _KEY)


def find_splits(files: Sequence[Path], root: Path) -> dict[str, Reader]:
    """A split per file, or by folder where each image has a file of its own, as with labelImg."""
    is_per_image = all(len(_IMAGE_KEY.findall(sniff(file))) == 1 for file in files)
    is_per_split = all(split_of_folders([file.stem]) for file in files)
    group = by_folder if is_per_image and not is_per_split else by_file
    return read_together(group(files, root), _read)


def _read(file: Path, problems: Problems) -> Iterator[Row]:
    entries = as_list(read_json(file, problems))
    for position, entry in enumerate(entries, 1):
        with problems.catching("bad image entry", file, f"entry {position}"):
            fields = as_fields(entry)
            name = as_text(first_of(fields, "image", "imagefilename"))
            require(name, "It names no image.")
            image = ImageRow(reference=name, file=file, noun="annotation", has_own_file=len(entries) == 1)
            annotations = first_of(fields, "annotations", "annotation")
            image.is_unlabelled = annotations is None
            yield image
            for count, annotation in enumerate(as_list(annotations), 1):
                with problems.catching("bad annotation", file, f"annotation {count} ({name})"):
                    yield _box(image, count, annotation)


def _box(image: ImageRow, position: int, annotation: object) -> BoxRow:
    fields = as_fields(annotation)
    coordinates = as_fields(first_of(fields, "coordinates"))
    x, y, width, height = (number(first_of(coordinates, key)) for key in ("x", "y", "width", "height"))
    return BoxRow(image, position, class_name(fields.get("label")), around_centre(x, y, width, height))
