"""The method around the network: its loss, and the decoding of its maps. The defaults are mmdetection's."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

from autoassign_jax.config.fields import OrAuto, Validated, at_least, between, positive, such_that

MIN_TILE = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossConfig(Validated):
    """The loss: AutoAssign's constants and replaceable terms, or another method altogether.

    Attributes:
        method: Replaces the whole loss. It is called as `method(outputs, targets)`, like `dw_loss`;
            docs/extending.md lists what else it may ask for. The other fields belong to AutoAssign's loss.
        pos_weight: The weight of the positive term.
        neg_weight: The weight of the negative term.
        center_weight: The weight of the centre term.
        box_weight: The paper's lambda. The location confidence is exp(-box_weight * box loss).
        confidence_gain: The paper's 1 / tau. A point's positive weight grows as exp(gain * confidence).
        confidence: Which confidence decides the positive weights.
        focal_gamma: The power of the score in the negative term, as in the focal loss.
        force_topk: Give a box that holds no point its `topk` points of highest prior.
        topk: How many points such a box gets.
        log_floor: The least value of a logarithm, which is what a box without a point costs.
        epsilon: The least value of a divisor.
        boxes_per_chunk: How many boxes of an image are worked on at once. This changes speed and memory,
            and not the result.
        positive_term: A function that replaces the cost of one box.
        negative_term: A function that replaces the cost of each point and class as background.
        box_loss: A function that replaces 1 - GIoU.

    Example:
        >>> ablation = LossConfig(confidence="class", force_topk=True)
        >>> another_method = LossConfig(method=functools.partial(dw_loss, sigma=1.5))
    """

    _prefix = "loss."

    method: Callable[..., Any] | None = None
    pos_weight: float = at_least(0.25, 0)
    neg_weight: float = at_least(0.75, 0)
    center_weight: float = at_least(0.75, 0)
    box_weight: float = at_least(5.0, 0)
    confidence_gain: float = 3.0
    confidence: Literal["both", "class", "location"] = "both"
    focal_gamma: float = at_least(2.0, 0)
    force_topk: OrAuto[bool] = False
    topk: int = positive(9)
    log_floor: float = -100.0
    epsilon: float = positive(1e-12)
    boxes_per_chunk: int = positive(4)
    positive_term: Callable[..., Any] | None = None
    negative_term: Callable[..., Any] | None = None
    box_loss: Callable[..., Any] | None = None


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
    candidates_per_level: OrAuto[int] = positive(1000)
    iou_threshold: float = between(0.6, 0, 1)
    class_agnostic: bool = False
    voting_iou: float | None = between(None, 0, 1)
    max_detections: OrAuto[int] = positive(100)
    tile: OrAuto[int | None] = such_that(
        None, lambda side: side == 0 or side >= MIN_TILE, f"at least {MIN_TILE} pixels, or 0 for no tiles"
    )
