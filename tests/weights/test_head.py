"""Starting from a pretrained pyramid and head: the packaged one, or that of a saved model."""

import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from jax.extend.core import Literal

import autoassign_jax as aa
from autoassign_jax.config.records import with_fields
from autoassign_jax.models.tensors import tensors_of
from autoassign_jax.weights import head
from autoassign_jax.weights.hub import hub_weights
from tests.weights.detectors import GOLDEN

SHIPPED = aa.load_config("finetune_auto")
TINY = with_fields(
    SHIPPED,
    {
        "model.backbone.weights": GOLDEN / "tiny_dinov2.safetensors",
        "model.backbone.vit.detail_weights": GOLDEN / "tiny_pytorch.pth",
        "model.channels": 8,
        "model.convolution": "xla",
    },
)
IMAGE = aa.generate_scenes(1, seed=0, size=128)[0].image[None]


def build(classes, config=TINY, **fields):
    return aa.build_model(with_fields(config, {k.replace("__", "."): x for k, x in fields.items()}), classes)


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """A saved model of two classes and four levels, in which every learned tensor is random."""
    model, rng = (
        build(["cat", "dog"], init_head=None, model__strides=(8, 16, 32, 64)),
        np.random.default_rng(0),
    )
    params = nnx.state(model, nnx.Param)
    nnx.update(model, jax.tree.map(lambda x: x + rng.normal(0, 0.1, x.shape).astype("f4"), params))
    aa.Detector(model, ["cat", "dog"]).save(folder := tmp_path_factory.mktemp("head") / "model")
    return model, folder


@pytest.mark.parametrize("strides", [(8, 16, 32), (4, 8, 16, 32, 64), (16, 32)])
def test_the_levels_and_classes_that_a_head_knows_give_its_outputs(pretrained, strides):
    source, folder = pretrained
    model = build(["fish", "dog", "bird"], init_head=folder, model__strides=strides, seed=1)
    want, got = (nnx.jit(lambda network: network(IMAGE))(x) for x in (source, model))
    for stride in set(strides) - {4}:
        old, new = source.config.strides.index(stride), strides.index(stride)
        np.testing.assert_allclose(got.box_distances[new], want.box_distances[old], atol=1e-3)
        np.testing.assert_allclose(got.cls_logits[new][..., 1], want.cls_logits[old][..., 1], atol=1e-4)
    np.testing.assert_array_equal(model.prior.sigma[1], source.prior.sigma[1])


@pytest.mark.parametrize(
    ("fields", "named"),
    [({"model__channels": 16}, "channels"), ({"model__backbone__vit__detail_weights": None}, "backbone")],
)
def test_a_head_that_was_asked_for_and_does_not_fit_is_refused(pretrained, fields, named):
    with pytest.raises(aa.InputError, match=f"differ in their {named}"):
        build(["cat"], init_head=pretrained[1], **fields)


def test_a_student_on_another_backbone_gets_the_teachers_head_and_keeps_its_own_pyramid(pretrained):
    fields = {"model__backbone": aa.BackboneConfig(weights=GOLDEN / "tiny_pytorch.pth"), "init_head": None}
    alone, taught = (tensors_of(build(["dog"], teacher=x, **fields)) for x in (None, pretrained[1]))
    teachers = tensors_of(pretrained[0])
    np.testing.assert_array_equal(taught["head.classes.kernel"], teachers["head.classes.kernel"][..., 1:])
    for name in taught:
        if "tower" in name or name.startswith(("neck.", "backbone.")):
            np.testing.assert_array_equal(taught[name], (teachers if "tower" in name else alone)[name], name)


@pytest.mark.parametrize(
    ("classes", "fields", "message"),
    [(["dog"], {"model__channels": 16}, "differ in their channels"), (["dog", "eel"], {}, "classes 'eel'")],
)
def test_a_teacher_that_has_nothing_right_to_teach_is_refused(pretrained, classes, fields, message):
    with pytest.raises(aa.InputError, match=message):
        build(classes, teacher=pretrained[1], **fields)


def test_a_backbone_without_a_packaged_head_starts_at_random_and_says_so(caplog):
    caplog.set_level("INFO", "autoassign_jax")
    np.testing.assert_equal(tensors_of(build(["cat"])), tensors_of(build(["cat"], init_head=None)))
    assert caplog.text.count("start from random weights") == 1


def test_a_head_is_read_as_it_was_written(pretrained, tmp_path):
    written = head.PretrainedHead.of(pretrained[0], ["cat", "dog"])
    written.write(tmp_path)
    read = head.PretrainedHead.read(tmp_path)
    assert (read.needs, read.class_names) == (written.needs, written.class_names)
    np.testing.assert_equal(read.tensors, {name: x.astype("f2") for name, x in written.tensors.items()})


def test_the_packaged_heads_are_small_and_hold_no_backbone():
    assert 0 < sum(path.stat().st_size for path in head.FOLDER.rglob("*.*")) <= 10_000_000
    names = [name for each in head.packaged_heads() for name in each.tensors]
    backbones = "backbone.vit.", "backbone.detail.", "backbone.stem.", "backbone.stages."
    assert not [name for name in names if name.startswith(backbones)]


PRETRAINED_APS = {"finetune_auto": (0.263, 0.219), "finetune": (0.100, 0.162)}
"""The AP, and that of people, which the models that pretraining saved in float32 have on eight photos."""


@pytest.fixture(scope="module", params=PRETRAINED_APS)
def config_name(request):
    return request.param


@pytest.fixture(scope="module")
def untrained_detector(config_name):
    """What a config starts from, for the classes that the heads were pretrained on."""
    names = next(head.packaged_heads()).class_names
    config = aa.load_config(config_name)
    model = build(names, config, model__strides=(8, 16, 32, 64), model__convolution="xla")
    return aa.Detector(model, names, resize=aa.ResizeConfig(short_side=512, long_side=512))


@pytest.mark.slow
def test_a_packaged_head_finds_objects_in_photos_that_are_new_to_it(config_name, untrained_detector, shared):
    photos = aa.open_dataset(shared("data/coco_3k"), split="val")
    wide = photos.select(at for at, x in enumerate(photos) if 4 * x.height == 3 * x.width)
    result = aa.evaluate(untrained_detector, wide[:8])
    aps = result.metrics["AP"], result.ap_per_class["person"]
    assert aps == pytest.approx(PRETRAINED_APS[config_name], abs=0.005)


@pytest.mark.slow
def test_the_packaged_head_fits_a_copy_of_its_backbone_in_a_local_folder(tmp_path, caplog):
    shutil.copy(hub_weights("facebook/dinov2-small"), tmp_path / "copy.safetensors")
    caplog.set_level("INFO", "autoassign_jax")
    build(["cat"], SHIPPED, model__backbone__weights=tmp_path / "copy.safetensors")
    assert "start from pretrained weights" in caplog.text


def largest_value(jaxpr, constants, *inputs):
    """The outputs of a program, and the largest finite number that any of its operations gives."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))
    largest = 0.0

    def read(variables):
        return [x.val if isinstance(x, Literal) else values[x] for x in variables]

    for equation in jaxpr.eqns:
        if inner := equation.params.get("jaxpr") or equation.params.get("call_jaxpr"):
            outputs, own = largest_value(inner.jaxpr, inner.consts, *read(equation.invars))
        else:
            outputs = jax.tree.leaves(equation.primitive.bind(*read(equation.invars), **equation.params))
            own = max(np.abs(x).max(where=np.isfinite(x), initial=0) for x in map(np.float32, outputs))
        values.update(zip(equation.outvars, outputs, strict=True))
        largest = max(largest, own)
    return read(jaxpr.outvars), largest


def layer_norm_as_one_operation(norm, x):
    def standardized(x):
        x = np.asarray(x)
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + np.float32(norm.epsilon))

    normal = jax.pure_callback(standardized, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
    return normal * norm.scale[None, None, None] + norm.bias[None, None, None]


@pytest.mark.slow
def test_nothing_in_the_network_overflows_float16(config_name, untrained_detector, shared, monkeypatch):
    """The squares within the fast model's LayerNorm would. Flax and ONNX both take those in float32."""
    if config_name == "finetune":
        monkeypatch.setattr(nnx.LayerNorm, "__call__", layer_norm_as_one_operation)
    photo = aa.open_dataset(shared("data/coco_3k"), split="val")[0].image
    image = np.pad(photo, [(0, 512 - side) for side in photo.shape[:2]] + [(0, 0)])[None]
    graph, weights = nnx.split(untrained_detector.model)
    program = jax.make_jaxpr(lambda weights, x: nnx.merge(graph, weights)(x))(weights, image)
    _, largest = largest_value(program.jaxpr, program.consts, *jax.tree.leaves(weights), image)
    assert 255 <= largest < np.finfo(np.float16).max
