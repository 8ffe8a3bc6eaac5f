import tomllib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from autoassign_jax import Detector, InputError, open_dataset
from autoassign_jax.cli import main as commands
from autoassign_jax.cli.predict import main
from tests.cli.predicting import BOX, photo, rows, use_finder
from tests.inference.finder import make_detector, moving_rectangle, paint, write_video
from tests.inference.videos import decode


@pytest.fixture(autouse=True)
def _finder_in_an_empty_folder(monkeypatch, tmp_path):
    use_finder(monkeypatch, tmp_path)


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
    assert len(rows("predictions-2")) == 1


@pytest.mark.parametrize("source", ["photos", "photos/**/*.png", "photos/**"])
def test_linked_folders_are_read_once_even_in_a_loop(source, caplog):
    photo("photos/1.png"), photo("far/archive/2.png"), photo("far/private.png"), photo("private.png")
    links = {"day2": "../far/archive", "latest": "day2", "here": ".", "up": "..", "gone": "../unmounted"}
    for name, target in (links | {"day2/back": "../../photos", "day2/up": ".."}).items():
        Path("photos", name).symlink_to(target, target_is_directory=True)
    assert main(["model", source, "photos/latest/2.png"]) == 0
    assert [row["file_name"] for row in rows()] == ["photos/1.png", "photos/day2/2.png"]
    assert len(make_detector().predict("photos")) == 2 and "Cannot look into photos/gone" in caplog.text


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
        (["1.png", "--tile", "8"], "--tile must be at least 32"),
        (["1.png", "--size", "0", "64"], "--size takes two sides"),
        (["1.png", "--max-detections", "0"], "--max-detections must be"),
        (["1.png", "--classes", "dog"], "no class named 'dog'"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    photo("1.png"), Path("empty.png").touch()
    with pytest.raises(InputError, match=message):
        main(["model", *arguments])


def test_a_bucket_as_out_is_refused_before_a_model_is_fetched(monkeypatch):
    monkeypatch.setattr("autoassign_jax.Detector.load", None)
    photo("1.png")
    with pytest.raises(InputError, match="--out"):
        main(["coco", "1.png", "--out", "gs://bucket/predictions"])


def test_the_models_own_threshold_decides_the_pre_labels(monkeypatch):
    detector = make_detector()
    detector.min_score = 0.9
    monkeypatch.setattr(Detector, "load", lambda *_, config: detector)
    photo("a/1.png"), Image.fromarray(paint(96, 128, BOX, brightness=140)).save("1.png")
    assert main(["model", ".", "--labels", "yolo"]) == 0
    assert {s.name: len(s.boxes) for s in open_dataset("predictions/labels")} == {"1.png": 0, "1-2.png": 1}
    assert len(rows()) == 2


def test_a_video_gets_an_annotated_copy_and_the_rows_of_each_frame(caplog):
    write_video("clip.avi", frames := moving_rectangle(6))
    photo("7.png"), Path("broken.mp4").write_bytes(b"no video")
    assert (
        main(["model", ".", "--labels", "voc"]) == 2 and "Cannot read the video ./broken.mp4" in caplog.text
    )
    assert [(row["image_id"], row.get("frame")) for row in rows()] == [
        (7, None),
        *((8 + n, n) for n in range(6)),
    ]
    for row, wanted in zip(rows()[1:], make_detector().predict(frames), strict=True):
        assert (row["bbox"][:2], row["score"]) == (wanted.boxes[0, :2].tolist(), wanted.scores[0])
    times, drawn = decode("predictions/clip.detections.mp4")
    assert times == [n / 10 for n in range(6)]
    assert drawn[0][45, 35].argmax() == 0 and drawn[0][8:18, 12:40].max() > 100  # red, with a name above it
    assert len(open_dataset("predictions/labels")) == 7


def test_the_version_is_the_packages(capsys):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
    assert commands.main(["--version"]) == 0
    assert capsys.readouterr().out == f"autoassign {project['version']}\n"


def test_a_class_filter_gives_pre_labels_of_those_classes_alone():
    photo("1.png"), photo("2.png", label=2)
    assert main(["model", "*.png", "--classes", "猫", "--labels", "coco"]) == 0
    labels = open_dataset("predictions/labels")
    assert (labels.class_names, labels.category_ids) == (("猫",), (11,))
    assert [sample.labels.tolist() for sample in labels] == [[], [0]]
