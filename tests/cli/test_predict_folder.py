"""`autoassign predict` replaces nothing unasked, and a write that fails is a failure."""

import contextlib
import io
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from autoassign_jax import InputError, open_dataset
from autoassign_jax.cli.predict import main
from autoassign_jax.predict.job import ResultsFile
from tests.cli.predicting import photo, rows, use_finder
from tests.commands import contents
from tests.inference.finder import moving_rectangle
from tests.inference.videos import LOSSLESS, decode, encode

LABELLING = ["model", "clip.mkv", "--labels", "coco"]


@pytest.fixture(autouse=True)
def _finder_in_an_empty_folder(monkeypatch, tmp_path):
    use_finder(monkeypatch, tmp_path)


@contextlib.contextmanager
def midway(action):
    """Do something once, after the results of a video's third frame are written."""
    add = ResultsFile.add
    with pytest.MonkeyPatch.context() as patch:

        def add_and_act(*arguments, **place):
            add(*arguments, **place)
            if place.get("frame") == 2:
                patch.undo()
                action()

        patch.setattr(ResultsFile, "add", add_and_act)
        yield


def interrupt(command, number=signal.SIGINT):
    with midway(lambda: signal.raise_signal(number)), pytest.raises(KeyboardInterrupt):
        main(command)


def frames_kept(folder="predictions"):
    video = decode(f"{folder}/clip.detections.mp4")[0]
    return {len(rows(folder)), len(video), len(open_dataset(f"{folder}/labels"))}


@pytest.fixture
def clip():
    return encode("clip.mkv", moving_rectangle(6), **LOSSLESS)


def test_each_further_command_takes_a_numbered_folder_and_prints_it(capsys):
    photo("1.png")
    assert main(["model", ".", "--labels", "coco"]) == 0
    first = contents("predictions")
    assert main(["model", ".", "--labels", "coco"]) == main(["model", "**/*.png"]) == 0
    assert contents("predictions") == first and len(rows("predictions-2")) == len(rows("predictions-3")) == 1
    assert f"Results: {Path('predictions-3/predictions.json')}" in capsys.readouterr().out


@pytest.mark.parametrize("kept", ["predictions.json", "1.detections.jpg", "labels"])
def test_what_a_named_folder_holds_is_replaced_only_with_overwrite(kept):
    photo("monday/1.png"), photo("monday/2.png"), photo("tuesday/1.png", label=2)
    assert main(["model", "monday", "--labels", "voc", "--out", "first"]) == 0
    Path("out").mkdir(), Path("first", kept).rename(f"out/{kept}")
    before, command = contents(), ["model", "tuesday", "--labels", "yolo", "--out", "out"]
    with pytest.raises(InputError, match=rf"would replace out.{kept}.*--overwrite"):
        main(command)
    assert contents() == before
    assert main([*command, "--overwrite"]) == 0
    assert [row["file_name"] for row in rows("out")] == ["tuesday/1.png"]
    assert [sample.labels.tolist() for sample in open_dataset("out/labels")] == [[2]]
    assert sorted(os.listdir("out")) == ["1.detections.jpg", "labels", "predictions.json"]  # noqa: PTH208
    assert not Path("out/labels/JPEGImages").exists()


def test_overwrite_alone_means_the_first_folder():
    photo("1.png"), photo("2.png")
    assert main(["model", "1.png"]) == main(["model", "2.png", "--overwrite"]) == 0
    assert rows()[0]["file_name"] == "2.png" and not Path("predictions-2").exists()


def test_even_overwrite_spares_the_inputs_and_a_labels_folder_of_the_users():
    photo("data/images/1.png"), Path("data/labels").mkdir(), Path("data/labels/1.txt").write_text("0 1 1 1 1")
    assert main(["model", "data", "--labels", "coco"]) == 0
    before = contents()
    with pytest.raises(InputError, match="is no set of pre-labels"):
        main(["model", "data", "--labels", "yolo", "--out", "data", "--overwrite"])
    with pytest.raises(InputError, match="would replace the images"):
        main(["model", "predictions/labels", "--labels", "yolo", "--overwrite"])
    assert contents() == before


def test_simultaneous_commands_both_keep_their_results(clip):
    photo("1.png")

    def meanwhile():
        assert main(["model", "1.png"]) == main(LABELLING) == 0
        with pytest.raises(InputError, match="Another command is writing"):
            main(["model", "1.png", "--overwrite"])

    with midway(meanwhile):
        assert main(LABELLING) == 0
    assert frames_kept() == frames_kept("predictions-3") == {6} and len(rows("predictions-2")) == 1


@pytest.mark.parametrize(
    ("number", "flags"), [(signal.SIGINT, []), (signal.SIGTERM, ["--out", "predictions"])]
)
def test_an_interruption_keeps_the_same_frames_in_every_file_and_a_repeat_completes_them(number, flags, clip):
    interrupt([*LABELLING, *flags], number)
    assert frames_kept() == {3}
    assert main([*LABELLING, *flags]) == 0 and frames_kept() == {6}


def test_a_repeat_completes_what_a_kill_left(clip):
    with midway(lambda: shutil.copytree("predictions", "as_a_kill_leaves_it")):
        main(LABELLING)
    shutil.rmtree("predictions"), Path("as_a_kill_leaves_it").rename("predictions")
    assert not Path("predictions/labels").exists()
    assert main(LABELLING) == 0 and frames_kept() == {6} and not list(Path("predictions").rglob(".*"))


@pytest.mark.parametrize("change", ["a correction", "another flag", "another video"])
def test_interrupted_work_is_kept_after_any_change(change, clip):
    interrupt(LABELLING)
    if change == "a correction":
        labels = Path("predictions/labels/annotations/instances_default.json")
        labels.write_text(labels.read_text() + "\n")
    if change == "another video":
        encode(clip, moving_rectangle(7)[1:])
    before, flags = contents("predictions"), ["--min-score", "0.5"] if change == "another flag" else []
    with pytest.raises(InputError, match="may hold corrected labels"):
        main([*LABELLING, *flags, "--out", "predictions"])
    assert main([*LABELLING, *flags]) == 0
    assert contents("predictions") == before and frames_kept("predictions-2") == {6}


@contextlib.contextmanager
def files_limited_to(size):
    """It stands for a full disk. What is printed meanwhile goes to memory, since it may go to a file."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("frames", [3, 60])
def test_a_video_that_does_not_fit_is_a_failure_and_a_repeat_completes_it(frames, caplog):
    noise = np.random.default_rng(0).integers(0, 100, (frames, 96, 128, 3), np.uint8)
    encode("clip.mkv", noise | moving_rectangle(1)[0])
    with files_limited_to(frames * 1000):
        assert main(["model", "clip.mkv"]) == 2
    assert caplog.text.count("Cannot write the video") == 1 and rows()[-1]["frame"] == frames - 1
    assert not list(Path("predictions").glob("*.mp4"))
    assert main(["model", "clip.mkv"]) == 0 and len(decode("predictions/clip.detections.mp4")[0]) == frames


def test_a_picture_results_or_pre_labels_that_do_not_fit_are_failures(clip, caplog):
    photo("1.png"), Image.fromarray(moving_rectangle(1)[0]).save("1.jpg")
    with files_limited_to(500):
        assert main(["model", "1.png"]) == 2
        with pytest.raises(InputError, match=r"Cannot write .*predictions\.json"):
            main(["model", "clip.mkv", "--no-pictures"])
        with pytest.raises(InputError, match="Cannot write the pre-labels"):
            main(["model", "1.jpg", "--labels", "coco"])
    assert "Cannot write the picture" in caplog.text and not list(Path().glob("*/labels"))


@pytest.mark.parametrize("kind", ["coco", "yolo", "voc"])
def test_pre_labels_name_no_local_folder(kind, clip, tmp_path):
    photo("private/1.png")
    sources = [str(tmp_path / "private"), str(clip.absolute())]
    assert main(["model", *sources, "--labels", kind, "--out", str(tmp_path / "out")]) == 0
    written = b"".join(contents("out/labels").values())
    assert (
        b"Model-labelled" in written and b"private" not in written and tmp_path.name.encode() not in written
    )
