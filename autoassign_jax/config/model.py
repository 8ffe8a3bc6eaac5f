"""The network. The defaults are mmdetection's."""

import dataclasses
import itertools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self

from autoassign_jax.config.fields import (
    AUTO,
    OrAuto,
    Validated,
    at_least,
    between,
    non_empty,
    positive,
    such_that,
)
from autoassign_jax.errors import require

CAFFE_RESNET_50 = "https://download.openmmlab.com/pretrain/third_party/resnet50_msra-5891d200.pth"
STRIDES = (8, 16, 32, 64, 128)
"""The pixels between neighbouring points on mmdetection's levels, P3 to P7."""
FINEST_STRIDE = 4
HEAD_WIDTH = 64
"""The channels of one attention head, in DINOv2 of every size."""

Style = Literal["caffe", "pytorch"]
Depth = Literal[18, 34, 50, 101]
Convolution = Literal["auto", "xla", "matmul"]

DEFAULT_DEPTH: Depth = 50
DEFAULT_WIDTH = 64


class PixelStatistics(NamedTuple):
    """How a backbone wants its input: channel order first, then (pixel - mean) / std."""

    bgr: bool
    mean: tuple[float, float, float]
    std: tuple[float, float, float]


CAFFE_PIXELS = PixelStatistics(bgr=True, mean=(102.9801, 115.9465, 122.7717), std=(1.0, 1.0, 1.0))
PYTORCH_PIXELS = PixelStatistics(bgr=False, mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375))


def check_strides(strides: Sequence[int], field: str, *, finest: int = FINEST_STRIDE) -> None:
    """Raise `InputError` unless these can be the strides of a pyramid."""
    are_whole = len(strides) and all(isinstance(stride, numbers.Integral) for stride in strides)
    require(
        are_whole
        and strides[0] >= finest
        and all(0 < fine < coarse and coarse % fine == 0 for fine, coarse in itertools.pairwise(strides)),
        f"{field} must be whole numbers from {finest} up, each a larger multiple of the one before, such as "
        f"(8, 16, 32), not {strides!r}.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackboneSpec(Validated):
    """What a backbone of your own says about itself, as its attribute `spec`. Every field is optional.

    Attributes:
        strides: The stride of each map that it returns, finest first. Without them, the maps must have the
            strides 8, 16 and 32, or the first of `ModelConfig.strides`.
        channels: The channels of each map. Without them, the module is traced to find out.
        pixel_mean: What is subtracted from red, green and blue, which run from 0 to 255. Without it, the
            pixels are normalised as `BackboneConfig.style` says.
        pixel_std: What they are then divided by. It goes together with `pixel_mean`.

    Example:
        >>> class Patches(nnx.Module):
        ...     spec = BackboneSpec(strides=(16,), channels=(64,), pixel_mean=[0] * 3, pixel_std=[255] * 3)
        ...     def __init__(self, rngs):
        ...         self.conv = nnx.Conv(3, 64, (16, 16), strides=16, rngs=rngs)
        ...     def __call__(self, x):
        ...         return [self.conv(x)]
        >>> config = ModelConfig(backbone=BackboneConfig(weights=None, build=Patches), strides=(16, 32))
    """

    _prefix = "BackboneSpec."

    strides: tuple[int, ...] | None = None
    channels: tuple[int, ...] | None = such_that(None, lambda counts: min(counts, default=0) > 0, "above 0")
    pixel_mean: tuple[float, float, float] | None = None
    pixel_std: tuple[float, float, float] | None = such_that(None, lambda stds: min(stds) > 0, "above 0")

    def _check(self) -> None:
        if self.strides is not None:
            check_strides(self.strides, "BackboneSpec.strides", finest=1)
        require(
            not (self.strides and self.channels) or len(self.strides) == len(self.channels),
            f"BackboneSpec needs as many channels as strides, not {self.channels} and {self.strides}.",
        )
        require(
            (self.pixel_mean is None) == (self.pixel_std is None),
            "BackboneSpec.pixel_mean and pixel_std go together. Give both or neither.",
        )

    @property
    def pixels(self) -> PixelStatistics | None:
        if self.pixel_mean is None or self.pixel_std is None:
            return None
        return PixelStatistics(bgr=False, mean=self.pixel_mean, std=self.pixel_std)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ViTConfig(Validated):
    """A DINOv2 backbone: its vision transformer (ViT), and the ResNet beside it that adds fine detail.

    Attributes:
        trained_blocks: How many of the transformer's last blocks train. With 0 it is frozen, and with all
            its embedding trains too.
        detail_weights: The pretrained ResNet whose first two stages give the detail. None trains them from
            scratch.
        blocks: The number of blocks. It is taken from the weights, and is None for a ResNet backbone.
        width: The channels of a token. It is taken from the weights.
        swiglu: Whether the MLPs are gated, as in the giant model. It is taken from the weights.

    Example:
        >>> partly_trained = BackboneConfig(weights="facebook/dinov2-small", vit=ViTConfig(trained_blocks=2))
    """

    _prefix = "model.backbone.vit."

    trained_blocks: int = at_least(0, 0)
    detail_weights: str | None = non_empty("timm/resnet18.a1_in1k")
    blocks: int | None = positive(None)
    width: int | None = such_that(
        None, lambda x: x > 0 and x % HEAD_WIDTH == 0, f"a multiple of {HEAD_WIDTH}"
    )
    swiglu: bool = False

    def _check(self) -> None:
        require(
            (self.blocks is None) == (self.width is None),
            f"model.backbone.vit.blocks ({self.blocks}) and model.backbone.vit.width ({self.width}) go "
            "together. Leave both to the weights.",
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackboneConfig(Validated):
    """The backbone: a ResNet, MobileNetV4, DINOv2, or a network of your own.

    The weights decide which. With DINOv2, the fields of the ResNet are those of the one beside it.

    Attributes:
        weights: The pretrained weights, as a Hugging Face hub name, a URL or a file. `NAME@REVISION` picks a
            commit. None trains from scratch, with GroupNorm in place of frozen batch norm.
        family: The kind of convolutional network. Weights overrule it. MobileNet has one depth and width.
        depth: The number of layers. None takes it from the weights, or is 50 without any.
        width: The channels of the stem. None takes them from the weights, or is 64 without any.
        style: Where a block strides, and how pixels are normalised. None takes it from the weights' source.
        frozen_stages: Which pretrained stages do not train: -1 is none, 0 the stem, 1 the stem and stage 1,
            and so on. From 0 on, MobileNet's depthwise kernels do not train either.
        vit: The settings of a DINOv2 backbone.
        build: A backbone of your own. `build(rngs)` returns an NNX module that maps normalised images to
            feature maps, and loads its own weights, so `weights` must be None.

    Example:
        >>> pretrained = BackboneConfig(weights="timm/resnet18.a1_in1k", frozen_stages=2)
        >>> from_scratch = BackboneConfig(weights=None, depth=18, width=16)
    """

    _prefix = "model.backbone."

    weights: str | None = CAFFE_RESNET_50
    family: Literal["resnet", "mobilenet"] = "resnet"
    depth: Depth | None = None
    width: int | None = positive(None)
    style: Style | None = None
    frozen_stages: int = between(1, -1, 4)
    vit: ViTConfig = ViTConfig()
    build: Callable[..., Any] | None = None

    def _check(self) -> None:
        require(
            self.build is None or self.weights is None,
            "model.backbone.build loads its own weights: set model.backbone.weights to None.",
        )

    @property
    def has_batch_norm(self) -> bool:
        """Pretrained networks come with frozen batch norm. One that trains from scratch needs GroupNorm."""
        return self.weights is not None and not (self.vit.blocks and self.vit.detail_weights is None)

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
    """The network: a backbone, a feature pyramid (FPN) and a head.

    Attributes:
        num_classes: The number of classes. Training sets it from the data set.
        backbone: The network that extracts the features.
        strides: The stride of each pyramid level, finest first. A stride of 4 helps with small objects.
        point_offset: Where a level's points lie in their cells, in strides. AutoAssign has 0, and DW 0.5.
        channels: The width of the pyramid and the head.
        tower_depth: The number of convolutions in each of the head's two towers.
        norm: The norm in the towers. GroupNorm takes its statistics from the whole image, padding included.
            LayerNorm takes them from the channels of each point, so its sums also fit in float16.
        norm_groups: The number of groups of each GroupNorm.
        norm_epsilon: What every norm layer adds to the variance.
        head_init_std: The standard deviation of the head's initial kernels.
        initial_class_probability: What the untrained head predicts for every class.
        initial_distance: What it predicts as the distance from a point to each edge, in strides.
        initial_prior_mean: The centre prior's first offset from a box's centre, in strides.
        initial_prior_sigma: The centre prior's first width, in strides.
        center_prior: Whether to learn a centre prior for each class, learn one for all, keep the initial
            one, or weigh all points of a box alike.
        objectness: Whether the head predicts objectness. Without, it is 1 everywhere.
        convolution: How convolutions are computed. "xla" uses XLA's convolution, and "matmul" uses Winograd
            matrix products, which are faster on a CPU. "auto" chooses by the device.
        dtype: "bfloat16" turns on mixed precision. Parameters, outputs and the loss stay float32.
        matmul_precision: By default, a GPU multiplies float32 as TF32, and a TPU as bfloat16. "highest" asks
            for full float32, which is slower. A CPU always gives that.

    Example:
        >>> small_objects = ModelConfig(strides=(4, 8, 16, 32), channels=128, dtype="bfloat16")
    """

    _prefix = "model."

    num_classes: int = positive(80)
    backbone: BackboneConfig = BackboneConfig()
    strides: OrAuto[tuple[int, ...]] = STRIDES
    point_offset: float = between(0.0, 0, 1)
    channels: int = positive(256)
    tower_depth: int = positive(4)
    norm: Literal["group", "layer"] = "group"
    norm_groups: int = positive(32)
    norm_epsilon: float = positive(1e-5)
    head_init_std: float = positive(0.01)
    initial_class_probability: float = between(0.02, 1e-9, 1 - 1e-9)
    initial_distance: float = positive(4.0)
    initial_prior_mean: float = 0.0
    initial_prior_sigma: float = positive(1.0)
    center_prior: Literal["per_class", "shared", "fixed", "none"] = "per_class"
    objectness: bool = True
    convolution: Convolution = "auto"
    dtype: Literal["float32", "bfloat16"] = "float32"
    matmul_precision: Literal["default", "highest"] = "default"

    def _check(self) -> None:
        if self.strides != AUTO:
            check_strides(self.strides, "model.strides")
        require(
            self.norm == "layer" or self.channels % self.norm_groups == 0,
            f"model.channels ({self.channels}) must be a multiple of model.norm_groups ({self.norm_groups}).",
        )

    def resolved(self) -> Self:
        """The same architecture, with nothing left to a default or to the name of a file."""
        backbone = dataclasses.replace(self.backbone, style=self.backbone.resolved_style)
        if backbone.build is None and backbone.family == "resnet":
            depth, width = backbone.depth or DEFAULT_DEPTH, backbone.width or DEFAULT_WIDTH
            backbone = dataclasses.replace(backbone, depth=depth, width=width)
        return dataclasses.replace(self, backbone=backbone)
