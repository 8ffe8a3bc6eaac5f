"""Photos and videos without labels, which a stand-in teacher labels with the known right answer."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import autoassign_jax as aa
from autoassign_jax.config.records import with_fields
from autoassign_jax.training.opening import open_run
from tests.inference.finder import make_detector, paint, rectangles
from tests.inference.videos import LOSSLESS, encode
from tests.training.runs import TINY

LABELLED = rectangles([(96, 128)] * 4 + [(128, 96)] * 3)
TRAIN, VAL = LABELLED[:4], LABELLED[4:]
BOXES = [(10 + 20 * place, 10 + 12 * place, 36 + 20 * place, 40 + 12 * place) for place in range(4)]
SCENES = [paint(96, 128, box, place % 3) for place, box in enumerate(BOXES)]


@pytest.fixture(autouse=True)
def _teacher_in_an_empty_folder(monkeypatch, tmp_path):
    """Its classes are in another order than the data's: it calls red rectangles blue."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(aa.Detector, "load", lambda _: make_detector(("blue", "green", "red")))


def photos(folder, images):
    Path(folder).mkdir()
    for number, image in enumerate(images):
        Image.fromarray(image).save(f"{folder}/{number}.png")
    return folder


def config_for(*sources, **fields):
    fields |= {"out": "run", "teacher": "teacher", "data.unlabelled": sources, "schedule.steps": 1}
    return with_fields(aa.load_config(TINY), fields)


def added(*sources, **fields):
    """The images that a run trains on besides the labelled ones."""
    with open_run(config_for(*sources, **fields), TRAIN, VAL) as run:
        samples = list(run.pipeline.plan.dataset)
    assert [x.name for x in samples[:4]] == [x.name for x in TRAIN]
    assert json.loads(Path("run/split.json").read_text())["val"] == [x.name for x in VAL]
    return samples[4:]


def test_photos_and_the_frames_that_differ_join_the_training_set_with_the_teachers_boxes():
    encode("clip.mkv", [SCENES[2]] * 3 + [SCENES[3]] * 2, **LOSSLESS)
    samples = added(photos("new", SCENES[:2]), "clip.mkv")
    assert [x.name for x in samples] == ["1/0.png", "1/1.png", "2/clip.mkv#0", "2/clip.mkv#3"]
    assert [x.labels.tolist() for x in samples] == [[2], [1], [0], [2]]
    assert all(x.is_model_labelled for x in samples)
    np.testing.assert_allclose(np.concatenate([x.boxes for x in samples]), BOXES, atol=1.5)
    stored = json.loads(Path("run/model-labelled.json").read_text())
    assert len(stored["annotations"]) == 4 and "Model-labelled" in stored["info"]["description"]


def test_a_copy_of_a_labelled_image_is_left_out():
    samples = added(photos("new", [VAL[0].image, TRAIN[0].image, SCENES[0]]))
    assert [x.name for x in samples] == ["1/2.png"]


def test_a_limit_is_spread_over_the_whole_video():
    encode("clip.mkv", SCENES, **LOSSLESS)
    assert [x.name for x in added("clip.mkv", **{"data.max_unlabelled": 2})] == [
        "1/clip.mkv#0",
        "1/clip.mkv#2",
    ]


@pytest.mark.slow
def test_a_run_resumes_with_its_stored_labels_after_its_photos_have_moved(monkeypatch):
    aa.train(config_for(photos("new", SCENES)), train_data=TRAIN, val_data=VAL)
    first = added("new")
    assert [x.labels.tolist() for x in first] == [[2], [1], [0], [2]]
    monkeypatch.setattr(aa.Detector, "load", lambda _: make_detector())
    again = added(shutil.move("new", "moved"))
    np.testing.assert_equal(*([(x.name, x.boxes, x.labels) for x in each] for each in (again, first)))
    Path("moved/1.png").unlink()
    with pytest.raises(aa.InputError, match=r"1/1\.png.* has gone or changed"):
        added("moved")


def test_what_cannot_be_labelled_is_refused():
    with pytest.raises(aa.InputError, match="there is no nowhere"):
        added("nowhere")
    with pytest.raises(aa.InputError, match="empty holds no photo or video"):
        added(photos("empty", []))
    with pytest.raises(aa.InputError, match="--teacher RUN"):
        with_fields(aa.Config(), {"data.unlabelled": ["empty"]})
