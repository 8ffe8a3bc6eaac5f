"""What one record says, found by its features. TFDS's detection sets name them in several ways."""

from typing import Any, NamedTuple

import numpy as np

from autoassign_jax.errors import InputError

OBJECT_ROW = np.dtype([("box", np.float32, 4), ("label", np.int64), ("crowd", bool), ("area", np.float64)])

_GROUPS = ("bobjects", "objects", "faces")
"""Open Images has boxes under the first, and labels of the whole image under the second."""
_LABELS = ("label", "type")
_IGNORED = ("is_crowd", "is_difficult", "is_group_of", "invalid")
_NAMES = ("image/filename", "image/file_name", "id")
_ONLY_IN_KITTI = "objects/rotation_y"


class Record(NamedTuple):
    image: bytes
    name: str | None
    image_id: int | None
    objects: np.ndarray
    """Boxes are (ymin, xmin, ymax, xmax) as fractions of the image. An area that is not given is NaN."""
    y_is_up: bool
    """TFDS's KITTI, unlike its other sets, measures y from the bottom."""
    absent_labels: list[int] | None
    partial_labels: list[int]


def read_features(features: Any, where: object) -> Record:
    """Raises `ValueError` if a feature has the wrong type or length."""
    group = next((name for name in _GROUPS if f"{name}/bbox" in features), None)
    if group is None or "image" not in features:
        raise InputError(
            f"The records of {where} lack {'image' if group else 'objects/bbox'}. Only TFDS's detection sets "
            "are read: coco, voc, lvis, kitti, wider_face and open_images, and those laid out like them."
        )

    def integers(*keys: str) -> list[int] | None:
        return next((list(features[key].int64_list.value) for key in keys if key in features), None)

    boxes = np.reshape(features[f"{group}/bbox"].float_list.value, (-1, 4))
    rows = np.zeros(len(boxes), OBJECT_ROW)
    rows["box"], rows["area"] = boxes, np.nan
    for column, names in (("label", _LABELS), ("crowd", _IGNORED), ("area", ("area",))):
        values = integers(*(f"{group}/{name}" for name in names))
        if values is not None:  # Open Images has -1 for "not known"
            rows[column] = (
                np.reshape(values, len(rows)) > 0 if column == "crowd" else np.reshape(values, len(rows))
            )

    (image,) = features["image"].bytes_list.value
    (name,) = next((features[key].bytes_list.value for key in _NAMES if key in features), None) or [None]
    image_ids = integers("image/id")
    return Record(
        image=image,
        name=name and name.decode(errors="replace"),
        image_id=image_ids[0] if image_ids else None,
        objects=rows,
        y_is_up=_ONLY_IN_KITTI in features,
        absent_labels=integers("neg_category_ids"),
        partial_labels=integers("not_exhaustive_category_ids") or [],
    )
