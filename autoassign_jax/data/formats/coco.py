"""COCO JSON, as COCO, LVIS, CVAT, Roboflow, Label Studio and FiftyOne write it."""

import array
import collections
import functools
import math
import re
import reprlib
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from autoassign_jax.data.dataset import Dataset, Origin
from autoassign_jax.data.formats import coco_json
from autoassign_jax.data.formats.folders import ImageIndex, find_image_folder, is_file
from autoassign_jax.data.formats.samples import (
    Classes,
    box_areas,
    class_name,
    image_file,
    make_classes,
    make_sample,
    stated_size,
    warn_of_borrowed_images,
)
from autoassign_jax.data.formats.splits import UNNAMED, Splits, split_of_folder, split_of_name
from autoassign_jax.data.formats.text import flag, number, sniff
from autoassign_jax.data.problems import Problems
from autoassign_jax.errors import InputError, require

_COCO_KEY = re.compile(rb'"(images|annotations)"\s*:\s*\[|"(image_id|file_name|coco_url)"\s*:')
_OTHER_TASKS = ("captions_", "image_info", "labels_", "panoptic_", "person_keypoints_", "stuff_")
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_BACKGROUND = "background"


def find_files(files: Sequence[Path]) -> list[Path]:
    """The COCO detection files among `files`, judged without parsing them."""
    found = [file for file in files if file.suffix.lower() == ".json"]
    with_instances = {file.parent for file in found if file.name.startswith("instances")}
    found = [f for f in found if not (f.parent in with_instances and f.name.startswith(_OTHER_TASKS))]
    return list(filter(_looks_like_coco, found))


def _looks_like_coco(file: Path) -> bool:
    text = sniff(file)
    if text.startswith(b"["):  # predictions, or Label Studio's own format
        return False
    # A ruined val.json must be reported, not taken for the lack of a validation split.
    is_ruined = not (text.startswith(b"{") and text.rstrip().endswith(b"}"))
    is_named = split_of_name(file.stem) is not None or "annotations" in file.stem
    return bool(_COCO_KEY.search(text)) or (is_ruined and is_named)


def find_splits(files: Sequence[Path], root: Path, images: Path | None) -> Splits:
    """A split per file. Files of the same kind of split are told apart by their paths."""
    kinds = [split_of_name(file.stem) or split_of_folder(file.parent, root) for file in files]
    counts = collections.Counter(kinds)
    splits = {}
    for file, kind in zip(files, kinds, strict=True):
        name = (kind or UNNAMED) if counts[kind] == 1 else file.relative_to(root).with_suffix("").as_posix()
        splits[name] = functools.partial(read, file, root, kind, images)
    return splits


def read(path: Path, root: Path, split: str | None, images: Path | None) -> Dataset:
    """The samples of one file, in its order."""
    problems = Problems()
    document = coco_json.parse(path, problems)
    annotations = document.annotations or []
    listed = _images(document.images, path, problems)
    classes = _classes(document.categories or [], annotations, path, problems)
    table, entries = _boxes(annotations, list(listed), classes, path, problems)
    del document, annotations

    order = np.argsort(table[:, 0], kind="stable")
    table, entries = table[order], [entries[i] for i in order.tolist()]
    starts = np.searchsorted(table[:, 0], np.arange(len(listed) + 1)).tolist()
    labels, crowd = table[:, 1].astype(np.int32), table[:, 2].astype(bool)
    boxes = np.concatenate([table[:, 4:6], table[:, 4:6] + table[:, 6:8]], axis=1)
    areas = np.where(table[:, 3] > 0, table[:, 3], box_areas(boxes))

    names = [[name] for _, name, _ in listed.values()]
    index = ImageIndex(images) if images else find_image_folder(path.parent, root, split, names)
    file, base = str(path), images or path.parent
    samples = []
    for position, (image_id, name, size) in enumerate(listed.values()):
        rows = slice(starts[position], starts[position + 1])
        found = _as_written(name, base, absolute=images is None) or index.find([name])
        samples.append(
            make_sample(
                name,
                image_id,
                image_file(name, found, index.folder, size, problems),
                boxes=boxes[rows],
                labels=labels[rows],
                crowd=crowd[rows],
                areas=areas[rows],
                origin=Origin(file, "annotation", entries[rows]),
                problems=problems,
            )
        )
    if not images:
        warn_of_borrowed_images(samples, split, path, problems)
    return Dataset(
        samples=samples, class_names=classes.names, category_ids=classes.ids, problems=(*problems,)
    )


def _as_written(name: str, base: Path, *, absolute: bool) -> list[str]:
    """The file that a name with folders leads to, if there is one."""
    name = name.replace("\\", "/")
    if "/" not in name or (not absolute and Path(name).is_absolute()):
        return []
    return [str(base / name)] if is_file(base / name) else []


def _key(value: object, field: str) -> int | str:
    """An id in the form in which 7, 7.0 and "7" are equal."""
    if type(value) is int:
        return value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str):
        raise InputError(f'"{field}" must be a whole number or a string, not {reprlib.repr(value)}.')
    return int(value) if _WHOLE_NUMBER.fullmatch(value.strip()) else value.strip()


def _images(
    images: Sequence[coco_json.Image], path: Path, problems: Problems
) -> dict[int | str, tuple[int | str, str, tuple[int, int] | None]]:
    """Each image's id as written, its name and its stated size."""
    listed: dict[int | str, tuple[int | str, str, tuple[int, int] | None]] = {}
    for position, image in enumerate(images):
        try:
            key = _key(image.id, "id")
            name = image.file_name
            if name is None and isinstance(image.coco_url, str):  # LVIS
                name = "/".join(image.coco_url.split("/")[-2:])
            require(isinstance(name, str) and name.strip(), 'It needs a "file_name".')
            image_id = image.id if isinstance(image.id, str) else key
            entry = (image_id, name.strip(), stated_size(image.height, image.width))
            if listed.setdefault(key, entry) != entry:
                raise InputError(f"Id {key!r} also belongs to {listed[key][1]}. Give each image its own.")
        except InputError as error:
            problems.error("bad image entry", path, f"images[{position}]", str(error))
    return listed


def _classes(
    categories: Sequence[coco_json.Category],
    annotations: Sequence[coco_json.Annotation],
    path: Path,
    problems: Problems,
) -> Classes:
    written = {a.category_id for a in annotations if type(a.category_id) in (int, str)}
    written |= {int(a.category_id) for a in annotations if type(a.category_id) is float}
    used = {_key(category, "category_id") for category in written}
    if not categories and used:
        problems.warn("no class names", path, "", 'It has no "categories", so the ids serve as names.')
        ids = sorted(used, key=lambda key: (isinstance(key, str), key))
        return make_classes({key: str(key) for key in ids}, path, problems)

    children = collections.Counter(c.supercategory for c in categories if isinstance(c.supercategory, str))
    names: dict[int | str, str] = {}
    for position, category in enumerate(categories):
        try:
            key = _key(category.id, "id")
            require(type(category.name) in (str, int) and str(category.name).strip(), 'It needs a "name".')
            name = class_name(str(category.name))
            is_parent = category.supercategory == "none" and children[category.name] > 0  # Roboflow's
            if key not in used and key == 0 and (is_parent or name.strip("_").lower() == _BACKGROUND):
                continue
            require(names.setdefault(key, name) == name, f"Id {key!r} is also called {names[key]!r}.")
        except InputError as error:
            problems.error("bad category", path, f"categories[{position}]", str(error))
    used_names = {name for key, name in names.items() if key in used}
    names = {key: name for key, name in names.items() if key in used or name not in used_names}
    return make_classes(names, path, problems)


def _boxes(
    annotations: Sequence[coco_json.Annotation],
    image_keys: Sequence[int | str],
    classes: Classes,
    path: Path,
    problems: Problems,
) -> tuple[np.ndarray, list[object]]:
    """A row per box (image, label, crowd, area, x, y, width, height), and each box's annotation id."""
    positions = {key: position for position, key in enumerate(image_keys)}
    table, entries = array.array("d"), []
    for position, annotation in enumerate(annotations):
        entry = annotation.id if type(annotation.id) in (int, str) else f"number {position + 1}"
        try:
            image = positions.get(_key(annotation.image_id, "image_id"))
            label = classes.labels.get(_key(annotation.category_id, "category_id"))
            box = _box(annotation)
            if label is None:
                raise InputError(f'Category {annotation.category_id!r} is not in "categories". Add it there.')
            if image is None:
                message = f'Image {annotation.image_id!r} is not in "images", so the box is left out.'
                problems.warn("box without an image", path, f"annotation {entry}", message)
            elif box is None:
                message = 'It has neither a "bbox" nor a polygon, and is left out.'
                problems.warn("annotation without a box", path, f"annotation {entry}", message)
            else:
                crowd = annotation.iscrowd != 0 and flag(annotation.iscrowd)
                area = math.nan if annotation.area in (None, "", []) else number(annotation.area)
                table.extend((image, label, crowd, area, *box))
                entries.append(entry)
        except InputError as error:
            problems.error("bad annotation", path, f"annotation {entry}", str(error))
    return np.array(table).reshape(-1, 8), entries


def _box(annotation: coco_json.Annotation) -> Sequence[float] | None:
    """x, y, width and height, from the polygons where there is no `bbox`."""
    box = annotation.bbox
    if isinstance(box, list) and len(box) == 4:
        return list(map(number, box))
    require(box in (None, []), f'"bbox" must be [x, y, width, height], not {reprlib.repr(box)}.')
    try:
        polygons = msgspec.json.decode(annotation.segmentation, type=list[list[float]])
    except (msgspec.DecodeError, UnicodeDecodeError):  # absent, or a run-length mask
        return None
    xs = [number(x) for polygon in polygons for x in polygon[0::2]]
    ys = [number(y) for polygon in polygons for y in polygon[1::2]]
    return (min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)) if ys else None
