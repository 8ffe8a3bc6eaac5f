"""What is wrong with a data set, found before training starts. `check-data` prints the same."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool, Float

from autoassign_jax.config.data import DataConfig, ResizeConfig
from autoassign_jax.config.training import Config
from autoassign_jax.data.dataset import Dataset, Sample
from autoassign_jax.data.formats.splits import split_of_name
from autoassign_jax.data.problems import Problems, raise_errors, summarize
from autoassign_jax.data.resize import resized_size
from autoassign_jax.data.scan import Scan, scan_images

logger = logging.getLogger(__name__)

_MAX_UNREADABLE_SHARE = 0.1
"""More than this means a wrong folder or a broken copy, not a stray file."""
_EDGE_TOLERANCE = 0.01
"""In pixels: the rounding of fractions in a label file."""


def check_for_training(
    train: Dataset, val: Dataset, config: DataConfig, *, finest_stride: int = 8
) -> tuple[Dataset, Dataset]:
    """Both sets without their unreadable images. Logs the warnings, and raises `InputError` for errors."""
    problems = Problems()
    check = functools.partial(check_split, config=config, problems=problems, finest_stride=finest_stride)
    train_scan = val_scan = check(train, name="the training set", is_training=True)
    if val is not train:
        val_scan = check(val, name="the validation set", is_training=False)
        check_overlap({"train": train_scan, "val": val_scan}, problems)
        check_classes(train_scan.usable, val_scan.usable, problems)
    raise_errors(problems)
    for paragraph in summarize(problems):
        logger.warning("%s", paragraph)
    return train_scan.usable, val_scan.usable


def finest_stride_of(config: Config) -> int:
    """The spacing of the points that a box must hold. `force_topk` and tiles serve tiny boxes too."""
    learns_tiny_boxes = config.loss.force_topk or config.decode.tile
    return 1 if learns_tiny_boxes else config.model.strides[0]


def check_split(
    dataset: Dataset,
    config: DataConfig,
    problems: Problems,
    *,
    name: str,
    is_training: bool,
    finest_stride: int = 8,
) -> Scan:
    """Add everything that is wrong with a split to `problems`."""
    problems += dataset.problems
    scan = scan_images(dataset, problems)
    usable = scan.usable
    lost = len(dataset) - len(usable)
    if lost > _MAX_UNREADABLE_SHARE * len(dataset):
        first = next(problem for problem in reversed(problems) if problem.kind == "unreadable image")
        message = (
            f"{lost:,} of the {len(dataset):,} images of {name} cannot be read, and at most "
            f"{_MAX_UNREADABLE_SHARE:.0%} may be left out. For example, this one: {first.message}"
        )
        problems.error("too many unreadable images", first.file, "", message)
    elif not _check_boxes(usable, config.resize, finest_stride, problems):
        report = problems.error if is_training else problems.warn
        report("no boxes", name, "", "No image has a usable box. Check that the labels were exported.")
    return scan


def check_overlap(scans: Mapping[str, Scan], problems: Problems) -> None:
    """Add to `problems` the images that two splits share, under any name. `scans` are by split."""
    for (name, first), (other, second) in itertools.combinations(scans.items(), 2):
        kinds = split_of_name(name), split_of_name(other)
        twins = {fingerprint: path for path, fingerprint in first.fingerprints.items()}
        for path, fingerprint in second.fingerprints.items():
            is_same_file = path in first.fingerprints
            if is_same_file and kinds == ("train", "val"):
                message = "It is also trained on, which flatters the AP. Keep it in one split."
                problems.warn("validation image in training", path, "", message)
            elif fingerprint in twins and _should_be_apart(kinds, is_same_file=is_same_file):
                message = "Both have identical pixels, which flatters the AP. Keep the image in one split."
                entry = f"in {other}, and {twins[fingerprint]} in {name}"
                problems.warn("same image in two splits", path, entry, message)


def _should_be_apart(kinds: tuple[str | None, str | None], *, is_same_file: bool) -> bool:
    """Some splits are made of others, as trainval is, or are two lists of the same files."""
    if "trainval" in kinds:
        return "test" in kinds
    return not is_same_file or (None not in kinds and kinds[0] != kinds[1])


def check_classes(train: Dataset, val: Dataset, problems: Problems) -> None:
    """Add to `problems` the classes that lack training boxes or validation boxes."""
    trained, validated = boxes_per_class(train).keys(), boxes_per_class(val).keys()
    for name in sorted(validated - trained):
        message = "It has validation boxes but no training box, so its AP will be 0. Label some."
        problems.warn("class without training boxes", "the training set", name, message)
    unscored = {*train.class_names, *val.class_names} - validated
    for name in sorted(unscored) if validated else ():  # a set without any box is reported as a whole
        message = "It gets no AP, and the mean AP (mAP) says nothing about it. Give it validation images."
        problems.warn("class without validation boxes", "the validation set", name, message)


def boxes_per_class(dataset: Dataset) -> dict[str, int]:
    """The number of annotated boxes of each class that has any."""
    counts = np.bincount(np.concatenate([np.zeros(0, int), *(sample.labels for sample in dataset)]))
    return {dataset.class_names[label]: int(counts[label]) for label in np.flatnonzero(counts)}


@dataclasses.dataclass(frozen=True)
class BoxTable:
    """All the boxes of a data set in flat arrays, so that COCO's 860,000 are checked at once."""

    sample: np.ndarray
    first: np.ndarray
    """The row at which each sample's boxes start."""
    labels: np.ndarray
    crowd: np.ndarray
    annotated: Float[np.ndarray, "boxes 4"]
    clipped: Float[np.ndarray, "boxes 4"]
    resized: Float[np.ndarray, "boxes 4"]
    """Clipped, in the pixels that the network sees."""

    @classmethod
    def of(cls, dataset: Dataset, config: ResizeConfig) -> "BoxTable":
        counts = np.array([len(sample.boxes) for sample in dataset], int)
        owner = np.arange(len(dataset)).repeat(counts)
        sizes = [(s.height, s.width, *resized_size(s.height, s.width, config)) for s in dataset]
        table = np.array(sizes, int).reshape(-1, 4)[owner]
        size, new_size = table[:, [1, 0, 1, 0]], table[:, [3, 2, 3, 2]]
        boxes = np.concatenate([np.zeros((0, 4)), *(sample.boxes for sample in dataset)])
        labels = np.concatenate([np.zeros(0, int), *(sample.labels for sample in dataset)])
        crowd = np.concatenate([np.zeros(0, bool), *(sample.crowd for sample in dataset)])
        clipped = boxes.clip(0, size)
        return cls(owner, counts.cumsum() - counts, labels, crowd, boxes, clipped, clipped * new_size / size)


def _check_boxes(dataset: Dataset, config: ResizeConfig, stride: int, problems: Problems) -> bool:
    """Add each box's problems, and say whether any box has an area inside its image."""
    table = BoxTable.of(dataset, config)
    has_area, is_inside = _has_area(table.annotated), _has_area(table.clipped)
    if is_inside.any() and table.annotated.max() <= 1 + _EDGE_TOLERANCE:
        message = "Every box lies within the first pixel. Multiply the coordinates by the image's size."
        problems.error("boxes as fractions", *_place(dataset[int(table.sample[0])], 0), message)
        return True
    # The first point after the box's start must come before its end: one on an edge is outside.
    next_point = (table.resized[:, :2] // stride + 1) * stride
    holds_point = (next_point < table.resized[:, 2:]).all(axis=1)
    is_cut = (abs(table.annotated - table.clipped) > _EDGE_TOLERANCE).any(axis=1)
    findings = {
        "empty box": (~has_area, "Its width or height is zero, so training leaves it out."),
        "box outside its image": (has_area & ~is_inside, "Training leaves it out. Check the image's size."),
        "box past the edge": (is_inside & is_cut, "Training cuts it at the edge of the image."),
        "repeated box": (_is_repeat(table), "The image has the same box twice. Delete one."),
        "box too small": (
            is_inside & ~holds_point & ~table.crowd,
            f"In an image scaled to fit {config.short_side}x{config.long_side} it holds none of the points, "
            f"{stride} pixels apart, that AutoAssign learns from. Raise --data.resize.short-side and "
            "--data.resize.long-side, or train with --loss.force-topk, as the config finetune_auto does.",
        ),
    }
    for kind, (found, message) in findings.items():
        owners = table.sample[found]
        for owner, box in zip(
            owners.tolist(), (np.flatnonzero(found) - table.first[owners]).tolist(), strict=True
        ):
            problems.warn(kind, *_place(dataset.samples[owner], box), message)
    return bool((is_inside & ~table.crowd).any())


def _has_area(boxes: Float[np.ndarray, "boxes 4"]) -> Bool[np.ndarray, " boxes"]:
    return (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])


def _is_repeat(table: BoxTable) -> Bool[np.ndarray, " boxes"]:
    rows = np.column_stack([table.annotated, table.labels, table.sample])
    order = np.lexsort(rows.T)
    repeats = np.zeros(len(rows), bool)
    repeats[order[1:]] = (np.diff(rows[order], axis=0) == 0).all(axis=1)
    return repeats


def _place(sample: Sample, box: int) -> tuple[str, str]:
    """The file and the entry of a sample's box."""
    if sample.origin is None:
        return sample.name, f"box {box + 1}"
    return sample.origin.file, f"{sample.origin.noun} {sample.origin.entries[box]} ({sample.name})"
