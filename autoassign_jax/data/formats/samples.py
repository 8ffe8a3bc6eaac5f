"""The steps that every reader takes from its parsed entries to samples."""

import dataclasses
import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float, Int

from autoassign_jax.data.dataset import Origin, Sample
from autoassign_jax.data.formats.splits import STANDARD, split_of_folders
from autoassign_jax.data.formats.text import number
from autoassign_jax.data.image_file import ImageFile, cause_of
from autoassign_jax.data.images import image_size, require_within_limit
from autoassign_jax.data.limits import MAX_BOXES_PER_IMAGE, MAX_CLASSES
from autoassign_jax.data.problems import Problems
from autoassign_jax.errors import InputError, require

NO_BREAK_SPACE = "\xa0"
"""What text that was copied from a web page has in place of some spaces."""


def class_name(text: str) -> str:
    """A class name with plain inner spaces and composed accents, so that equal names compare equal."""
    return unicodedata.normalize("NFC", text.strip().replace(NO_BREAK_SPACE, " "))


@dataclasses.dataclass(frozen=True)
class Classes:
    """A file's classes, and the label of each of its category ids."""

    names: tuple[str, ...]
    ids: tuple[int | str, ...]
    labels: dict[int | str, int]


def make_classes(names: dict[int | str, str], file: Path, problems: Problems) -> Classes:
    """The classes for `names` by id. Ids that share a name become one class, which keeps the first id."""
    require(len(names) <= MAX_CLASSES, f"{file} has more than the limit of {MAX_CLASSES:,} classes.")
    first: dict[str, int | str] = {}
    for category, name in names.items():
        if first.setdefault(name, category) != category:
            message = f"Id {first[name]} has the same name, so they are one class. To part them, rename one."
            problems.warn("repeated class name", file, f"class {category} ({name})", message)
    label_of = {name: label for label, name in enumerate(first)}
    return Classes(tuple(first), tuple(first.values()), {c: label_of[name] for c, name in names.items()})


def stated_size(height: object, width: object) -> tuple[int, int] | None:
    """The size that an annotation states, or None where it is absent or zero."""
    rows, columns = (0 if value in (None, "") else round(number(value)) for value in (height, width))
    if rows <= 0 or columns <= 0:
        return None
    require_within_limit(rows, columns)
    return rows, columns


def image_file(
    name: str, found: Sequence[str], folder: Path, size: tuple[int, int] | None, problems: Problems
) -> ImageFile:
    """The image `name`, of which a search in `folder` gave `found`. Without a `size`, its header is read."""
    path, fault = name, ""
    if len(found) == 1:
        path = found[0]
    elif found:
        fault = f"it could be {found[0]} or {found[1]}. Name the right folder with --images."
    else:
        fault = f"it is not under {folder}. Restore it, or name its folder with --images."
    if size is None and not fault:
        try:
            size = image_size(Path(path))
        except InputError as error:
            fault = cause_of(error, path)
    if size is None:
        problems.warn("unreadable image", path, "", fault)
    # Without a size the sample stays, one pixel large, so that it is counted and named.
    return ImageFile(path, *(size or (1, 1)), fault)


def make_sample(
    name: str,
    image_id: int | str,
    image: ImageFile,
    *,
    boxes: Float[np.ndarray, "boxes 4"],
    labels: Int[np.ndarray, " boxes"],
    crowd: Bool[np.ndarray, " boxes"] | None = None,
    areas: Float[np.ndarray, " boxes"] | None = None,
    origin: Origin,
    problems: Problems,
) -> Sample:
    """A sample. By default no box is a crowd, and the areas are those of the boxes."""
    if len(boxes) > MAX_BOXES_PER_IMAGE:
        message = f"{len(boxes):,} boxes is over the limit of {MAX_BOXES_PER_IMAGE:,}. Cut it into tiles."
        problems.error("too many boxes", origin.file, name, message)
    return Sample(
        name=name,
        image_id=image_id,
        height=image.height,
        width=image.width,
        boxes=boxes,
        labels=labels,
        crowd=np.zeros(len(boxes), bool) if crowd is None else crowd,
        areas=box_areas(boxes) if areas is None else areas,
        read_image=image,
        origin=origin,
    )


def warn_of_borrowed_images(
    samples: Sequence[Sample], split: str | None, file: Path, problems: Problems
) -> None:
    """Name each folder of another split in which a search by bare file name found images."""
    paths = (s.read_image.path for s in samples if isinstance(s.read_image, ImageFile) and "/" not in s.name)
    for folder in dict.fromkeys(path.rpartition(os.sep)[0] for path in paths):
        kind = split_of_folders([Path(folder).name])
        if kind != split and kind in STANDARD and split in STANDARD:
            message = f"They were found in {folder}. If those are only namesakes, use --images."
            problems.warn("images in another split's folder", file, "", message)


def box_areas(boxes: Float[np.ndarray, "boxes 4"]) -> Float[np.ndarray, " boxes"]:
    return np.maximum(boxes[:, 2:] - boxes[:, :2], 0).prod(axis=1)
