"""The analysis of errors, against tidecv and supervision."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests.evaluation.cases import cluttered_case, cocoapi_sample, results_of, scored, truth_of, write_truth

A, B, INSIDE_B, ELSEWHERE = (0, 0, 10, 10), (20, 20, 40, 40), (22, 22, 26, 26), (50, 0, 60, 10)
TIDE = json.loads(Path(__file__).with_name("tide.json").read_text())


def errors_of(truth, results, *flags):
    write_truth(truth)
    return scored(results, *flags)["errors"]


def cells(errors):
    return {(cell["true"], cell["predicted"]): cell["count"] for cell in errors["confusion"]}


@pytest.fixture(params=TIDE)
def case(request, shared):
    name = request.param
    return name, *(cluttered_case(int(name)) if name.isdigit() else cocoapi_sample(shared(f"data/{name}")))


def test_the_ap_lost_to_each_kind_of_error_is_that_of_tidecv(case):
    name, truth, results = case
    assert errors_of(truth, results)["ap50_lost"] == pytest.approx(TIDE[name], abs=1e-9)


@pytest.mark.parametrize("min_score", [0, 0.3])
def test_the_confusion_matrix_is_that_of_supervision(case, min_score):
    supervision = pytest.importorskip("supervision")
    _, truth, results = case
    objects = [row for row in truth["annotations"] if not row["iscrowd"]]  # it knows no crowds
    names = {x["id"]: x.get("name", f"class {x['id']}") for x in truth["categories"]}

    def detections(rows, image):
        own = [row for row in rows if row["image_id"] == image["id"]]
        boxes = np.reshape([row["bbox"] for row in own], (-1, 4))
        return supervision.Detections(
            supervision.xywh_to_xyxy(boxes),
            confidence=np.array([row.get("score", 1.0) for row in own]),
            class_id=np.array([list(names).index(row["category_id"]) for row in own], int),
        )

    found, labelled = ([detections(rows, image) for image in truth["images"]] for rows in (results, objects))
    wanted = supervision.ConfusionMatrix.from_detections(found, labelled, list(names.values()), min_score)
    got = cells(errors_of(truth | {"annotations": objects}, results, "--min-score", min_score))
    sides = [*names.values(), None]
    np.testing.assert_array_equal([[got.get((x, y), 0) for y in sides] for x in sides], wanted.matrix)


def test_duplicates_and_wrong_classes_are_false_and_crowds_excuse():
    truth = truth_of([(A, 0), (B, 1)], [(A, 0), (B, 1, True)], [], [(A, 0)])
    results = results_of(
        [(A, 0, 0.9), (A, 0, 0.8), (B, 2, 0.7), (ELSEWHERE, 0, 0.1)],
        [(INSIDE_B, 1, 0.9), (A, 0, 0.5)],
        [(A, 0, 0.2)],
    )
    errors = errors_of(truth, results, "--report", "report.html")
    assert errors["min_score"] == 0.35  # F1 is 4/8 from 0.2 to 0.5, and 2/5 at 0.9
    assert errors["precision"] == {"a": 2 / 3, "b": None, "c": 0}
    assert errors["recall"] == {"a": 2 / 3, "b": 0, "c": None}
    assert cells(errors) == {("a", "a"): 2, ("b", "c"): 1, ("a", None): 1, (None, "a"): 1}
    assert re.findall(
        r"\w+ images(?=</h2>)|\d\.png: \d found[^<]*", Path("report.html").read_text("utf-8")
    ) == [
        "Worst images",
        "4.png: 0 found, 0 false, 1 missed",
        "Best images",
        "2.png: 1 found, 0 false, 0 missed",
        "1.png: 1 found, 2 false, 1 missed",
    ]


def test_the_cut_is_never_between_equal_scores_and_without_a_hit_is_the_usual_one():
    truth = truth_of([(A, 0), (B, 1)])
    tied = results_of([(A, 0, 0.75), (B, 1, 0.5), *[(ELSEWHERE, 0, 0.5)] * 5])
    assert 0.5 < errors_of(truth, tied)["min_score"] <= 0.75
    assert errors_of(truth, results_of([(ELSEWHERE, 0, 0.9)]))["min_score"] == 0.3


def test_planted_labelling_mistakes_are_the_suspects():
    sound = [(A, 0), (B, 1)]
    spoiled = {
        "missing box": [(A, 0)],
        "wrong class": [(A, 1), (B, 1)],
        "misplaced box": [(A, 0), ((20, 20, 60, 48), 1)],
        "box on nothing": [*sound, ((0, 30, 9, 40), 0)],
    }
    seen = [(A, 0, 0.9), (B, 1, 0.8), (B, 2, 0.6), (ELSEWHERE, 2, 0.1)]
    errors = errors_of(
        truth_of(*spoiled.values(), *[sound] * 6), results_of(*[seen] * 10), "--min-score", 0.5
    )
    suspects = sorted((suspect["image"], suspect["kind"]) for suspect in errors["suspects"])
    assert suspects == [(f"{key}.png", kind) for key, kind in enumerate(spoiled, 1)]
