"""Results files: their rows, what their ids mean, and the formats of their boxes."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from autoassign_jax import generate_scenes
from tests.commands import run_command
from tests.evaluation.cases import refusal, run_eval, scored, truth_of, write_truth

ROW = {"image_id": 1, "category_id": 1, "bbox": [8, 8, 16, 16], "score": 0.5}
ONE_BOX = truth_of([((8, 8, 24, 24), 0)])


def ap_and_log(results, *flags):
    done = run_eval(results, "--json", *flags)
    return json.loads(done.stdout)["AP"], done.stderr


def test_rows_may_hold_whole_floats_and_further_keys():
    write_truth(ONE_BOX)
    further = {"segmentation": {"size": [48, 64], "counts": "abc"}, "category_name": 0, "iou": float("nan")}
    assert scored([ROW | further | {"category_id": 1.0}])["AP"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([1, 1, 0.5], "Expected `object`"),
        ({"image_id": 1, "bbox": [0, 0, 1, 1], "score": 1}, "missing required field `category_id`"),
        (ROW | {"image_id": 2}, "image_id 2, which the data set lacks: it has [1]"),
        (ROW | {"image_id": [1]}, "image_id"),
        (ROW | {"category_id": 0}, "category_id 0, which the data set lacks: it has [1, 2, 3]"),
        (ROW | {"category_id": True}, "category_id"),
        (ROW | {"bbox": [0, 0, 1]}, "bbox"),
        (ROW | {"bbox": [0, 0, -1, 1]}, "bbox"),
        (ROW | {"bbox": [0, 0, "1", 1]}, "bbox"),
        (ROW | {"bbox": [0, 0, 10**400, 1]}, "bbox"),
        (ROW | {"bbox": [0, 0, float("inf"), 1]}, "bbox"),
        (ROW | {"score": float("nan")}, "score"),
    ],
)
def test_a_bad_row_is_refused_with_its_number(row, message):
    write_truth(ONE_BOX)
    assert message in refusal([ROW, row]).partition("Row 2 of ")[2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_results_file_reads_however_it_was_saved(encoding):
    write_truth(ONE_BOX)
    Path("results.json").write_text(json.dumps([ROW]), encoding=encoding)
    done = run_command("eval", "results.json", "--data", "data", "--json")
    assert json.loads(done.stdout)["AP"] == pytest.approx(1)


@pytest.mark.parametrize("text", [None, "", "[{", '{"images": []}', "[1]", "[" * 100_000], ids=range(6))
def test_a_missing_or_broken_results_file_is_named(text):
    write_truth(ONE_BOX)
    if text is not None:
        Path("results.json").write_text(text)
    assert "results.json" in run_command("eval", "results.json", "--data", "data", status=2).stderr


STEMS = sorted(map(str, range(1, 13)))
"""As text, 10 comes before 2, so a file's place is not its number."""
IMAGE_IDS = {
    "place": lambda stem: STEMS.index(stem) + 1,
    "number": int,
    "stem": str,
    "name": "{}.png".format,
}


def objects(stem, classes=2):
    left = 5 * STEMS.index(stem)
    return [((left, 20 * label, left + 4, 20 * label + 9), label) for label in range(classes)]


def perfect(images="name", first=0, classes=2):
    """The results, with image ids of that kind and classes that count from `first`."""
    return [
        {
            "image_id": IMAGE_IDS[images](stem),
            "category_id": first + label,
            "bbox": [x, y, 4, 9],
            "score": 0.9,
        }
        for stem in STEMS
        for (x, y, _, _), label in objects(stem, classes)
    ]


def write_yolo(classes=2):
    """Three classes, of which so many have boxes."""
    for folder in ("images", "labels"):
        Path("data", folder).mkdir(parents=True)
    Path("data/classes.txt").write_text("a\nb\nc\n")
    for stem in STEMS:
        Image.new("L", (100, 100)).save(f"data/images/{stem}.png")
        lines = [
            f"{label} {(x + 2) / 100} {(y + 4.5) / 100} .04 .09"
            for (x, y, *_), label in objects(stem, classes)
        ]
        Path(f"data/labels/{stem}.txt").write_text("\n".join(lines))


def write_coco(ids):
    images = [{"id": key, "file_name": f"{stem}.png"} for key, stem in enumerate(STEMS, 1)]
    write_truth(truth_of(*map(objects, STEMS), ids=ids) | {"images": images})


@pytest.mark.parametrize("images", ["stem", "name"])
@pytest.mark.parametrize("first", [0, 1])
def test_where_a_format_has_no_ids_the_one_reading_that_matches_is_taken_and_named(images, first):
    write_yolo(classes=3)
    ap, log = ap_and_log(perfect(images, first, classes=3))
    assert ap == pytest.approx(1) and "image_id values are read as the files' names" in log
    assert ("category_id values are read as the classes' places, from 1" in log) == (first == 1)


@pytest.mark.parametrize(
    ("results", "flag", "right", "wrong"),
    [
        (perfect("number"), "--image-ids", "names", "data"),
        (perfect("place"), "--image-ids", "data", "names"),
        (perfect(first=1), "--class-ids", "from-1", "data"),
    ],
)
def test_where_several_readings_match_the_user_is_asked_and_obeyed(results, flag, right, wrong):
    write_yolo()
    question = refusal(results)
    assert f"pass {flag} {right}." in question and f"pass {flag} {wrong}." in question
    assert scored(results, flag, right)["AP"] == pytest.approx(1)
    ap, log = ap_and_log(results, flag, wrong)
    assert ap < 0.1 and "far better" not in log


def test_the_question_shows_what_each_reading_would_mean():
    write_yolo()
    question = refusal(perfect("number"))
    assert "10 is '7.png', pass --image-ids data." in question
    assert "10 is '10.png', pass --image-ids names." in question


def test_ids_that_no_reading_matches_are_refused():
    write_yolo()
    assert "Were the results made for this data set" in refusal(perfect(first=5))
    assert "category_id 0, which the data set lacks" in refusal(perfect(), "--class-ids", "from-1")


def test_a_data_sets_own_ids_hold_and_a_flag_that_fits_far_better_is_named():
    write_coco(ids=(0, 1, 2))
    ap, log = ap_and_log(perfect("place"))
    assert ap == pytest.approx(1) and "Warning" not in log
    ap, log = ap_and_log(perfect("place", first=1))
    assert ap == 0 and "pass --class-ids from-1." in log
    ap, log = ap_and_log(perfect("number"))
    assert ap < 0.1 and "pass --image-ids names." in log
    flags = "--image-ids", "names", "--class-ids", "from-1"
    assert scored(perfect("number", first=1), *flags)["AP"] == pytest.approx(1)
    write_coco(ids=(1, 5, 90))
    assert "pass --class-ids from-0." in refusal(perfect("place")).partition("category_id 0")[2]


def test_match_ids_means_the_data_sets_own_ids():
    write_yolo()
    assert scored(perfect(first=1), "--match-ids")["AP"] == 0


@pytest.mark.parametrize(
    ("case", "flags"),
    [
        ("dense_max_dets", []),
        ("lvis_federated_eval", []),
        ("results_class_ids_from_one", ["--class-ids", "from-1"]),
        ("results_numeric_stems", ["--image-ids", "names"]),
    ],
)
def test_the_perfect_results_of_bug_reports_score_one_or_ask_for_the_flag_that_does(case, flags, shared):
    folder = shared(f"data/cases/{case}")
    command = "eval", folder / "results.json", "--data", folder / "data", "--json"
    if flags:
        assert " ".join(flags) in run_command(*command, status=2).stderr
    assert json.loads(run_command(*command, *flags).stdout)["AP"] == pytest.approx(1)


FORMATS = {
    "xywh": lambda x1, y1, x2, y2: [x1, y1, x2 - x1, y2 - y1],
    "xyxy": lambda x1, y1, x2, y2: [x1, y1, x2, y2],
    "cxcywh": lambda x1, y1, x2, y2: [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1],
    "yxyx": lambda x1, y1, x2, y2: [y1, x1, y2, x2],
}


def write_scenes(count, height, width):
    """Write their labels, and give each box with its image's id."""
    scenes = generate_scenes(count, seed=7)
    write_truth(truth_of(*([(box, 0) for box in scene.boxes] for scene in scenes)), height, width)
    return [(key, box) for key, scene in enumerate(scenes, 1) for box in scene.boxes]


@pytest.mark.parametrize("name", [*FORMATS, *(f"{name}-fractions" for name in FORMATS)])
def test_results_in_another_box_format_are_named_and_rescored_only_by_the_flag(name):
    unit, written = (160, 128) * 2 if "-" in name else 1, FORMATS[name.split("-")[0]]
    results = [
        ROW | {"image_id": key, "bbox": written(*box / unit)} for key, box in write_scenes(4, 128, 160)
    ]
    flags = [] if name == "xywh" else ["--results-format", name]
    if flags:
        ap, log = ap_and_log(results)
        assert ap < 0.2 and log.endswith(f"pass --results-format {name}.\n")
    ap, log = ap_and_log(results, *flags)
    assert ap == pytest.approx(1) and "Warning" not in log


def test_poor_results_are_not_put_down_to_their_format():
    rng = np.random.default_rng(0)
    boxes = write_scenes(9, 128, 128) * 30
    ap, log = ap_and_log(
        [ROW | {"image_id": key, "bbox": rng.uniform(5, 90, 4).tolist()} for key, _ in boxes]
    )
    assert ap < 0.05 and "Warning" not in log
