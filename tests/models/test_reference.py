"""The network against mmdetection: its features, its tensors and how they start."""

import ast
import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

from autoassign_jax import AutoAssign, BackboneConfig, Config, Detector, ModelConfig, build_model, load_config
from autoassign_jax.mmdet.names import to_mmdet
from autoassign_jax.mmdet.pth import read_pth
from autoassign_jax.models.tensors import blank_model, tensors_of
from tests.losses.cases import FIELDS
from tests.weights.detectors import GOLDEN, TINY, assert_same_tensors, padded


def check_features(checkpoint, convolution):
    case = np.load(checkpoint.with_suffix(".npz"))
    model = Detector.load(checkpoint, config=ModelConfig(convolution=convolution)).model

    def features(model, images, sizes):
        x = model.normalize(images, sizes)
        stages = model.backbone(x)
        found = {"network_input": x} | {f"backbone_c{i}": x for i, x in enumerate(stages, 3)}
        found |= {f"fpn_p{i}": x for i, x in enumerate(model.neck(stages), 3)}
        outputs = model(images, sizes)
        return found | {f"{name}_{i}": x for name in FIELDS for i, x in enumerate(getattr(outputs, name))}

    for name, got in nnx.jit(features)(model, padded(case["image"]), case["image_shape"]).items():
        np.testing.assert_allclose(
            got, case[name], rtol=0, atol=3e-5 * np.abs(case[name]).max() + 1e-9, err_msg=name
        )


@pytest.mark.parametrize(("name", "convolution"), [("tiny_caffe", "xla"), ("tiny_pytorch", "matmul")])
def test_the_committed_checkpoints_give_mmdetections_features(name, convolution):
    check_features(GOLDEN / f"{name}.pth", convolution)


@pytest.mark.slow
@pytest.mark.parametrize("convolution", ["xla", "matmul"])
def test_the_larger_checkpoint_gives_mmdetections_features(shared, convolution):
    check_features(shared("golden/model_small.pth"), convolution)


def test_the_legacy_format_gives_the_same_detector(shared):
    new, old = (Detector.load(shared(f"golden/model_small{kind}.pth")) for kind in ("", "_legacy"))
    assert_same_tensors(tensors_of(old.model), tensors_of(new.model))
    for saved in (new, old):
        config, backbone = saved.model.config, saved.model.config.backbone
        assert (backbone.depth, backbone.width, backbone.style) == (50, 4, "caffe")
        assert (config.channels, config.tower_depth, config.norm_groups) == (64, 2, 32)
        assert saved.class_names == ("ant", "bee", "cat")


def test_a_checkpoint_converts_back_to_itself():
    path = GOLDEN / "tiny_caffe.pth"
    assert_same_tensors(to_mmdet(Detector.load(path).model), read_pth(path)["state_dict"])


def test_the_recipe_has_the_official_tensors():
    model = blank_model(load_config("autoassign_1x").model)
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, bool), model)
    lines = (line.split(" ", 1) for line in (GOLDEN / "official_state_dict.txt").read_text().splitlines())
    official = {name: ast.literal_eval(shape) for name, shape in lines}
    assert {name: list(x.shape) for name, x in to_mmdet(zeros).items()} == official


def test_the_recipe_starts_as_the_reference_does():
    recipe = load_config("autoassign_1x").model
    narrow = dataclasses.replace(recipe, backbone=BackboneConfig(weights=None, depth=18, width=16))
    state = to_mmdet(build_model(Config(model=narrow), tuple(map(str, range(80)))))
    constants = {"conv_cls.bias": np.log(0.02 / 0.98), "conv_reg.bias": 4, ".scale": 1, ".sigma": 1}
    for name, x in state.items():
        if x.ndim < 4:
            value = next(
                (v for end, v in constants.items() if name.endswith(end)), float(name.endswith(".weight"))
            )
            np.testing.assert_allclose(x, value, rtol=1e-6, err_msg=name)
            continue
        fan_in, fan_out = x[0].size, x[:, 0].size
        std = {"backbone": (2 / fan_out) ** 0.5, "neck": fan_in**-0.5, "bbox_head": 0.01}[name.split(".")[0]]
        assert abs(x.mean() / std) < 4 / x.size**0.5 and abs(x.std() / std - 1) < 4 / x.size**0.5, name
        assert (np.abs(x).max() <= 3**0.5 * std) == name.startswith("neck"), f"{name}: uniform or normal"


def test_the_seed_alone_decides_the_initial_weights():
    def kernels(model):
        return {name: x for name, x in tensors_of(model).items() if x.ndim == 4}

    first, other = (kernels(build_model(Config(model=TINY, seed=seed), ("a", "b", "c"))) for seed in (5, 6))
    assert_same_tensors(kernels(AutoAssign(TINY, rngs=nnx.Rngs(5))), first)
    assert len({x.tobytes() for x in (*first.values(), *other.values())}) == 2 * len(first)
