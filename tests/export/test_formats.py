"""Each export is run by what it is meant for, and compared with the model here."""

import dataclasses
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

from autoassign_jax import (
    BackboneConfig,
    DecodeConfig,
    Detections,
    Detector,
    Grid,
    InputError,
    ResizeConfig,
    ViTConfig,
    decode,
    export_detector,
)
from autoassign_jax.cli import export
from autoassign_jax.models.tensors import tensors_of
from autoassign_jax.weights.folder import index_of
from tests.weights.detectors import GOLDEN, OwnBackbone, assert_same_tensors, padded, tiny_detector

ROOT = Path(__file__).parents[2]
IMAGE = np.load(GOLDEN / "tiny_pytorch.npz")["image"]
UNSCALED = ResizeConfig(short_side=90, long_side=117)

# The examples of the docs are the programs under test.
OPEN_STABLEHLO, OPEN_ONNX, FROM_PHOTO, IN_MMDETECTION = re.findall(
    r"^```py.*?\n(.*?)^```", (ROOT / "docs/deployment.md").read_text("utf-8"), re.MULTILINE | re.DOTALL
)
RUN_EXPORTED = f"""
{FROM_PHOTO}
import sys
np.savez("photo.npz", boxes, scores, labels, valid)
np.savez("got.npz", *run(*np.load("inputs.npz").values()))
np.save("about.npy", json.dumps(about))
assert not set(sys.modules).intersection(["autoassign_jax", "flax"])
"""
RUN_MMDETECTION = f"""
import mmdet_peer, numpy as np, torch
{IN_MMDETECTION}
model.load_state_dict(torch.load("detector.pth")["state_dict"], strict=True)
np.savez("got.npz", found.bboxes, found.scores, found.labels, model.dataset_meta["classes"])
"""


def run(command, folder, **environment):
    result = subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def run_export(model, kind, out, *flags):
    return export.main([str(model), "--format", kind, "--out", str(out), *flags])


def detect(saved, images, sizes):
    return jax.device_get(
        jax.jit(lambda m, x, s: decode(m(x, s), s, saved.decode))(saved.model, images, sizes)
    )


def assert_same_detections(got, want):
    assert want.valid.any()
    np.testing.assert_array_equal(got.valid, want.valid, strict=True)
    np.testing.assert_array_equal(got.labels, want.labels)
    np.testing.assert_allclose(got.scores, want.scores, rtol=0, atol=1e-5)
    np.testing.assert_allclose(got.boxes, want.boxes, rtol=0, atol=1e-2)


def assert_no_local_path(files, folder):
    for file in files:
        for path in (folder, ROOT / "autoassign_jax", ROOT / "tests", sys.prefix):
            assert os.fsencode(path) not in file.read_bytes(), (file, path)


def check_without_this_package(opening, folder, case, batch):
    saved, inputs, want = case
    np.savez(folder / "inputs.npz", **inputs)
    Image.fromarray(IMAGE.repeat(2, axis=0).repeat(2, axis=1)).save(folder / "photo.png")
    settings = {"JAX_DEFAULT_MATMUL_PRECISION": "highest", "PYTHONUTF8": "1"}
    assert "onnxruntime" not in run([sys.executable, "-c", opening + RUN_EXPORTED], folder, **settings).stderr
    assert_same_detections(Detections(*np.load(folder / "got.npz").values()), want)
    doubled = Detections(2 * want.boxes[0], want.scores[0], want.labels[0], want.valid[0])
    assert_same_detections(Detections(*np.load(folder / "photo.npz").values()), doubled)
    about = json.loads(np.load(folder / "about.npy").item())
    assert about["class_names"] == list(saved.class_names)
    assert about["category_ids"] == list(saved.category_ids)
    assert about["input_shape"] == [batch, 96, 128, 3] and about["min_score"] == 0.45


def described(model, decode):
    names, ids = ("<script>", "猫", "it's"), (7, "b", 0)
    return Detector(model, names, category_ids=ids, resize=UNSCALED, decode=decode, min_score=0.45)


def case_of(detector):
    """The detector, a batch of two images, and its detections in them."""
    images = np.concatenate([padded(IMAGE), padded(IMAGE[::-1])])
    inputs = {"images": images, "image_sizes": np.int32([[90, 117], [70, 100]])}
    return detector, inputs, detect(detector, *inputs.values())


@pytest.fixture(scope="module")
def saved():
    """So few candidates that their limit binds, and that some slots stay empty."""
    return described(Detector.load(GOLDEN / "tiny_pytorch.pth").model, DecodeConfig(candidates_per_level=30))


@pytest.fixture
def folder(saved, tmp_path):
    saved.save(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture(scope="module")
def resnet(saved):
    return case_of(saved)


@pytest.fixture(scope="module")
def dinov2():
    """The architecture of `finetune_auto`, with box voting."""
    backbone = BackboneConfig(depth=18, width=2, style="pytorch", vit=ViTConfig(blocks=2, width=64))
    model = tiny_detector(backbone=backbone, strides=(8, 16, 32), convolution="xla").model
    return case_of(described(model, DecodeConfig(voting_iou=0.3)))


@pytest.mark.slow
@pytest.mark.parametrize("network", ["resnet", "dinov2"])
def test_stablehlo_gives_the_same_detections_without_this_package(network, request, tmp_path):
    case, path = request.getfixturevalue(network), tmp_path / "detector.stablehlo"
    files = export_detector(case[0], path, format="stablehlo", size=(96, 128), batch_size="dynamic")
    assert files == [path, tmp_path / "detector.stablehlo.json"]
    assert jax.export.deserialize(bytearray(path.read_bytes())).platforms == ("cpu", "cuda", "tpu")
    assert_no_local_path(files, tmp_path)
    check_without_this_package(OPEN_STABLEHLO, tmp_path, case, None)


@pytest.mark.slow
@pytest.mark.parametrize(("network", "batch"), [("resnet", 2), ("dinov2", None)])
def test_onnx_gives_the_same_detections_in_onnxruntime(network, batch, request, tmp_path):
    onnx, _ = map(pytest.importorskip, ("onnx", "onnxruntime"))
    case, path = request.getfixturevalue(network), tmp_path / "detector.onnx"
    case[0].save(tmp_path / "model")
    # In a process of its own, because the converter patches JAX.
    flags = ["--format", "onnx", "--out", path.name, f"--batch-size={batch or 'dynamic'}"]
    command = [sys.executable, "-m", "autoassign_jax", "export", tmp_path / "model", *flags]
    done = run(command, tmp_path, JAX2ONNX_ENABLE_STACKTRACE_METADATA="1")
    assert len(done.stderr.splitlines()) < 5
    assert_no_local_path([path], tmp_path)
    onnx.checker.check_model(path, full_check=True)
    assert tuple(value.name for value in onnx.load(path).graph.output) == Detections._fields
    check_without_this_package(OPEN_ONNX, tmp_path, case, batch)


@pytest.mark.slow
def test_an_export_knows_the_strides_the_offset_and_the_threshold_of_its_model(tmp_path):
    saved = tiny_detector(strides=(4, 8, 32), point_offset=0.5, convolution="xla")
    saved.decode = DecodeConfig(score_threshold=0.01, threshold_on="score", max_detections=5)
    saved.save(tmp_path / "model")
    run_export(tmp_path / "model", "stablehlo", tmp_path / "out", "--size", "96", "128")
    inputs = padded(IMAGE), np.int32([IMAGE.shape[:2]])
    got = jax.export.deserialize(bytearray((tmp_path / "out").read_bytes())).call(*inputs)
    outputs = dataclasses.replace(jax.jit(saved.model)(*inputs), grid=Grid((4, 8, 32), 0.5))
    want = decode(outputs, inputs[1], saved.decode)
    assert_same_detections(Detections(*got), want)


def test_an_export_for_mmdetection_says_that_it_leaves_box_voting_out(tmp_path, caplog):
    saved = tiny_detector()
    saved.decode = DecodeConfig(voting_iou=0.7)
    export_detector(saved, tmp_path / "out.pth", format="mmdet")
    assert "no box voting" in caplog.text and Detector.load(tmp_path / "out.pth").decode == DecodeConfig()


@pytest.mark.parametrize("strides", [(8, 16, 32, 64, 128), (4, 8, 16, 32), (16, 32, 64)])
def test_an_mmdetection_checkpoint_loads_here_as_the_same_detector(tmp_path, strides):
    saved = tiny_detector(norm_epsilon=1e-3, strides=strides)
    saved.min_score, saved.decode = 0.6, DecodeConfig(class_agnostic=len(strides) == 3)
    saved.save(tmp_path / "model")
    run_export(tmp_path / "model", "mmdet", tmp_path / "out.pth")
    assert_no_local_path([tmp_path / "out.pth", tmp_path / "out.pth.py"], tmp_path)
    loaded = Detector.load(tmp_path / "out.pth")
    assert index_of(vars(loaded)) == index_of(vars(saved))
    assert_same_tensors(tensors_of(loaded.model), tensors_of(saved.model))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model_small", "tiny_pytorch", "group_norm", "stride 4", "three levels"])
def test_mmdetection_gives_the_same_detections(name, shared, tmp_path):
    if not (python := os.environ.get("AUTOASSIGN_MMDET_PYTHON")):
        pytest.skip("needs $AUTOASSIGN_MMDET_PYTHON: a Python with benchmarks/reference/requirements.txt")
    own = {
        "group_norm": {"center_prior": "shared"},
        "stride 4": {"strides": (4, 8, 16, 32)},
        "three levels": {"strides": (16, 32, 64)},
    }
    if name in own:
        saved = tiny_detector(**own[name])
        saved.decode = dataclasses.replace(saved.decode, class_agnostic=name == "three levels")
    else:
        saved = Detector.load((GOLDEN if name == "tiny_pytorch" else shared("golden")) / f"{name}.pth")
    saved.resize = UNSCALED
    saved.save(tmp_path / "model")
    run_export(tmp_path / "model", "mmdet", tmp_path / "detector.pth")
    Image.fromarray(IMAGE).save(tmp_path / "photo.png")
    run([python, "-B", "-c", RUN_MMDETECTION], tmp_path, PYTHONPATH=str(ROOT / "benchmarks" / "reference"))
    boxes, scores, labels, names = np.load(tmp_path / "got.npz").values()
    ours = detect(saved, padded(IMAGE), np.int32([IMAGE.shape[:2]]))
    ours = Detections(*(field[ours.valid] for field in ours))
    assert_same_detections(Detections(boxes, scores, labels, np.ones(len(boxes), bool)), ours)
    assert tuple(names) == saved.class_names


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"objectness": False}, "without objectness"),
        ({"center_prior": "none"}, "center_prior"),
        ({"point_offset": 0.5}, "an offset of 0.5"),
        ({"norm": "layer"}, 'norm="layer"'),
        ({"strides": (8, 32)}, r"strides \(8, 32\)"),
        ({"norm_groups": 4}, "4 groups in a backbone of width 2"),
        ({"backbone.build": OwnBackbone}, "a backbone of your own"),
    ],
)
def test_what_mmdetection_cannot_hold_is_refused(tmp_path, fields, message):
    with pytest.raises(InputError, match=f"mmdetection cannot hold.*{message}"):
        export_detector(tiny_detector(**fields), tmp_path / "out.pth", format="mmdet")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("kind", "out", "flags", "message"),
    [
        ("stablehlo", "out", ["--size", "0", "64"], "at least 1"),
        ("onnx", "out", ["--batch-size", "0"], "at least 1"),
        ("mmdet", "out", ["--size", "64", "64"], "leave out --size"),
        ("mmdet", "model", [], "is a folder"),
        ("stablehlo", "model/model", [], "would replace the model"),
        ("mmdet", "model/model.json/out", [], "Cannot write"),
    ],
)
def test_wrong_flags_are_refused(folder, tmp_path, kind, out, flags, message):
    with pytest.raises(InputError, match=message):
        run_export(folder, kind, tmp_path / out, *flags)


@pytest.mark.parametrize(
    ("kind", "name"), [("mmdet", "out.py"), ("mmdet", "out"), ("stablehlo", "out.json"), ("onnx", "out")]
)
def test_no_file_is_replaced_unasked(saved, folder, tmp_path, kind, name):
    if kind == "onnx":
        pytest.importorskip("jax2onnx")
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"would replace .*{name}.*--overwrite"):
        run_export(folder, kind, tmp_path / "out")
    with pytest.raises(InputError, match="overwrite=True"):
        export_detector(saved, tmp_path / "out", format=kind)
    assert {path.name: path.read_text() for path in tmp_path.iterdir() if path.is_file()} == {name: "mine"}


def test_overwrite_replaces_an_export_but_never_the_model_or_its_config(folder, tmp_path):
    out, config = tmp_path / "out", tmp_path / "out.py"
    out.write_text("old"), config.write_text("old")
    assert run_export(folder, "mmdet", out, "--overwrite") == 0 and "AutoAssignHead" in config.read_text()
    with pytest.raises(InputError, match="out would replace the model"):
        run_export(out, "mmdet", out, "--overwrite")
    with pytest.raises(InputError, match=r"out\.py would replace the model or config"):
        run_export(folder, "mmdet", out, "--overwrite", "--config", str(config))


def test_a_file_that_appears_during_an_export_survives(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: (tmp_path / "out.py").write_text("theirs"))
    with pytest.raises(InputError, match="File exists"):
        export_detector(saved, tmp_path / "out", format="mmdet")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out.py": "theirs"}
