"""The detector's network, from pixels to the head's maps, with its learned centre prior."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Int, Real

from autoassign_jax.config.model import ModelConfig
from autoassign_jax.errors import require
from autoassign_jax.models.fpn import FPN
from autoassign_jax.models.head import Head
from autoassign_jax.models.initializers import constant
from autoassign_jax.models.layers import Map
from autoassign_jax.models.resnet import ResNet
from autoassign_jax.structures import STRIDES, CenterPrior, HeadOutputs

Images = Real[Array | np.ndarray, "batch height width 3"]
ImageSizes = Int[Array | np.ndarray, "batch 2"]


class AutoAssign(nnx.Module):
    """AutoAssign (Zhu et al., 2020), with random weights: `train` and `Detector.load` fill them."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        build = config.backbone.build
        self.backbone = ResNet(config, rngs=rngs) if build is None else build(rngs)
        self.neck = FPN(_stage_channels(self.backbone), config, rngs=rngs)
        self.head = Head(config, rngs=rngs)
        if rows := {"per_class": config.num_classes, "shared": 1}.get(config.center_prior):
            self.prior_mean = nnx.Param(constant((rows, 2), config.initial_prior_mean))
            self.prior_sigma = nnx.Param(constant((rows, 2), config.initial_prior_sigma))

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
        self, images: Images, image_sizes: ImageSizes | None = None, *, remat: bool = False
    ) -> HeadOutputs:
        """Run the network.

        Args:
            images: RGB in 0..255, of any real dtype.
            image_sizes: Each image's height and width. What lies outside is zero after normalisation.
            remat: Recompute activations in the backward pass instead of keeping them.
        """
        require(
            images.ndim == 4 and images.shape[-1] == 3,
            f"AutoAssign takes RGB images of shape (batch, height, width, 3), not {images.shape}.",
        )
        x = self._normalize(images, image_sizes)
        with jax.named_scope("backbone"):
            stages = self.backbone(x, remat=remat) if isinstance(self.backbone, ResNet) else self.backbone(x)
        with jax.named_scope("neck"):
            levels = self.neck(stages)
        with jax.named_scope("towers"):
            return self.head(levels, remat=remat)

    def _normalize(self, images: Images, image_sizes: ImageSizes | None) -> Map:
        pixels = self.config.backbone.pixels
        x = jnp.asarray(images[..., ::-1] if pixels.bgr else images).astype(jnp.float32)
        x = (x - jnp.array(pixels.mean, x.dtype, ndmin=4)) / jnp.array(pixels.std, x.dtype, ndmin=4)
        if image_sizes is not None:
            sizes = jnp.asarray(image_sizes)
            rows = jnp.arange(x.shape[1])[None] < sizes[:, :1]
            columns = jnp.arange(x.shape[2])[None] < sizes[:, 1:]
            x = jnp.where(rows[:, :, None, None] & columns[:, None, :, None], x, 0)
        return x.astype(self.config.dtype)


def _stage_channels(backbone: nnx.Module) -> list[int]:
    """Ask the backbone, without running it, how many channels its three maps have."""
    side = STRIDES[-1]
    graph, state = nnx.split(backbone)
    stages = jax.eval_shape(lambda state: nnx.merge(graph, state)(jnp.zeros((1, side, side, 3))), state)
    shapes = [x.shape for x in jax.tree.leaves(stages)]
    require(
        [shape[:-1] for shape in shapes] == [(1, side // stride, side // stride) for stride in STRIDES[:3]],
        f"model.backbone.build: the module must return three NHWC maps, of strides 8, 16 and 32. "
        f"For an image of {side} x {side} it gave the shapes {shapes}.",
    )
    return [shape[-1] for shape in shapes]
