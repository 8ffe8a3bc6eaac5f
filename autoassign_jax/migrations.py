"""What earlier releases stored, in today's form. Nothing else in the package knows of them.

A model or a record gets the keys that it lacks. A run resumes with the settings, the split and the images
that it began with.
"""

import collections
import contextlib
import dataclasses
import functools
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from defusedxml import ElementTree
from PIL import Image

from autoassign_jax.config.data import DataConfig
from autoassign_jax.config.fields import AUTO
from autoassign_jax.config.records import flatten, from_record, nested, to_record, with_fields
from autoassign_jax.config.run_record import RunRecord
from autoassign_jax.config.training import PACKAGED, Config
from autoassign_jax.data.checks import readable_images
from autoassign_jax.data.classes import with_classes
from autoassign_jax.data.dataset import Dataset, Sample, file_of, is_target
from autoassign_jax.data.decoders import SIGNATURE_BYTES, is_heif
from autoassign_jax.data.holdout import Side
from autoassign_jax.data.problems import Problems, raise_errors
from autoassign_jax.data.resolve import open_fields
from autoassign_jax.errors import InputError
from autoassign_jax.formats.detect import detect
from autoassign_jax.formats.open import Splits, named_splits, share_classes
from autoassign_jax.remote import Place
from autoassign_jax.splits import RunData, data_digest, data_path, given_splits, sides_of

logger = logging.getLogger(__name__)

BEFORE_THEY_EXISTED = {
    "min_images_per_step": 1,
    "init_head": None,
    "teacher": None,
    "model.strides": [8, 16, 32, 64, 128],
    "model.point_offset": 0.0,
    "model.norm": "group",
    "model.matmul_precision": "default",
    "model.backbone.family": "resnet",
    "model.backbone.vit.trained_blocks": 0,
    "model.backbone.vit.detail_weights": "timm/resnet18.a1_in1k",
    "model.backbone.vit.blocks": None,
    "model.backbone.vit.width": None,
    "model.backbone.vit.swiglu": False,
    "loss.method": None,
    "decode.threshold_on": "class",
    "decode.class_agnostic": False,
    "decode.voting_iou": None,
    "decode.tile": None,
    "data.unlabelled": [],
    "data.max_unlabelled": 300,
    "data.box_format": None,
    "data.rename": [],
    "data.classes": [],
    "data.canvas": None,
    "data.cached_views": 0,
    "data.cached_side": 640,
    "data.cache_gib": 4.0,
    "data.augment.transform": None,
    "data.augment.quarter_turn_probability": 0.0,
    "data.augment.mosaic_probability": 0.0,
    "data.augment.mosaic_until": 0.85,
    "optimizer.build": None,
    "schedule.usual_steps": 540,
}
"""For each field that a stored config may lack, the value that gives its behaviour. Defaults may change."""
_BEFORE_THE_PACKAGED_HEAD = {
    "init_head": (None, PACKAGED),
    "model.norm": ("group", "layer"),
    "model.norm_groups": (16, 32),
    "model.point_offset": (0.0, 0.5),
    "model.backbone.frozen_stages": (1, 2),
    "decode.score_threshold": (0.05, 0.01),
    "decode.threshold_on": ("class", "score"),
    "decode.iou_threshold": (0.6, 0.5),
    "decode.voting_iou": (None, 0.7),
    "data.cached_side": (640, 384),
    "schedule.warmup_steps": (50, 20),
}
"""The former and the present value of each field that `finetune_auto` has changed."""
_BEFORE_THE_FAST_MODEL = _BEFORE_THE_PACKAGED_HEAD | {
    "keep": ("best", "last"),
    "model.backbone.weights": ("timm/resnet18.a1_in1k", "timm/mobilenetv4_conv_small.e2400_r224_in1k"),
    "model.backbone.depth": (18, None),
    "model.initial_distance": (4.0, 2.0),
    "loss.force_topk": (False, True),
    "decode.iou_threshold": (0.65, 0.5),
    "data.max_shapes": (2, 4),
    "data.augment.scale_range": ([0.85, 1.15], [0.7, 1.4]),
    "data.augment.mosaic_probability": (0.0, 0.5),
    "optimizer.name": ("adamw", "muon"),
    "optimizer.backbone_rate_factor": (0.5, 0.3),
    "schedule.usual_steps": (540, 700),
    "runtime.log_every": (None, 5),
}
"""The same for `finetune`, which was a ResNet-18 that trained on whole images."""
_FORMER_MIN_SCORE = 0.3
_MISREAD_SELECTION, _PERMUTED_SELECTION = 0, 1
"""Both held out images at random. The first also read some labels wrongly."""
_REPLAYED = frozenset({"ignored boxes", "reversed corners", "rotated boxes"})
"""The kinds of problem whose corrections `as_first_read` undoes."""
_CORRECTIONS = _REPLAYED | {
    "declared encoding",
    "ignored key",
    "keypoints",
    "label file of a namesake",
    "several class lists",
    "Label Studio's upload prefix",
}
_Annotations = dict[tuple[str, object], dict[str, Any]]
"""Those of a COCO file, by their image's id and by what a sample's origin calls them."""


def completed(record: dict[str, Any], section: str = "") -> dict[str, Any]:
    """A stored config, or its `section` such as "model.", with the fields that did not exist yet."""
    later = {name: value for name, value in BEFORE_THEY_EXISTED.items() if name.startswith(section)}
    return nested(
        {name.removeprefix(section): value for name, value in later.items()} | dict(flatten(record))
    )


def upgraded_model(record: dict[str, Any]) -> dict[str, Any]:
    """A model.json with today's keys. Its architecture, like a checkpoint's, is `completed` when read."""
    sections = {
        "resize": completed(record["resize"], "data.resize."),
        "decode": completed(record["decode"], "decode."),
    }
    return {"min_score": _FORMER_MIN_SCORE, "training": None} | record | sections


def upgraded_run(record: dict[str, Any], folder: Place) -> dict[str, Any]:
    """The config.json of the run in `folder`, with today's keys."""
    config = completed(record["config"])
    if "chosen" in record:
        return record | {"config": config}
    chosen = config.pop("auto", [])
    # Version 1 stored no status, and drew its picture once it had finished.
    last_step = folder / "checkpoints" / str(config["schedule"]["steps"])
    is_finished = (folder / "detections.png").exists() or (
        last_step.exists() and (folder / "eval.json").exists()
    )
    former = {
        "status": "finished" if is_finished else "running",
        "selection": _PERMUTED_SELECTION if "class_names" in record else _MISREAD_SELECTION,
        "class_names": _class_names_of_model(folder),
        "working_directory": "",
    }
    return former | record | {"config": config, "chosen": chosen}


def _class_names_of_model(folder: Place) -> list[str] | None:
    """The first runs named their classes only in the model, from the first evaluation on."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return json.loads((folder / "model" / "model.json").read_bytes())["class_names"]
    return None


def with_former_defaults(config: Config, record: RunRecord) -> Config:
    """What the command that began this run meant at the time."""
    if record.selection > _PERMUTED_SELECTION:
        return config
    stored, schedule = record.fields, config.schedule
    values, defaults = (dict(flatten(to_record(x))) for x in (config, Config()))
    # A field that `auto` listed was chosen if it had its default. Others were fixed, and are "auto" only now.
    names = {name for name in record.chosen if values[name] == defaults[name]} | set(open_fields(config))
    were_steps_given = record.chosen and "schedule.steps" not in record.chosen  # --resume emptied that list
    if schedule.steps not in (AUTO, None):  # then the epochs do not count
        names.add("schedule.epochs")
    has_other_epochs = "schedule.epochs" not in names and schedule.epochs != stored["schedule.epochs"]
    if were_steps_given or has_other_epochs:
        names.discard("schedule.steps")
    if not has_other_epochs and (schedule.min_steps, schedule.max_steps) == (1, None):
        names |= {"schedule.min_steps", "schedule.max_steps"}  # these once overruled --schedule.epochs
    if config.data.keep_empty_images:
        names.add("data.keep_empty_images")
    if config.init_head == PACKAGED:
        changes = _BEFORE_THE_PACKAGED_HEAD if stored["data.canvas"] else _BEFORE_THE_FAST_MODEL
        names |= {name for name, both in changes.items() if (stored[name], values[name]) == both}
    return with_fields(config, {name: stored[name] for name in names})


def former_data(
    record: RunRecord, config: Config, train: Dataset | None, val: Dataset | None
) -> RunData | None:
    """The images that a run began with under earlier rules. None for a later run, and for other data."""
    if record.selection > _PERMUTED_SELECTION:
        return None
    data = _permuted_selection(config.data, config.seed, train, val)
    if data.digest == record.data_digest:
        return data
    train, val = _read_by_pillow(data.train), _read_by_pillow(data.val)
    if data_digest(train, val) == record.data_digest:
        return data._replace(train=train, val=val, digest=record.data_digest)
    kinds = misreadings(data.train, data.val) if record.selection == _MISREAD_SELECTION else []
    if not kinds:
        return None
    # Where the wrong reading cannot be replayed, the data must be where it was.
    is_same = data_digest(*map(as_first_read, (data.train, data.val))) == record.data_digest
    is_in_place = config.data.path == record.fields["data.path"]
    if not (is_same or (is_in_place and set(kinds) - _REPLAYED)):
        return None
    logger.warning(
        "The release that began this run read its labels wrongly (%s). It resumes on the corrected ones.",
        ", ".join(kinds),
    )
    return data._replace(is_corrected=True)


def former_sides(record: RunRecord, folder: Place) -> dict[str, Side]:
    """The split of a run that did not store it, if its data is still there and unchanged."""
    with contextlib.suppress(InputError, OSError):
        fields = record.config["data"]
        data = from_record(DataConfig, fields | {"augment": {}})
        began_in = Path(record.working_directory)
        places = {name: began_in / fields[name] for name in ("path", "images") if fields[name]}
        if places or data.default == "scenes":
            former = _permuted_selection(with_fields(data, places), record.config["seed"], None, None)
            if former.digest == record.data_digest:
                return former.sides
    logger.warning(
        "%s does not record its images, and its data has moved or changed. Images that it was trained on may "
        "be held out now, which flatters the AP. To be sure, give a validation split of your own.",
        folder,
    )
    return {}


def _permuted_selection(config: DataConfig, seed: int, train: Dataset | None, val: Dataset | None) -> RunData:
    splits = given_splits(config, train, val, _named_splits)
    if splits.val is None:
        train, val = _permuted_split(splits.train, config.val_fraction, seed)
    else:
        train, val = share_classes(splits.train, splits.val)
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
    return RunData(used, val, data_digest(used, val), sides_of(train, val), problems, [], _PERMUTED_SELECTION)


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


def _read_by_pillow(dataset: Dataset) -> Dataset:
    """Such a run left out, as unreadable, the JPEGs and TIFFs that Pillow does not read."""
    return dataset.select(at for at, sample in enumerate(dataset) if _pillow_reads(sample))


def _pillow_reads(sample: Sample) -> bool:
    file = file_of(sample)
    if file is None or not file.path.lower().endswith((".jpg", ".jpeg", ".tif", ".tiff")):
        return True
    with contextlib.suppress(OSError, ValueError), Image.open(file.path) as image:
        return image.load() is not None
    return False


def misreadings(*datasets: Dataset) -> list[str]:
    """Why the first release may have read other samples from the same files. Empty if it read the same."""
    found = {problem.kind for dataset in datasets for problem in dataset.problems} & _CORRECTIONS
    if any(_is_heic(sample) for dataset in datasets for sample in dataset):
        found.add("HEIC photos")
    return sorted(found)


def _is_heic(sample: Sample) -> bool:
    file = file_of(sample)
    if file:
        with contextlib.suppress(OSError, ValueError), Path(file.path).open("rb") as content:
            return is_heif(content.read(SIGNATURE_BYTES))
    return False


def as_first_read(dataset: Dataset) -> Dataset:
    """`dataset` with the corners and crowd flags that its files state, as the first release took them.

    The result is only for comparing with a run's digest. A box that the plain parsers here cannot read stays
    as it is, and the digests then differ.
    """
    files = {problem.file for problem in dataset.problems if problem.kind in _REPLAYED}
    annotations_of = functools.cache(_coco_annotations)
    samples = []
    for sample in dataset:
        if sample.origin and sample.origin.file in files:
            sample = dataclasses.replace(sample, boxes=sample.boxes.copy(), crowd=sample.crowd.copy())
            _undo_corrections(sample, annotations_of)
        samples.append(sample)
    return dataclasses.replace(dataset, samples=samples)


def _undo_corrections(sample: Sample, annotations_of: Callable[[Path], _Annotations]) -> None:
    """In place, from the sample's COCO, Pascal VOC or YOLO file. That release read no other."""
    assert sample.origin
    file, entries = Path(sample.origin.file), sample.origin.entries
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, ElementTree.ParseError):
        if file.suffix.lower() == ".json":
            for row, entry in enumerate(entries):
                annotation = annotations_of(file)[str(sample.image_id), entry]
                sample.crowd[row] = int(annotation.get("iscrowd") or 0)
                if annotation.get("bbox"):
                    x, y, width, height = map(float, annotation["bbox"])
                    sample.boxes[row] = x, y, x + width, y + height
        elif file.suffix.lower() == ".xml":
            for row, box in enumerate(ElementTree.parse(file).iterfind("object/bndbox")):
                sample.boxes[row] = [float(box.findtext(tag)) for tag in ("xmin", "ymin", "xmax", "ymax")]
        else:
            lines: dict[object, str] = dict(enumerate(file.read_text("utf-8-sig").splitlines(), 1))
            for box, entry in zip(sample.boxes, entries, strict=True):
                for axis, size in enumerate(lines[entry].split()[3:5]):
                    if float(size) < 0:
                        box[[axis, axis + 2]] = box[[axis + 2, axis]]


def _coco_annotations(file: Path) -> _Annotations:
    found: _Annotations = {}
    for position, annotation in enumerate(json.loads(file.read_bytes())["annotations"], 1):
        entry = f"number {position}" if annotation.get("id") is None else annotation["id"]
        found[str(annotation["image_id"]), entry] = annotation
    return found
