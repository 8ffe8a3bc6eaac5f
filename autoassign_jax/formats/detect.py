"""Telling the format of a folder or file."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar, get_args

from autoassign_jax.config.data import BoxFormat
from autoassign_jax.data.dataset import Dataset
from autoassign_jax.data.file_names import is_image
from autoassign_jax.errors import InputError, require
from autoassign_jax.formats import (
    coco,
    createml,
    csv_table,
    cvat,
    hugging_face,
    label_studio,
    labelme,
    visdrone,
    voc,
)
from autoassign_jax.formats.builder import build_dataset
from autoassign_jax.formats.folders import is_file, is_folder, walk
from autoassign_jax.formats.rows import Reader
from autoassign_jax.formats.splits import Catalog, split_of_file
from autoassign_jax.formats.tfds.layout import find_version_folder
from autoassign_jax.formats.tfds.reader import read_tfds
from autoassign_jax.formats.yolo import reader as yolo
from autoassign_jax.remote import Place, is_url, place, require_local

logger = logging.getLogger(__name__)

_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")
_ACCEPTED = (
    "Give a TFDS directory, or a folder or file of COCO JSON, Pascal VOC XML, YOLO labels with their "
    "data.yaml or classes.txt, LabelMe, CVAT, Label Studio, Create ML, CSV, metadata.jsonl or VisDrone."
)
# A folder is searched for these only if it holds no COCO, VOC or YOLO, to which people convert them.
_FURTHER_FORMATS = {
    "CVAT XML": cvat,
    "Label Studio JSON": label_studio,
    "LabelMe JSON": labelme,
    "Create ML JSON": createml,
    "Hugging Face metadata": hugging_face,
    "CSV": csv_table,
    "VisDrone": visdrone,
}

_Result = TypeVar("_Result")
_Found = tuple[str, dict[str, Reader]]
"""The format's name, and a reader per split."""


def detect(
    path: str | Path, images: str | Path | None = None, box_format: BoxFormat | None = None
) -> Catalog:
    """The format and the splits of the data set at `path`."""
    require(str(path), f"The data set's path is empty. {_ACCEPTED}")
    require(
        box_format in (None, *get_args(BoxFormat)),
        f"The box format must be one of {', '.join(get_args(BoxFormat))}, not {box_format!r}.",
    )
    require_local(images, "The image folder")
    if is_url(path):
        return _from_bucket(place(path))
    path = _absolute(path)
    images = None if images is None else _absolute(images)
    require(images is None or is_folder(images), f"The image folder {images} does not exist.")
    require(is_folder(path) or is_file(path), f"The data set {path} does not exist. {_ACCEPTED}")
    version = find_version_folder(path) if is_folder(path) else None
    if version:
        return Catalog(path, "TFDS", read_tfds(version))

    root, find = (path, _from_folder) if is_folder(path) else (path.parent, _from_file)
    name, readers = _within_memory(path, find, path, images)

    @functools.cache
    def build(split: str) -> Dataset:
        return _within_memory(path, build_dataset, readers[split], root, images, box_format)

    return Catalog(path, name, {split: functools.partial(build, split) for split in readers}, root, images)


def _from_bucket(path: Place) -> Catalog:
    version = find_version_folder(path)
    if version is None:
        raise InputError(
            f"{path} holds no detection set of TFDS. Other formats must be local: copy or mount it."
        )
    return Catalog(path, "TFDS", read_tfds(version))


def _within_memory(path: Path, read: Callable[..., _Result], *arguments: object) -> _Result:
    """What `read` returns. A data set that does not fit into memory is refused."""
    with contextlib.suppress(MemoryError):  # what was read is freed before the message is made
        return read(*arguments)
    raise InputError(f"There is too little memory to read {path}. Free some, or split the data set up.")


def _absolute(path: str | Path) -> Path:
    # Links are not resolved: a linked annotation file belongs with the images beside the link.
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def _from_file(path: Path, images: Path | None) -> _Found:
    suffix = path.suffix.lower()
    if suffix in yolo.YAML_SUFFIXES:
        return "YOLO", yolo.splits_from_yaml(path, images)
    if yolo.find_name_files([path]):
        return "YOLO", yolo.splits_from_names([path], path.parent, images)
    is_usual = coco.find_files([path]) or voc.find_files([path])
    found = None if is_usual else _from_further_formats([path], path.parent)
    if found:
        return found
    # A file of no known content goes to the likeliest reader, which says what is wrong with it.
    if suffix == ".json":
        return "COCO JSON", coco.find_splits([path], path.parent)
    if suffix == ".xml":
        return "Pascal VOC", voc.find_splits([path], path.parent)
    if suffix in csv_table.SUFFIXES:
        return "CSV", csv_table.find_splits([path], path.parent)
    require(suffix not in _ARCHIVES, f"{path} is an archive. Unpack it, and give the folder.")
    raise InputError(f"{path} is not an annotation file of a known kind. {_ACCEPTED}")


def _from_folder(root: Path, images: Path | None) -> _Found:
    files = [Path(path) for path in walk(root) if not is_image(path)]
    json_files, yaml_files = coco.find_files(files), yolo.find_yaml_files(files)
    xml_files, name_files = voc.find_files(files), yolo.find_name_files(files)
    _say_which(root, {"COCO JSON": json_files, "YOLO": yaml_files, "Pascal VOC": xml_files})
    if json_files:
        return "COCO JSON", coco.find_splits(json_files, root)
    if yaml_files:
        listed = ", ".join(map(str, yaml_files))
        require(len(yaml_files) == 1, f"{root} holds several YOLO data sets. Give one of them: {listed}.")
        return "YOLO", yolo.splits_from_yaml(yaml_files[0], images)
    if xml_files:
        return "Pascal VOC", voc.find_splits(xml_files, root, files)
    # Other tools leave a classes.txt too, so that alone does not make a folder YOLO's.
    found = None if name_files and yolo.has_label_files(files) else _from_further_formats(files, root)
    if found:
        return found
    require(name_files, f"No annotations were found under {root}. {_ACCEPTED}")
    return "YOLO", yolo.splits_from_names(name_files, root, images)


def _from_further_formats(files: Sequence[Path], root: Path) -> _Found | None:
    present = {name: reader.find_files(files) for name, reader in _FURTHER_FORMATS.items()}
    _say_which(root, present)
    for name, found in present.items():
        if found:
            found += _ruined_validation(found, files, root)
            return name, _FURTHER_FORMATS[name].find_splits(found, root)
    return None


def _ruined_validation(found: Sequence[Path], files: Sequence[Path], root: Path) -> list[Path]:
    """What should be the validation split but looks like nothing, so that it is reported and not missed."""
    kinds = {split_of_file(file, root) for file in found}
    if "train" not in kinds or "val" in kinds:
        return []
    return [file for file in files if file.suffix == found[0].suffix and split_of_file(file, root) == "val"]


def _say_which(root: Path, present: dict[str, list[Path]]) -> None:
    formats = [name for name, found in present.items() if found]
    if len(formats) > 1:
        logger.info(
            "%s holds %s; %s is read. For another, give its file or folder.",
            *(root, " and ".join(formats), formats[0]),
        )
