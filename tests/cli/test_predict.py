import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from autoassign_jax import Detector, InputError
from autoassign_jax.cli.predict import main
from tests.inference.finder import make_detector, paint

BOX = (20, 30, 100, 80)


@pytest.fixture(autouse=True)
def _finder_in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Detector, "load", lambda *_, config: make_detector(("[red]", "=1+1", "猫")))


def photo(name, label=0):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(paint(96, 128, BOX, label)).save(name, "PNG")


def rows(folder="predictions"):
    return json.loads(Path(folder, "predictions.json").read_text())


def test_it_writes_coco_results_with_names_and_a_picture(capsys):
    photo("000000000139.png", label=2)
    assert main(["model", "000000000139.png"]) == 0
    assert rows() == [
        {
            "image_id": 139,
            "file_name": "000000000139.png",
            "category_id": 11,
            "category_name": "猫",
            "bbox": [20, 30, 80, 50],
            "score": pytest.approx(0.9933, abs=1e-4),
        }
    ]
    picture = np.array(Image.open("predictions/000000000139.detections.jpg"))
    assert picture.shape == (96, 128, 3) and picture[80, 60].max() > 100  # the outline, just below the paint
    assert "1  猫" in capsys.readouterr().out


def test_files_folders_and_patterns_give_each_image_once():
    for name in ("a/1.png", "a/deep/2.PNG", "a/.hidden/3.png", "a/._1.png", "b/4.png", "b/5.jpg", "[6].png"):
        photo(name)
    Path("a/notes.txt").write_text("no image")
    assert main(["model", "a", "b/*.png", "[6].png", "./a/1.png", "--no-pictures"]) == 0
    assert [row["file_name"] for row in rows()] == ["a/1.png", "a/deep/2.PNG", "b/4.png", "[6].png"]
    assert [path.name for path in Path("predictions").iterdir()] == ["predictions.json"]


def test_nothing_overwrites_an_input_or_another_picture():
    inputs = ["a/1.png", "b/1.png", "a/1.jpg", "a/1-2.png", "a/1.detections.jpg", f"a/{'猫' * 82}.png"]
    for name in inputs:
        photo(name)
    before = {path: path.read_bytes() for path in Path().glob("*/*")}
    assert main(["model", *inputs, "--out", "a"]) == 0
    assert {path: path.read_bytes() for path in before} == before
    assert len(set(Path().glob("*/*.jpg")) - set(before)) == len({row["image_id"] for row in rows("a")}) == 6


def test_a_second_run_does_not_take_the_pictures_for_photos():
    photo("1.png")
    assert main(["model", "."]) == main(["model", "."]) == 0
    assert len(rows()) == 1


def test_a_broken_or_missing_file_is_reported_and_the_rest_go_on(caplog):
    photo("1.png"), photo("3.png")
    Path("2.png").write_bytes(Path("1.png").read_bytes()[:100])
    assert main(["model", "*.png", "typo.png"]) == 2
    assert [row["image_id"] for row in rows()] == [1, 3]
    assert "Cannot read the image 2.png" in caplog.text and "'typo.png'" in caplog.text


def test_min_score_hides_detections_from_the_picture_only():
    photo("1.png")
    assert main(["model", "1.png", "--min-score", "1"]) == 0
    assert len(rows()) == 1 and np.array(Image.open("predictions/1.detections.jpg"))[:28].max() < 50


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["*.gif"], r"no image file in or at '\*.gif'"),
        (["empty.png"], "None of the images"),
        (["1.png", "--out", "1.png"], "Cannot write into 1.png"),
        (["1.png", "--min-score", "50"], "from 0 to 1"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    photo("1.png"), Path("empty.png").touch()
    with pytest.raises(InputError, match=message):
        main(["model", *arguments])
