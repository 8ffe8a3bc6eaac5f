"""Writing COCO as TFDS's coco/2017, in ArrayRecord files.

TFDS's own builder needs TensorFlow, and shuffles through a second copy of the data on disk. Here the
order is drawn first, so each image goes straight to its shard, and a finished shard is never redone.
"""

import io
import math
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import PIL.Image

from autoassign_jax.data.images import decode_image, read_header
from autoassign_jax.download import require_free_space
from autoassign_jax.errors import require
from autoassign_jax.files import atomic_path
from autoassign_jax.formats.rows import BoxRow, ImageRow
from autoassign_jax.formats.tfds.layout import (
    CONFIG,
    NAME,
    VERSION,
    Metadata,
    Shard,
    import_example_class,
    import_tfds,
    shard_path,
    write_array_record,
)
from autoassign_jax.formats.tfds.source import ID_RANGE, READ_DIRECTLY, CocoFiles, Folder, Split
from autoassign_jax.progress import progress_bar

SHARD_BYTES = 128 * 2**20
_RECORD_OVERHEAD_BYTES = 1024
_FILE_FORMAT = "array_record"


def write_version(source: CocoFiles, folder: Path) -> None:
    """Write the version folder, which appears only when it is whole. The caller holds the lock."""
    staging = folder.with_name(f".incomplete-{source.fingerprint}")
    for other in set(folder.parent.glob(".incomplete-*")) - {staging}:
        shutil.rmtree(other)
    staging.mkdir(exist_ok=True)
    for half_written in staging.glob(".*"):
        half_written.unlink()

    needed = sum(size + _RECORD_OVERHEAD_BYTES for split in source.splits.values() for size in split.sizes)
    require_free_space(staging, needed - sum(path.stat().st_size for path in staging.iterdir()))
    labels = {name: label for label, name in enumerate(source.categories.values())}
    shards = {name: _write_split(name, split, labels, staging) for name, split in source.splits.items()}
    _write_info(source, shards, staging)
    staging.replace(folder)


def _write_split(name: str, split: Split, labels: Mapping[str, int], folder: Path) -> list[Shard]:
    count = min(math.ceil(sum(split.sizes) / SHARD_BYTES) or 1, len(split.images))
    # Shuffled, as TFDS's users expect. RandomState's stream is frozen, so a later run resumes the same plan.
    parts = np.array_split(np.random.RandomState(0).permutation(len(split.images)), count)
    shards = []
    with progress_bar(f"Writing {name}", len(split.images)) as update:
        for number, part in enumerate(parts):
            path = shard_path(folder, NAME, name, _FILE_FORMAT, number, count)
            if not path.exists():
                with atomic_path(path) as temporary:
                    write_array_record(temporary, (_record(split.images[i], split, labels) for i in part))
            shards.append(Shard(path, len(part)))
            update(advance=len(part))
    return shards


def _record(row: ImageRow, split: Split, labels: Mapping[str, int]) -> bytes:
    data, (height, width) = _annotated_pixels(row, split.folder)
    boxes = split.boxes[row]
    corners = [box.corners for box in boxes]
    fractions = [(y1 / height, x1 / width, y2 / height, x2 / width) for x1, y1, x2, y2 in corners]
    features = {
        "image": ("bytes_list", [data]),
        "image/filename": ("bytes_list", [row.reference.encode()]),
        "image/id": ("int64_list", [row.id]),
        "objects/area": ("int64_list", [_area(box) for box in boxes]),
        "objects/bbox": ("float_list", [value for box in fractions for value in box]),
        "objects/id": ("int64_list", [_annotation_id(box) for box in boxes]),
        "objects/is_crowd": ("int64_list", [int(box.crowd) for box in boxes]),
        "objects/label": ("int64_list", [labels[box.class_name] for box in boxes]),
    }
    fields = {key: {kind: {"value": values}} for key, (kind, values) in features.items()}
    return import_example_class()(features={"feature": fields}).SerializeToString(deterministic=True)


def _area(box: BoxRow) -> int:
    x1, y1, x2, y2 = box.corners
    # The corners are sums, whose rounding must not take a whole area down by one.
    return int(box.area if box.area > 0 else round((x2 - x1) * (y2 - y1), 6))


def _annotation_id(box: BoxRow) -> int:
    return box.entry if isinstance(box.entry, int) and box.entry in ID_RANGE else -1


def _annotated_pixels(row: ImageRow, folder: Folder) -> tuple[bytes, tuple[int, int]]:
    """A file whose stored pixels are those that the boxes refer to, and its height and width."""
    data = folder.read(row.reference)
    name = f"{row.reference!r} in {folder.path}"
    header = read_header(data, name=name)
    size = row.size or header.size
    if size == header.stored_size:
        return data, size
    require(
        size == header.size,
        f"The image {name} is {header.size[1]}x{header.size[0]}, but its annotations say "
        f"{size[1]}x{size[0]}. {READ_DIRECTLY}",
    )
    upright = io.BytesIO()  # annotated after the EXIF turn, which no reader of TFDS makes
    PIL.Image.fromarray(decode_image(data, name=name)).save(upright, "PNG")
    return upright.getvalue(), size


def _write_info(source: CocoFiles, shards: Mapping[str, Sequence[Shard]], folder: Path) -> None:
    tfds = import_tfds()
    metadata = Metadata(list(source.categories.items()), source.fingerprint)
    info = tfds.core.DatasetInfo(
        builder=tfds.core.DatasetIdentity(
            name=NAME,
            config_name=CONFIG,
            version=tfds.core.Version(VERSION),
            data_dir=str(folder),
            module_name="tensorflow_datasets.object_detection.coco",
        ),
        description="Images and boxes in the layout of COCO 2017, written by autoassign prepare-coco.",
        features=_features(tfds.features, list(source.categories.values())),
        metadata=tfds.core.MetadataDict(msgspec.to_builtins(metadata)),
    )
    info.set_file_format(_FILE_FORMAT)
    splits = [
        tfds.core.SplitInfo(
            name=name,
            shard_lengths=[shard.length for shard in own],
            num_bytes=sum(Path(shard.path).stat().st_size for shard in own),
        )
        for name, own in shards.items()
    ]
    info.set_splits(tfds.core.SplitDict(splits))
    info.write_to_directory(folder)


def _features(features: Any, class_names: Sequence[str]) -> Any:
    # TFDS keeps the names a line each, and fails on its own file if they don't survive that.
    lines = [" ".join(name.split()) for name in class_names]
    named = all(lines) and len(set(lines)) == len(lines)
    objects = {
        "id": np.int64,
        "area": np.int64,
        "bbox": features.BBoxFeature(),
        "label": features.ClassLabel(names=lines) if named else features.ClassLabel(num_classes=len(lines)),
        "is_crowd": np.bool_,
    }
    return features.FeaturesDict(
        {
            "image": features.Image(encoding_format="jpeg"),
            "image/filename": features.Text(),
            "image/id": np.int64,
            "objects": features.Sequence(objects),
        }
    )
