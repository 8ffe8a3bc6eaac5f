"""What is wrong with a data set's images, boxes and classes. Training and `check-data` look for the same.

Every image file is decoded once. The good ones are remembered in the cache folder, and decoded again only
when they change.
"""

import collections
import contextlib
import dataclasses
import hashlib
import os
import shlex
from collections.abc import Iterator, Sequence
from typing import Self

import cv2
import msgspec
import numpy as np
from jaxtyping import Bool, Float, Int

from autoassign_jax.config.data import DataConfig, ResizeConfig
from autoassign_jax.config.training import Config
from autoassign_jax.data.classes import boxes_per_class, stray_classes
from autoassign_jax.data.dataset import (
    THUMBNAIL,
    Dataset,
    ImageRecord,
    Look,
    Sample,
    file_of,
    is_background,
    is_target,
    path_of,
)
from autoassign_jax.data.images import REMARKS, ImageFile, ImageMemoryError, cause_of
from autoassign_jax.data.prefetch import prefetched, usable_cores
from autoassign_jax.data.problems import Problems, printable
from autoassign_jax.data.resize import scale_in_prediction, scaled_size
from autoassign_jax.errors import InputError, require
from autoassign_jax.files import cache_directory, write_text
from autoassign_jax.progress import progress_bar

TOO_MANY_UNREADABLE = "too many unreadable images"
_MAX_UNREADABLE_SHARE = 0.1
"""More than this means a wrong folder or a broken copy, not a stray file."""
_EDGE_TOLERANCE = 0.01
"""In pixels: the rounding of fractions in a label file."""
_MAX_THREADS = 8
_PIXELS_AT_ONCE = 200_000_000
"""Fewer threads decode large photos, each of which takes several bytes a pixel."""


# Images


class _Verdict(msgspec.Struct, array_like=True):
    """What decoding one file showed."""

    fingerprint: str = ""
    thumbnail: bytes = b""
    remarks: list[str] = []
    fault: str = ""


def readable_images(dataset: Dataset, problems: Problems, *, name: str) -> Dataset:
    """The samples whose images can be read. What is wrong with the files is added to `problems`."""
    problems += dataset.problems
    usable = scan_images(dataset, problems)
    lost = len(dataset) - len(usable)
    if lost > _MAX_UNREADABLE_SHARE * len(dataset):
        first = next(problem for problem in reversed(problems) if problem.kind == "unreadable image")
        message = (
            f"{lost:,} of the {len(dataset):,} images of {name} cannot be read, and at most "
            f"{_MAX_UNREADABLE_SHARE:.0%} may be left out. For example, this one: {first.message}"
        )
        problems.error(TOO_MANY_UNREADABLE, first.file, "", message)
    return usable


def scan_images(dataset: Dataset, problems: Problems) -> Dataset:
    """The samples whose images can be read, each with its `look`. What is wrong is added to `problems`."""
    verdicts = _verdicts(list(dict.fromkeys(filter(None, map(file_of, dataset)))))
    kept, seen = [], set()
    for sample in dataset:
        if isinstance(sample.read_image, ImageRecord):  # it was checked when it was indexed
            kept.append(sample)
            continue
        file, path = file_of(sample), path_of(sample)
        verdict = verdicts[file] if file else _judge(sample)
        if verdict.fault:
            problems.warn("unreadable image", path, "", verdict.fault)
            continue
        for remark in verdict.remarks:
            problems.warn(remark, path, "", REMARKS[remark])
        if file and path in seen:
            message = "It is used once per entry, each time with that entry's boxes. Merge the entries."
            problems.warn("repeated image", path, "", message)
        seen.add(path)
        kept.append(dataclasses.replace(sample, look=Look(verdict.fingerprint, verdict.thumbnail)))
    return dataclasses.replace(dataset, samples=kept)


def _verdicts(files: Sequence[ImageFile]) -> dict[ImageFile, _Verdict]:
    """The verdict on each file. A good file is read only once."""
    if not files:
        return {}
    cache = cache_directory() / "scanned-images" / f"{_digest(min(file.path for file in files))}.json"
    known = {}
    with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
        known = msgspec.json.decode(cache.read_bytes(), type=dict[str, _Verdict])
    stamps = {file: _stamp(file) for file in files}
    verdicts = {file: known[stamp] for file, stamp in stamps.items() if stamp in known}
    new = [file for file in files if file not in verdicts]
    if new:
        try:
            verdicts.update(zip(new, _judge_all(new), strict=True))
        finally:  # also on Ctrl-C, so that a long check resumes
            good = {stamps[file]: verdict for file, verdict in verdicts.items() if not verdict.fault}
            with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
                write_text(cache, msgspec.json.encode(good).decode())
    return verdicts


def _judge_all(files: Sequence[ImageFile]) -> Iterator[_Verdict]:
    largest = max(file.height * file.width for file in files)
    threads = min(_MAX_THREADS, usable_cores(), max(1, _PIXELS_AT_ONCE // largest))
    with (
        progress_bar("Checking images", len(files)) as update,
        contextlib.closing(prefetched(_judge, files, workers=threads)) as verdicts,
    ):
        for verdict in verdicts:
            update(advance=1)
            yield verdict


def _judge(image: ImageFile | Sample) -> _Verdict:
    try:
        pixels, remarks = image.read() if isinstance(image, ImageFile) else (image.image, [])
    except ImageMemoryError:  # leaving it out would make the training set depend on the machine
        raise
    except InputError as error:
        return _Verdict(fault=cause_of(error, image.path if isinstance(image, ImageFile) else image.name))
    pixels = np.ascontiguousarray(pixels)
    small = cv2.resize(pixels, (THUMBNAIL, THUMBNAIL), interpolation=cv2.INTER_AREA)
    fingerprint = _digest((pixels.shape, hashlib.sha256(pixels.data).digest()))
    return _Verdict(fingerprint, cv2.cvtColor(small, cv2.COLOR_RGB2GRAY).tobytes(), remarks)


def _stamp(file: ImageFile) -> str:
    try:
        status = os.stat(file.path)  # noqa: PTH116 (Path costs more than the call)
    except (OSError, ValueError):  # a name may hold a NUL
        return ""
    return _digest((file, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:20]


def training_subset(dataset: Dataset, config: DataConfig, notes: list[str]) -> Dataset:
    """The images to train on. What is left out goes into `notes`, or if that is all, into an `InputError`."""
    kept, left_out = [], collections.defaultdict(list)
    for index, sample in enumerate(dataset):
        if min(sample.height, sample.width) < config.min_image_size:
            left_out[f"with a side under {config.min_image_size} pixels (data.min_image_size)"].append(sample)
        elif is_target(sample).any() or (is_background(sample) and config.keep_empty_images):
            kept.append(index)
        elif is_background(sample):
            left_out["without boxes (data.keep_empty_images is off)"].append(sample)
        else:
            left_out["unlabelled, or without a usable box"].append(sample)
    reasons = "; ".join(
        f"{len(samples):,} {reason}, such as {printable(samples[0].name)}"
        for reason, samples in left_out.items()
    )
    require(kept, f"There is no image to train on: the training set has {reasons or 'no images'}.")
    if reasons:
        notes.append(f"Training on {len(kept):,} of {len(dataset):,} images, leaving out {reasons}.")
    return dataset.select(kept)


# Boxes and classes


@dataclasses.dataclass(frozen=True)
class BoxTable:
    """All the boxes of a data set in flat arrays, so that COCO's 860,000 are checked at once."""

    sample: Int[np.ndarray, " boxes"]
    """The position of each box's sample in the data set."""
    labels: Int[np.ndarray, " boxes"]
    crowd: Bool[np.ndarray, " boxes"]
    annotated: Float[np.ndarray, "boxes 4"]
    clipped: Float[np.ndarray, "boxes 4"]
    resized: Float[np.ndarray, "boxes 4"]
    """Clipped, in the pixels that the network sees."""

    @classmethod
    def of(cls, dataset: Dataset, config: ResizeConfig, tile: int | None = None) -> Self:
        owners = np.arange(len(dataset)).repeat(np.array([len(sample.boxes) for sample in dataset], int))

        def far_corners(sizes: Sequence[tuple[int, int]]) -> Int[np.ndarray, "boxes 4"]:
            return np.array(sizes, int).reshape(-1, 2)[owners][:, [1, 0, 1, 0]]

        sizes = [(sample.height, sample.width) for sample in dataset]
        old = far_corners(sizes)
        new = far_corners([scaled_size(size, scale_in_prediction(size, config, tile)) for size in sizes])
        boxes = np.concatenate([np.zeros((0, 4)), *(sample.boxes for sample in dataset)])
        labels = np.concatenate([np.zeros(0, int), *(sample.labels for sample in dataset)])
        crowd = np.concatenate([np.zeros(0, bool), *(sample.crowd for sample in dataset)])
        clipped = boxes.clip(0, old)
        return cls(owners, labels, crowd, boxes, clipped, clipped * new / old)

    def is_too_small(self, stride: int) -> Bool[np.ndarray, " boxes"]:
        """Which boxes hold none of the points that lie `stride` apart. A point on an edge is outside."""
        next_point = (self.resized[:, :2] // stride + 1) * stride
        return _has_area(self.clipped) & ~self.crowd & ~(next_point < self.resized[:, 2:]).all(axis=1)

    def is_repeat(self) -> Bool[np.ndarray, " boxes"]:
        """Which boxes equal an earlier one of their image."""
        rows = np.column_stack([self.annotated, self.labels, self.sample])
        order = np.lexsort(rows.T)
        repeats = np.zeros(len(rows), bool)
        repeats[order[1:]] = (np.diff(rows[order], axis=0) == 0).all(axis=1)
        return repeats


def check_boxes(
    dataset: Dataset, config: Config, problems: Problems, *, name: str, is_training: bool
) -> None:
    """Add to `problems` what is wrong with the boxes, for a config whose choices are made."""
    table = BoxTable.of(dataset, config.data.resize)
    is_inside = _has_area(table.clipped)
    if is_inside.any() and table.annotated.max() <= 1 + _EDGE_TOLERANCE:
        message = "Every box lies within the first pixel. Multiply the coordinates by the image's size."
        problems.error("boxes as fractions", *_place(dataset[int(table.sample[0])], 0), message)
        return
    for kind, is_found, message in _box_faults(table, config):
        owners = table.sample[is_found]
        boxes = np.flatnonzero(is_found) - np.searchsorted(table.sample, owners)
        for owner, box in zip(owners.tolist(), boxes.tolist(), strict=True):
            problems.warn(kind, *_place(dataset[owner], box), message)
    if not (is_inside & ~table.crowd).any():
        report = problems.error if is_training else problems.warn
        report("no boxes", name, "", "No image has a usable box. Check that the labels were exported.")


def _box_faults(table: BoxTable, config: Config) -> Iterator[tuple[str, Bool[np.ndarray, " boxes"], str]]:
    """Each kind of fault, the boxes that have it, and its message."""
    has_area, is_inside = _has_area(table.annotated), _has_area(table.clipped)
    is_cut = (abs(table.annotated - table.clipped) > _EDGE_TOLERANCE).any(axis=1)
    yield "empty box", ~has_area, "Its width or height is zero, so training leaves it out."
    yield "box outside its image", has_area & ~is_inside, "Training leaves it out. Check the image's size."
    yield "box past the edge", is_inside & is_cut, "Training cuts it at the edge of the image."
    yield "repeated box", table.is_repeat(), "The image has the same box twice. Delete one."
    learns_tiny_boxes = config.loss.force_topk or config.decode.tile
    if not learns_tiny_boxes:
        resize, stride = config.data.resize, config.model.strides[0]
        message = (
            f"In an image scaled to fit {resize.short_side}x{resize.long_side} it holds none of the points, "
            f"{stride} pixels apart, that AutoAssign learns from. Raise --data.resize.short-side and "
            "--data.resize.long-side, or train with --loss.force-topk, as the config finetune_auto does."
        )
        yield "box too small", table.is_too_small(stride), message


def _has_area(boxes: Float[np.ndarray, "boxes 4"]) -> Bool[np.ndarray, " boxes"]:
    return (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])


def _place(sample: Sample, box: int) -> tuple[str, str]:
    """The file and the entry of a sample's box."""
    if sample.origin is None:
        return sample.name, f"box {box + 1}"
    return sample.origin.file, f"{sample.origin.noun} {sample.origin.entries[box]} ({sample.name})"


def check_classes(train: Dataset, val: Dataset, problems: Problems) -> None:
    """Add to `problems` the classes with one stray box, and others that lack boxes in one of the sets."""
    strays = stray_classes(train, val)
    for name, sample in sorted(strays.items()):
        message = (
            f"No other box has the class {name!r}, so this is a likely mislabel. Correct it, or merge the "
            f"class into another: --data.rename {shlex.quote(name)} NAME."
        )
        problems.warn("class with one box", path_of(sample), "", message)
    trained, validated = boxes_per_class(train).keys(), boxes_per_class(val).keys()
    for name in sorted(validated - trained):
        message = "It has validation boxes but no training box, so its AP will be 0. Label some."
        problems.warn("class without training boxes", "the training set", name, message)
    unscored = trained - validated
    for name in sorted(unscored) if validated else ():  # a set without any box is reported as a whole
        message = "It gets no AP, and the mean AP (mAP) says nothing about it. Give it validation images."
        problems.warn("class without validation boxes", "the validation set", name, message)
