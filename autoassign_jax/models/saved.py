"""A network together with all that it takes to use it."""

import copy
import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any, TypeVar

from autoassign_jax.config.data import ResizeConfig
from autoassign_jax.config.decode import DecodeConfig
from autoassign_jax.errors import require
from autoassign_jax.models.autoassign import AutoAssign

DEFAULT_MIN_SCORE = 0.3
"""The least score worth showing, where no data says better."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training:
    """What a run notes about the model that it saves."""

    scale: float
    """The factor by which the larger of its images were resized for the network."""
    step: int
    images: int
    """The size of the validation set, on which the figures below were measured."""
    max_detections: int
    metrics: dict[str, float]
    ap_per_class: list[float | None]
    config: dict[str, Any]


@dataclasses.dataclass(init=False, eq=False, repr=False)
class SavedModel:
    """What a file of any format holds about a detector. `Detector` adds the methods."""

    model: AutoAssign
    class_names: tuple[str, ...]
    category_ids: tuple[int | str, ...]
    resize: ResizeConfig
    decode: DecodeConfig
    min_score: float
    training: Training | None = dataclasses.field(default=None, init=False)
    limit: int | None = dataclasses.field(default=None, init=False)
    """A cap that one call or command asks for. Unlike `decode.max_detections`, it holds at any score."""

    def __init__(
        self,
        model: AutoAssign,
        class_names: Sequence[str],
        *,
        category_ids: Sequence[int | str] | None = None,
        resize: ResizeConfig = ResizeConfig(),
        decode: DecodeConfig = DecodeConfig(),
        min_score: float = DEFAULT_MIN_SCORE,
    ) -> None:
        classes = model.config.num_classes
        self.model, self.resize, self.decode = model, resize, decode
        self.min_score = checked_min_score(min_score)
        self.class_names = tuple(class_names)
        self.category_ids = tuple(range(classes) if category_ids is None else category_ids)
        for field, values in (("class_names", self.class_names), ("category_ids", self.category_ids)):
            require(len(values) == classes, f"The model has {classes} classes, but {len(values)} {field}.")


def checked_min_score(value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    require(is_number and 0 <= value <= 1, f"min_score must be a number from 0 to 1, not {value!r}.")
    return float(value)


_CANDIDATES_EACH = 10
"""Several points find each object, so a higher cap is of no use unless NMS gets more candidates too."""

Saved = TypeVar("Saved", bound=SavedModel)


def adjusted(
    saved: Saved, *, size: tuple[int, int] | None = None, limit: int | None = None, **decode: Any
) -> Saved:
    """`saved` with other sides, a `limit`, or other fields of `decode`. None changes nothing."""
    other = copy.copy(saved)
    given = {name: value for name, value in decode.items() if value is not None}
    if limit is not None:
        is_count = isinstance(limit, numbers.Integral) and not isinstance(limit, bool)
        require(is_count and limit > 0, f"max_detections must be a whole number above 0, not {limit!r}.")
        other.limit = int(limit)
        given["max_detections"] = max(saved.decode.max_detections, other.limit)
        given["candidates_per_level"] = max(saved.decode.candidates_per_level, _CANDIDATES_EACH * other.limit)
    other.decode = dataclasses.replace(saved.decode, **given)
    if size is not None:
        other.resize = dataclasses.replace(saved.resize, short_side=min(size), long_side=max(size))
    return other
