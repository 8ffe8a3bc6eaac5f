"""What is wrong with a data set, found before training starts. `check-data` prints the same."""

import collections
import dataclasses

import numpy as np
from jaxtyping import Bool, Float

from autoassign_jax.config.data import ResizeConfig
from autoassign_jax.config.training import Config
from autoassign_jax.data.copies import candidates, is_near_copy, is_same_picture, roboflow_source
from autoassign_jax.data.dataset import Dataset, Sample, file_of, path_of
from autoassign_jax.data.formats.splits import split_of_name
from autoassign_jax.data.problems import Problems
from autoassign_jax.data.resize import scale_in_prediction, scaled_size
from autoassign_jax.data.scan import scan_images

_MAX_UNREADABLE_SHARE = 0.1
"""More than this means a wrong folder or a broken copy, not a stray file."""
_EDGE_TOLERANCE = 0.01
"""In pixels: the rounding of fractions in a label file."""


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
        problems.error("too many unreadable images", first.file, "", message)
    return usable


def check_boxes(
    dataset: Dataset, config: Config, problems: Problems, *, name: str, is_training: bool
) -> None:
    """Add to `problems` what is wrong with the boxes, for a config whose choices are made."""
    learns_tiny_boxes = config.loss.force_topk or config.decode.tile
    stride = None if learns_tiny_boxes else config.model.strides[0]
    if not _check_boxes(dataset, config.data.resize, stride, problems):
        report = problems.error if is_training else problems.warn
        report("no boxes", name, "", "No image has a usable box. Check that the labels were exported.")


def check_copies(first: Dataset, second: Dataset, problems: Problems, *, names: tuple[str, str]) -> Dataset:
    """`first` without the images that `second` has too. These, and near-copies, are added to `problems`."""
    is_trained = split_of_name(names[0]) in ("train", "trainval")
    fate = "Training leaves it out." if is_trained else "That flatters the AP."
    by_source = {roboflow_source(sample): sample for sample in second}
    similar, kept = candidates(first, second), []
    for at, sample in enumerate(first):
        copies = [second[x] for x in similar.get(at, ()) if is_near_copy(sample, second[x])]
        twin = next((copy for copy in copies if is_same_picture(sample, copy)), None)
        if twin is None:
            kept.append(at)
        source = roboflow_source(sample)
        if source and source in by_source and _has_same_classes(sample, by_source[source]):
            copies.append(by_source[source])  # a crop or a shear, which only its name gives away
        if twin and file_of(sample) and path_of(twin) == path_of(sample):
            message = f"{fate} Keep it in one split."
            problems.warn(
                "same image in two splits", path_of(sample), f"in {names[0]} and {names[1]}", message
            )
        elif twin:
            entry = f"in {names[1]}, and {path_of(sample)} in {names[0]}"
            message = f"Both are the same picture. {fate} Keep it in one split."
            problems.warn("same image in two splits", path_of(twin), entry, message)
        elif copies:
            entry = f"in {names[0]}, and {', '.join(dict.fromkeys(map(path_of, copies)))} in {names[1]}"
            message = (
                "They show the same objects in the same scene, which flatters the AP. Keep them in one split."
            )
            problems.warn("near-copies in two splits", path_of(sample), entry, message)
    return first if len(kept) == len(first) else first.select(kept)


def _has_same_classes(first: Sample, second: Sample) -> bool:
    """Unrelated uploads to Roboflow often have one name, such as image.jpg."""
    return collections.Counter(first.labels.tolist()) == collections.Counter(second.labels.tolist())


def check_classes(train: Dataset, val: Dataset, problems: Problems) -> None:
    """Add to `problems` the classes that lack training boxes or validation boxes."""
    trained, validated = boxes_per_class(train).keys(), boxes_per_class(val).keys()
    for name in sorted(validated - trained):
        message = "It has validation boxes but no training box, so its AP will be 0. Label some."
        problems.warn("class without training boxes", "the training set", name, message)
    unscored = trained - validated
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
    def of(cls, dataset: Dataset, config: ResizeConfig, tile: int | None = None) -> "BoxTable":
        counts = np.array([len(sample.boxes) for sample in dataset], int)
        owner = np.arange(len(dataset)).repeat(counts)
        shapes = [(sample.height, sample.width) for sample in dataset]
        sizes = [(*x, *scaled_size(x, scale_in_prediction(x, config, tile))) for x in shapes]
        table = np.array(sizes, int).reshape(-1, 4)[owner]
        size, new_size = table[:, [1, 0, 1, 0]], table[:, [3, 2, 3, 2]]
        boxes = np.concatenate([np.zeros((0, 4)), *(sample.boxes for sample in dataset)])
        labels = np.concatenate([np.zeros(0, int), *(sample.labels for sample in dataset)])
        crowd = np.concatenate([np.zeros(0, bool), *(sample.crowd for sample in dataset)])
        clipped = boxes.clip(0, size)
        return cls(owner, counts.cumsum() - counts, labels, crowd, boxes, clipped, clipped * new_size / size)

    def is_too_small(self, stride: int) -> Bool[np.ndarray, " boxes"]:
        """Which boxes hold none of the points that lie `stride` apart. A point on an edge is outside."""
        next_point = (self.resized[:, :2] // stride + 1) * stride
        return _has_area(self.clipped) & ~self.crowd & ~(next_point < self.resized[:, 2:]).all(axis=1)


def _check_boxes(dataset: Dataset, config: ResizeConfig, stride: int | None, problems: Problems) -> bool:
    """Add each box's problems, and say whether any box has an area inside its image."""
    table = BoxTable.of(dataset, config)
    has_area, is_inside = _has_area(table.annotated), _has_area(table.clipped)
    if is_inside.any() and table.annotated.max() <= 1 + _EDGE_TOLERANCE:
        message = "Every box lies within the first pixel. Multiply the coordinates by the image's size."
        problems.error("boxes as fractions", *_place(dataset[int(table.sample[0])], 0), message)
        return True
    is_cut = (abs(table.annotated - table.clipped) > _EDGE_TOLERANCE).any(axis=1)
    findings = {
        "empty box": (~has_area, "Its width or height is zero, so training leaves it out."),
        "box outside its image": (has_area & ~is_inside, "Training leaves it out. Check the image's size."),
        "box past the edge": (is_inside & is_cut, "Training cuts it at the edge of the image."),
        "repeated box": (_is_repeat(table), "The image has the same box twice. Delete one."),
        "box too small": (
            table.is_too_small(stride) if stride else np.zeros_like(is_inside),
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
