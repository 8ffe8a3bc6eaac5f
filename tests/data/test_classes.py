"""Renaming and merging classes, and the class that is one stray box."""

import json
from pathlib import Path

import pytest

import autoassign_jax as aa
from autoassign_jax.config.records import with_fields
from autoassign_jax.data.classes import renamed
from tests.commands import run_command
from tests.data.synthetic import make_dataset, make_sample
from tests.defaults.sets import TINY, planned, problems, scenes, write_coco

BOXES = [(0, 0, 8, 8), (10, 10, 20, 20), (30, 30, 40, 40)]


@pytest.fixture(autouse=True)
def _in_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("pairs", "classes", "names"),
    [
        ("a x", {"x": 1, "b": 2, "c": 3}, "xbc"),
        ("a c", {"b": 2, "c": 3}, "cbc"),
        ("a x c x", {"x": 1, "b": 2}, "xbx"),
        ("a b b a", {"b": 1, "a": 2, "c": 3}, "bac"),
        ("a b b c", {"b": 1, "c": 3}, "bcc"),
    ],
)
def test_all_classes_are_renamed_at_once(pairs, classes, names):
    dataset = renamed(make_dataset([make_sample(boxes=BOXES)]), pairs.split())
    assert list(zip(dataset.class_names, dataset.category_ids, strict=True)) == list(classes.items())
    assert "".join(dataset.class_names[label] for label in dataset[0].labels) == names


def test_a_merged_class_is_ruled_out_only_where_all_its_parts_are():
    samples = [make_sample(boxes=(), absent_labels=absent) for absent in ((0, 2), (0, 1))]
    assert [x.absent_labels for x in renamed(make_dataset(samples), ["a", "b"])] == [(1,), (0,)]


def test_an_unknown_class_is_refused_with_those_that_there_are():
    with pytest.raises(aa.InputError, match=r"data\.rename names 'd'.* are 'a', 'b', 'c'"):
        renamed(make_dataset([make_sample()]), ["d", "a"])


def test_batches_and_models_get_the_new_classes_once():
    config = aa.load_config(TINY)
    data = aa.generate_scenes(4, seed=0, size=64)
    merged = with_fields(config, {"data.rename": ("circle", "round"), "data.classes": ("round",)})
    assert aa.build_model(merged, data).config.num_classes == 1
    assert next(aa.batches(data, merged)).targets.labels.max() == 0


def test_a_class_with_one_box_is_called_a_mislabel_until_it_is_merged():
    items = [item._replace(labels=item.labels % 2) for item in scenes(30, seed=0)]
    items[3].labels[0] = 2
    write_coco("data/train.json", items[:24])
    write_coco("data/val.json", items[24:])
    for said in (problems("data")["class with one box"], planned("--data", "data").log):
        assert "likely mislabel" in said and "scene3.png" in said and "--data.rename triangle" in said
    assert "mislabel" not in planned("--data", "data", "--data.rename", "triangle", "square").log


def test_among_rare_classes_none_stands_out():
    (item,) = scenes(1, seed=0)
    write_coco("data/train.json", [item._replace(boxes=item.boxes[:1], labels=item.labels[:1])])
    write_coco("data/val.json", [x.emptied() for x in scenes(1, seed=1, prefix="val")])
    assert "class with one box" not in problems("data")


@pytest.mark.slow
def test_a_model_is_scored_with_the_renaming_that_it_was_trained_with():
    write_coco("data/train.json", scenes(16, seed=1))
    write_coco("data/val.json", scenes(7, seed=2, prefix="val"))
    rename = "--data.rename", "circle", "round", "triangle", "square"
    run_command("train", "--config", TINY, "--data", "data", "--out", "run", *rename)
    wanted = json.loads(Path("run/eval.json").read_text())["ap_per_class"]
    assert list(wanted) == ["round", "square"] and any(wanted.values())
    printed = json.loads(run_command("eval", "run", "--config", TINY, "--data", "data", "--json").stdout)
    returned = aa.evaluate(
        aa.Detector.load("run", config=aa.load_config(TINY)), aa.open_dataset("data", split="val")
    )
    assert printed["ap_per_class"] == returned.ap_per_class == pytest.approx(wanted)
