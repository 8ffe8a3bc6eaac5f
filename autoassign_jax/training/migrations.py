"""Runs that earlier releases wrote. They resume with the settings, split and images that they began with."""

import collections
import contextlib
import dataclasses
import logging
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from autoassign_jax.config.data import DataConfig
from autoassign_jax.config.records import from_record, with_fields
from autoassign_jax.config.stored import stored_fields
from autoassign_jax.config.training import Config
from autoassign_jax.data import corrections
from autoassign_jax.data.checks import readable_images
from autoassign_jax.data.dataset import Dataset, Sample, file_of
from autoassign_jax.data.formats.detect import detect
from autoassign_jax.data.holdout import Side
from autoassign_jax.data.open import Splits, named_splits, share_classes
from autoassign_jax.data.problems import Problems, raise_errors
from autoassign_jax.data.subset import is_target, with_classes
from autoassign_jax.errors import InputError
from autoassign_jax.remote import Place
from autoassign_jax.training.datasets import RunData, data_digest, data_path, given_splits, sides_of

logger = logging.getLogger(__name__)

FIRST_SELECTION = 1
"""The rules by which runs of format version 1 chose their images."""


def upgraded_record(record: dict[str, Any], folder: Place) -> dict[str, Any]:
    """A config.json with the keys of today's format. Version 1 drew its picture once it had finished."""
    if record["format_version"] > 1:
        return record
    steps = stored_fields(record)["schedule.steps"]
    has_last_step = (folder / "checkpoints" / str(steps)).exists() and (folder / "eval.json").exists()
    is_finished = (folder / "detections.png").exists() or has_last_step
    return record | {"status": "finished" if is_finished else "running", "selection": FIRST_SELECTION}


def with_former_defaults(config: Config, record: dict[str, Any]) -> Config:
    """What the command that began this run meant at the time."""
    if record["selection"] != FIRST_SELECTION:
        return config
    stored, schedule = stored_fields(record), config.schedule
    names = ["data.keep_empty_images"] * config.data.keep_empty_images
    if schedule.epochs == stored["schedule.epochs"] and (schedule.min_steps, schedule.max_steps) == (1, None):
        # These once overruled --schedule.epochs.
        names += ["schedule.min_steps", "schedule.max_steps"]
        names += ["schedule.steps"] * (schedule.steps is None and "schedule.steps" in stored["auto"])
    return with_fields(config, {name: stored[name] for name in names})


def former_data(
    record: dict[str, Any], config: Config, train: Dataset | None, val: Dataset | None
) -> RunData | None:
    """The images that a run of the first selection began with, or None if these data are others."""
    data = _first_selection(config.data, config.seed, train, val)
    if data.digest == record["data_digest"]:
        return data
    decoded = [
        x.select(at for at, sample in enumerate(x) if _pillow_reads(sample)) for x in (data.train, data.val)
    ]
    if data_digest(*decoded) == record["data_digest"]:
        return data._replace(train=decoded[0], val=decoded[1], digest=record["data_digest"])
    kinds = [] if "class_names" in record else corrections.corrections(data.train, data.val)
    if not kinds:
        return None
    # Version 0.1.0 read some labels wrongly. Where that cannot be replayed, the data must be where it was.
    as_written = (dataclasses.replace(x, samples=list(map(_as_written, x))) for x in (data.train, data.val))
    is_same = data_digest(*as_written) == record["data_digest"]
    is_in_place = config.data.path == stored_fields(record)["data.path"]
    if not (is_same or (is_in_place and set(kinds) - corrections.REPLAYED)):
        return None
    logger.warning(
        "The release that began this run read its labels wrongly (%s). It resumes on the corrected ones.",
        ", ".join(kinds),
    )
    return data._replace(is_corrected=True)


def former_sides(record: dict[str, Any], folder: Place) -> dict[str, Side]:
    """The split of a run that did not store it, if its data is still there and unchanged."""
    with contextlib.suppress(InputError, OSError):
        fields = record["config"]["data"]
        data = from_record(DataConfig, fields | {"augment": {}})
        began_in = Path(record.get("working_directory", ""))
        places = {name: began_in / fields[name] for name in ("path", "images") if fields[name]}
        if places or data.default == "scenes":
            former = _first_selection(with_fields(data, places), record["config"]["seed"], None, None)
            if former.digest == record["data_digest"]:
                return former.sides
    logger.warning(
        "%s does not record its images, and its data has moved or changed. Images that it was trained on may "
        "be held out now, which flatters the AP. To be sure, give a validation split of your own.",
        folder,
    )
    return {}


def _first_selection(config: DataConfig, seed: int, train: Dataset | None, val: Dataset | None) -> RunData:
    splits = given_splits(config, train, val, _named_splits)
    if splits.val is None:
        train, val = _permuted_split(splits.train, config.val_fraction, seed)
    else:
        train, val = share_classes(splits.train, splits.val)
    if config.classes:
        train, val = with_classes(train, config.classes), with_classes(val, config.classes)
    problems = Problems()
    train = readable_images(train[: config.max_train_images], problems, name="the training set")
    val = readable_images(val[: config.max_val_images], problems, name="the validation set")
    raise_errors(problems)
    used = train.select(
        at
        for at, sample in enumerate(train)
        if min(sample.height, sample.width) >= config.min_image_size
        and (config.keep_empty_images or is_target(sample).any())
    )
    return RunData(used, val, data_digest(used, val), sides_of(train, val), problems, [])


def _named_splits(config: DataConfig) -> Splits:
    return named_splits(detect(data_path(config), config.images, config.box_format), config)[0]


def _permuted_split(dataset: Dataset, fraction: float, seed: int) -> tuple[Dataset, Dataset]:
    classes = [set(sample.labels.tolist()) for sample in dataset]
    remaining = collections.Counter(label for labels in classes for label in labels)
    wanted = min(max(1, round(fraction * len(dataset))), len(dataset) - 1)
    order = np.random.default_rng(seed).permutation(len(dataset)).tolist()

    def can_spare(index: int) -> bool:
        return all(remaining[label] > 1 for label in classes[index])

    first = next((index for index in order if classes[index] and can_spare(index)), None)
    if first is None:
        return dataset, dataset
    held: set[int] = set()
    for index in dict.fromkeys([first, *order]):
        if len(held) < wanted and can_spare(index):
            held.add(index)
            remaining.subtract(classes[index])
    return dataset.select(i for i in range(len(dataset)) if i not in held), dataset.select(sorted(held))


def _pillow_reads(sample: Sample) -> bool:
    """The JPEGs and TIFFs that it does not were left out of such a run as unreadable."""
    file = file_of(sample)
    if file is None or not file.path.lower().endswith((".jpg", ".jpeg", ".tif", ".tiff")):
        return True
    with contextlib.suppress(OSError, ValueError), Image.open(file.path) as image:
        return image.load() is not None
    return False


def _as_written(sample: Sample) -> Sample:
    boxes, crowd = sample.boxes.copy(), sample.crowd.copy()
    for row, written in ((sample.origin and sample.origin.as_written) or {}).items():
        boxes[row], crowd[row] = written
    return dataclasses.replace(sample, boxes=boxes, crowd=crowd)
