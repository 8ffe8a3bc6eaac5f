import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import autoassign_jax as aa
from autoassign_jax.training.checkpoints import Checkpoint, Checkpoints, Progress
from tests.training.runs import STEPS, final_arrays, lines_of

FORMAT_1 = Path(__file__).with_name("format_1")
"""A run of the tiny config with its data, stopped after step 8, and its weights after step 12.
Every later version must go on from it, so it is never written again."""


def saved(folder, steps, *, best=None):
    checkpoints = Checkpoints(folder)
    for step in steps:
        progress = Progress(architecture={}, step=step, best_step=best)
        checkpoints.save(Checkpoint(progress, {"weights": np.full(1000, step, np.float32)}), keep=2)
    checkpoints.wait()
    return checkpoints


def test_the_last_few_and_the_best_are_kept(tmp_path):
    assert saved(tmp_path, [1, 2, 3, 10, 11], best=2).steps() == [2, 10, 11]


def test_the_best_is_not_deleted_when_the_checkpoint_that_names_it_cannot_be_read(tmp_path):
    saved(tmp_path, [1, 2, 3], best=1)
    (tmp_path / "3/progress/metadata").write_text("")
    assert saved(tmp_path, [4], best=4).steps() == [1, 2, 3, 4]
    assert saved(tmp_path, [5], best=4).steps() == [4, 5]


@pytest.mark.slow
def test_a_program_that_turns_on_logging_sees_our_lines_and_none_of_orbaxs(tmp_path):
    program = f"""
import logging, pathlib
import jax
from tests.training.test_checkpoints import saved
jax.devices()
logging.basicConfig(level="INFO")
assert saved(pathlib.Path({str(tmp_path)!r}), [1, 2, 3]).newest().progress.step == 3
logging.getLogger("autoassign_jax").info("ours")
"""
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True)
    assert done.stderr == "INFO:autoassign_jax:ours\n"


def test_what_a_kill_left_of_a_deletion_is_removed_by_the_next_save(tmp_path):
    saved(tmp_path, [2, 3])
    (tmp_path / "1/state").mkdir(parents=True)
    (tmp_path / "2/_CHECKPOINT_METADATA").write_text("{")
    assert saved(tmp_path, [4]).steps() == [3, 4]


def test_changed_contents_are_noticed_and_set_aside(tmp_path, caplog):
    checkpoints, record = saved(tmp_path, [1, 2]), tmp_path / "2/progress/metadata"
    record.write_text(record.read_text().replace('"step": 2', '"step": 3'))
    assert checkpoints.resume().arrays["weights"][0] == 1
    assert "checksum" in caplog.text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2.damaged"]


def test_if_none_can_be_read_the_run_stops_and_nothing_is_moved(tmp_path):
    checkpoints = saved(tmp_path, [1, 2])
    for step in "12":
        shutil.rmtree(tmp_path / step / "state")
    with pytest.raises(aa.TrainingError, match="No checkpoint"):
        checkpoints.resume()
    assert checkpoints.steps() == [1, 2]


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    checkpoints, record = saved(tmp_path, [1]), tmp_path / "1/progress/metadata"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 99}))
    with pytest.raises(aa.InputError, match="Upgrade"):
        checkpoints.resume()


@pytest.mark.slow
def test_a_run_of_format_1_goes_on(trainer, tmp_path):
    run = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    assert "checkpoint of step 8" in trainer.run(run, "--data", FORMAT_1 / "data")
    assert [line["step"] for line in lines_of(run)] == list(range(1, STEPS + 1))
    arrays = final_arrays(run)
    for name, expected in np.load(FORMAT_1 / "expected.npz").items():
        np.testing.assert_allclose(arrays[name], expected, rtol=0, atol=1e-5, err_msg=name)
