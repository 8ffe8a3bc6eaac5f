"""Predictions as a data set of pre-labels: the images, and their boxes in a labelling tool's format."""

import contextlib
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from autoassign_jax.data.images import read_header
from autoassign_jax.errors import InputError
from autoassign_jax.export.label_formats import FORMATS, Labelled
from autoassign_jax.files import atomic_path
from autoassign_jax.models.saved import SavedModel
from autoassign_jax.structures import Prediction

LabelFormat = Literal["coco", "yolo", "voc"]

_PLAIN_SUFFIXES = {"JPEG": (".jpg", ".jpeg"), "PNG": (".png",)}
_LOSSLESS_SUFFIXES = (".png", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
_JPEG_QUALITY = 95
_PNG_DEPTH_AT = 24
"""The byte of a PNG file that gives the bits of a channel."""


def has_label_layout(folder: Path) -> bool:
    """Whether a folder holds what one of the formats writes, whatever was corrected in it."""
    return any(all((folder / name).exists() for name in kind.landmarks) for kind in FORMATS.values())


class LabelSet:
    """Writes the data set image by image. After `close`, it is whole with the images so far."""

    def __init__(
        self, folder: Path, format: LabelFormat, detector: SavedModel, classes: Sequence[int] | None = None
    ) -> None:
        """With `classes`, which are ascending labels, the data set has only those."""
        self._folder = folder
        self._classes = classes or range(len(detector.class_names))
        names = [detector.class_names[label] for label in self._classes]
        self._format = FORMATS[format](
            folder, names, [detector.category_ids[label] for label in self._classes]
        )
        self._is_started = False

    def add(
        self,
        stem: str,
        pixels: UInt8[np.ndarray, "height width 3"],
        prediction: Prediction,
        source: Path | None,
    ) -> None:
        """`source` is the image's file, if it has one of its own."""
        prediction = prediction._replace(labels=np.searchsorted(self._classes, prediction.labels))
        try:
            if not self._is_started:
                self._format.start()
                self._is_started = True
            name = _write_image(self._folder / self._format.image_folder, stem, pixels, source)
            self._format.add(Labelled(name, pixels.shape[0], pixels.shape[1], prediction))
        except OSError as error:
            raise self._cannot_write(error) from error

    def close(self) -> None:
        try:
            if self._is_started:
                self._format.finish()
        except OSError as error:
            raise self._cannot_write(error) from error

    def _cannot_write(self, error: OSError) -> InputError:
        return InputError(
            f"Cannot write the pre-labels into {self._folder.parent}: {error.strerror or error}."
        )


def _write_image(folder: Path, stem: str, pixels: np.ndarray, source: Path | None) -> str:
    """A copy of a file that all tools read alike. Of any other, the pixels that the boxes were found in."""
    if source and _is_plain(source):
        with atomic_path(folder / (name := stem + source.suffix.lower())) as temporary:
            shutil.copyfile(source, temporary)
        return name
    is_lossless = source and source.suffix.lower() in _LOSSLESS_SUFFIXES
    with atomic_path(folder / (name := stem + (".png" if is_lossless else ".jpg"))) as temporary:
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
