"""What may be handed over as an image or a video, and the files that a folder holds."""

# Paths stay text here, since there may be millions. And pathlib raises on an odd name, where os.path says no.
# ruff: noqa: PTH111, PTH113, PTH116, PTH118, PTH120, PTH122

import importlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autoassign_jax.data.images import IMAGE_SUFFIXES, ImageLike, as_rgb, decode_image
from autoassign_jax.data.pixels import Pixels
from autoassign_jax.data.problems import printable
from autoassign_jax.errors import InputError, require
from autoassign_jax.inference.live import SCHEMES, Camera, camera_number, is_address, public_name
from autoassign_jax.remote import require_local

if TYPE_CHECKING:
    from autoassign_jax.inference.video import Video

logger = logging.getLogger(__name__)

PICTURE_SUFFIX, VIDEO_SUFFIX = ".detections.jpg", ".detections.mp4"
"""They keep what `predict` draws from replacing a folder's files, and from being taken for them later."""
_USUAL_VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv", ".3gp", ".ogv"}
    | {".mts", ".m2ts", ".mxf", ".vob"}
)
"""A file with such a name that does not open is a damaged video, which is not to be passed over."""

AnyImage = ImageLike | bytes | bytearray | memoryview


class NoVideoError(InputError):
    """A file opens, but holds only sound or a single picture."""


def pixels_of(image: Any) -> Pixels:
    """The upright RGB pixels of a file, the bytes of one, a PIL image or an array."""
    if isinstance(image, bytes | bytearray | memoryview):
        return decode_image(bytes(image), name="given as bytes")
    if not isinstance(image, str | os.PathLike):
        return as_rgb(image)
    require(
        not is_address(os.fspath(image)),
        "An image must be a local path, not a network address. Give a stream to Detector.stream.",
    )
    refuse_address(image)
    try:
        return as_rgb(image)
    except InputError:
        if is_video(os.path.expanduser(image)):
            raise InputError(f"{image} is a video. Give it to Detector.stream.") from None
        raise


def open_video(source: str, *, every: int = 1) -> "Video | Camera":
    """The frames of a file, a stream's address or a camera's number, or every so many of them."""
    number = camera_number(source)
    return _video(source, every=every) if number is None else Camera(number, every=every)


def _video(source: str, *, every: int) -> "Video":
    """PyAV is imported only now. Its wheels bundle encoders under the GPL, so some installations lack it."""
    if not is_address(source):
        refuse_address(source)
        require(os.path.isfile(source), f"Cannot read the video {source}: there is no such file.")
    try:
        importlib.import_module("av")
    except ImportError as error:
        raise InputError(
            f"Cannot read {public_name(source)} as a video without PyAV: pip install av"
        ) from error
    from autoassign_jax.inference.video import Video

    return Video(source, every=every)


def is_video(path: str) -> bool:
    """Whether FFmpeg finds moving pictures in a file, or its name says that it should."""
    is_named_so = suffix_of(path) in _USUAL_VIDEO_SUFFIXES
    try:
        video = _video(path, every=1)
        # FFmpeg guesses at the format of any bytes, so only a decoded frame is proof.
        return is_named_so or next(iter(video), None) is not None
    except NoVideoError:
        return False
    except InputError:
        return is_named_so


def refuse_address(source: str | os.PathLike[str]) -> None:
    advice = f"Download the file. The address of a stream starts with one of {'://, '.join(SCHEMES)}://."
    require_local(source, "An image or video", advice)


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
