"""Small detectors for the tests of weights and exports."""

from pathlib import Path

import jax
import numpy as np
from flax import nnx

from autoassign_jax import AutoAssign, BackboneConfig, DecodeConfig, Detector, ModelConfig, ResizeConfig
from autoassign_jax.config.records import with_fields
from autoassign_jax.mmdet.pth import read_pth, write_pth
from autoassign_jax.models.tensors import fill, tensors_of

GOLDEN = Path(__file__).parents[1] / "golden"
TINY = ModelConfig(
    num_classes=3,
    backbone=BackboneConfig(weights=None, depth=18, width=2, style="pytorch"),
    channels=8,
    tower_depth=1,
    norm_groups=2,
)


def tiny_detector(seed=0, **fields):
    """No two of its tensors are alike. `fields` are dotted names of its ModelConfig."""
    model = AutoAssign(with_fields(TINY, fields), rngs=nnx.Rngs(seed))
    rng = np.random.default_rng(seed)
    fill(
        model,
        {
            k: x + rng.normal(0, 0.1, x.shape) if x.dtype == np.float32 else x
            for k, x in tensors_of(model).items()
        },
    )
    resize, decode = (
        ResizeConfig(short_side=64, long_side=90),
        DecodeConfig(score_threshold=0.01, max_detections=20),
    )
    return Detector(model, ("<script>", "猫", "it's"), category_ids=(7, "b", 0), resize=resize, decode=decode)


def assert_same_tensors(got, want):
    assert got.keys() == want.keys()
    for name in want:
        np.testing.assert_array_equal(got[name], want[name], err_msg=name, strict=True)


def padded(image):
    """A batch of this one image, padded to a multiple of 32 as mmdetection does."""
    return np.pad(image, [(0, -side % 32) for side in image.shape[:2]] + [(0, 0)])[None]


def edited_checkpoint(folder, edit, source="tiny_pytorch.pth"):
    checkpoint = read_pth(GOLDEN / source)
    edit(checkpoint)
    write_pth(folder / "edited.pth", checkpoint)
    return folder / "edited.pth"


class Doubled(nnx.Variable):
    """A kind of variable that the package does not know."""


class OwnBackbone(nnx.Module):
    """Holds every kind of state that NNX allows."""

    def __init__(self, rngs):
        self.convs = nnx.List([nnx.Linear(3, 4, rngs=rngs)] * 2)  # shared
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.half = nnx.Param(jax.device_put(np.ones(4, jax.numpy.bfloat16)))
        self.tree = Doubled({"flags": np.array([True, False]), "steps": 3})
        self.plain = jax.device_put(np.arange(3, dtype=np.int32))

    def __call__(self, x):
        x = self.dropout(self.norm(self.convs[0](x)))
        return [x[:, ::stride, ::stride] for stride in (8, 16, 32)]
