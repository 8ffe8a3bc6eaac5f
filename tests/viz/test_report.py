import dataclasses
import html.parser
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from autoassign_jax import CenterPrior, InputError, Prediction
from autoassign_jax.evaluation.metrics import score
from autoassign_jax.viz.boxes import class_colour
from autoassign_jax.viz.figures import COLOURS, training_curves, verdict_picture
from autoassign_jax.viz.report import write_run_report
from tests.data.synthetic import make_dataset, make_sample
from tests.evaluation.cases import results_of, run_eval, truth_of, write_truth
from tests.inference.finder import rectangles

BOX = (8, 8, 48, 48)
NAMES = ("<script>", "$x$ =1+1", "猫", "unused")
NOTHING = Prediction(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int))
HISTORY = [
    {"step": 1, "loss": 3.0, "loss_pos": 2.0, "lr": 0.1, "images_per_second": 5.0},
    {"step": 2, "loss": None, "loss_pos": float("inf"), "lr": 0.1},
    {"step": 3, "loss": 1.0, "loss_pos": 0.5, "AP": 0.25, "AP50": 0.5},
]


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.source = path.read_text(encoding="utf-8")
        self.feed(self.source)
        self.prose = " ".join("".join(self.texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def all(self, tag):
        return [attributes for name, attributes in self.tags if name == tag]


@pytest.fixture(autouse=True)
def _in_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def run_report(dataset, predictions, prior=(0, 1), history=HISTORY):
    """The page that a run in the folder <b> ends with."""
    prior = CenterPrior(*(np.broadcast_to(x, (len(dataset.class_names), 2)) for x in prior))
    evaluation = score(dataset, predictions)
    write_run_report(Path("<b>"), dataset, evaluation, prior=prior, history=history, with_page=True)
    return Page(Path("<b>/report.html"))


def eval_report(truth, results):
    write_truth(truth)
    run_eval(results, "--report", "report.html")
    return Page(Path("report.html"))


def test_the_page_needs_no_other_file_and_shows_names_as_text():
    dataset = rectangles([(48, 64)] * 3, NAMES, (1, 2, 3, 4))
    files = ('"><img src=x>.png', "\udcff.png", "<script>.png")
    dataset = dataclasses.replace(
        dataset, samples=[dataclasses.replace(s, name=name) for s, name in zip(dataset, files, strict=True)]
    )
    predictions = [Prediction(s.boxes, np.array([0.9]), s.labels % 2) for s in dataset]
    page = run_report(dataset, predictions, ([0.5, -1], [-1, 0.5]))

    assert not page.all("script") and not page.all("link")
    assert "\\udcff.png: 1 found, 0 false, 0 missed" in page.texts
    assert len(page.all("img")) == 6 and all(image["src"].startswith("data:") for image in page.all("img"))
    assert {*NAMES, "AutoAssign: <b>", "0.50, -1.00", "1.00, 0.50"} <= set(page.texts)
    assert page.texts[page.texts.index("$x$ =1+1") :][1:3] == ["1", "1.000"]
    assert page.texts.index("Best images") > page.texts.index("<script>.png: 0 found, 1 false, 1 missed")
    assert page.texts.index("Best images") < page.texts.index(f"{files[0]}: 1 found, 0 false, 0 missed")
    assert "猫 is taken for <script> (once)" in page.prose
    assert any(text.startswith("Wrong class? <script>.png") for text in page.texts)
    assert [float(page.all("ellipse")[0][key]) for key in ("cx", "cy", "rx", "ry")] == [0.25, -0.5, 0.5, 0.25]


def test_a_run_with_nothing_to_show_still_gets_a_page():
    def broken():
        raise InputError("Cannot read /home/someone/0.png.")

    dataset = rectangles([(48, 64)], NAMES, (1, 2, 3, 4))
    dataset = dataclasses.replace(dataset, samples=[dataclasses.replace(dataset[0], read_image=broken)])
    page = run_report(dataset, [NOTHING], (0, np.inf), history=[])
    assert {"This image cannot be read.", "flat"} <= set(page.texts) and not page.all("ellipse")
    assert "someone" not in page.source


def test_a_skipped_step_leaves_a_gap_in_the_curves():
    losses, aps, *_ = training_curves(HISTORY).axes
    assert [line.get_ydata().tolist() for line in losses.lines] == [[3, None, 1], [2, None, 0.5]]
    assert [line.get_xydata().tolist() for line in aps.lines] == [[[3, 0.25]], [[3, 0.5]]]


def test_a_term_that_starts_near_zero_does_not_flatten_the_other_losses():
    history = [{"step": 1, "loss": 2.0, "loss_neg": 1e-6}, {"step": 2, "loss": 0.5, "loss_neg": 0.1}]
    low, high = training_curves(history).axes[0].get_ylim()
    assert 0.001 < low < 0.1 and 2 <= high < 4


def test_hits_false_alarms_and_misses_are_each_marked_in_their_place():
    hit, missed, false = [40, 60, 140, 160], [200, 60, 300, 160], [360, 60, 460, 160]
    dataset = make_dataset([make_sample(270, 540, [hit, missed])])
    prediction = Prediction(
        np.float32([hit, false, missed]), np.float32([0.9, 0.8, 0.1]), np.int32([0, 0, 1])
    )
    picture = verdict_picture(dataset, 0, prediction, 0.5)
    assert [tuple(picture[160, x]) for x in (90, 250, 410)] == [
        COLOURS[x] for x in ("hit", "missed", "false")
    ]


def test_the_picture_of_a_run_shows_the_detections_over_the_threshold():
    dataset = make_dataset([make_sample(boxes=[BOX])])
    found = Prediction(np.float32([BOX, (50, 5, 60, 40)]), np.float32([0.9, 0.1]), np.int32([0, 1]))
    prior = CenterPrior(np.zeros((3, 2)), np.ones((3, 2)))
    write_run_report(Path(), dataset, score(dataset, [found]), prior=prior, history=[], with_page=False)
    colours = {colour for _, colour in Image.open("detections.png").getcolors(2**24)}
    assert class_colour(0) in colours and class_colour(1) not in colours
    assert not Path("report.html").exists()


@pytest.mark.parametrize(
    ("detections", "advice"),
    [
        ([(BOX, 1, 0.9)], "Wrong classes"),
        ([((8, 8, 30, 30), 0, 0.9)], "Badly placed"),
        ([(BOX, 0, 0.5), ((99, 99, 120, 120), 0, 0.9)], "False alarms on the background"),
        ([((8, 8, 40, 40), 0, 0.9)], "Loose boxes: the 0.700 between AP50 and AP"),
        ([(BOX, 0, 0.9)], "No kind of error costs much"),
    ],
)
def test_the_advice_starts_with_the_costliest_error(detections, advice):
    page = eval_report(truth_of(*[[(BOX, 0)]] * 30), results_of(*[detections] * 30))
    assert f"What to do next {advice}" in page.prose


def test_the_advice_names_the_offset_and_the_kind_of_object_that_make_boxes_loose():
    small = 100, 100, 120, 120
    truth = truth_of(*[[(BOX, 0), (small, 1)]] * 30)
    found = [[((8, 8, 48, 43), 0, 0.9), (np.add(small, shift), 1, 0.9)] for shift in (-2, 2) * 15]
    prose = eval_report(truth, results_of(*found)).prose
    assert "for a, the bottom edge lies 12.5% too far in" in prose
    assert "Small objects fit worse, with a median IoU of 0.68 against 0.88" in prose
    assert "The lowest median IoU is that of b (0.68)" in prose


def test_a_class_with_one_box_that_is_not_found_is_a_likely_mislabel():
    truth = truth_of(*[[(BOX, 0)]] * 30, [(BOX, 2)])
    said = "The class c is a likely mislabel: it has one box, in 31.png."
    assert said in eval_report(truth, results_of(*[[(BOX, 0, 0.9)]] * 31)).prose
    assert said not in eval_report(truth, results_of(*[[(BOX, 0, 0.9)]] * 30, [(BOX, 2, 0.9)])).prose


@pytest.mark.parametrize(
    ("aps", "advice"), [((0.1, 0.2), "was still rising"), ((0.2, 0.1), "AP fell from 0.200")]
)
def test_the_advice_follows_the_course_of_the_ap(aps, advice):
    history = [{"step": step, "AP": ap} for step, ap in enumerate(aps)]
    assert advice in run_report(rectangles([(48, 64)]), [NOTHING], history=history).prose


def test_a_confusion_matrix_of_many_classes_keeps_the_worst_and_every_count():
    right, wrong = [[(BOX, label)] for label in range(100)], [[(BOX, 70)]] * 7
    truth = truth_of(*right, *wrong, [], classes=[f"kind {label}" for label in range(100)])
    found = [[(BOX, label, 0.9)] for label in (*range(100), *[90] * 7)]
    page = eval_report(truth, results_of(*found, [(BOX, 99, 0.9)] * 5))
    matrix = page.source.partition("Confusion matrix")[2].partition("</table>")[0]
    assert matrix.count("<tr>") == 23 and all(f"kind {label}" in matrix for label in (70, 90, 99))
    assert sum(map(int, re.findall(r">(\d+)</span>", matrix))) == 112
