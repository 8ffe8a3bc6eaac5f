"""Runs and saved models on gs://."""

import signal
from pathlib import Path, PureWindowsPath
from unittest import mock

import numpy as np
import pytest
from etils import epath
from etils.epath import gpath

from autoassign_jax import Detector, InputError, load_config, train
from autoassign_jax.cli.train import parse_config
from autoassign_jax.models.tensors import tensors_of
from autoassign_jax.remote import copy_folder, files_under, place
from autoassign_jax.training.checkpoints import Checkpoint, Checkpoints, Progress
from tests.bucket import KILL_AT
from tests.training.runs import STEPS, TINY, assert_same_run, finish


@pytest.mark.slow
def test_a_remote_run_survives_kills_and_ends_as_an_unbroken_one(
    trainer, reference, bucket, tmp_path, monkeypatch
):
    run = f"{bucket}/run"
    for file in ("checkpoints/3/commit_success.txt", "checkpoints/8/progress/metadata"):
        with monkeypatch.context() as patch:
            patch.setenv(KILL_AT, file)
            finish(trainer.start(run, module="tests.bucket"), status=-signal.SIGKILL)
    output = trainer.run(run, module="tests.bucket")
    assert "checkpoint of step 7" in output and "damaged" not in output and f"Model: {run}/model" in output

    copy_folder(epath.Path(run), tmp_path / "copy")
    assert_same_run(tmp_path / "copy", reference, exactly=True)
    assert {"detections.png", "eval.json", "tensorboard"} <= {
        path.name for path in (tmp_path / "copy").iterdir()
    }
    kept = sorted(int(path.name) for path in (tmp_path / "copy/checkpoints").glob("[0-9]*"))
    assert kept[-3:] == [STEPS - 2, STEPS - 1, STEPS] and len(kept) <= 5
    remote, local = (Detector.load(path, config=load_config(TINY)) for path in (run, reference))
    np.testing.assert_equal(tensors_of(remote.model), tensors_of(local.model))
    assert parse_config(["--resume", run, "--config", str(TINY)]).out == run
    with pytest.raises(InputError, match=f"{run} holds another run"):
        train(trainer.config(run, seed=5))
    assert not Path("gs:").exists()


def test_a_damaged_remote_checkpoint_is_set_aside_but_a_failed_download_is_no_damage(bucket, monkeypatch):
    checkpoints = Checkpoints(place(f"{bucket}/checkpoints"))
    for step in (1, 2):
        checkpoints.save(Checkpoint(Progress(architecture={}, step=step), {"x": np.float32([step])}), keep=2)
    checkpoints.wait()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="503"):
        patch.setattr("tests.bucket.Bucket._open", mock.Mock(side_effect=RuntimeError("503")))
        checkpoints.resume()
    assert checkpoints.steps() == [1, 2]
    (checkpoints.folder / "2/progress/metadata").write_text("{")
    assert checkpoints.resume().arrays["x"] == 1
    assert checkpoints.steps() == [1] and "2.damaged/progress/metadata" in files_under(checkpoints.folder)


def test_a_model_is_saved_replaced_and_loaded_remotely(untrained, bucket):
    for _ in range(2):
        untrained.save(f"{bucket}/model")
    assert len(files_under(place(f"{bucket}/model"))) == 3
    np.testing.assert_equal(
        tensors_of(Detector.load(Path(f"{bucket}/model")).model), tensors_of(untrained.model)
    )
    with pytest.raises(InputError, match="is not a saved model"):
        untrained.save(bucket)
    with pytest.raises(InputError, match="There is no gs://bucket/other"):
        Detector.load(f"{bucket}/other")


def test_an_address_that_went_through_a_windows_path_names_the_same_keys(untrained, bucket):
    untrained.save(PureWindowsPath(f"{bucket}/models/best"))
    assert "models/best/model.json" in files_under(place(bucket))


def test_the_files_of_a_windows_folder_get_keys_with_forward_slashes(monkeypatch):
    folder = gpath.WindowsGPath(r"C:\Temp\3")
    walk = [(folder, ["state"], ["a"]), (folder / "state" / "d", [], ["b"])]
    monkeypatch.setattr(gpath.WindowsGPath, "exists", lambda _: True)
    monkeypatch.setattr(gpath.WindowsGPath, "walk", lambda *_, **__: walk)
    assert files_under(folder) == ["a", "state/d/b"]


def test_tensorflow_does_not_change_the_route_to_a_bucket(untrained, bucket, monkeypatch):
    monkeypatch.setattr(gpath, "_is_tf_installed", lambda: True)
    monkeypatch.setattr(gpath, "_is_zonal_gcs_bucket", lambda _: False, raising=False)  # it would ask Google
    monkeypatch.setattr("etils.epath.backend.tf_backend", None)
    untrained.save(f"{bucket}/model")
    assert Detector.load(f"{bucket}/model").class_names == untrained.class_names


@pytest.mark.parametrize(
    "url", ["s3://bucket/run", "https://localhost/run", "file:///run", "gs://", "gs://foreign/run"]
)
def test_what_cannot_be_written_is_refused_and_leaves_no_local_folder(
    untrained, bucket, tmp_path, monkeypatch, url
):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    for use in (
        untrained.save,
        Detector.load,
        lambda out: train(parse_config(["--config", "quickstart", "--out", out])),
    ):
        with pytest.raises(InputError, match=r"only local folders and gs://|Cannot reach gs://foreign"):
            use(url)
    assert not list(Path().iterdir())
