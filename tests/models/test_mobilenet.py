"""MobileNetV4 with the hub's weights, against timm."""

import numpy as np
import pytest
from flax import nnx

import autoassign_jax as aa
from autoassign_jax.config.records import with_fields
from autoassign_jax.models.tensors import names_of

pytestmark = pytest.mark.slow

IMAGE = np.random.default_rng(0).integers(0, 256, (1, 70, 99, 3), np.uint8)
TIMM = {
    (1, 18, 25, 32): (217.6450, 94.6868),
    (1, 9, 13, 64): (149.9744, -26.9450),
    (1, 5, 7, 96): (345.7640, -350.7685),
    (1, 3, 4, 960): (1.2510, -1.1250),
}
"""Of each map that timm 1.0.27 gives for the image: its norm, and its product with a random direction."""


def build(**fields):
    return aa.build_model(with_fields(aa.load_config("finetune"), {"init_head": None} | fields), ["cat"])


@pytest.mark.parametrize("convolution", ["xla", "matmul"])
def test_its_maps_are_timms(convolution):
    model = build(**{"model.strides": (4, 8, 16, 32), "model.convolution": convolution})
    maps = nnx.jit(lambda network: network.backbone(network.normalize(IMAGE)))(model)
    for x, (shape, (norm, product)) in zip(map(np.float64, maps), TIMM.items(), strict=True):
        direction = np.random.default_rng(1).standard_normal(shape)
        assert (np.linalg.norm(x), np.vdot(x, direction)) == pytest.approx((norm, product), abs=2e-4 * norm)


@pytest.mark.parametrize("frozen_stages", [-1, 1])
def test_its_depthwise_kernels_train_only_if_no_stage_is_frozen(frozen_stages):
    trained = names_of(build(**{"model.backbone.frozen_stages": frozen_stages}), nnx.Param)
    assert "backbone.stages.2.0.expand.conv.kernel" in trained
    assert ("backbone.stages.2.0.within.conv.kernel" in trained) == (frozen_stages == -1)
