"""COCO JSON, as COCO, LVIS, CVAT, Roboflow, Label Studio and FiftyOne write it."""

import collections
import contextlib
import functools
import gc
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from autoassign_jax.data.dataset import Dataset, Origin
from autoassign_jax.data.formats import coco_json
from autoassign_jax.data.formats.coco_boxes import read_boxes
from autoassign_jax.data.formats.coco_json import id_key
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
from autoassign_jax.data.formats.text import sniff
from autoassign_jax.data.problems import Problems
from autoassign_jax.errors import InputError, require

_COCO_KEY = re.compile(rb'"(images|annotations)"\s*:\s*\[|"(image_id|file_name|coco_url)"\s*:')
_OTHER_TASKS = ("captions_", "image_info", "labels_", "panoptic_", "person_keypoints_", "stuff_")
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


@contextlib.contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Reading makes millions of objects and no cycles. Searching them anyway takes a sixth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_cycle_collection()
def read(path: Path, root: Path, split: str | None, images: Path | None) -> Dataset:
    """The samples of one file, in its order."""
    problems = Problems()
    document = coco_json.parse(path, problems)
    annotations = document.annotations or []
    listed = _images(document.images, path, problems)
    classes = _classes(document.categories or [], annotations, path, problems)
    table, entries = read_boxes(annotations, list(listed), classes, path, problems)
    del document, annotations

    order = np.argsort(table[:, 0], kind="stable")
    table, entries = table[order], entries[order]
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


def _images(
    images: Sequence[coco_json.Image], path: Path, problems: Problems
) -> dict[int | str, tuple[int | str, str, tuple[int, int] | None]]:
    """Each image's id as written, its name and its stated size."""
    listed: dict[int | str, tuple[int | str, str, tuple[int, int] | None]] = {}
    for position, image in enumerate(images):
        try:
            key = id_key(image.id, "id")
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
    written = {a.category_id for a in annotations if type(a.category_id) in (int, str, float)}
    used = {id_key(int(key) if isinstance(key, float) else key, "category_id") for key in written}
    if not categories and used:
        problems.warn("no class names", path, "", 'It has no "categories", so the ids serve as names.')
        ids = sorted(used, key=lambda key: (isinstance(key, str), key))
        return make_classes({key: str(key) for key in ids}, path, problems)

    children = collections.Counter(c.supercategory for c in categories if isinstance(c.supercategory, str))
    names: dict[int | str, str] = {}
    for position, category in enumerate(categories):
        try:
            key = id_key(category.id, "id")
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
