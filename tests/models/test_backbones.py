"""Any NNX module as the backbone, under a pyramid of any strides."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import autoassign_jax as aa
from autoassign_jax.config.records import with_fields
from tests.weights.detectors import TINY

IMAGES = np.zeros((1, 96, 160, 3), np.uint8)


class Sampler(nnx.Module):
    """Plain convolutions that leave their dtype open. It states what it is given."""

    def __init__(self, rngs, strides=(8, 16, 32), spec=None):
        self.convs = nnx.List([nnx.Conv(3, 4, (s, s), s, padding="VALID", rngs=rngs) for s in strides])
        self.spec, self.channels = spec, "of no meaning to the package"

    def __call__(self, x):
        return [conv(x) for conv in self.convs]


class FixedSize(nnx.Module):
    """Like a vision transformer with a position table for 64 x 64 pixels."""

    def __init__(self, rngs):
        self.sampler, self.table = Sampler(rngs), nnx.Param(jnp.zeros((1, 8, 8, 4)))

    def __call__(self, x):
        first, *rest = self.sampler(x)
        return [first + self.table[...], *rest]


def model_of(build=None, **fields):
    config = with_fields(TINY, {"backbone.build": build, "convolution": "xla"} | fields)
    return aa.AutoAssign(config, rngs=nnx.Rngs(0))


def level_sizes(model, images=IMAGES):
    return [x.shape[1:3] for x in jax.eval_shape(model, images).cls_logits]


@pytest.mark.parametrize(
    "strides", [(4, 8, 16, 32), (8, 16, 32), (16,), (4, 32, 128), (64,), (4, 8, 16, 32, 64, 128)]
)
def test_a_resnet_gives_a_level_for_each_stride(strides):
    assert level_sizes(model_of(strides=strides)) == [(-(-96 // s), -(-160 // s)) for s in strides]


@pytest.mark.parametrize(
    ("own", "spec", "strides", "sizes"),
    [
        ((8, 16, 32), None, (16, 32), [(6, 10), (3, 5)]),
        ((4, 8), None, (4, 8, 16), [(24, 40), (12, 20), (6, 10)]),
        ((2, 4, 8), aa.BackboneSpec(strides=(2, 4, 8)), (8, 16), [(12, 20), (6, 10)]),
        ((7, 14), aa.BackboneSpec(strides=(7, 14), channels=(4, 4)), (7, 28), [(13, 22), (3, 6)]),
    ],
)
def test_the_pyramid_takes_the_maps_that_its_strides_need(own, spec, strides, sizes):
    assert level_sizes(model_of(functools.partial(Sampler, strides=own, spec=spec), strides=strides)) == sizes


@pytest.mark.parametrize(
    ("own", "spec", "message"),
    [
        ((4, 8, 16), None, r"maps of the strides \(8, 16, 32\).*\(1, 32, 32, 4\).*BackboneSpec"),
        ((8, 16), aa.BackboneSpec(strides=(8, 32), channels=(4, 4)), r"model\.strides is.*\(8, 32\)"),
        ((16, 32), aa.BackboneSpec(strides=(8, 16), channels=(4, 4)), r"maps of the strides \(8, 16\)"),
        ((8, 16), aa.BackboneSpec(strides=(8, 16), channels=(4, 9)), r"and the channels \(4, 9\)"),
    ],
)
def test_maps_that_do_not_fit_the_stated_strides_get_a_message(own, spec, message):
    with pytest.raises(aa.InputError, match=message):
        level_sizes(model_of(functools.partial(Sampler, strides=own, spec=spec)))


def test_the_head_refuses_levels_that_are_not_those_of_its_config():
    with pytest.raises(aa.InputError, match=r"8 channels for each of the strides \(8, 16, 32, 64, 128\)"):
        aa.Head(TINY, rngs=nnx.Rngs(0))([jnp.zeros((1, 4, 4, 8))] * 5)


def test_a_backbone_gets_pixels_normalised_as_it_states():
    spec = aa.BackboneSpec(pixel_mean=(10, 20, 30), pixel_std=(1, 2, 4))
    model = model_of(functools.partial(Sampler, spec=spec), **{"backbone.style": "caffe"})
    assert model.normalize(np.uint8([[[[11, 24, 42]]]]), None).ravel().tolist() == [1, 2, 3]


def test_mixed_precision_reaches_every_convolution_of_a_plain_backbone():
    text = jax.jit(model_of(Sampler, dtype="bfloat16")).lower(IMAGES).as_text()
    dtypes = re.findall(r"stablehlo\.convolution.*x(\w+)>", text)
    assert len(dtypes) > 3 and set(dtypes) == {"bf16"}


def test_a_backbone_for_one_size_is_built_saved_and_loaded_at_that_size(tmp_path):
    resize = aa.ResizeConfig(short_side=64, long_side=64, pad_multiple=64)
    config = with_fields(aa.Config(model=TINY), {"model.backbone.build": FixedSize, "data.resize": resize})
    aa.Detector(aa.build_model(config, ["a"]), ["a"], resize=resize).save(tmp_path)
    model = aa.Detector.load(tmp_path, config=config.model).model
    assert level_sizes(model, IMAGES[:, :64, :64])[0] == (8, 8)
    for other_size in (lambda: level_sizes(model), lambda: model_of(FixedSize)):
        with pytest.raises(aa.InputError, match=r"fails on images of \d+ x \d+.*pad_multiple"):
            other_size()


def test_what_is_no_module_is_refused():
    with pytest.raises(aa.InputError, match="must return an NNX module"):
        model_of(lambda rngs: jnp.tanh)
