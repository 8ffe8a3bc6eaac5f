"""The labels that version 0.1.0 read otherwise. A run that it began may resume on the corrected ones."""

import contextlib
from pathlib import Path

from autoassign_jax.data.dataset import Dataset, Sample, file_of
from autoassign_jax.data.decoders import SIGNATURE_BYTES, is_heif

# The kinds of the problems with which the readers report a correction.
IGNORED_BOXES = "ignored boxes"
IGNORED_KEY = "ignored key"
KEYPOINTS = "keypoints"
NAMESAKE = "label file of a namesake"
REVERSED_CORNERS = "reversed corners"
ROTATED_BOXES = "rotated boxes"
SEVERAL_CLASS_LISTS = "several class lists"
TWO_ENCODINGS = "valid in two encodings"
UPLOAD_PREFIX = "Label Studio's upload prefix"

REPLAYED = frozenset({IGNORED_BOXES, REVERSED_CORNERS, ROTATED_BOXES})
"""For these, a sample's origin keeps the boxes as that version read them."""
_KINDS = frozenset(
    {IGNORED_BOXES, IGNORED_KEY, KEYPOINTS, NAMESAKE, REVERSED_CORNERS, ROTATED_BOXES}
    | {SEVERAL_CLASS_LISTS, TWO_ENCODINGS, UPLOAD_PREFIX}
)


def corrections(*datasets: Dataset) -> list[str]:
    """Why version 0.1.0 may have read other samples from the same files. Empty if it read the same."""
    found = {problem.kind for dataset in datasets for problem in dataset.problems} & _KINDS
    if any(_is_heic(sample) for dataset in datasets for sample in dataset):
        found.add("HEIC photos")
    return sorted(found)


def _is_heic(sample: Sample) -> bool:
    file = file_of(sample)
    if file:
        with contextlib.suppress(OSError, ValueError), Path(file.path).open("rb") as content:
            return is_heif(content.read(SIGNATURE_BYTES))
    return False
