"""YOLO label files: finding the one of each image, and reading its rows."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from autoassign_jax.data.dataset import Dataset, Origin, Sample
from autoassign_jax.data.formats.folders import base_name, fold, is_file, is_image, walk
from autoassign_jax.data.formats.samples import Classes, image_file, make_sample
from autoassign_jax.data.formats.splits import split_of_folders
from autoassign_jax.data.formats.text import number, read_lines
from autoassign_jax.data.images import IMAGE_SUFFIXES
from autoassign_jax.data.limits import MAX_BOXES_PER_IMAGE, MAX_LABEL_BYTES
from autoassign_jax.data.problems import Problems
from autoassign_jax.errors import InputError, require

_LARGEST_FRACTION = 2.0
"""Boxes may reach past the edge, but a value above this is in pixels."""

Listed = tuple[str, list[str]]
"""An image's name, and the files that were found for it."""


def read_labelled_images(
    listed: Sequence[Listed],
    root: Path,
    classes: Classes,
    problems: Problems,
    *,
    spare_folders: Sequence[Path],
    has_keypoints: bool = False,
) -> Dataset:
    """A sample per listed image. Its label file is sought in the usual places, then in `spare_folders`."""
    label_files: dict[Path, dict[str, Path]] = {}
    samples: list[Sample] = []
    for name, found in listed:
        image = image_file(name, found, root, None, problems)
        path, file = Path(image.path), None
        if len(found) == 1:
            if path.parent not in label_files:
                label_files[path.parent] = _label_files(path.parent, root, spare_folders)
            file = label_files[path.parent].get(fold(path.stem))
            if file is None:
                message = "It counts as background. If it shows objects, add its .txt file."
                problems.warn("image without a label file", path, "", message)
        rows = _read_labels(file, classes, problems, has_keypoints=has_keypoints) if file else {}
        table = np.array(list(rows.values()), np.float64).reshape(-1, 5)
        samples.append(
            make_sample(
                base_name(name),
                len(samples) + 1,
                image,
                boxes=table[:, 1:] * np.array([[image.width, image.height] * 2]),
                labels=table[:, 0].astype(np.int32),
                origin=Origin(str(file or path), "line", list(rows)),
                problems=problems,
            )
        )
    orphans = {file for files in label_files.values() for file in files.values()}
    for folder, files in label_files.items():
        orphans -= {files.get(fold(Path(path).stem)) for path in walk(folder, depth=0) if is_image(path)}
    for file in sorted(orphans):
        message = "Its image is missing or in an unsupported format, so its boxes are left out."
        problems.warn("label file without an image", file, "", message)
    return Dataset(
        samples=samples, class_names=classes.names, category_ids=classes.ids, problems=(*problems,)
    )


def _label_files(folder: Path, root: Path, spare_folders: Sequence[Path]) -> dict[str, Path]:
    """The label files for a folder of images, by stem: where `labels` stands for `images`, or beside them."""
    parts = folder.parts
    candidates = [
        Path(*parts[:at], name, *parts[at + 1 :])
        for at in reversed(range(len(parts)))
        if fold(parts[at]) in ("images", "jpegimages")
        for name in ("labels", "Labels")
    ][:2]
    split = [folder.name] if split_of_folders([folder.name]) else []
    candidates += [
        folder,
        folder / "labels",
        root.joinpath("labels", *split),
        root.joinpath(*split, "labels"),
    ]
    for candidate in dict.fromkeys([*candidates, *spare_folders, root]):
        paths = [Path(path) for path in walk(candidate, depth=0) if path.lower().endswith(".txt")]
        if files := {fold(path.stem): path for path in paths if _may_hold_labels(path, folder)}:
            return files
    return {}


def _may_hold_labels(path: Path, folder: Path) -> bool:
    """Whether a text file is more than a read-me or a list of classes or images."""
    stem = fold(path.stem)
    if stem in ("classes", "images", "license") or stem.startswith("readme") or split_of_folders([stem]):
        return any(is_file(folder / f"{path.stem}{suffix}") for suffix in IMAGE_SUFFIXES)
    return True


def _read_labels(
    file: Path, classes: Classes, problems: Problems, *, has_keypoints: bool
) -> dict[int, list[float]]:
    """Label, x1, y1, x2 and y2 as fractions, by line number."""
    try:
        lines = read_lines(file, MAX_LABEL_BYTES, problems)
        require(
            sum(map(bool, lines)) <= MAX_BOXES_PER_IMAGE,
            f"It has more than the limit of {MAX_BOXES_PER_IMAGE:,} boxes. Cut the image into tiles.",
        )
    except InputError as error:
        problems.error("bad annotation file", file, "", str(error))
        return {}
    rows = {}
    for line_number, line in enumerate(lines, 1):
        if line := line.partition("#")[0].strip():
            try:
                rows[line_number] = _row(line, classes, has_keypoints=has_keypoints)
            except InputError as error:
                problems.error("bad annotation", file, f"line {line_number}", str(error))
    return rows


def _row(line: str, classes: Classes, *, has_keypoints: bool) -> list[float]:
    words = [word.strip(",") for word in line.replace(";", " ").split()]
    category, *values = map(number, words if len(words) > 1 else line.split(","))
    label = classes.labels.get(int(category)) if category.is_integer() else None
    if label is None:
        raise InputError(f"Class {category:g} has no name. Add it to the class names, or correct the line.")
    if len(values) == 5 or has_keypoints:  # a fifth value is a confidence or a track's id
        values = values[:4]
    if len(values) < 4 or len(values) % 2:
        raise InputError("A line must be `class x_centre y_centre width height`, or a class and a polygon.")
    if max(map(abs, values)) > _LARGEST_FRACTION:
        raise InputError("Coordinates must be fractions of the image's size. Divide pixels by that size.")
    if len(values) > 4:
        return [label, min(values[0::2]), min(values[1::2]), max(values[0::2]), max(values[1::2])]
    x, y, width, height = values
    return [label, x - width / 2, y - height / 2, x + width / 2, y + height / 2]
