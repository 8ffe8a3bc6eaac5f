"""A run whose loss terms and backbone all come from its config file."""

import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx

import autoassign_jax as aa

CONFIG_FILE = """
import jax.numpy as jnp
from flax import nnx

import autoassign_jax as aa

class Strided(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(3, 8, rngs=rngs)

    def __call__(self, x):
        return [self.linear(x[:, ::stride, ::stride]) for stride in (8, 16, 32)]

def positive(log_confidence, log_weights):
    return 1000 - (jnp.exp(log_weights) * log_confidence).sum() / 1e6

def negative(scores, weights):
    return -weights * scores

def box_loss(boxes, box):
    return 1e6 + jnp.abs(boxes - box).mean(axis=1)

def get_config():
    backbone = aa.BackboneConfig(weights=None, build=Strided)
    return aa.Config(
        batch_size=2,
        model=aa.ModelConfig(backbone=backbone, channels=8, tower_depth=1, norm_groups=1, convolution="xla"),
        loss=aa.LossConfig(positive_term=positive, negative_term=negative, box_loss=box_loss),
        data=aa.DataConfig(
            max_train_images=2, max_val_images=2, resize=aa.ResizeConfig(short_side=64, long_side=64)
        ),
        schedule=aa.ScheduleConfig(epochs=2, warmup_steps=0),
        runtime=aa.RuntimeConfig(report=False),
    )
"""


def weights(folder, config):
    return jax.tree.leaves(nnx.state(aa.Detector.load(folder, config=config).model))


@pytest.mark.slow
def test_a_run_with_its_own_terms_and_backbone_saves_resumes_and_loads(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    for name in ("first.py", "moved.py"):
        (tmp_path / name).write_text(CONFIG_FILE)
    folder = aa.train(aa.load_config("first.py")).folder

    # Each term leaves its mark: 0.25 * (1000 + 5 * 1e6 / 1e6), and a negative cost.
    first = json.loads((folder / "metrics.jsonl").read_text().splitlines()[0])
    assert first["loss_pos"] == pytest.approx(251.25, abs=0.01)
    assert first["loss_neg"] < 0

    config = aa.load_config("moved.py")
    unbroken = weights(folder, config)
    for lost in ("checkpoints/2", "model"):
        shutil.rmtree(folder / lost)
    with caplog.at_level("INFO", "autoassign_jax"):
        aa.train(config)
    assert "Resuming from the checkpoint of step 1." in caplog.messages
    for resumed, wanted in zip(weights(folder, config), unbroken, strict=True):
        np.testing.assert_array_equal(resumed, wanted)

    with pytest.raises(aa.InputError, match="Strided"):
        aa.Detector.load(folder)
    (tmp_path / "renamed.py").write_text(
        CONFIG_FILE.replace("def negative(", "def other(").replace("=negative", "=other")
    )
    with pytest.raises(aa.InputError, match="negative_term: 'negative' there, 'other' now"):
        aa.train(aa.load_config("renamed.py"))
