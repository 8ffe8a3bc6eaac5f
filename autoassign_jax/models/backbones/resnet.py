# MOVED
# ruff: noqa
from autoassign_jax.models.resnet import BLOCKS_PER_STAGE
from autoassign_jax.models.resnet import STAGE_STRIDES
from autoassign_jax.models.resnet import BOTTLENECK_DEPTHS
from autoassign_jax.models.resnet import BOTTLENECK_EXPANSION
from autoassign_jax.models.resnet import ResNet
