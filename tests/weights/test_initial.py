import json
import logging
import re
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from huggingface_hub import constants

from autoassign_jax import AutoAssign, BackboneConfig, Config, InputError, build_model
from autoassign_jax.config.records import with_fields
from autoassign_jax.mmdet.names import to_mmdet
from autoassign_jax.mmdet.pth import read_pth, write_pth
from autoassign_jax.models.layers import Frozen
from autoassign_jax.models.tensors import names_of, tensors_of
from autoassign_jax.weights import hub
from autoassign_jax.weights.backbone import read_backbone
from tests.file_server import dead_url, serving
from tests.weights.detectors import GOLDEN, TINY, assert_same_tensors, edited_checkpoint, tiny_detector

DETECTOR = read_pth(GOLDEN / "tiny_pytorch.pth")["state_dict"]
RESNET = {k.removeprefix("backbone."): x for k, x in DETECTOR.items() if k.startswith("backbone.")}
CLASSIFIER = {"fc.weight": np.ones((5, 24), np.float32), "fc.bias": np.ones(5, np.float32)}


def start(weights, **fields):
    model = with_fields(TINY, {"backbone": BackboneConfig(weights=str(weights), **fields)})
    return build_model(Config(model=model), ("a", "b"))


def assert_has_the_resnet(model, style):
    backbone = model.config.backbone
    assert (backbone.depth, backbone.width, backbone.style, model.config.num_classes) == (18, 3, style, 2)
    state = to_mmdet(model)
    assert_same_tensors({k.removeprefix("backbone."): x for k, x in state.items() if "backbone" in k}, RESNET)


def transformers_name(name):
    name = re.sub(r"^(conv|bn)1", r"embedder.embedder.\1", name)
    name = re.sub(r"^layer(\d)", lambda m: f"encoder.stages.{int(m[1]) - 1}.layers", name)
    name = re.sub(r"(conv|bn)(\d)", lambda m: f"layer.{int(m[2]) - 1}.{m[1]}", name)
    name = name.replace("downsample.0", "shortcut.conv").replace("downsample.1", "shortcut.bn")
    return "resnet." + name.replace(".conv.", ".convolution.").replace(".bn.", ".normalization.")


@pytest.fixture
def hub_at(tmp_path, monkeypatch):
    """Points the hub's client at a local URL, with an empty cache."""

    def point(url):
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        assert huggingface_hub.hf_hub_url("a/b", "c").startswith(url)

    return point


@pytest.mark.parametrize("rename", [str, transformers_name, "backbone.{}".format, "module.{}".format])
def test_a_file_loads_under_each_librarys_names(tmp_path, rename):
    safetensors.numpy.save_file(
        {rename(k): x for k, x in RESNET.items()} | CLASSIFIER, tmp_path / "r.safetensors"
    )
    assert_has_the_resnet(start(tmp_path / "r.safetensors"), "pytorch")


def test_weights_like_the_recipes_load_from_a_url(tmp_path):
    """They are a Caffe model by name, count no batches, and have a bias in the stem."""
    state = {k: x for k, x in RESNET.items() if "num_batches" not in k} | {
        "conv1.bias": np.zeros(3, np.float32)
    }
    write_pth(tmp_path / "r.pth", {"state_dict": state})
    data = (tmp_path / "r.pth").read_bytes()
    name = "/resnet18_msra-5891d200.pth"  # which is not its hash
    with serving() as server:
        server.files[name] = data[:-100]
        with pytest.raises(InputError, match="cut short"):
            start(server.url + name)
        server.files[name] = data
        model = start(server.url + name)
    assert_has_the_resnet(model, "caffe")
    frozen = [isinstance(stage[0].layers[0].conv.kernel, Frozen) for stage in model.backbone.stages]
    assert frozen == [True, False, False, False]
    with pytest.raises(InputError, match=r"style is 'pytorch', but .* has the style 'caffe'"):
        start(server.url + name, style="pytorch")


def test_only_stages_with_loaded_weights_are_frozen():
    pretrained = start(GOLDEN / "tiny_pytorch.pth")
    assert_has_the_resnet(pretrained, "pytorch")
    stem = "backbone.stem.conv.kernel"
    assert stem not in names_of(pretrained, nnx.Param)
    assert stem in names_of(AutoAssign(pretrained.config, rngs=nnx.Rngs(0)), nnx.Param)


def test_a_detectors_backbone_has_its_configs_style_or_else_the_recipes(tmp_path):
    assert_has_the_resnet(start(GOLDEN / "tiny_pytorch.pth"), "pytorch")
    bare = edited_checkpoint(tmp_path, lambda checkpoint: checkpoint.pop("meta"))
    styles = [
        read_backbone(BackboneConfig(weights=bare, style=style))[0].style for style in (None, "pytorch")
    ]
    assert styles == ["caffe", "pytorch"]


@pytest.mark.parametrize("fields", [{"depth": 50}, {"width": 64}, {"style": "caffe"}])
def test_a_config_that_contradicts_the_weights_is_refused(fields):
    with pytest.raises(InputError, match=f"model.backbone.{min(fields)} is"):
        start(GOLDEN / "tiny_pytorch.pth", **fields)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (RESNET | {"layer1.0.se.fc1.weight": np.ones(2)}, "not expected: backbone.layer1.0.se"),
        ({k: x for k, x in RESNET.items() if k != "bn1.running_var"}, "missing: backbone.bn1.running_var"),
        (RESNET | {"layer2.0.conv2.weight": np.ones((6, 1, 3, 3))}, "wrong shape"),
        ({"blocks.0.attention.weight": np.ones(2)}, "holds no ResNet"),
    ],
)
def test_another_network_is_refused(tmp_path, state, message):
    write_pth(tmp_path / "r.pth", state)
    with pytest.raises(InputError, match=message):
        start(tmp_path / "r.pth")


@pytest.mark.parametrize("spec", ["resnet50", "weights/resnet.pth", "a/b/c", ""])
def test_a_missing_file_is_not_taken_for_a_hub_name(spec):
    with pytest.raises(InputError, match="There are no backbone weights"):
        start(spec)


def test_a_cached_hub_model_needs_no_connection_and_must_be_a_plain_resnet(tmp_path, hub_at):
    repository = tmp_path / "hub" / "models--some--resnet"
    snapshot = repository / "snapshots" / ("0" * 40)
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    safetensors.numpy.save_file(RESNET, snapshot / "model.safetensors")
    (snapshot / "config.json").write_text(json.dumps({"pretrained_cfg": {"mean": [0.485, 0.456, 0.406]}}))
    with dead_url() as url:
        hub_at(url)
        assert_has_the_resnet(start("some/resnet"), "pytorch")
        with pytest.raises(InputError, match="style is 'caffe'"):
            start("some/resnet", style="caffe")
        (snapshot / "config.json").write_text(json.dumps({"pretrained_cfg": {"mean": [0.5] * 3}}))
        with pytest.raises(InputError, match=r"pretrained_cfg.mean is \[0.5"):
            start("some/resnet")


def test_a_hub_out_of_reach_is_named(hub_at, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda seconds: None))
    with dead_url() as url:
        hub_at(url)
        with pytest.raises(InputError, match=r"(?s)some/resnet .* cannot be fetched .*refused"):
            start("some/resnet")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "depth"), [("timm/resnet18.a1_in1k", 18), ("microsoft/resnet-50", 50)])
def test_the_hubs_resnets_load(name, depth):
    try:
        hub.hub_weights(name)
    except InputError as error:
        pytest.skip(str(error))
    backbone = start(name).config.backbone
    assert (backbone.depth, backbone.width, backbone.style) == (depth, 64, "pytorch")


def test_a_whole_detector_keeps_its_architecture_and_the_classes_that_match(tmp_path, caplog):
    trained = tiny_detector()
    trained.save(tmp_path)
    before = tensors_of(trained.model)
    config = with_fields(Config(init_from=tmp_path), {"model.backbone.weights": "absent.pth"})
    assert_same_tensors(tensors_of(build_model(config, trained.class_names)), before)

    with caplog.at_level(logging.INFO):
        model = build_model(config, ("it's", "new", "newer", "<script>"))
    assert model.config == with_fields(TINY, {"num_classes": 4})
    after = tensors_of(model)
    axes = {"head.classes.kernel": 3, "head.classes.bias": 0, "prior_mean": 0, "prior_sigma": 0}
    for name, axis in axes.items():
        assert name in caplog.text
        np.testing.assert_array_equal(after[name].take([0, 3], axis), before.pop(name).take([2, 0], axis))
    np.testing.assert_allclose(after["head.classes.bias"][1:3], np.log(0.02 / 0.98), rtol=1e-6)
    assert (after["prior_sigma"][1:3] == 1).all() and 0 < after["head.classes.kernel"][..., 1:3].std() < 0.02
    assert_same_tensors({name: x for name, x in after.items() if name not in axes}, before)


def test_the_unused_backbone_of_a_config_does_not_decide_a_detectors_style(tmp_path):
    bare = edited_checkpoint(tmp_path, lambda checkpoint: checkpoint.pop("meta"))
    config = with_fields(Config(init_from=bare), {"model.backbone.weights": "timm/resnet18.a1_in1k"})
    assert build_model(config, ("x",)).config.backbone.style == "caffe"
