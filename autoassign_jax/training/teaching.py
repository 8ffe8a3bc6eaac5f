"""Learning from a teacher: a trained detector labels photos and frames that have no labels.

These model-labelled images only ever join the training set. The split, and with it the AP, rests on the
user's labels alone.
"""

import collections
import contextlib
import dataclasses
import functools
import io
import logging
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from PIL import Image

from autoassign_jax.config.training import Config
from autoassign_jax.data.checks import scan_images, training_subset
from autoassign_jax.data.copies import NewScenes, candidates, copies_among, have_twins
from autoassign_jax.data.dataset import Dataset, Sample, areas
from autoassign_jax.data.holdout import Side
from autoassign_jax.data.images import IMAGE_SUFFIXES, ImageFile, decode_image, image_size
from autoassign_jax.data.problems import Problems, printable, summarize
from autoassign_jax.errors import InputError, require
from autoassign_jax.evaluation.detector import predict_dataset
from autoassign_jax.inference.detector import Detector
from autoassign_jax.inference.selection import at_least
from autoassign_jax.inference.sources import files_in, is_drawn, is_video, open_video, suffix_of
from autoassign_jax.remote import require_local
from autoassign_jax.splits import RunData

logger = logging.getLogger(__name__)

FRAMES_LOOKED_AT = 4
"""Of a long video, so many frames are looked at for each that may be kept."""
JPEG_QUALITY = 92
"""Frames are held in memory as JPEG."""

_TRAINED: Side = "train"
NOTICE = "Model-labelled: these boxes are a teacher's detections. Nobody has checked them."


class _Image(TypedDict):
    id: int
    file_name: str
    height: int
    width: int


class _Box(TypedDict):
    id: int
    image_id: int
    category_id: int
    bbox: tuple[float, float, float, float]


class ModelLabels(TypedDict):
    """The teacher's boxes in COCO's format, as the run folder keeps them."""

    info: dict[str, str]
    categories: list[dict[str, Any]]
    images: list[_Image]
    annotations: list[_Box]


class Unlabelled:
    """The images of `data.unlabelled`, beside those that a run has. They are the same each time."""

    def __init__(self, config: Config, data: RunData) -> None:
        self._config, self._data = config, data

    def labelled_by_teacher(self) -> ModelLabels:
        """The teacher's detections, at its own score threshold."""
        names = self._data.val.class_names
        teacher, images = load_teacher(self._config, names), self._found
        logger.info("The teacher labels %d images.", len(images))
        predictions = predict_dataset(teacher, images)[0]
        labels = np.array([names.index(name) if name in names else -1 for name in teacher.class_names])
        samples = []
        for sample, prediction in zip(images, predictions, strict=True):
            boxes, _, found = at_least(prediction, teacher.min_score)
            is_wanted = labels[found] >= 0
            samples.append(_with_boxes(sample, boxes[is_wanted], labels[found][is_wanted]))
        return _as_coco(samples, names)

    def joined(self, labels: ModelLabels) -> RunData:
        """The run's images, with the model-labelled ones after the user's."""
        found = {sample.name: sample for sample in self._found}
        rows = collections.defaultdict(list)
        for box in labels["annotations"]:
            rows[box["image_id"]].append([*box["bbox"], box["category_id"]])
        samples = []
        for image in labels["images"]:
            sample = found.get(image["file_name"])
            if sample is None or (sample.height, sample.width) != (image["height"], image["width"]):
                raise InputError(
                    f"This run trains on {image['file_name']!r} of --unlabelled, which has gone or changed. "
                    "Restore it, or choose another --out for a new run."
                )
            corner, size, classes = np.split(np.reshape(rows[image["id"]], (-1, 5)), [2, 4], axis=1)
            samples.append(_with_boxes(sample, np.hstack([corner, corner + size]), classes[:, 0]))
        samples = _without_copies(samples, self._data)
        logger.info(
            "%d model-labelled images with %d boxes join the training set. Left out as copies of labelled "
            "images: %d.",
            len(samples),
            sum(len(sample.labels) for sample in samples),
            len(labels["images"]) - len(samples),
        )
        data = self._data
        train = dataclasses.replace(data.train, samples=[*data.train, *samples])
        seen = dict.fromkeys((sample.look.fingerprint for sample in samples if sample.look), _TRAINED)
        return data._replace(train=training_subset(train, self._config.data, []), sides=seen | data.sides)

    @functools.cached_property
    def _found(self) -> Dataset:
        most, problems = self._config.data.max_unlabelled, Problems()
        photos, videos = _files(self._config.data.unlabelled)
        share = math.ceil(most / (len(videos) + bool(photos)))
        frames = [frame for name, path in videos.items() for frame in _frames(name, path, share)]
        chosen = _evenly(list(photos.items()), max(share, most - len(frames)))
        samples = _evenly([*_photos(chosen, problems), *frames], most)
        images = scan_images(dataclasses.replace(self._data.train, samples=samples, problems=()), problems)
        for paragraph in summarize(problems):
            logger.warning("%s", paragraph)
        require(len(images), "None of the images of --unlabelled can be read.")
        return images


def load_teacher(config: Config, class_names: Sequence[str]) -> Detector:
    assert config.teacher is not None
    teacher = Detector.load(config.teacher)
    unknown = [name for name in class_names if name not in teacher.class_names]
    require(
        not unknown,
        f"The teacher {config.teacher} does not know the classes {', '.join(map(repr, unknown))}, and would "
        "teach that they are background. Train it on the same data, with the same --data.rename.",
    )
    return teacher


def _files(sources: Sequence[str]) -> tuple[dict[str, str], dict[str, str]]:
    """The paths of the photos and of the videos, by names that stay the same when their folder moves."""
    photos: dict[str, str] = {}
    videos: dict[str, str] = {}
    for number, source in enumerate(sources, 1):
        require_local(source, "--unlabelled", "Record the stream to a file.")
        top = Path(source).expanduser()
        require(os.path.exists(top), f"--unlabelled: there is no {top}. Give photos, videos or folders.")  # noqa: PTH110
        before = len(photos) + len(videos)
        for path in files_in(str(top)) if top.is_dir() else [str(top)]:
            name = f"{number}/{Path(path).relative_to(top).as_posix() if top.is_dir() else top.name}"
            if is_drawn(path):
                continue
            if suffix_of(path) in IMAGE_SUFFIXES:
                photos[name] = path
            elif is_video(path):
                videos[name] = path
        require(len(photos) + len(videos) > before, f"--unlabelled: {top} holds no photo or video.")
    return photos, videos


def _photos(paths: Sequence[tuple[str, str]], problems: Problems) -> Iterator[Sample]:
    for name, path in paths:
        try:
            size = image_size(Path(path))
        except InputError as error:
            problems.warn("unreadable image", path, "", str(error))
        else:
            yield _blank(name, size, ImageFile(path, *size))


def _frames(name: str, path: str, most: int) -> list[Sample]:
    """At most so many frames that differ, from the whole length of a video."""
    logger.info("Reading %s.", printable(path))
    every = max(1, (open_video(path).length or 0) // (FRAMES_LOOKED_AT * most))
    scenes, kept, step = NewScenes(), [], 1
    with contextlib.closing(iter(open_video(path, every=every))) as frames:
        for count, (pixels, info) in enumerate(frame for frame in frames if scenes.is_new(frame[0])):
            if count % step:
                continue
            Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
            read = functools.partial(decode_image, jpeg.getvalue(), name=name)
            kept.append(_blank(f"{name}#{info.number}", pixels.shape[:2], read))
            if len(kept) > 2 * most:
                kept, step = kept[::2], 2 * step
    return _evenly(kept, most)


def _evenly(items: list[Any], most: int) -> list[Any]:
    count = min(most, len(items))
    return [items[place * len(items) // count] for place in range(count)]


def _blank(name: str, size: Sequence[int], read: Any) -> Sample:
    none = np.zeros(0)
    boxes: dict[str, Any] = {
        "boxes": none.reshape(0, 4),
        "labels": none.astype(np.int32),
        "crowd": none.astype(bool),
        "areas": none,
    }
    return Sample(name=name, image_id=name, height=size[0], width=size[1], read_image=read, **boxes)


def _with_boxes(sample: Sample, boxes: np.ndarray, labels: np.ndarray) -> Sample:
    boxes, crowd = boxes.astype(np.float64), np.zeros(len(labels), bool)
    return dataclasses.replace(
        sample,
        boxes=boxes,
        labels=labels.astype(np.int32),
        crowd=crowd,
        areas=areas(boxes),
        is_model_labelled=True,
    )


def _without_copies(samples: list[Sample], data: RunData) -> list[Sample]:
    """A near-copy of a validation image would flatter the AP, and a training image has better labels."""
    similar, is_known = candidates(samples, data.val), have_twins(samples, [*data.train, *data.val])
    return [
        sample
        for at, sample in enumerate(samples)
        if not is_known[at] and not copies_among(sample, [data.val[x] for x in similar.get(at, ())])[0]
    ]


def _as_coco(samples: Sequence[Sample], class_names: Sequence[str]) -> ModelLabels:
    images: list[_Image] = []
    boxes: list[_Box] = []
    for number, sample in enumerate(samples, 1):
        images.append(_Image(id=number, file_name=sample.name, height=sample.height, width=sample.width))
        for (x1, y1, x2, y2), label in zip(sample.boxes.tolist(), sample.labels.tolist(), strict=True):
            bbox = x1, y1, x2 - x1, y2 - y1
            boxes.append(_Box(id=len(boxes) + 1, image_id=number, category_id=label, bbox=bbox))
    categories = [{"id": label, "name": name} for label, name in enumerate(class_names)]
    return ModelLabels(info={"description": NOTICE}, categories=categories, images=images, annotations=boxes)
