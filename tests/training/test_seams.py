"""Training with a backbone, method, optimiser, data and callbacks of the user's."""

import dataclasses
import functools
import json
import re
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import autoassign_jax as aa
from autoassign_jax.cli.train import parse_config
from autoassign_jax.config.records import with_fields
from autoassign_jax.models.tensors import tensors_of
from autoassign_jax.training.checkpoints import Checkpoints
from autoassign_jax.training.optimizer import make_optimizer
from tests.training.runs import TINY, lines_of
from tests.training.tiny import Patches

SCENES = aa.generate_scenes(12, seed=0, size=64)
MOMENTUM = 0.5


class Stateful(nnx.Module):
    """Its batch norm sees the pixels themselves, so that its statistics are known."""

    def __init__(self, rngs, *, dropout):
        self.norm = nnx.BatchNorm(3, momentum=MOMENTUM, rngs=rngs)
        self.frozen = nnx.BatchNorm(3, use_running_average=True, rngs=rngs)
        self.dropout, self.patches = nnx.Dropout(dropout, rngs=rngs), Patches(rngs)
        self.spec = aa.BackboneSpec(pixel_mean=(0, 0, 0), pixel_std=(255, 255, 255))

    def __call__(self, x):
        return self.patches(self.dropout(self.frozen(self.norm(x))))


@dataclasses.dataclass
class ScaledDW:
    factor: float

    def __call__(self, outputs, targets):
        return {"dw": self.factor * aa.dw_loss(outputs, targets).total}


def noisy_lion(learning_rate):
    """Its state holds a random key."""
    return optax.chain(optax.add_noise(1e-6, 0.5, key=0), optax.lion(learning_rate))


def darken(image, boxes, labels, rng):
    return (image * rng.uniform(0.5, 1)).astype(np.uint8), boxes, labels


def config_of(out, factor=2.0):
    changes = {
        "out": out,
        "model.backbone.build": functools.partial(Stateful, dropout=0.1),
        "model.strides": (8, 16, 32),
        "model.point_offset": 0.5,
        "loss": aa.LossConfig(method=ScaledDW(factor)),
        "optimizer": aa.OptimizerConfig(build=noisy_lion, learning_rate=1e-3, average_decay=0.5),
        "data.augment.transform": darken,
        "schedule": aa.ScheduleConfig(epochs=2, warmup_steps=2),
        "runtime.micro_batch_size": 1,
    }
    return with_fields(aa.load_config(TINY), changes)


def train(config, *callbacks):
    return aa.train(config, train_data=SCENES[:8], val_data=SCENES[8:], callbacks=callbacks)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    config, calls = config_of(tmp_path_factory.mktemp("seams")), []
    return config, train(config, lambda *call: calls.append(call)), calls


@pytest.mark.slow
def test_the_backbones_state_is_updated_and_saved_unless_it_was_built_frozen(finished):
    config, result, _ = finished
    expected = np.zeros(3)
    for _, batch in zip(range(4), aa.batches(SCENES[:8], config), strict=False):
        for micro_batch in range(2):  # each of two devices takes its two images in turn
            seen = batch.images[micro_batch::2].mean(axis=(0, 1, 2)) / 255
            expected = MOMENTUM * expected + (1 - MOMENTUM) * seen
    detector = aa.Detector.load(result.folder, config=config)
    saved = tensors_of(detector.model.backbone)
    np.testing.assert_allclose(saved["norm.mean"], expected, rtol=1e-5)
    assert not saved["frozen.mean"].any() and saved["dropout.rngs.count"] == 8
    assert aa.evaluate(detector, SCENES[8:]).metrics == result.metrics


@pytest.mark.slow
def test_callbacks_get_the_lines_of_the_history_with_the_methods_own_terms(finished):
    _, result, calls = finished
    assert calls == [(line["step"], line) for line in lines_of(result.folder)]
    assert [("AP" in line, line["loss"] == line["loss_dw"]) for _, line in calls] == [
        (False, True),
        (True, True),
    ] * 2


@pytest.mark.slow
def test_parameters_are_part_of_the_record_and_a_change_is_refused(finished):
    config, result, _ = finished
    record = json.loads((result.folder / "config.json").read_text())["config"]
    assert record["loss"]["method"].endswith("ScaledDW(factor=2.0)")
    assert record["model"]["backbone"]["build"].endswith("Stateful(dropout=0.1)")
    with pytest.raises(aa.InputError, match=r"loss\.method: .*factor=2\.0.* there, .*factor=3\.0"):
        train(config_of(config.out, factor=3.0))


@pytest.mark.slow
def test_a_run_that_a_callback_ends_resumes_bit_for_bit(finished, tmp_path):
    def end(step, metrics):
        if step == 3:
            raise StopIteration

    with pytest.raises(StopIteration):
        train(config_of(tmp_path), end)
    steps = []
    train(config_of(tmp_path), lambda step, _: steps.append(step))
    assert steps == [3, 4]
    got, want = (Checkpoints(run / "checkpoints").newest().arrays for run in (tmp_path, finished[1].folder))
    np.testing.assert_equal(got, want)


@pytest.mark.slow
def test_the_entropy_penalty_of_the_docs_trains_and_sharpens_the_weights(tmp_path):
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text()
    (code,) = [
        block for block in re.findall(r"```python\n(.*?)```", page, re.S) if "assignment_weights" in block
    ]
    (tmp_path / "entropy.py").write_text(code)
    method = aa.load_config(tmp_path / "entropy.py").loss.method
    changes = {
        "out": tmp_path / "run",
        "loss": aa.LossConfig(method=functools.partial(method, strength=1.0)),  # to show in 40 steps
        "batch_size": 8,
        "model.strides": (8, 16, 32),
        "optimizer": aa.OptimizerConfig(name="adamw", learning_rate=0.01),
        "schedule": aa.ScheduleConfig(steps=40, warmup_steps=2),
        "runtime.evaluations": 1,
    }
    first, *_, last = lines_of(train(with_fields(aa.load_config(TINY), changes)).folder)
    assert 0 < last["loss_entropy"] < 0.9 * first["loss_entropy"]  # it stays within 4% with a slight penalty
    assert last["loss_pos"] < 0.8 * first["loss_pos"]


@pytest.mark.parametrize(
    ("build", "step_size"),
    [
        (optax.sgd, 0.5),
        (functools.partial(optax.sgd, 0.125), 0.125),
        (functools.partial(optax.sgd, learning_rate=0.125), 0.125),
        (lambda rate: optax.scale(-2 * rate), 1),
    ],
)
def test_an_optimiser_gets_the_steps_rate_unless_it_has_its_own(build, step_size):
    model = aa.build_model(aa.load_config(TINY), ["a"])
    optimizer = make_optimizer(model, aa.OptimizerConfig(build=build, backbone_rate_factor=0.25), rate=0.5)
    ones = dict.fromkeys(tensors_of(model), np.float32(1))
    updates = jax.device_get(optimizer.update(ones, optimizer.init(ones), ones)[0])
    assert (updates["prior_mean"], updates["backbone.layers.0.kernel"]) == (-step_size, -step_size / 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train_data": list(SCENES)}, "train_data must be a Dataset"),
        ({"val_data": SCENES[:0]}, "val_data must be a Dataset with images"),
        ({"callbacks": print}, "callbacks must be a list"),
    ],
)
def test_wrong_arguments_are_refused(tmp_path, arguments, message):
    with pytest.raises(aa.InputError, match=message):
        aa.train(config_of(tmp_path), **arguments)


def test_the_command_line_keeps_partials_and_dataclasses(monkeypatch):
    config = config_of("run")
    monkeypatch.setattr("autoassign_jax.cli.train.load_config", lambda _: config)
    parsed = parse_config(["--config", "any", "--model.strides", "8", "16"])
    assert parsed == with_fields(config, {"model.strides": (8, 16)})
