"""Label Studio's own JSON, in full or as JSON-MIN. Its coordinates are per cent of the image's size."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from autoassign_jax.data.file_names import is_image
from autoassign_jax.data.problems import Problems
from autoassign_jax.errors import require
from autoassign_jax.formats.rows import BoxRow, ImageRow, Reader, Row, read_together, warn_of_shape
from autoassign_jax.formats.splits import by_file
from autoassign_jax.formats.text import find_lists, read_json
from autoassign_jax.formats.values import (
    Corners,
    Fields,
    around_ellipse,
    around_points,
    around_rotated,
    as_fields,
    as_list,
    as_text,
    class_name,
    flag,
    number,
    stated_size,
)

_KEY = re.compile(rb'"(from_name|was_cancelled|(rectangle|polygon|ellipse)labels)"\s*:', re.IGNORECASE)
_SHAPE_KEYS = frozenset({"height", "points", "radiusx"})
_SIZE_BEFORE_LOADING = (1, 1)


def find_files(files: Sequence[Path]) -> list[Path]:
    """The Label Studio files among `files`."""
    return find_lists(files, _KEY)


def find_splits(files: Sequence[Path], root: Path) -> dict[str, Reader]:
    """A split per file."""
    return read_together(by_file(files, root), _read)


def _read(file: Path, problems: Problems) -> Iterator[Row]:
    for position, entry in enumerate(as_list(read_json(file, problems)), 1):
        with problems.catching("bad image entry", file, f"task {position}"):
            task = as_fields(entry)
            image = ImageRow(reference=_reference(task), file=file, noun="region", in_fractions=True)
            regions = _regions(task, image, problems)
            if regions is None:
                message = "Nobody has submitted an annotation for it, so it is left out."
                problems.warn("image not annotated", file, image.reference, message)
            else:
                yield from _image_rows(image, regions, problems)


def _reference(task: Fields) -> str:
    """The image's path, out of the address at which Label Studio showed it."""
    data = as_fields(task.get("data", task))
    values = data.get("image"), *data.values(), task.get("file_upload")
    addresses = [value.strip() for value in values if isinstance(value, str)]
    # Local storage is served as /data/local-files/?d=PATH, and a cloud's address ends in its signature.
    paths = [re.split("[?&]", address.rpartition("?d=")[2])[0] for address in addresses]
    images = [path for path in paths if is_image(path)]
    require(images, 'Its "data" names no image file.')
    return images[0]


def _regions(task: Fields, image: ImageRow, problems: Problems) -> list[Fields] | None:
    """The fields of each region, or None if the task was not annotated."""
    if "data" not in task:  # JSON-MIN has a list of regions for each labelling control
        lists = [value for value in task.values() if isinstance(value, list)]
        regions = [as_fields(region) for own in lists for region in own if isinstance(region, dict)]
        is_submitted = task.get("annotation_id") and not flag(task.get("was_cancelled"))
        return regions if regions or is_submitted else None
    annotations = map(as_fields, as_list(task.get("annotations") or task.get("completions")))
    submitted = [own for own in annotations if not flag(own.get("was_cancelled"))]
    if not submitted:
        return None
    if len(submitted) > 1:
        message = "The one that is marked as ground truth is used, or else the latest."
        problems.warn("image annotated twice", image.file, image.reference, message)
    chosen = max(reversed(submitted), key=_precedence)
    # A region's shape and its class may be separate results, which share an id.
    merged: dict[object, Fields] = {}
    for position, result in enumerate(map(as_fields, as_list(chosen.get("result")))):
        key = as_text(result.get("id")) or position
        merged[key] = merged.get(key, {}) | result | as_fields(result.get("value", {}))
    return list(merged.values())


def _precedence(annotation: Fields) -> tuple[bool, str]:
    return flag(annotation.get("ground_truth")), as_text(annotation.get("updated_at"))


def _image_rows(image: ImageRow, regions: Sequence[Fields], problems: Problems) -> Iterator[Row]:
    shapes = [region for region in regions if region.keys() & _SHAPE_KEYS]
    targets = {(as_text(shape.get("to_name")), as_text(shape.get("item_index") or 0)) for shape in shapes}
    require(
        len(targets) <= 1 and all(index == "0" for _, index in targets),
        "It has shapes on several images. Give each image a task of its own.",
    )
    sizes = [stated_size(shape.get("original_height"), shape.get("original_width")) for shape in shapes]
    image.size = next((size for size in sizes if size and size != _SIZE_BEFORE_LOADING), None)
    yield image
    for position, region in enumerate(regions, 1):
        entry = f"region {position} ({image.reference})"
        with problems.catching("bad annotation", image.file, entry):
            if region.keys() & _SHAPE_KEYS:
                labels = [label for key in region if key.endswith("labels") for label in as_list(region[key])]
                corners = _corners(region, image.size)
                yield from (BoxRow(image, position, class_name(label), corners) for label in labels)
                if not labels:
                    image.is_unlabelled = True
                    message = "It is left out. Give it a label in Label Studio."
                    problems.warn("region without a class", image.file, entry, message)
            elif region.keys() & {"x", "rle"}:
                warn_of_shape("keypoint or brush mask", image, position, problems)


def _corners(region: Fields, size: tuple[int, int] | None) -> Corners:
    """As fractions. A shape is turned in pixels, where angles are true."""
    degrees = number(region.get("rotation") or 0)
    require(size or not degrees, 'It is rotated, so it needs "original_width" and "original_height".')
    height, width = size or (1, 1)

    def pixels(across: str, down: str) -> tuple[float, float]:
        require(across in region and down in region, f'It needs "{across}" and "{down}".')
        return number(region[across]) * width / 100, number(region[down]) * height / 100

    if "points" in region:
        x1, y1, x2, y2 = around_points(region["points"])
        return x1 / 100, y1 / 100, x2 / 100, y2 / 100
    x, y = pixels("x", "y")
    if "radiusx" in region:
        x1, y1, x2, y2 = around_ellipse(x, y, *pixels("radiusx", "radiusy"), degrees)
    else:
        across, down = pixels("width", "height")
        x1, y1, x2, y2 = around_rotated((x, y, x + across, y + down), degrees, pivot=(x, y))
    return x1 / width, y1 / height, x2 / width, y2 / height
