"""The files that a command line means, and a name for what is written about each."""

# pathlib raises on a name that is too long or odd, where os.path just says no.
# ruff: noqa: PTH111, PTH113, PTH112, PTH119, PTH120, PTH122, PTH207

import functools
import glob
import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from autoassign_jax.data.file_names import fold
from autoassign_jax.data.images import IMAGE_SUFFIXES, read_header
from autoassign_jax.data.problems import printable
from autoassign_jax.errors import InputError, require
from autoassign_jax.inference.live import is_stream, public_name
from autoassign_jax.inference.sources import files_in, is_drawn, is_video, refuse_address, suffix_of, walk

logger = logging.getLogger(__name__)

RESULTS, LABELS = "predictions.json", "labels"

_ANY_DEPTH = "**"
_LONGEST_STEM = 200
"""In bytes. File systems allow 255 for the whole name."""


class Inputs(NamedTuple):
    """The files to predict on, and a name for what is drawn of each."""

    images: list[str]
    videos: list[str]
    """Files, the addresses of streams, and the numbers of cameras."""
    stems: dict[str, str]
    empty: list[str]
    """The sources that hold no image or video."""

    @property
    def has_streams(self) -> bool:
        return any(map(is_stream, self.videos))

    def name_of(self, video: str) -> str:
        """What the results call it. A stream goes by its stem, which holds no secret and is its own."""
        return self.stems[video] if is_stream(video) else Path(video).as_posix()


def find_files(sources: Sequence[str]) -> Inputs:
    """The images and videos in files, folders and patterns, each once. There must be at least one."""
    images: list[str] = []
    videos: list[str] = []
    real_folder, seen = functools.cache(os.path.realpath), set()
    empty, other_kinds = [], set()
    for source in sources:
        is_empty = True
        for path, kind in _files_at(os.path.expanduser(source)):
            if kind == "other":
                other_kinds.add(suffix_of(path) or "no extension")
                continue
            is_empty, place = False, (real_folder(os.path.dirname(path)), os.path.basename(path))
            if place not in seen:
                seen.add(place)
                (videos if kind == "video" else images).append(path)
        if is_empty:
            empty.append(source)
    if other_kinds:
        logger.info("Files of these kinds are left out: %s.", printable(", ".join(sorted(other_kinds))))
    paths = images + videos
    require(paths, f"{nothing_in(empty)} Give images, videos, folders of them, or patterns.".lstrip())
    stems = Stems(paths)
    return Inputs(images, videos, {path: stems.take(_wanted_stem(path)) for path in paths}, empty)


def _wanted_stem(source: str) -> str:
    if is_stream(source):
        return re.sub(r"[^\w.]+", "-", public_name(source).rpartition("//")[2]).strip("-")
    return stem_of(source)


def nothing_in(sources: Sequence[str]) -> str:
    return f"There is no image file in or at {', '.join(map(repr, sources))}." if sources else ""


def _files_at(source: str) -> Iterator[tuple[str, Literal["image", "video", "other"]]]:
    if os.path.isfile(source):
        yield source, "video" if _is_named_video(source) else "image"
        return
    if is_stream(source):
        yield source, "video"
        return
    refuse_address(source)
    for path in _without_earlier_output(source):
        if _is_found_video(path):
            yield path, "video"
        else:
            yield path, "image" if suffix_of(path) in IMAGE_SUFFIXES else "other"


def _is_found_video(path: str) -> bool:
    """Images go by their names, since there may be millions. Only a GIF is often either."""
    return suffix_of(path) not in IMAGE_SUFFIXES - {".gif"} and is_video(path)


def _is_named_video(path: str) -> bool:
    """A file that was named is never left out. If it is no image, reading it as a video says what it is."""
    if _is_found_video(path):
        return True
    try:
        if suffix_of(path) not in IMAGE_SUFFIXES:
            read_header(Path(path))
    except InputError:
        return True
    return False


def _without_earlier_output(source: str) -> Iterator[str]:
    """What a folder or pattern holds, less what `predict` drew, and less the copies among its pre-labels."""

    @functools.cache
    def is_among_labels(folder: str) -> bool:
        real = Path(os.path.realpath(folder))
        return any(x.name == LABELS and os.path.isfile(x.parent / RESULTS) for x in (real, *real.parents))

    wants_labels = is_among_labels(source)
    for match in [source] if os.path.isdir(source) else sorted(_matches(source)):
        for path in files_in(match) if os.path.isdir(match) else [match]:
            if not is_drawn(path) and (wants_labels or not is_among_labels(os.path.dirname(path))):
                yield path


def _matches(pattern: str) -> Iterator[str]:
    """A recursive `glob.glob`, which on its own would follow links round and round."""
    parts = Path(pattern).parts
    if _ANY_DEPTH not in parts:
        yield from glob.glob(pattern)
        return
    split = parts.index(_ANY_DEPTH)
    for top in filter(os.path.isdir, glob.glob(str(Path(*parts[:split])))):
        if split == len(parts) - 1:
            yield top
            continue
        for folder, _ in walk(top):
            yield from _matches(str(Path(glob.escape(folder), *parts[split + 1 :])))


def image_ids(paths: Sequence[str]) -> Sequence[int]:
    """The number that each file is named by, as COCO's are, if each has its own. Else its place, from 1."""
    numbers = [int(stem) for stem in map(stem_of, paths) if stem.isdecimal()]
    return numbers if len(set(numbers)) == len(paths) else range(1, len(paths) + 1)


def stem_of(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


class Stems:
    """Gives out names without their endings. No two are alike, even where case is ignored."""

    def __init__(self, inputs: Iterable[str] = ()) -> None:
        """No name that is given out leads to a picture or video among `inputs`."""
        drawn = filter(is_drawn, (fold(name) for path in inputs for name in (path, os.path.realpath(path))))
        self._taken = {stem_of(stem_of(name)) for name in drawn}
        self._repeats: dict[str, Iterator[int]] = {}

    def take(self, wanted: str) -> str:
        plain = os.fsencode(wanted)[:_LONGEST_STEM].decode(errors="ignore")
        stem = name = "".join(filter(str.isprintable, plain)).strip().lstrip(".") or "image"
        while fold(name) in self._taken:
            name = f"{stem}-{next(self._repeats.setdefault(stem, itertools.count(2)))}"
        self._taken.add(fold(name))
        return name
