"""DINOv2 against the transformers library, and as a backbone."""

from pathlib import Path

import cv2
import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import autoassign_jax as aa
from autoassign_jax.mmdet.names import to_mmdet
from autoassign_jax.models.dinov2 import TokenResize
from autoassign_jax.models.features import FeatureExtractor, KeptFeatures, Room, token_bytes
from autoassign_jax.models.tensors import names_of, tensors_of
from autoassign_jax.structures import WithFeatures

GOLDEN = Path(__file__).parents[1] / "golden"
TINY = GOLDEN / "tiny_dinov2.safetensors"


def build(weights=TINY, *, trained_blocks=0, detail_weights=None, frozen_stages=1, **model):
    vit = aa.ViTConfig(trained_blocks=trained_blocks, detail_weights=detail_weights)
    size = {} if detail_weights else {"depth": 18, "width": 8}
    backbone = aa.BackboneConfig(weights=weights, vit=vit, frozen_stages=frozen_stages, **size)
    config = aa.ModelConfig(backbone=backbone, channels=8, norm_groups=2, tower_depth=1, **model)
    return aa.build_model(aa.Config(model=config), ["a"])


def frozen(**model):
    return build(detail_weights=GOLDEN / "tiny_pytorch.pth", frozen_stages=2, convolution="xla", **model)


def check_features(model, name, height, width):
    image = np.random.default_rng(0).standard_normal((1, height, width, 3), np.float32)
    expected = np.load(GOLDEN / "dinov2.npz")[f"{name}_{height}x{width}"]
    tokens = np.asarray(model.backbone.vit(image)).reshape(-1, expected.shape[1])
    kept = np.linspace(0, len(tokens) - 1, len(expected)).astype(int)
    np.testing.assert_allclose(tokens[kept], expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_real_weights_give_the_features_of_transformers():
    model = build("facebook/dinov2-small")
    check_features(model, "small", 224, 224)
    check_features(model, "small", 154, 574)


def test_the_giant_models_gated_blocks_do_too():
    check_features(build(), "gated", 56, 84)


def test_the_transformer_sees_the_image_shrunk_by_area():
    image = np.random.default_rng(0).random((32, 48, 3), np.float32)
    expected = cv2.resize(image, (42, 28), interpolation=cv2.INTER_AREA)
    np.testing.assert_allclose(TokenResize()(image[None])[0], expected, atol=1e-5)


@pytest.mark.parametrize("strides", [(8, 16, 32, 64), (4, 8, 16), (16, 32)])
def test_any_image_size_gives_a_map_for_each_stride(strides):
    outputs = jax.eval_shape(build(strides=strides), np.zeros((2, 70, 101, 3)))
    assert [x.shape[1:3] for x in outputs.cls_logits] == [(-(-70 // s), -(-101 // s)) for s in strides]


@pytest.mark.parametrize(
    ("count", "parts"),
    [(0, set()), (1, {"blocks.1", "norm"}), (2, {"embedding", "blocks.0", "blocks.1", "norm"})],
)
def test_only_the_last_blocks_train(count, parts):
    names = [name.split(".") for name in names_of(build(trained_blocks=count).backbone.vit, nnx.Param)]
    assert {".".join(name[: 2 if name[0] == "blocks" else 1]) for name in names} == parts


def test_the_detail_comes_from_the_first_stages_of_a_pretrained_resnet():
    source = GOLDEN / "tiny_pytorch.pth"
    resnet = aa.build_model(
        aa.Config(model=aa.ModelConfig(backbone=aa.BackboneConfig(weights=source))), ["a"]
    )
    detail = build(detail_weights=source).backbone.detail
    expected = {
        n: x for n, x in tensors_of(resnet.backbone).items() if not n.startswith(("stages.2", "stages.3"))
    }
    np.testing.assert_equal(tensors_of(detail), expected)
    assert {name.split(".")[1] for name in names_of(detail, nnx.Param)} == {"1"}


def test_a_saved_model_needs_no_pretrained_file(tmp_path):
    (weights := tmp_path / "dinov2.safetensors").write_bytes(TINY.read_bytes())
    model = build(weights, trained_blocks=1)
    aa.Detector(model, ["a"]).save(tmp_path / "model")
    weights.unlink()
    loaded = aa.Detector.load(tmp_path / "model").model
    np.testing.assert_equal(tensors_of(loaded), tensors_of(model))
    assert names_of(loaded, nnx.Param) == names_of(model, nnx.Param)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"embeddings.register_tokens": np.zeros((1, 4, 64), "f2")}, "also has embeddings.register_tokens"),
        ({"embeddings.position_embeddings": np.zeros((1, 257, 64), "f2")}, "missing or misshapen"),
        ({"encoder.layer.1.norm1.bias": np.zeros(3, "f2")}, "blocks.1.attention_norm.bias is"),
    ],
)
def test_another_kind_of_transformer_is_refused(tmp_path, change, message):
    safetensors.numpy.save_file(safetensors.numpy.load_file(TINY) | change, tmp_path / "other.safetensors")
    with pytest.raises(aa.InputError, match=message):
        build(tmp_path / "other.safetensors")


def test_mixed_precision_reaches_the_transformer():
    backbone = build(dtype="bfloat16").backbone
    assert jax.eval_shape(backbone.vit, np.zeros((1, 28, 28, 3), "bfloat16")).dtype == "bfloat16"


def test_the_export_for_mmdetection_is_refused_with_the_reason():
    with pytest.raises(aa.InputError, match="mmdetection has no DINOv2"):
        to_mmdet(build())


@pytest.mark.slow
def test_images_of_any_sizes_get_their_own_features_in_one_batch():
    model, image = frozen(), aa.generate_scenes(1, seed=0, size=64)[0].image
    images = [image, image[32:], image[:, 16:]]
    extractors = (FeatureExtractor(model.backbone, model.normalize, batch_size=n) for n in (1, 4))
    alone, together = (extract(images) for extract in extractors)
    for got, want in zip(together, alone, strict=True):
        np.testing.assert_allclose(got, want, rtol=2e-3, atol=1e-4)


@pytest.mark.slow
def test_cached_features_stand_in_for_the_transformer_while_it_is_frozen():
    model, image = build(strides=(16,), convolution="xla"), aa.generate_scenes(1, seed=0, size=64)[0].image
    (features,) = model.feature_extractor()([image])
    logits = jax.jit(lambda images: model(images).cls_logits[0])
    computed = logits(image[None])
    cached, wrong = (logits(WithFeatures(image[None], x[None])) for x in (features, features[::-1]))
    assert abs(cached - computed).max() < 0.01 * abs(wrong - computed).max()
    assert build(trained_blocks=1).feature_extractor() is None


@pytest.mark.slow
@pytest.mark.parametrize("strides", [(8, 16), (4, 8)])
def test_with_a_frozen_resnet_the_features_replace_the_pixels(strides):
    model, image = frozen(strides=strides, norm="layer"), aa.generate_scenes(1, seed=0, size=64)[0].image[16:]
    (features,) = model.feature_extractor()([image])
    assert features.nbytes == 3 * 4 * token_bytes(model.config)
    logits = jax.jit(lambda images: model(images).cls_logits[0])
    computed = logits(image[None])
    cached, wrong = (logits(WithFeatures(0 * image[None], x[None])) for x in (features, features[::-1]))
    assert abs(cached - computed).max() < 0.01 * abs(wrong - computed).max()


@pytest.mark.parametrize(("gib", "computed"), [(1, [3]), (0, [3, 3])])
def test_features_are_kept_by_an_images_pixels_and_size_while_there_is_room(gib, computed):
    class Counting:
        batch_size, calls = 8, []

        def __call__(self, images, sizes):
            self.calls.append(len(images))
            return [np.full((1, 1, 1), x.max() + size[0]) for x, size in zip(images, sizes, strict=True)]

    images = np.uint8([1, 2, 1, 1]).reshape(4, 1, 1, 1) * np.ones((16, 16, 3), np.uint8)
    sizes, kept = np.array([[16, 16]] * 3 + [[10, 16]]), KeptFeatures(Counting(), Room(gib))
    for _ in range(2):
        assert kept(images, sizes).features.ravel().tolist() == [17, 18, 17, 11]
    assert Counting.calls == computed


@pytest.mark.parametrize(("norm", "is_local"), [("layer", True), ("group", False)])
def test_with_layer_norm_the_head_does_not_see_distant_padding(norm, is_local):
    head, rng = build(strides=(8,), norm=norm, convolution="xla").head, np.random.default_rng(0)
    level = rng.standard_normal((1, 8, 8, 8), np.float32)
    padded = np.pad(level, [(0, 0), (0, 8), (0, 0), (0, 0)])
    alone, within = (jax.jit(lambda x: head([x]).cls_logits[0][:, :4])(x) for x in (level, padded))
    assert np.allclose(alone, within, rtol=0, atol=1e-5) == is_local
