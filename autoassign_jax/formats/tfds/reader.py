"""A detection set of TFDS, in ArrayRecord or TFRecord files, as data sets."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float, UInt8

from autoassign_jax.data.dataset import Dataset, ImageRecord, Problem, Sample
from autoassign_jax.data.images import decode_image
from autoassign_jax.errors import InputError, require
from autoassign_jax.formats.tfds.fetch import local_shards
from autoassign_jax.formats.tfds.index import Index, load_index
from autoassign_jax.formats.tfds.layout import Shard, find_version_folder, read_categories, read_splits
from autoassign_jax.formats.tfds.shards import read_record
from autoassign_jax.remote import Place

_COCO_DECIMALS = 2


def is_tfds_directory(path: Place) -> bool:
    """Whether `path` is a TFDS root with a detection set, or the folder of one, its config or version."""
    return find_version_folder(path) is not None


def read_tfds(path: Place) -> dict[str, Callable[[], Dataset]]:
    """For each labelled split, a function that reads it once, in the order of its image ids."""
    folder = find_version_folder(path)
    if folder is None:
        raise InputError(f"{path} holds no detection set of TFDS. `autoassign prepare-coco` builds COCO.")
    splits, categories = read_splits(folder), read_categories(folder)
    return {
        name: functools.cache(functools.partial(_read_split, shards, categories))
        for name, shards in splits.items()
    }


def _read_split(shards: Sequence[Shard], categories: Mapping[int, str]) -> Dataset:
    shards = local_shards(shards)
    index = load_index(shards)
    boxes = _pixel_boxes(index)
    labels, crowd, areas = (index.objects[field].copy() for field in ("label", "crowd", "area"))
    areas = np.where(np.isnan(areas), (boxes[:, 2:] - boxes[:, :2]).prod(axis=1), areas)
    require(
        all(((x >= 0) & (x < len(categories))).all() for x in (labels, index.mentions["label"])),
        f"{shards[0].path.parent} has labels outside its {len(categories)} classes. Prepare it again.",
    )
    labels = labels.astype(np.int32)
    samples, problems, first = [], [], 0
    mentioned = collections.defaultdict(set)
    for number, label, is_partial in index.mentions.tolist():
        mentioned[number, is_partial].add(label)
    places_by_name = np.argsort(np.argsort(index.names, kind="stable")).tolist()
    for number, (name, row) in enumerate(zip(index.names.tolist(), index.images.tolist(), strict=True)):
        image_id, height, width, count, shard, position, start, stop, has_id, _, is_federated = row
        own, first = slice(first, first + count), first + count
        path = Path(shards[shard].path)
        if not height:
            message = "It is damaged or in an unknown format, and is left out. Prepare the data set again."
            problems.append(
                Problem(
                    severity="warning", kind="unreadable image", file=str(path), entry=name, message=message
                )
            )
            continue
        samples.append(
            Sample(
                name=name,
                image_id=image_id if has_id else places_by_name[number] + 1,
                height=height,
                width=width,
                boxes=boxes[own],
                labels=labels[own],
                crowd=crowd[own],
                areas=areas[own],
                read_image=ImageRecord(_read_image, path, position, start, stop, name),
                absent_labels=tuple(sorted(mentioned.get((number, False), ()))) if is_federated else None,
                partial_labels=tuple(sorted(mentioned.get((number, True), ()))),
            )
        )
    return Dataset(
        samples=sorted(samples, key=lambda sample: sample.image_id),
        class_names=tuple(categories.values()),
        category_ids=tuple(categories),
        problems=tuple(problems),
    )


def _pixel_boxes(index: Index) -> Float[np.ndarray, "boxes 4"]:
    sizes = np.stack([index.images["width"], index.images["height"]] * 2, axis=1)
    sizes = sizes.repeat(index.images["boxes"], axis=0)
    boxes = index.objects["box"][:, [1, 0, 3, 2]] * sizes
    # Undo the rounding to float32 where it can be told, so that ties at an IoU threshold fall as in the JSON.
    annotated = boxes.round(_COCO_DECIMALS)
    boxes = np.where(abs(boxes - annotated) <= abs(boxes) * np.finfo(np.float32).eps, annotated, boxes)
    is_flipped = index.images["y_is_up"].repeat(index.images["boxes"])
    boxes[is_flipped, 1::2] = (sizes[:, 1::2] - boxes[:, :0:-2])[is_flipped]
    return boxes


def _read_image(path: Path, position: int, start: int, stop: int, name: str) -> UInt8[np.ndarray, "h w 3"]:
    # The boxes refer to the pixels as stored, whatever the EXIF orientation says.
    return decode_image(read_record(path, position)[start:stop], name=f"{name} in {path}", upright=False)
