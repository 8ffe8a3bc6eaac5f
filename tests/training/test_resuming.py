"""A run that has stopped, or finished, can always be taken further."""

import json
import shutil

import numpy as np
import pytest

import autoassign_jax as aa
from autoassign_jax.cli.train import parse_config
from autoassign_jax.config.records import with_fields
from autoassign_jax.config.training import CODE_FIELDS
from autoassign_jax.models.tensors import tensors_of
from autoassign_jax.splits import load_splits
from tests.commands import run_command
from tests.training.runs import STEPS, TINY, arrays_at, begin, copy_up_to, lines_of, record_of

CLASSES = ("circle", "square", "triangle")


def stopped_at(step, reference, folder):
    copy_up_to(step, reference, folder)
    (folder / "detections.png").unlink()
    edit_json(folder / "config.json", lambda record: record.update(status="running"))
    return folder


def edit_json(path, change):
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))


def edited_data(trainer, folder, change):
    edit_json(shutil.copytree(trainer.data, folder) / "train.json", change)
    return folder


def move_a_box(record):
    record["annotations"][0]["bbox"][0] += 1


def as_released(record):
    record["format_version"] = 1
    del record["class_names"], record["working_directory"], record["status"], record["selection"]
    del record["chosen"]


@pytest.mark.slow
@pytest.mark.parametrize("is_released", [False, True])
def test_after_a_corrected_label_the_refusal_names_init_from_which_takes_the_last_checkpoint(
    trainer, reference, tmp_path, is_released
):
    run, data = (
        stopped_at(3, reference, tmp_path / "run"),
        edited_data(trainer, tmp_path / "data", move_a_box),
    )
    shutil.rmtree(run / "model")
    if is_released:
        edit_json(run / "config.json", as_released)
    with pytest.raises(aa.InputError, match=f"--init-from {run} "):
        aa.train(trainer.config(run, data__path=data))
    model = aa.build_model(trainer.config(tmp_path / "new", init_from=run), CLASSES)
    arrays = arrays_at(3, run)
    np.testing.assert_equal(
        tensors_of(model), {name: arrays[f"average.{name}"] for name in tensors_of(model)}
    )


@pytest.mark.slow
def test_a_released_run_whose_labels_now_read_otherwise_resumes_and_says_so(
    trainer, reference, tmp_path, caplog
):
    """The release trained on a box with COCO's `ignore` flag, and so had the digest of the plain file."""
    run = stopped_at(3, reference, tmp_path / "run")
    data = edited_data(trainer, tmp_path / "data", lambda record: record["annotations"][0].update(ignore=1))
    with pytest.raises(aa.InputError, match="holds another run"):
        aa.train(trainer.config(run, data__path=data))
    edit_json(run / "config.json", as_released)
    for _ in range(2):
        begin(trainer.config(run, data__path=data))
    assert caplog.text.count("checkpoint of step 3") == 2
    assert caplog.text.count("resumes on the corrected ones") == 1


@pytest.mark.slow
def test_a_finished_run_goes_on_with_more_steps_and_other_images(trainer, reference, tmp_path):
    run = shutil.copytree(reference, tmp_path / "run")
    data = edited_data(trainer, tmp_path / "data", move_a_box)
    with pytest.raises(aa.InputError, match=r"also on more images, run: .* --resume"):
        aa.train(trainer.config(run, data__path=data))
    with pytest.raises(aa.InputError, match=f"has finished its {STEPS} steps"):
        aa.train(trainer.config(run, schedule__steps=STEPS - 1))
    output = run_command(
        "train", "--resume", run, "--config", TINY, "--data", data, "--steps", STEPS + 2
    ).stderr
    assert "goes on, with changed data" in output
    assert lines_of(run)[:STEPS] == lines_of(reference) and len(lines_of(run)) == STEPS + 2
    assert json.loads((run / "eval.json").read_text())["step"] == STEPS + 2


@pytest.fixture
def begun(trainer, tmp_path, monkeypatch):
    """A run without code of its own, begun with relative paths in another working directory."""
    monkeypatch.chdir(trainer.data.parent)
    flags = (
        "--config",
        "quickstart",
        "--data",
        trainer.data.name,
        "--seed",
        "3",
        "--out",
        str(tmp_path / "run"),
    )
    config = with_fields(parse_config(flags), {"loss.method": aa.dw_loss})
    begin(config)
    (tmp_path / "run/metrics.jsonl").write_text('{"step": 1}\n')
    monkeypatch.chdir(tmp_path)
    return with_fields(config, {"loss.force_topk": False, "data.augment.flip_probability": 0.5})


def test_resume_needs_no_other_flag_and_works_from_anywhere(begun, trainer, tmp_path):
    (tmp_path / "run").rename(tmp_path / "moved")
    resumed = parse_config(["--resume", "moved"])
    assert resumed == with_fields(begun, {"out": "moved", "data.path": trainer.data})
    begin(resumed)


def test_a_runs_config_json_is_a_config(begun):
    assert parse_config(["--config", "run/config.json", "--out", "new"]) == with_fields(begun, {"out": "new"})


def test_a_run_with_code_of_its_own_asks_for_its_config_file(trainer, tmp_path):
    config = trainer.config(tmp_path, seed=7)
    begin(config)
    with pytest.raises(aa.InputError, match=r"model.backbone.build is Patches.*--config FILE"):
        parse_config(["--resume", str(tmp_path)])
    resumed = parse_config(["--resume", str(tmp_path), "--config", str(TINY)])
    assert (resumed.seed, resumed.loss.box_loss.__name__) == (7, "relative_l1")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--resume", "nowhere"], "holds no run to resume"),
        (["--resume", "a", "--out", "b"], "Leave out --out"),
    ],
)
def test_a_wrong_resume_is_refused(flags, message):
    with pytest.raises(aa.InputError, match=message):
        parse_config(flags)


def test_the_fields_that_hold_code_are_all_known():
    def code_fields(config, prefix=""):
        for name, field in config.__dataclass_fields__.items():
            if hasattr(field.type, "__dataclass_fields__"):
                yield from code_fields(field.type, f"{prefix}{name}.")
            elif "Callable" in str(field.type):
                yield prefix + name

    assert set(code_fields(aa.Config)) == set(CODE_FIELDS)


def test_a_subset_of_the_classes_keeps_their_boxes_and_ids(trainer, tmp_path):
    config = trainer.config(tmp_path, data__classes=["triangle", "circle"])
    begin(config)
    assert record_of(tmp_path)["class_names"] == ["circle", "triangle"]
    subset = load_splits(config.data, None, None).train
    assert (subset.class_names, subset.category_ids) == (("circle", "triangle"), (10, 12))
    for sample, whole in zip(subset, aa.open_dataset(trainer.data), strict=True):
        np.testing.assert_equal(sample.boxes, whole.boxes[whole.labels != 1])
        np.testing.assert_equal(2 * sample.labels, whole.labels[whole.labels != 1])
    with pytest.raises(aa.InputError, match=r"'cat'.*Its classes are 'circle'"):
        aa.train(trainer.config(tmp_path, data__classes=["cat"]))
