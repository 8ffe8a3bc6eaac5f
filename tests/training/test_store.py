"""A run folder is never overwritten or mixed, and never takes in a step that is not finite."""

import json
import shutil

import jax.numpy as jnp
import pytest

from autoassign_jax import InputError, TrainingError, train
from autoassign_jax.cli.train import parse_config
from tests.training.runs import TINY, begin, finish, lines_of, record_of, saved_steps


@pytest.fixture
def started(trainer, tmp_path):
    begin(trainer.config(tmp_path / "run"))
    (tmp_path / "run/metrics.jsonl").write_text('{"step": 1}\n')
    return tmp_path / "run"


def test_a_folder_where_no_step_was_taken_is_free(trainer, tmp_path):
    for seed in (1, 2):
        begin(trainer.config(tmp_path, seed=seed))
        assert record_of(tmp_path)["config"]["seed"] == seed


def test_a_model_whose_checkpoints_were_deleted_is_not_trained_over(trainer, started):
    (started / "checkpoints").rename(started / "model")
    with pytest.raises(InputError, match="no checkpoints to resume from"):
        train(trainer.config(started))


def test_a_changed_config_is_refused_with_the_fields_that_differ(trainer, started):
    before = (started / "config.json").read_bytes()
    with pytest.raises(InputError) as error:
        train(trainer.config(started, seed=5, optimizer__learning_rate=0.5, runtime__remat=True))
    assert str(error.value).splitlines()[1:-1] == [
        "  seed: 0 there, 5 now",
        "  optimizer.learning_rate: 0.02 there, 0.5 now",
    ]
    assert (started / "config.json").read_bytes() == before


def test_the_data_may_move_but_not_change(trainer, started, tmp_path):
    moved = shutil.copytree(trainer.data, tmp_path / "moved")
    begin(trainer.config(started, data__path=moved))
    record = json.loads((moved / "train.json").read_text())
    record["annotations"][0]["bbox"][0] += 1
    (moved / "train.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="holds another run"):
        train(trainer.config(started, data__path=moved))


def test_a_trial_with_a_value_is_not_taken_for_the_run_that_leaves_it_to_the_data(trainer, tmp_path):
    begin(trainer.config(tmp_path / "run", schedule__epochs="auto", schedule__steps=20))
    (tmp_path / "run/metrics.jsonl").write_text('{"step": 1}\n')
    real = trainer.config(tmp_path / "run", schedule__epochs="auto")
    with pytest.raises(InputError, match=r"schedule\.steps: 20 there, 'auto' now"):
        train(real)
    begin(real, if_taken="new_folder")
    assert record_of(tmp_path / "run-2")["config"]["schedule"]["steps"] > 20


@pytest.mark.slow
def test_a_finished_trial_that_goes_on_to_the_full_length_resumes_by_that_command(
    trainer, reference, tmp_path
):
    run = shutil.copytree(reference, tmp_path / "run")
    for _ in range(2):
        begin(trainer.config(run, schedule__epochs="auto"))
        assert (record_of(run)["status"], record_of(run)["config"]["schedule"]["steps"]) == ("running", 100)


def test_the_first_command_still_finds_a_run_that_was_resumed_before_its_first_step(trainer, tmp_path):
    first = trainer.config(tmp_path, schedule__epochs="auto")
    begin(first)
    begin(parse_config(["--resume", str(tmp_path), "--config", str(TINY)]), if_taken="continue")
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n')
    begin(first)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is damaged"),
        ("[]", "is damaged"),
        ('{"format_version": 1, "config": 3}', "is damaged"),
        ('{"format_version": 99}', "Upgrade"),
    ],
)
def test_a_record_that_cannot_be_used_is_refused_and_left_alone(trainer, tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(InputError, match=message):
        train(trainer.config(tmp_path))
    assert (tmp_path / "config.json").read_text() == text


def test_a_folder_with_other_results_is_refused(trainer, tmp_path):
    (tmp_path / "model").mkdir()
    with pytest.raises(InputError, match="holds model"):
        train(trainer.config(tmp_path))


@pytest.mark.slow
def test_hosts_with_different_configs_are_refused(trainer, tmp_path):
    for process in trainer.start_pair(tmp_path / "run", follower=("--seed", "1")):
        assert "The hosts differ in seed." in finish(process, status=2)


def not_a_number(predicted, box):
    return predicted[:, 0] * jnp.nan


@pytest.mark.slow
def test_steps_that_are_not_finite_are_logged_with_their_images_and_a_streak_stops_the_run(trainer, tmp_path):
    with pytest.raises(TrainingError, match=r"3 steps in a row.*learning_rate"):
        train(trainer.config(tmp_path, loss__box_loss=not_a_number, runtime__max_skipped_steps=3))
    skipped = [line for line in lines_of(tmp_path) if line.get("skipped")]
    assert len(skipped) >= 3 and not saved_steps(tmp_path)
    assert all(len(line["images"]) == 4 and line["images"][0].endswith(".png") for line in skipped)
