"""The flags of `autoassign train`, and its answer to bad input. tests/training has the runs themselves."""

import logging
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from autoassign_jax import Config, load_config
from autoassign_jax.cli import main as entry
from autoassign_jax.cli.train import parse_config
from autoassign_jax.config.records import flatten, to_record, with_fields
from autoassign_jax.mmdet.pth import write_pth

CONFIG_FILE = "from autoassign_jax import *\n\ndef get_config():\n    return Config({})\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Gives the status, stdout and stderr of a command in an empty folder. It must compile nothing."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(entry, "tune_process", lambda: None)  # its settings would outlive the test
    logger = logging.getLogger("autoassign_jax")
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(logger, name, getattr(logger, name))
    level = logger.level
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *_: pytest.fail("a step was compiled"))

    def command(line):
        try:
            status = entry.main(["train", *line.split()])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    yield command
    logger.setLevel(level)


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ("", {}),
        (
            "--data d --images=i --steps 7 --out o --seed 3",
            {"data.path": "d", "data.images": "i", "schedule.steps": 7, "out": "o", "seed": 3},
        ),
        (
            "--batch-size auto --model.strides=auto --seed 1",
            {"batch_size": "auto", "model.strides": "auto", "seed": 1},
        ),
        ("--out auto --model.convolution auto", {"out": "auto"}),
        ("--loss.no-force-topk", {"loss.force_topk": False}),
        ("--data=a=b --data.max-shapes 2", {"data.path": "a=b", "data.max_shapes": 2}),
        ("--optimizer.learning-rate 3e-4 --batch_size 2", {"optimizer.learning_rate": 3e-4, "batch_size": 2}),
        (
            "--model.no-objectness --loss.force-topk",
            {"model.objectness": False, "loss.force_topk": True},
        ),
        (
            "--model.center-prior none --optimizer.clip-norm None",
            {"model.center_prior": "none", "optimizer.clip_norm": None},
        ),
        (
            "--schedule.drops 0.5 0.9 --model.backbone.frozen-stages -1",
            {"schedule.drops": (0.5, 0.9), "model.backbone.frozen_stages": -1},
        ),
        (
            "--data.resize.short-side 2000 --data.resize.long-side 3000",
            {"data.resize.short_side": 2000, "data.resize.long_side": 3000},
        ),
        (
            "--backbone r.pth",
            {"model.backbone.weights": "r.pth", "model.backbone.depth": None, "model.backbone.width": None},
        ),
    ],
)
def test_flags_change_their_fields_and_no_other(flags, fields):
    config = parse_config(["--config", "quickstart", *flags.split()])
    assert config == with_fields(load_config("quickstart"), fields)


def test_backbone_none_keeps_the_architecture_without_its_weights():
    config = parse_config(["--backbone", "none", "--config=autoassign_1x"])
    assert config == with_fields(load_config("autoassign_1x"), {"model.backbone.weights": None})


def test_the_functions_of_a_config_file_survive_flags(tmp_path):
    fields = (
        "loss=LossConfig(box_loss=max), model=ModelConfig(backbone=BackboneConfig(weights=None, build=min))"
    )
    (tmp_path / "c.py").write_text(CONFIG_FILE.format(fields))
    config = parse_config(["--config", str(tmp_path / "c.py"), "--loss.topk", "3"])
    assert (config.loss.box_loss, config.model.backbone.build, config.loss.topk) == (max, min, 3)


def test_help_lists_a_flag_for_every_field(run):
    status, out, _ = run("--help-all")
    assert status == 0
    for name, _ in flatten(to_record(Config())):
        assert f"--{name.replace('_', '-')}" in out


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", ["--data PATH", "--config FILE"]),
        ("--config nothing.py", ["no config file nothing.py"]),
        ("--config typo.py", ["typo.py, line 4", "'bach_size'"]),
        ("--config value.py", ["value.py, line 4", "batch_size must be above 0"]),
        ("--config lambda.py", ["loss.box_loss", "not a lambda"]),
        ("--config quickstart --bach-size 2", ["--bach-size"]),
        ("--config quickstart --batch-size many", ["--batch-size", "many"]),
        ("--config quickstart --seed auto", ["--seed", "auto"]),
        ("--config", ["--config"]),
        ("--config quickstart --steps 0", ["schedule.steps must be above 0"]),
        ("--config quickstart --model.channels 31", ["model.channels (31)", "multiple"]),
        ("--config finetune", ["--data PATH"]),
        ("--config quickstart --data nowhere", ["nowhere"]),
        ("--config quickstart --data broken.json", ["broken.json", "JSON"]),
        ("--config quickstart --init-from nowhere", ["There is no nowhere"]),
        ("--config quickstart --backbone nothing.pth", ["no backbone weights at nothing.pth"]),
        ("--config quickstart --backbone other.pth", ["other.pth", "holds no ResNet"]),
        ("--config quickstart --backbone r18.pth --model.backbone.depth 50", ["r18.pth has the depth 18"]),
        ("--config quickstart --out typo.py", ["typo.py", "another --out"]),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(run, tmp_path, line, words):
    for name, fields in {
        "typo": "bach_size=2",
        "value": "batch_size=0",
        "lambda": "loss=LossConfig(box_loss=lambda *_: 0), "
        "model=ModelConfig(backbone=BackboneConfig(weights=None))",
    }.items():
        (tmp_path / f"{name}.py").write_text(CONFIG_FILE.format(fields))
    (tmp_path / "broken.json").write_text('{"images": [{"id": 1,')
    write_pth(tmp_path / "other.pth", {"blocks.0.attention.weight": np.ones(2)})
    shutil.copy(Path(__file__).parents[1] / "golden" / "tiny_pytorch.pth", tmp_path / "r18.pth")
    before = set(tmp_path.iterdir())

    status, out, err = run(line if "--out" in line else f"{line} --out run")
    assert (status, out) == (2, "")
    assert all(word in err for word in words), err
    assert "Traceback" not in err and len(err.splitlines()) < 12, err
    assert sum(row.startswith("Error: ") for row in err.splitlines()) <= 1, err
    assert set(tmp_path.iterdir()) == before
