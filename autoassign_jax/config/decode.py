"""From the network's maps to detections. The defaults are the reference recipe's."""

import dataclasses
from typing import Literal

from autoassign_jax.config.validation import Validated, between, positive, such_that

MIN_TILE = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeConfig(Validated):
    """How the head's maps become detections: thresholds and non-maximum suppression (NMS).

    Attributes:
        score_threshold: The confidence that a candidate must exceed.
        threshold_on: What is ranked and compared with that threshold: the "class" probability, as in
            AutoAssign, or the "score", which is that times the objectness, as in DW.
        candidates_per_level: The most candidates that each pyramid level passes to NMS.
        iou_threshold: NMS drops a box that a better one of its class overlaps by more than this.
        class_agnostic: NMS also drops a box that a better one of another class overlaps.
        voting_iou: Box voting: each kept box becomes the mean of the candidates of its class that overlap it
            by more than this, weighted by their squared scores. None leaves it as it is.
        max_detections: The most detections that `decode` gives for an image or a tile. A `Detector` raises
            this and `candidates_per_level` for an image in which more objects reach its threshold.
        tile: Predict on overlapping tiles with this side, in pixels of the original image, and merge
            their detections. Each tile is resized as a whole image would be. 0 uses no tiles. With None,
            a `Detector` tiles only the images whose objects would otherwise vanish.

    Example:
        >>> crowded = DecodeConfig(iou_threshold=0.7, max_detections=300)
    """

    _prefix = "decode."

    score_threshold: float = between(0.05, 0, 1)
    threshold_on: Literal["class", "score"] = "class"
    candidates_per_level: int = positive(1000)
    iou_threshold: float = between(0.6, 0, 1)
    class_agnostic: bool = False
    voting_iou: float | None = between(None, 0, 1)
    max_detections: int = positive(100)
    tile: int | None = such_that(
        None, lambda side: side == 0 or side >= MIN_TILE, f"at least {MIN_TILE} pixels, or 0 for no tiles"
    )
