import json
import subprocess
import sys
from unittest import mock

import cv2
import pytest
from PIL import Image

from autoassign_jax import generate_scenes
from tests.commands import run_command
from tests.defaults.sets import planned, scenes, write_voc
from tests.formats.exports import coco, write_coco, write_image


def report(*arguments, status=0):
    return json.loads(run_command("check-data", *arguments, "--json", status=status).stdout)


def write_config(folder, fields):
    path = folder / f"config_{len(list(folder.iterdir()))}.py"
    path.write_text(f"import autoassign_jax as aa\ndef get_config():\n    return aa.Config({fields})\n")
    return path


def test_counts_are_as_annotated_and_every_problem_is_listed(tmp_path):
    write_coco(tmp_path / "train.json", coco(["a.jpg", "b.jpg"], bbox=[10, 5, 400, 40]), tmp_path)
    write_coco(tmp_path / "val.json", coco(["gone.jpg"]))
    found = report(tmp_path, status=2)
    assert (found["images"], found["boxes_per_class"]) == (3, {"cat": 3})
    kinds = [problem["kind"] for problem in found["problems"]]
    assert kinds == ["box past the edge"] * 2 + ["unreadable image", "too many unreadable images"]
    found = report(tmp_path, "--split", "train")
    assert (found["images"], found["box_sides"]["annotated"]["median"]) == (2, 126.5)


def problems_of(found, kind):
    return [problem for problem in found["problems"] if problem["kind"] == kind]


@pytest.mark.parametrize(("keep", "fate"), [(True, "used in training"), (False, "not used in training")])
def test_an_image_without_boxes_is_named_with_its_fate(tmp_path, keep, fate):
    for split in ("train", "val"):
        document = coco([f"{split}1.jpg", f"{split}2.jpg"])
        del document["annotations"][0]
        write_coco(tmp_path / f"{split}.json", document, tmp_path)
    config = write_config(tmp_path, f"data=aa.DataConfig(keep_empty_images={keep})")
    found = report(tmp_path, "--config", config)
    trained, validated = problems_of(found, "image without boxes")
    assert found["images_without_boxes"] == 2 and found["splits"]["val"]["images_without_boxes"] == 1
    assert trained["file"].endswith("train1.jpg") and trained["message"].startswith(f"It is {fate}")
    assert validated["file"].endswith("val1.jpg") and "used in evaluation" in validated["message"]


@pytest.mark.parametrize("other", ["val", "test"])
def test_identical_pixels_under_another_name_and_format_are_found(tmp_path, other):
    write_coco(tmp_path / "train.json", coco(["a.png", "b.png"]))
    write_coco(tmp_path / f"{other}.json", coco(["copy.bmp", "c.png"]))
    for name, red in (("a.png", 1), ("b.png", 2), ("copy.bmp", 2), ("c.png", 3)):
        write_image(tmp_path / name, colour=(red, 0, 0))
    [problem] = problems_of(report(tmp_path), "same image in two splits")
    assert problem["file"].endswith("copy.bmp") and "b.png in train" in problem["entry"]


def test_a_pair_of_near_copies_is_decoded_once(tmp_path):
    [sample] = generate_scenes(1, seed=0, size=100)
    for split, quality in (("train", 95), ("val", 60)):
        write_coco(tmp_path / f"{split}.json", coco([f"{split}.jpg"]))
        Image.fromarray(sample.image[:50]).save(tmp_path / f"{split}.jpg", quality=quality)
    config = write_config(tmp_path, "data=aa.DataConfig(augment=aa.AugmentConfig(flip_probability=0.0))")
    report(tmp_path, "--config", config)  # which remembers the check of each file
    with (
        mock.patch.object(cv2, "imdecode", wraps=cv2.imdecode) as decode,
        mock.patch("autoassign_jax.cli.check_data._draw_sheet", return_value=None),  # which reads its own
    ):
        assert problems_of(report(tmp_path, "--config", config), "same image in two splits")
    assert decode.call_count == 2


def test_a_class_without_a_validation_box_is_named(tmp_path):
    write_coco(tmp_path / "train.json", coco(categories=[(2, "dog"), (1, "cat")]), tmp_path)
    write_coco(tmp_path / "val.json", coco(["v.jpg"]), tmp_path)
    [problem] = problems_of(report(tmp_path), "class without validation boxes")
    assert problem["entry"] == "dog"


LEFT_TO_THE_DATA = """
from dataclasses import replace
from tests.training import tiny
def get_config():
    config = tiny.get_config()
    schedule = replace(config.schedule, epochs="auto")
    return replace(config, data=replace(config.data, canvas="auto"), schedule=schedule)
"""


@pytest.mark.parametrize("folders", [["all"], ["train", "val", "batch2", "test"]], ids=" ".join)
def test_the_chosen_settings_are_those_of_training(tmp_path, folders):
    for seed, folder in enumerate(folders):
        write_voc(tmp_path / "data" / folder, scenes(8, seed, prefix=folder))
    if "test" in folders:  # training leaves out the images that it shares with them
        write_voc(tmp_path / "data/test", scenes(2, 0, prefix="copy"))
    config = tmp_path / "config.py"
    config.write_text(LEFT_TO_THE_DATA)
    done = run_command("check-data", tmp_path / "data", "--config", config, "--json")
    plan = planned("--data", tmp_path / "data", config=config)
    assert json.loads(done.stdout)["chosen"] == {
        "data.canvas": plan.config["data"]["canvas"],
        "data.augment.flip_probability": plan.config["data"]["augment"]["flip_probability"],
        "schedule.steps": plan.config["schedule"]["steps"],
    }
    reasons = done.stderr[done.stderr.index("Chosen for") :]
    assert "epochs" in reasons and reasons in plan.log  # which depends on the number of images


def test_the_box_format_flag_settles_a_table_in_doubt(tmp_path):
    write_image(tmp_path / "a.jpg")
    (tmp_path / "boxes.csv").write_text("a.jpg,60,30,20,10,cat")
    report(tmp_path, status=2)
    found = report(tmp_path, "--box-format", "xywh")
    assert (found["problems"], found["box_sides"]["annotated"]["max"]) == ([], 14.1)


def test_names_stay_plain_text_and_the_data_folder_is_left_alone(tmp_path, monkeypatch):
    write_coco(tmp_path / "x.json", coco(categories=[(1, "[red]猫\x1b[2J :cat: of many words")]), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "20")
    printed = run_command("check-data", ".").stdout
    assert "[red]猫\\x1b[2J :cat: of many words" in printed and "\x1b" not in printed
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.jpg", "x.json"]
    with Image.open(printed.split("Contact sheet: ")[1].strip()) as sheet:
        assert sheet.width > 400


def test_it_runs_without_jax_and_in_an_ascii_terminal(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    write_coco(tmp_path / "x.json", coco(categories=[(1, "猫")]), tmp_path)
    code = "import sys, autoassign_jax.cli.main as c; sys.exit(c.main() or 'jax' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code, "check-data", tmp_path], check=True, capture_output=True
    )
    assert b"\\u732b" in done.stdout
