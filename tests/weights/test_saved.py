import copy
import dataclasses
import json
import os
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from autoassign_jax import Config, Detector, InputError, ModelConfig
from autoassign_jax.models.tensors import tensors_of
from autoassign_jax.weights.folder import index_of
from tests.weights.detectors import OwnBackbone, assert_same_tensors, tiny_detector

FORMAT_1 = Path(__file__).parent / "format_1"


@pytest.fixture(scope="module")
def saved():
    return tiny_detector()


@pytest.fixture
def folder(saved, tmp_path):
    saved.save(tmp_path / "run" / "model")
    return tmp_path / "run" / "model"


def assert_same_model(got, want):
    assert index_of(vars(got)) == index_of(vars(want))
    assert_same_tensors(tensors_of(got.model), tensors_of(want.model))


def edit_index(folder, edit):
    record = json.loads((folder / "model.json").read_text())
    edit(record)
    (folder / "model.json").write_text(json.dumps(record))


def test_a_model_comes_back_from_its_folder_its_run_and_its_files(saved, folder):
    for path in (folder, str(folder.parent), folder / "model.json"):
        loaded = Detector.load(path)
        assert_same_model(loaded, saved)
    assert nnx.graphdef(loaded.model) == nnx.graphdef(saved.model)


@pytest.mark.parametrize(
    "fields",
    [
        {"strides": (4, 16, 64, 128), "point_offset": 0.5},
        {"center_prior": "none", "objectness": False, "dtype": "bfloat16"},
        {"center_prior": "shared", "backbone.weights": "gone_caffe.pth", "backbone.style": None},
    ],
)
def test_other_architectures_come_back(fields, tmp_path):
    saved = tiny_detector(**fields)
    saved.save(tmp_path)
    assert_same_model(Detector.load(tmp_path), saved)


def test_a_model_of_format_1_still_gives_its_outputs():
    """The fixture is never written again: every later version has to open it as it is."""
    expected = np.load(FORMAT_1 / "expected.npz")
    saved = Detector.load(FORMAT_1)
    assert (saved.class_names, saved.category_ids) == (("<script>", "猫", "it's"), (7, "b", 0))
    assert (saved.resize.long_side, saved.decode.max_detections, saved.min_score) == (90, 20, 0.3)
    outputs = nnx.jit(lambda model, *inputs: model(*inputs))(
        saved.model, expected["images"], expected["sizes"]
    )
    for name in ("cls_logits", "box_distances", "objectness_logits"):
        for level, got in enumerate(getattr(outputs, name)):
            want = expected[f"{name}_{level}"]
            np.testing.assert_allclose(got, want, rtol=0, atol=3e-5 * np.abs(want).max())


def test_a_config_decides_how_to_compute_and_nothing_else(saved, folder):
    loaded = Detector.load(folder, config=Config(model=ModelConfig(convolution="xla", dtype="bfloat16")))
    assert loaded.model.config == dataclasses.replace(saved.model.config, convolution="xla", dtype="bfloat16")
    assert (loaded.resize, loaded.decode) == (saved.resize, saved.decode)


def test_the_secrets_of_a_backbones_url_are_not_saved(tmp_path):
    tiny_detector(**{"backbone.weights": "http://me:secret@127.0.0.1/a.pth?key=secret"}).save(tmp_path)
    assert "secret" not in (tmp_path / "model.json").read_text()


def test_a_custom_backbone_needs_its_config_and_keeps_every_kind_of_variable(tmp_path):
    saved = tiny_detector(seed=3, **{"backbone.build": OwnBackbone})
    backbone = saved.model.backbone
    backbone.half[...] *= 3
    backbone.tree.set_value({"flags": np.array([False, True]), "steps": 9})
    backbone.plain += 5
    backbone.dropout.rngs()
    saved.save(tmp_path)
    loaded = Detector.load(tmp_path, config=saved.model.config)
    assert_same_model(loaded, saved)
    again = loaded.model.backbone
    assert again.convs[0] is again.convs[1] and again.tree.get_value()["steps"] == 9
    assert (
        jax.random.key_data(again.dropout.rngs()).tolist()
        == jax.random.key_data(backbone.dropout.rngs()).tolist()
    )

    edit_index(
        tmp_path, lambda record: record["architecture"]["backbone"].update(build="colorsys.hls_to_rgb")
    )
    sys.modules.pop("colorsys", None)
    for config in (None, ModelConfig()):
        with pytest.raises(InputError, match=r"built by 'colorsys.hls_to_rgb'.*config="):
            Detector.load(tmp_path, config=config)
    assert "colorsys" not in sys.modules


def test_a_replaced_model_is_whole_at_every_moment(saved, folder, tmp_path, monkeypatch):
    """A copy of the folder before each change to it is what a kill at that moment would leave."""
    new = tiny_detector(seed=1)
    new.class_names = ("x", "y", "z")
    (folder / "notes.txt").write_text("mine")
    moments = []

    def with_snapshot(change):
        def changed(*args, **kwargs):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            return change(*args, **kwargs)

        return changed

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink", "fsync"):
            patch.setattr(os, name, with_snapshot(getattr(os, name)))
        new.save(folder)
    states = {(*sorted(f.name for f in m.iterdir()), (m / "model.json").read_text()): m for m in moments}
    seen = set()
    for moment in states.values():
        loaded = Detector.load(moment)
        assert_same_model(loaded, new if loaded.class_names == new.class_names else saved)
        seen.add(loaded.class_names)
        new.save(moment)  # clears what was left
        assert sorted(f.suffix for f in moment.iterdir() if f.name != ".lock") == [
            ".json",
            ".md",
            ".safetensors",
            ".txt",
        ]
    assert len(seen) == 2


def test_a_failed_first_save_leaves_nothing(saved, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(InputError, match="No space left"):
        saved.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["photo.jpg", "model.json"])
def test_something_else_is_never_replaced(saved, tmp_path, name):
    (tmp_path / name).write_text("{}")
    for target in (tmp_path, tmp_path / name):
        with pytest.raises(InputError, match="is not a saved model"):
            saved.save(target)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(name, "{}")]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda r: r.update(format_version=2, architecture=5), "format version 2.*Upgrade"),
        (lambda r: r.pop("format"), "did not write it"),
        (lambda r: r.pop("resize"), '"resize" must be an object'),
        (lambda r: r.update(class_names="abc"), r"Expected `array`.*class_names"),
        (lambda r: r.update(class_names=["a"]), "each of the model's 3 classes"),
        (lambda r: r.update(category_ids=[1, 2, None]), "category_ids"),
        (lambda r: r.update(weights="../other.safetensors"), '"weights" must name'),
        (lambda r: r.update(min_score=30), r"<= 1.0.*min_score"),
        (lambda r: r.update(training={"scale": "big"}), r"Expected `float`.*training.scale"),
        (lambda r: r["decode"].update(iou_threshold="high"), "iou_threshold"),
        (lambda r: r["architecture"].update(backbone=[]), "BackboneConfig"),
        (lambda r: r["architecture"].update(wings=2), "no field 'wings'"),
        (lambda r: r["architecture"].update(tower_depth=2), r"missing: head\.box_tower\.1"),
        (lambda r: r["architecture"].update(objectness=False), r"not expected: head\.objectness"),
        (lambda r: r["architecture"].update(channels=16), r"wrong shape: .* is \[8\], not \[16\]"),
    ],
)
def test_a_wrong_index_is_refused_with_its_cause(folder, edit, message):
    edit_index(folder, edit)
    with pytest.raises(InputError, match=message):
        Detector.load(folder)


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*.json", lambda data: data[:-20], "not valid JSON"),
        ("*.safetensors", lambda data: data[:-20], "damaged"),
        ("*.safetensors", lambda data: b"", "damaged"),
        ("*.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "SHA-256"),
        ("*.safetensors", lambda data: safetensors.numpy.save({"a": np.ones(1)}), "missing.*not expected: a"),
    ],
)
def test_a_damaged_file_is_refused_and_can_be_saved_over(saved, folder, pattern, damage, message):
    (file,) = folder.glob(pattern)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(InputError, match=message):
        Detector.load(folder)
    saved.save(folder)
    assert_same_model(Detector.load(folder), saved)


@pytest.mark.parametrize(
    ("field", "value"), [("class_names", ("a", "b")), ("category_ids", (1, 2, object())), ("min_score", 30)]
)
def test_a_detector_that_would_not_open_again_is_not_saved(saved, tmp_path, field, value):
    changed = copy.copy(saved)
    setattr(changed, field, value)
    with pytest.raises(InputError, match="cannot be stored"):
        changed.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_what_is_no_model_is_named(folder, tmp_path):
    (tmp_path / "started" / "checkpoints").mkdir(parents=True)
    next(folder.glob("*.safetensors")).unlink()
    for path, message in {
        tmp_path / "absent": "There is no",
        tmp_path: "no model.json",
        tmp_path / "started": "has not saved its model yet",
        folder: "safetensors is missing",
    }.items():
        with pytest.raises(InputError, match=message):
            Detector.load(path)
