"""ONNX files in the runtimes that people use, in less precision, and as a `Detector`."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

import autoassign_jax as aa
from autoassign_jax.cli import eval as eval_command
from autoassign_jax.cli import export
from autoassign_jax.export.detector import default_size
from autoassign_jax.weights.folder import Training
from benchmarks.runtimes import RUNTIMES
from tests.training.runs import write_data
from tests.weights.detectors import tiny_detector

onnx, onnxruntime = map(pytest.importorskip, ("onnx", "onnxruntime"))
pytestmark = pytest.mark.slow

RECIPE = {"strides": (8, 16, 32), "norm": "layer", "point_offset": 0.5, "convolution": "xla"}
NETWORKS = {
    "mobilenet": RECIPE | {"backbone": aa.BackboneConfig(weights=None, family="mobilenet")},
    "dinov2": RECIPE | {"backbone.vit": aa.ViTConfig(blocks=2, width=64)},
    "group_norm": RECIPE | {"norm": "group", "strides": (8, 16, 32, 64), "backbone.width": 8},
}
"""Their scores are low. In a crowd of high ones, a model takes more candidates than its file can."""
IMAGE = aa.generate_scenes(1, seed=3, size=128)[0].image
FEED = {"images": IMAGE[None], "image_sizes": np.int32([[128, 90]])}


def run_export(model, out, *flags):
    """In a process of its own, because the converter patches JAX."""
    command = [sys.executable, "-m", "autoassign_jax", "export", model, "--format", "onnx", "--out", out]
    done = subprocess.run([*command, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module", params=NETWORKS)
def folder(request, tmp_path_factory):
    """A saved `model`, a data set of its classes, and `detector.onnx` with what its export printed."""
    folder = tmp_path_factory.mktemp(request.param)
    resize = aa.ResizeConfig(short_side=128, long_side=128)
    decode = aa.DecodeConfig(
        score_threshold=0.001, candidates_per_level=200, max_detections=20, voting_iou=0.5
    )
    model, names = tiny_detector(**NETWORKS[request.param]).model, aa.generate_scenes(1, seed=0).class_names
    aa.Detector(model, names, resize=resize, decode=decode, min_score=1).save(folder / "model")
    printed = run_export(folder / "model", folder / "detector.onnx", "--data", write_data(folder / "data"))
    (folder / "printed").write_text(printed)
    return folder


def outputs(runtime, path):
    return aa.Detections(*RUNTIMES[runtime](path)(aa.Detections._fields, FEED))


@pytest.mark.parametrize("runtime", ["OpenVINO", "OpenCV"])
def test_other_runtimes_give_onnxruntimes_detections(folder, runtime):
    got, want = (outputs(name, folder / "detector.onnx") for name in (runtime, "onnxruntime"))
    assert want.valid.any()
    np.testing.assert_array_equal(got.valid, want.valid)
    np.testing.assert_array_equal(got.labels, want.labels)
    np.testing.assert_allclose(got.scores, want.scores, rtol=0, atol=1e-5)
    np.testing.assert_allclose(got.boxes, want.boxes, rtol=0, atol=1e-2)


def test_the_graph_has_the_usual_operators_and_no_value_beyond_float16(folder):
    model = onnx.load(folder / "detector.onnx")
    kinds = {node.op_type for node in model.graph.node}
    norms = {"layer": "LayerNormalization", "group": "InstanceNormalization"}
    norm = norms[aa.Detector.load(folder / "model").model.config.norm]
    assert kinds >= {"Conv", "Relu", norm, "NonMaxSuppression"}
    assert not kinds & {"Einsum", "Loop", "Scan", "If"} and {x.domain for x in model.graph.node} == {""}
    names = {name for node in model.graph.node for name in node.output} - set(aa.Detections._fields)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    values = onnxruntime.InferenceSession(model.SerializeToString()).run(None, FEED)
    largest = max(abs(x).max(where=np.isfinite(x), initial=0) for x in values if x.dtype == np.float32)
    assert IMAGE.max() <= largest < np.finfo(np.float16).max


def test_the_file_holds_no_large_array_of_one_value(folder):
    tensors = map(onnx.numpy_helper.to_array, onnx.load(folder / "detector.onnx").graph.initializer)
    slots_times_candidates = 20 * 200
    assert not [x.shape for x in tensors if x.size >= slots_times_candidates and x.min() == x.max()]


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((100, 100), {}),
        ((100, 100), {"tile": 64}),
        ((100, 100), {"max_detections": 3}),
        ((100, 70), {}),
        ((30, 100), {}),
    ],
)
def test_the_file_predicts_as_its_model_does_whatever_the_padding(folder, size, options):
    photo = aa.generate_scenes(1, seed=4, size=100)[0].image[: size[0], : size[1]]
    model, file = (aa.Detector.load(folder / name) for name in ("model", "detector.onnx"))
    model.decode = file.decode
    got, want = (x.predict(photo, min_score=0, **({"max_detections": 20} | options)) for x in (file, model))
    assert len(want.scores) and (file.class_names, file.min_score) == (model.class_names, 1)
    np.testing.assert_array_equal(got.labels, want.labels)
    np.testing.assert_allclose(got.scores, want.scores, rtol=0, atol=1e-5)
    np.testing.assert_allclose(got.boxes, want.boxes, rtol=0, atol=1e-2)


def test_the_export_prints_the_ap_that_eval_gives_the_file(folder, capsys):
    eval_command.main([str(folder / "detector.onnx"), "--data", str(folder / "data"), "--json"])
    ap = json.loads(capsys.readouterr().out)["AP"]
    assert f"Its AP is {ap:.3f}, and the model's {ap:.3f}" in (folder / "printed").read_text()


@pytest.mark.parametrize(
    ("precision", "saved", "steps"), [("float16", 1 / 2, 2**11), ("int8", 3 / 4, 2 * 127)]
)
def test_less_precision_rounds_the_large_kernels_and_makes_the_file_smaller(folder, precision, saved, steps):
    from autoassign_jax.export.precision import with_narrow_weights

    model = onnx.load(folder / "detector.onnx")
    narrow = with_narrow_weights(model, precision)
    kept = {x.name for x in narrow.graph.initializer}
    kernels = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer if x.name not in kept}
    share = (model.ByteSize() - narrow.ByteSize()) / sum(x.nbytes for x in kernels.values())
    assert share == pytest.approx(saved, abs=0.03)
    narrow.graph.output.extend(onnx.ValueInfoProto(name=name) for name in kernels)
    widened = onnxruntime.InferenceSession(narrow.SerializeToString()).run(list(kernels), FEED)
    for got, want in zip(widened, kernels.values(), strict=True):
        assert 0 < abs(got - want).max() <= 1.001 * abs(want).max() / steps


def test_a_file_of_the_first_release_has_no_record_of_its_training_and_opens(folder, tmp_path):
    model = onnx.load(folder / "detector.onnx")
    about = {entry.key: entry.value for entry in model.metadata_props if entry.key != "training"}
    onnx.helper.set_model_props(model, about)
    onnx.save(model, tmp_path / "earlier.onnx")
    got, want = (aa.Detector.load(x) for x in (tmp_path / "earlier.onnx", folder / "detector.onnx"))
    np.testing.assert_equal(got.predict(IMAGE, min_score=0), want.predict(IMAGE, min_score=0))


def test_what_a_file_cannot_do_is_refused(folder, tmp_path):
    path = folder / "detector.onnx"
    with pytest.raises(aa.InputError, match="can only predict and be scored"):
        export.main([str(path), "--format", "stablehlo", "--out", str(tmp_path / "out")])
    with pytest.raises(aa.InputError, match=r"decode\.class_agnostic.*export it again"):
        eval_command.main([str(path), "--data", str(folder / "data"), "--class-agnostic"])
    model = onnx.load(path)
    del model.metadata_props[:]
    contents = {"no ONNX file": path.read_bytes()[:999], "did not write it": model.SerializeToString()}
    for message, data in contents.items():
        (tmp_path / "other.onnx").write_bytes(data)
        with pytest.raises(aa.InputError, match=f"other.onnx: .*{message}"):
            aa.Detector.load(tmp_path / "other.onnx")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--format stablehlo --precision int8", "--precision of stablehlo"),
        ("--format mmdet --data data", "can only score an ONNX file"),
        ("--format onnx --data nowhere", "nowhere"),
        ("--format onnx --max-detections 0", "--max-detections must be"),
    ],
)
def test_wrong_flags_are_refused_before_anything_is_written(flags, message, tmp_path):
    with pytest.raises(aa.InputError, match=re.escape(message)):
        export.main(["model", "--out", str(tmp_path / "out"), *flags.split()])
    assert not list(tmp_path.iterdir())


def test_the_default_size_is_that_of_the_models_own_images_unless_its_resize_has_changed():
    detector = tiny_detector()
    figures = {"step": 1, "images": 1, "metrics": {}, "ap_per_class": [], "max_detections": 100}
    config = {"data": {"resize": {"short_side": 64, "long_side": 90, "pad_multiple": 32}}}
    detector.training = Training(scale=1, shape=(96, 64), config=config, **figures)
    assert default_size(detector) == (96, 64)
    detector.resize = aa.ResizeConfig(short_side=128, long_side=160)
    assert default_size(detector) == (128, 160)
