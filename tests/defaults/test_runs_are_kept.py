"""Training replaces nothing unasked, and what it saves names no local folder."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest

import autoassign_jax as aa
from tests.commands import contents, run_command
from tests.defaults.sets import SHAPES, TINY, scenes, write_coco

pytestmark = pytest.mark.slow

RUN = Path("runs/autoassign")
TRAIN = "train", "--config", TINY


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("made"))
        for seed, site in enumerate(("site_a", "site_b")):
            write_coco(f"{site}/train.json", scenes(8, seed))
            write_coco(f"{site}/val.json", scenes(2, 9 + seed, "held"))
        run_command(*TRAIN, "--data", "site_a", "--steps", 2)
        return Path.cwd()


@pytest.fixture
def finished(made, tmp_path):
    shutil.copytree(made, tmp_path, dirs_exist_ok=True)
    return contents(RUN)


def test_other_data_is_refused_in_a_finished_runs_folder(finished):
    write_coco("negatives/train.json", [x._replace(image=255 - x.image) for x in scenes(8, 0)])
    write_coco("negatives/val.json", [x._replace(image=255 - x.image) for x in scenes(2, 9, "held")])
    for flags in (("site_b", "--steps", 4), ("site_b", "--steps", 2), ("negatives", "--steps", 2)):
        assert "--resume" in run_command(*TRAIN, "--out", RUN, "--data", *flags, status=2).stderr
    assert contents(RUN) == finished


def test_without_out_a_second_run_gets_a_numbered_folder_and_resumes_there(finished):
    def interrupt(step, metrics):
        if step == 2:
            raise KeyboardInterrupt

    config = aa.load_config(TINY)
    config = dataclasses.replace(
        config,
        data=dataclasses.replace(config.data, path="site_b"),
        schedule=dataclasses.replace(config.schedule, steps=4),
        runtime=dataclasses.replace(config.runtime, checkpoint_minutes=0),
    )
    with pytest.raises(KeyboardInterrupt):
        aa.train(config, callbacks=[interrupt], if_taken="new_folder")
    assert contents(RUN) == finished
    shutil.rmtree(RUN)  # the first name is free again, and the interrupted run still comes first
    done = run_command(*TRAIN, "--data", "site_b", "--steps", 4)
    assert "checkpoint of step 2" in done.stderr and "autoassign-2" in done.stdout
    assert [path.name for path in RUN.parent.iterdir()] == ["autoassign-2"]


def test_a_run_stays_finished_without_its_picture(finished):
    (RUN / "detections.png").unlink()
    assert "goes on" in run_command("train", "--resume", RUN, "--config", TINY, "--steps", 3).stderr


def test_a_model_that_starts_from_an_unfinished_run_has_the_configs_dtype(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "release_1/quickstart", "unfinished")
    config = aa.load_config("quickstart")
    config = dataclasses.replace(
        config, init_from="unfinished", model=dataclasses.replace(config.model, dtype="bfloat16")
    )
    assert aa.build_model(config, SHAPES).config.dtype == "bfloat16"


@pytest.mark.parametrize("path", ["data", "other"])
def test_a_run_of_the_first_release_refuses_unrelated_data_with_a_reversed_box(path):
    tests = Path(__file__).parents[1]
    shutil.copytree(tests / "release_1/finetune", "run")
    first, *others = scenes(8, 40)
    write_coco(f"{path}/train.json", [first._replace(boxes=np.roll(first.boxes, 2, axis=1)), *others])
    write_coco(f"{path}/val.json", scenes(2, 41, "held"))
    before = contents("run")
    assert "holds another run" in run_command("train", "--resume", "run", "--data", path, status=2).stderr
    assert {name: x for name, x in contents("run").items() if name.name != ".lock"} == before


def test_a_saved_model_names_no_local_folder(finished):
    base = shutil.copytree(RUN, Path("alice/secret-project/base").absolute())
    data = shutil.copytree("site_b", Path("alice/photos").absolute())
    run_command(*TRAIN, "--data", data, "--init-from", base, "--steps", 1, "--out", "new", "--runtime.report")
    for path in (*Path("new/model").iterdir(), Path("new/report.html")):
        assert not [
            x for x in ("alice", "secret-project", Path.cwd().name) if x.encode() in path.read_bytes()
        ], path
