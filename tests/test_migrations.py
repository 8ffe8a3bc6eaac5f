"""What a release stored means the same, whatever today's defaults are."""

import json
import shutil
from pathlib import Path

import pytest

import autoassign_jax as aa
from autoassign_jax.cli.train import parse_config
from autoassign_jax.config.records import flatten, nested, to_record, with_fields
from autoassign_jax.migrations import BEFORE_THEY_EXISTED, with_former_defaults
from autoassign_jax.training.store import read_record
from tests.training.runs import begin

TESTS = Path(__file__).parent
OLDEST = TESTS / "release_1/quickstart/config.json"


@pytest.fixture
def other_defaults(monkeypatch):
    """As if a later release had changed the defaults of fields that the first did not have."""
    for kind, name, value in (
        (aa.ModelConfig, "point_offset", 0.5),
        (aa.DecodeConfig, "class_agnostic", True),
        (aa.AugmentConfig, "mosaic_probability", 0.5),
    ):
        monkeypatch.setitem(kind.__init__.__kwdefaults__, name, value)
        assert getattr(kind(), name) == value


def test_a_run_keeps_the_behaviour_of_fields_that_it_did_not_store(other_defaults):
    config = aa.load_config(OLDEST)
    assert config.model.point_offset == config.data.augment.mosaic_probability == 0
    assert not config.decode.class_agnostic


def test_a_saved_model_does_too(other_defaults):
    detector = aa.Detector.load(TESTS / "release_1/model")
    assert (detector.model.config.point_offset, detector.decode.class_agnostic) == (0, False)
    assert detector.min_score == 0.3


def test_every_field_that_the_oldest_run_lacks_has_a_frozen_value():
    stored = dict(flatten(json.loads(OLDEST.read_text())["config"]))
    assert dict(flatten(to_record(aa.Config()))).keys() - stored.keys() == BEFORE_THEY_EXISTED.keys()


def test_the_plain_command_of_a_former_finetune_run_still_means_that_run():
    record = read_record(TESTS / "release_1/finetune/config.json")
    without_flags = {
        "model.backbone.weights": "timm/resnet18.a1_in1k",
        "model.backbone.depth": 18,
        "model.channels": 96,
        "model.tower_depth": 2,
        "model.norm_groups": 16,
        "model.convolution": "auto",
        "data.resize.short_side": 384,
        "data.resize.long_side": 640,
        "schedule.steps": None,
    }
    record.config.update(nested(record.fields | without_flags))
    config = parse_config(["--config", "finetune", "--data", "data"])
    assert record.differences(config) and not record.differences(with_former_defaults(config, record))


def test_reading_an_old_run_leaves_it_as_it_is(tmp_path):
    copy = shutil.copy(TESTS / "release_2/finished/config.json", tmp_path)
    assert aa.load_config(copy).model.strides == (8, 16, 32)
    assert Path(copy).read_bytes() == (TESTS / "release_2/finished/config.json").read_bytes()


@pytest.fixture
def unfinished(tmp_path, monkeypatch):
    """The config of the command that began a run of the second release, and that run's config.json."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(TESTS / "training/format_1/data", "data")
    shutil.copytree(TESTS / "release_2/unfinished", "run")
    flags = json.loads((TESTS / "release_2/commands.json").read_text())["unfinished"].split()
    return parse_config([*flags, "--out", "run"]), Path("run/config.json")


def test_a_run_whose_list_of_choices_an_old_resume_emptied_still_goes_on_by_its_command(unfinished, caplog):
    config, path = unfinished
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {"config": record["config"] | {"auto": []}}))
    begin(config)
    assert "Resuming from the checkpoint" in caplog.text


def test_a_field_at_its_default_counts_as_chosen_in_an_old_run_that_listed_it(unfinished, caplog):
    begin(with_fields(unfinished[0], {"data.canvas": None, "data.cached_views": 0}))
    assert "Resuming from the checkpoint" in caplog.text


def test_an_old_run_of_given_steps_is_not_taken_for_one_that_leaves_them_to_the_data(unfinished):
    with pytest.raises(aa.InputError, match="steps: 8 there"):
        aa.train(with_fields(unfinished[0], {"schedule.epochs": "auto", "schedule.steps": None}))
