"""What the second release stored keeps opening: a DINOv2 model, a finished run and an unfinished one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import autoassign_jax as aa
from tests.commands import run_command

pytestmark = pytest.mark.slow

TESTS = Path(__file__).parent
RELEASE = TESTS / "release_2"
COMMANDS = {
    name: flags.split() for name, flags in json.loads((RELEASE / "commands.json").read_text()).items()
}


@pytest.fixture(autouse=True)
def _as_the_release_left_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(TESTS / "training/format_1/data", "data")
    shutil.copy(TESTS / "golden/tiny_dinov2.safetensors", "dinov2.safetensors")
    for name in COMMANDS:
        shutil.copytree(RELEASE / name, name)


def weights_of(run):
    return load_file(next(Path(run).glob("model/*.safetensors")))


def steps_of(run):
    return [json.loads(line)["step"] for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def test_the_saved_model_predicts_as_it_did():
    found = aa.Detector.load("finished/model").predict("data/images/val0.png", min_score=0)
    for name, want in np.load(RELEASE / "finished.npz").items():
        np.testing.assert_allclose(
            getattr(found, name)[: len(want)], want, rtol=1e-4, atol=1e-4, err_msg=name
        )


def test_the_finished_run_is_left_as_it_is_and_takes_more_steps():
    run_command("train", *COMMANDS["finished"], "--out", "finished")
    np.testing.assert_equal(weights_of("finished"), weights_of(RELEASE / "finished"))
    run_command("train", "--resume", "finished", "--steps", 10)
    assert steps_of("finished") == [*steps_of(RELEASE / "finished"), 10]


@pytest.mark.parametrize(
    "flags", [[*COMMANDS["unfinished"], "--out", "unfinished"], ["--resume", "unfinished"]]
)
def test_the_unfinished_run_resumes_with_its_own_split_images_and_augmentations(flags):
    config = aa.load_config("unfinished/config.json")
    start = aa.build_model(config, ["circle", "square", "triangle"])
    aa.Detector(start, ["circle", "square", "triangle"]).save("start/model")
    run_command("train", *flags)

    got, before = weights_of("unfinished"), weights_of("start")
    for name, want in np.load(RELEASE / "unfinished.npz").items():
        assert np.linalg.norm(got[name] - want) <= 1e-2 * np.linalg.norm(want - before[name]), name
    scores, want = (
        json.loads(x.read_text()) for x in (Path("unfinished/eval.json"), RELEASE / "unfinished.json")
    )
    assert scores["AP50"] == pytest.approx(want["AP50"], rel=0.05)
