"""The labels that version 0.1.0 read otherwise. A run that it began may resume on the corrected ones."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from defusedxml import ElementTree

from autoassign_jax.data.dataset import Dataset, Sample, file_of
from autoassign_jax.data.decoders import SIGNATURE_BYTES, is_heif

REPLAYED = frozenset({"ignored boxes", "reversed corners", "rotated boxes"})
"""The kinds of problem whose corrections `as_first_read` undoes."""
_CORRECTIONS = REPLAYED | {
    "ignored key",
    "keypoints",
    "label file of a namesake",
    "several class lists",
    "Label Studio's upload prefix",
}
_Annotations = dict[tuple[str, object], dict[str, Any]]
"""Those of a COCO file, by their image's id and by what a sample's origin calls them."""


def corrections(*datasets: Dataset) -> list[str]:
    """Why version 0.1.0 may have read other samples from the same files. Empty if it read the same."""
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
    """`dataset` with the corners and crowd flags that its files state, as version 0.1.0 took them.

    The result is only for comparing with a run's digest. A box that the plain parsers here cannot read stays
    as it is, and the digests then differ.
    """
    files = {problem.file for problem in dataset.problems if problem.kind in REPLAYED}
    annotations_of = functools.cache(_coco_annotations)
    samples = []
    for sample in dataset:
        if sample.origin and sample.origin.file in files:
            sample = dataclasses.replace(sample, boxes=sample.boxes.copy(), crowd=sample.crowd.copy())
            _undo_corrections(sample, annotations_of)
        samples.append(sample)
    return dataclasses.replace(dataset, samples=samples)


def _undo_corrections(sample: Sample, annotations_of: Callable[[Path], _Annotations]) -> None:
    """In place, from the sample's COCO, Pascal VOC or YOLO file. That version read no other."""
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
