"""Predictions as a data set of pre-labels, laid out as CVAT and Label Studio import it."""

import contextlib
import functools
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple
from xml.etree import ElementTree

import numpy as np
import yaml
from jaxtyping import Bool
from PIL import Image

from autoassign_jax.data.images import read_header
from autoassign_jax.data.pixels import Pixels
from autoassign_jax.data.problems import printable
from autoassign_jax.files import atomic_path, write_text
from autoassign_jax.inference.detector import Detector
from autoassign_jax.structures import Prediction

LabelFormat = Literal["coco", "yolo", "voc"]

_PLAIN_SUFFIXES = {"JPEG": (".jpg", ".jpeg"), "PNG": (".png",)}
_LOSSLESS_SUFFIXES = (".png", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
_JPEG_QUALITY = 95
_PNG_DEPTH_AT = 24
"""The byte of a PNG file that gives the bits of a channel."""
_VOC_SHIFT = 0.5
"""Some readers count VOC's xmin and ymin from 1, and others from 0. This is half a pixel from both."""


class _Labelled(NamedTuple):
    """An image of the data set, with its boxes."""

    name: str
    height: int
    width: int
    prediction: Prediction

    def objects(self) -> Iterator[tuple[list[float], int]]:
        return zip(self.prediction.boxes.tolist(), self.prediction.labels.tolist(), strict=True)


class LabelSet:
    """Writes a data set image by image. After `close`, it is whole with the images so far."""

    image_folder: str
    landmarks: tuple[str, ...]
    """Files and folders that every data set of the format has."""

    def __init__(self, folder: Path, detector: Detector, wanted: Bool[np.ndarray, " classes"]) -> None:
        """The data set has only the wanted classes."""
        self._folder, self._classes, self._is_started = folder, np.flatnonzero(wanted), False
        names = [detector.class_names[label] for label in self._classes]
        self._names = _distinct([printable(name).strip() or "unnamed" for name in names])
        self._ids = tuple(detector.category_ids[label] for label in self._classes)

    def add(self, stem: str, pixels: Pixels, prediction: Prediction, source: Path | None) -> None:
        """`source` is the image's file, if it has one of its own."""
        if not self._is_started:
            self._start()
            self._is_started = True
        name = _write_image(self._folder / self.image_folder, stem, pixels, source)
        prediction = prediction._replace(labels=np.searchsorted(self._classes, prediction.labels))
        self._write_labels(_Labelled(name, pixels.shape[0], pixels.shape[1], prediction))

    def close(self) -> None:
        """Write what comes after the last image, of which there must be one."""

    def _start(self) -> None:
        """Write what comes before the first image."""
        raise NotImplementedError

    def _write_labels(self, image: _Labelled) -> None:
        raise NotImplementedError


class Coco(LabelSet):
    """Its one file is joined at the end, from two lists that wait on the disk."""

    image_folder = "images"
    landmarks = (image_folder, "annotations/instances_default.json")

    def _start(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        new_list = functools.partial(tempfile.TemporaryFile, "w+", dir=self._folder)
        self._lists = {"images": new_list(), "annotations": new_list()}
        self._counts = dict.fromkeys(self._lists, 0)
        # CVAT takes the id 0 for no class, and Label Studio takes whole numbers only.
        are_fit = all(isinstance(key, int) and key > 0 for key in self._ids)
        if not are_fit or len(set(self._ids)) < len(self._ids):
            self._ids = tuple(range(1, len(self._ids) + 1))

    def _write_labels(self, image: _Labelled) -> None:
        image_id = self._add(
            "images", {"file_name": image.name, "width": image.width, "height": image.height}
        )
        for (left, top, right, bottom), label in image.objects():
            box = [round(x, 2) for x in (left, top, right - left, bottom - top)]
            shape = {"bbox": box, "area": round(box[2] * box[3], 2), "segmentation": [], "iscrowd": 0}
            self._add("annotations", {"image_id": image_id, "category_id": self._ids[label], **shape})

    def close(self) -> None:
        classes = zip(self._ids, self._names, strict=True)
        categories = [{"id": key, "name": name, "supercategory": ""} for key, name in classes]
        head = {"info": {"description": "Model-labelled"}, "licenses": [], "categories": categories}
        with atomic_path(self._folder / "annotations/instances_default.json") as path, path.open("w") as file:
            file.write(json.dumps(head).removesuffix("}"))
            for key, rows in self._lists.items():
                file.write(f',\n"{key}": [')
                with rows:
                    rows.seek(0)
                    shutil.copyfileobj(rows, file)
                file.write("\n]")
            file.write("}\n")

    def _add(self, key: str, row: dict[str, object]) -> int:
        number = self._counts[key] + 1
        self._lists[key].write(("," if number > 1 else "") + "\n" + json.dumps({"id": number, **row}))
        self._counts[key] = number
        return number


class Yolo(LabelSet):
    """CVAT needs the images two folders deep, and Label Studio classes.txt beside `images` and `labels`."""

    image_folder = "train/images"
    landmarks = (image_folder, "train/classes.txt", "data.yaml")

    def _start(self) -> None:
        about = {"train": self.image_folder, "names": dict(enumerate(self._names))}
        write_text(self._folder / "data.yaml", "# Model-labelled\n" + yaml.safe_dump(about, sort_keys=False))
        write_text(self._folder / "train/classes.txt", "".join(f"{name}\n" for name in self._names))

    def _write_labels(self, image: _Labelled) -> None:
        lines = []
        for (left, top, right, bottom), label in image.objects():
            x, width = (left + right) / 2 / image.width, (right - left) / image.width
            y, height = (top + bottom) / 2 / image.height, (bottom - top) / image.height
            lines.append(f"{label} {x:.7f} {y:.7f} {width:.7f} {height:.7f}\n")
        write_text(self._folder / "train/labels" / f"{Path(image.name).stem}.txt", "".join(lines))


class Voc(LabelSet):
    image_folder = "JPEGImages"
    _LIST = "ImageSets/Main/default.txt"
    landmarks = (image_folder, _LIST, "labelmap.txt")

    def _start(self) -> None:
        lines = ["# label:color_rgb:parts:actions", *(f"{name}:::" for name in self._names)]
        write_text(self._folder / "labelmap.txt", "\n".join(lines) + "\n")
        write_text(self._folder / self._LIST, "")

    def _write_labels(self, image: _Labelled) -> None:
        root, stem = ElementTree.Element("annotation"), Path(image.name).stem
        _add_elements(root, {"filename": image.name, "source": {"annotation": "Model-labelled"}})
        _add_elements(root, {"size": {"width": image.width, "height": image.height, "depth": 3}})
        for (left, top, right, bottom), label in image.objects():
            left, top = min(left + _VOC_SHIFT, (left + right) / 2), min(top + _VOC_SHIFT, (top + bottom) / 2)
            corners = {"xmin": left, "ymin": top, "xmax": right, "ymax": bottom}
            box = {name: f"{value:.2f}" for name, value in corners.items()}
            _add_elements(root, {"object": {"name": self._names[label], "difficult": 0, "bndbox": box}})
        ElementTree.indent(root)
        write_text(self._folder / "Annotations" / f"{stem}.xml", ElementTree.tostring(root, "unicode") + "\n")
        with (self._folder / self._LIST).open("a", encoding="utf-8", newline="\n") as file:
            file.write(stem + "\n")


FORMATS: dict[str, type[LabelSet]] = {"coco": Coco, "yolo": Yolo, "voc": Voc}


def has_label_layout(folder: Path) -> bool:
    """Whether a folder holds what one of the formats writes, whatever was corrected in it."""
    return any(all((folder / name).exists() for name in kind.landmarks) for kind in FORMATS.values())


def _add_elements(parent: ElementTree.Element, fields: dict[str, object]) -> None:
    for tag, value in fields.items():
        element = ElementTree.SubElement(parent, tag)
        if isinstance(value, dict):
            _add_elements(element, value)
        else:
            element.text = str(value)


def _distinct(names: Sequence[str]) -> list[str]:
    """Labelling tools know a class by its name alone."""
    seen: dict[str, None] = {}
    for label, name in enumerate(names):
        seen[f"{name} ({label})" if name in seen else name] = None
    return list(seen)


def _write_image(folder: Path, stem: str, pixels: Pixels, source: Path | None) -> str:
    """A copy of a file that all tools read alike. Of any other, the pixels that the boxes were found in."""
    if source and _is_plain(source):
        name = stem + source.suffix.lower()
        with atomic_path(folder / name) as temporary:
            shutil.copyfile(source, temporary)
        return name
    is_lossless = source and source.suffix.lower() in _LOSSLESS_SUFFIXES
    name = stem + (".png" if is_lossless else ".jpg")
    with atomic_path(folder / name) as temporary:
        Image.fromarray(pixels).save(temporary, quality=_JPEG_QUALITY)
    return name


def _is_plain(path: Path) -> bool:
    """Whether it is an 8-bit JPEG or PNG without transparency, and needs no turning."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        start = file.read(_PNG_DEPTH_AT + 1)
        image = Image.open(file, formats=list(_PLAIN_SUFFIXES))
        return (
            path.suffix.lower() in _PLAIN_SUFFIXES.get(image.format or "", _PLAIN_SUFFIXES["JPEG"])
            and image.mode in ("RGB", "L")
            and not image.has_transparency_data
            and (image.format != "PNG" or start[_PNG_DEPTH_AT] == 8)
            and read_header(path).orientation == 1
        )
    return False
