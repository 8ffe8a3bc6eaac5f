"""The detector's network, from pixels to the head's maps, with its learned centre prior."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from autoassign_jax.config.fields import without_auto
from autoassign_jax.config.model import ModelConfig
from autoassign_jax.geometry import Grid
from autoassign_jax.models.backbone import build_backbone
from autoassign_jax.models.dinov2 import Dinov2
from autoassign_jax.models.features import FeatureExtractor
from autoassign_jax.models.fpn import FPN
from autoassign_jax.models.head import Head
from autoassign_jax.models.layers import Images, ImageSizes, Normalization
from autoassign_jax.ops.compiler import matmul_precision
from autoassign_jax.ops.initializers import full
from autoassign_jax.ops.layers import Map
from autoassign_jax.structures import CenterPrior, HeadOutputs, WithFeatures


class AutoAssign(nnx.Module):
    """The AutoAssign network (Zhu et al., 2020): a backbone, a feature pyramid and a head.

    Its weights are random, whatever `config.backbone.weights` says, so no stage is frozen. `build_model`
    gives the network with its pretrained backbone, and `Detector.load` a trained one.

    Args:
        config: The architecture.
        rngs: The source of the initial weights.
        image_shape: A padded height and width at which to trace a custom backbone that takes one size only.

    Attributes:
        config: The architecture.
        prior: The centre prior of each class.
        grid: Where the points of its outputs lie.
    """

    def __init__(
        self, config: ModelConfig, *, rngs: nnx.Rngs, image_shape: tuple[int, int] | None = None
    ) -> None:
        self.config = config = without_auto(config)
        self.backbone, self.interface = build_backbone(config, rngs, image_shape)
        self.normalize = Normalization(self.interface.pixels, config.dtype)
        self.neck = FPN(self.interface.channels, config, stage_strides=self.interface.strides, rngs=rngs)
        self.head = Head(config, rngs=rngs)
        if config.center_prior in ("per_class", "shared"):
            rows = config.num_classes if config.center_prior == "per_class" else 1
            self.prior_mean = nnx.Param(full((rows, 2), config.initial_prior_mean))
            self.prior_sigma = nnx.Param(full((rows, 2), config.initial_prior_sigma))

    @property
    def grid(self) -> Grid:
        """Where the points of its outputs lie."""
        return self.head.grid

    @property
    def prior(self) -> CenterPrior:
        """The centre prior of each class. With `center_prior="none"` it is infinitely wide."""
        config = self.config
        if config.center_prior in ("fixed", "none"):
            sigma = config.initial_prior_sigma if config.center_prior == "fixed" else np.inf
            values = jnp.float32(config.initial_prior_mean), jnp.float32(sigma)
        else:
            values = self.prior_mean[...], self.prior_sigma[...]
        return CenterPrior(*(jnp.broadcast_to(value, (config.num_classes, 2)) for value in values))

    def __call__(
        self, images: Images | WithFeatures, image_sizes: ImageSizes | None = None, *, remat: bool = False
    ) -> HeadOutputs:
        """Run the network.

        Args:
            images: RGB from 0 to 255, of any real dtype, in the shape (batch, height, width, 3).
            image_sizes: Each image's height and width. What lies outside is zero after normalisation.
            remat: Gradient checkpointing: recompute activations in the backward pass, to save memory.
        """
        x: Map | WithFeatures
        if isinstance(images, WithFeatures):
            x = images._replace(pixels=self.normalize(images.pixels, image_sizes))
        else:
            x = self.normalize(images, image_sizes)
        with matmul_precision(self.config.matmul_precision):
            with jax.named_scope("backbone"):
                stages = self.interface.run(self.backbone, x, remat=remat)
            with jax.named_scope("neck"):
                levels = self.neck(stages)
            with jax.named_scope("towers"):
                return self.head(levels, remat=remat)

    def freeze_pretrained(self) -> None:
        """Stop training the stages that the config calls frozen. It is for a backbone with loaded weights."""
        self.interface.freeze_pretrained(self.backbone)

    def feature_extractor(self) -> FeatureExtractor | None:
        """What computes the backbone's frozen features for a cache, or None if it has no such features."""
        if isinstance(self.backbone, Dinov2) and self.backbone.feature_widths:
            return FeatureExtractor(self.backbone, self.normalize)
        return None
