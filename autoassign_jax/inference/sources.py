"""What may be handed over as an image, and the files that a folder holds."""

# Paths stay text here, since there may be millions. And pathlib raises on an odd name, where os.path says no.
# ruff: noqa: PTH111, PTH116, PTH118, PTH120, PTH122

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt8

from autoassign_jax.data.arrays import ImageLike, as_rgb
from autoassign_jax.data.images import IMAGE_SUFFIXES, decode_image
from autoassign_jax.data.problems import printable
from autoassign_jax.errors import InputError, require
from autoassign_jax.inference.video import is_video, refuse_address

logger = logging.getLogger(__name__)

PICTURE_SUFFIX, VIDEO_SUFFIX = ".detections.jpg", ".detections.mp4"
"""They keep what `predict` draws from replacing a folder's files, and from being taken for them later."""

AnyImage = ImageLike | bytes | bytearray | memoryview


def pixels_of(image: Any) -> UInt8[np.ndarray, "height width 3"]:
    """The upright RGB pixels of a file, the bytes of one, a PIL image or an array."""
    if isinstance(image, bytes | bytearray | memoryview):
        return decode_image(bytes(image), name="given as bytes")
    if not isinstance(image, str | os.PathLike):
        return as_rgb(image)
    refuse_address(os.fspath(image))
    try:
        return as_rgb(image)
    except InputError:
        if is_video(os.path.expanduser(image)):
            raise InputError(f"{image} is a video. Give it to Detector.stream.") from None
        raise


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def is_drawn(name: str) -> bool:
    return name.endswith((PICTURE_SUFFIX, VIDEO_SUFFIX))


def walk(folder: str) -> Iterator[tuple[str, list[str]]]:
    """A folder and then those in it, each with the names of its files, less what is hidden.

    Links are followed, but not to a folder that was seen, nor up to one that holds the link or `folder`.
    """
    seen, top = set(), Path(os.path.realpath(folder))
    for parent, folders, files in os.walk(folder, onerror=_warn, followlinks=True):
        here, holder = Path(os.path.realpath(parent)), Path(os.path.realpath(os.path.dirname(parent)))
        leads_up = here not in seen and parent != folder and here in (*top.parents, *holder.parents)
        if leads_up:
            logger.info("%s is left out, since it links to a folder above it.", printable(parent))
        if leads_up or here in seen:
            folders.clear()
            continue
        seen.add(here)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield parent, sorted(name for name in files if not name.startswith("."))


def files_in(folder: str) -> Iterator[str]:
    """What a folder holds at any depth, less what is hidden: its files by name, then its folders."""
    for parent, names in walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            # A link that leads nowhere may stand for a folder on a disk that is not mounted.
            if suffix_of(path) not in IMAGE_SUFFIXES:
                try:
                    os.stat(path)
                except OSError as error:
                    _warn(error)
            yield path


def images_in(folder: str) -> list[str]:
    """The image files among `files_in(folder)`. Raises `InputError` if there is none."""
    images = [name for name in files_in(folder) if suffix_of(name) in IMAGE_SUFFIXES and not is_drawn(name)]
    require(images, f"The folder {folder} holds no image file.")
    return images


def _warn(error: OSError) -> None:
    logger.warning("Cannot look into %s: %s.", printable(str(error.filename)), error.strerror)
