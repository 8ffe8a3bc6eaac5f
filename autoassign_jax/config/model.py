"""The network, its loss and its decoding. The defaults are the reference recipe's."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from autoassign_jax.config.validation import Validated, at_least, between, positive
from autoassign_jax.errors import require

RECIPE_BACKBONE = "https://download.openmmlab.com/pretrain/third_party/resnet50_msra-5891d200.pth"

Style = Literal["caffe", "pytorch"]
Depth = Literal[18, 34, 50, 101]
Convolution = Literal["auto", "xla", "matmul"]


class PixelStatistics(NamedTuple):
    """How a backbone wants its input: channel order first, then (pixel - mean) / std."""

    bgr: bool
    mean: tuple[float, float, float]
    std: tuple[float, float, float]


CAFFE_PIXELS = PixelStatistics(bgr=True, mean=(102.9801, 115.9465, 122.7717), std=(1.0, 1.0, 1.0))
PYTORCH_PIXELS = PixelStatistics(bgr=False, mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375))


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackboneConfig(Validated):
    """A ResNet, or a network of your own."""

    _prefix = "model.backbone."

    weights: str | None = RECIPE_BACKBONE
    """A Hugging Face hub name, a URL or a file. None starts from random weights, with GroupNorm in
    place of frozen batch norm and nothing frozen."""
    depth: Depth | None = None
    """None takes it from the weights, or is 50 without any."""
    width: int | None = positive(None)
    """Channels of the stem. None takes it from the weights, or is 64 without any."""
    style: Style | None = None
    """Where a block strides, and how pixels are normalised. None takes it from the weights' source."""
    frozen_stages: int = between(1, -1, 4)
    """Pretrained stages that do not train: -1 none, 0 the stem, 1 the stem and stage 1, and so on."""
    build: Callable[..., Any] | None = None
    """Replaces the ResNet: `build(rngs)` returns an NNX module that maps normalised images to three
    feature maps, of strides 8, 16 and 32. Needs `weights=None`."""

    def _check(self) -> None:
        require(
            self.build is None or self.weights is None,
            "model.backbone.build loads its own weights: set model.backbone.weights to None.",
        )

    @property
    def resolved_style(self) -> Style:
        """`style`, or else what the name of the weights says: Caffe models are named as such."""
        name = (self.weights or "").replace("\\", "/").rsplit("/", 1)[-1].lower()
        is_caffe = any(word in name for word in ("msra", "caffe", "detectron"))
        return self.style or ("caffe" if is_caffe else "pytorch")

    @property
    def pixels(self) -> PixelStatistics:
        return CAFFE_PIXELS if self.resolved_style == "caffe" else PYTORCH_PIXELS


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(Validated):
    """The network: backbone, feature pyramid and head."""

    _prefix = "model."

    num_classes: int = positive(80)
    """Training sets this from the data set."""
    backbone: BackboneConfig = BackboneConfig()
    channels: int = positive(256)
    """Width of the feature pyramid and the head."""
    tower_depth: int = positive(4)
    """Convolutions in each of the head's two towers."""
    norm_groups: int = positive(32)
    """Groups of each GroupNorm."""
    norm_epsilon: float = positive(1e-5)
    head_init_std: float = positive(0.01)
    initial_class_probability: float = between(0.02, 1e-9, 1 - 1e-9)
    initial_distance: float = positive(4.0)
    """The first predicted distance from a point to each edge, in strides."""
    initial_prior_mean: float = 0.0
    initial_prior_sigma: float = positive(1.0)
    center_prior: Literal["per_class", "shared", "fixed", "none"] = "per_class"
    """Learn a centre prior per class, learn one for all, keep the initial one, or weigh points alike."""
    objectness: bool = True
    """Whether the head predicts objectness. Without, it is 1 everywhere."""
    convolution: Convolution = "auto"
    """XLA's own, or matrix products. "auto" is matrix products on a CPU and XLA's elsewhere."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """What the network computes in. Parameters, outputs and the loss are always float32."""

    def _check(self) -> None:
        require(
            self.channels % self.norm_groups == 0,
            f"model.channels ({self.channels}) must be a multiple of model.norm_groups ({self.norm_groups}).",
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossConfig(Validated):
    """The loss. docs/method.md has the equations, and the signatures of the replaceable terms."""

    _prefix = "loss."

    pos_weight: float = at_least(0.25, 0)
    neg_weight: float = at_least(0.75, 0)
    center_weight: float = at_least(0.75, 0)
    box_weight: float = at_least(5.0, 0)
    """The paper's lambda: the location confidence is exp(-box_weight * box loss)."""
    confidence_gain: float = 3.0
    """The paper's 1 / tau: a point's positive weight grows as exp(confidence_gain * confidence)."""
    confidence: Literal["both", "class", "location"] = "both"
    """Which confidence decides the positive weights."""
    focal_gamma: float = at_least(2.0, 0)
    """The power of the score in the negative term."""
    force_topk: bool = False
    """Give a box that holds no point its `topk` points of highest prior."""
    topk: int = positive(9)
    log_floor: float = -100.0
    """The least value of a logarithm, which is what a box without a point costs."""
    epsilon: float = positive(1e-12)
    """The least value of a divisor."""
    boxes_per_chunk: int = positive(4)
    """Boxes of an image that are worked on at once. It changes speed and memory, not the result."""
    positive_term: Callable[..., Any] | None = None
    """Replaces the cost of one box."""
    negative_term: Callable[..., Any] | None = None
    """Replaces the cost of each point and class as background."""
    box_loss: Callable[..., Any] | None = None
    """Replaces 1 - GIoU."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeConfig(Validated):
    """From the head's maps to detections."""

    _prefix = "decode."

    score_threshold: float = between(0.05, 0, 1)
    """A candidate's class probability, before objectness, must be above this."""
    candidates_per_level: int = positive(1000)
    iou_threshold: float = between(0.6, 0, 1)
    """A box is suppressed by a better one of its class that overlaps it by more than this."""
    max_detections: int = positive(100)
