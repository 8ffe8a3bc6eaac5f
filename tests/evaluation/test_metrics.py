"""The AP and recall, against pycocotools and the rules of LVIS and VisDrone."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from autoassign_jax import InputError, Prediction, open_dataset
from autoassign_jax.data.classes import with_classes
from autoassign_jax.evaluation.metrics import score
from autoassign_jax.evaluation.results import read_results
from tests.data.synthetic import make_dataset, make_sample
from tests.evaluation.cases import cocoapi_sample, results_of, run_eval, scored, truth_of, write_truth

BOX, STRAY = (8, 8, 24, 24), (30, 30, 40, 40)
METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")


def pycocotools(truth, results, caps=(1, 10, 100)):
    coco = COCO()
    coco.dataset = truth | {"info": {}}
    coco.createIndex()
    oracle = COCOeval(coco, coco.loadRes([dict(row) for row in results]), "bbox")
    oracle.params.maxDets = list(caps)
    oracle.evaluate()
    oracle.accumulate()
    return oracle


def random_case(seed):
    """Boxes on a coarse grid and scores of one digit, so that overlaps and scores both tie."""
    rng = np.random.default_rng(seed)
    image_ids, category_ids = rng.permutation(12)[:6].tolist(), rng.permutation(9)[:4].tolist()
    annotations, results = [], []
    for number in range(1, rng.integers(4, 40)):
        place = {"image_id": image_ids[rng.integers(5)], "category_id": category_ids[rng.integers(3)]}
        box = np.concatenate([rng.integers(0, 5, 2), rng.integers(1, 8, 2)]) * 20
        area = float(box[2] * box[3] * rng.choice([0.5, 1]))
        annotations.append(
            place | {"id": number, "bbox": box.tolist(), "area": area, "iscrowd": int(rng.random() < 0.2)}
        )
        for _ in range(rng.choice([1, 2, 3, 120], p=[0.5, 0.3, 0.18, 0.02])):
            if rng.random() < 0.15:
                place = {"image_id": image_ids[rng.integers(6)], "category_id": category_ids[rng.integers(4)]}
            moved = box + 5 * rng.integers(-2, 3, 4)
            results.append(place | {"bbox": moved.tolist(), "score": round(rng.random(), 1)})
    images, categories = [{"id": key} for key in image_ids], [{"id": key} for key in category_ids]
    return {"images": images, "categories": categories, "annotations": annotations}, results


def test_the_figures_match_the_published_sample(shared):
    folder = shared("data/cocoapi_sample")
    truth, results = cocoapi_sample(folder)
    write_truth(truth)
    figures = scored(results)
    expected = json.loads((folder / "expected.json").read_text())["stats"]
    assert {key: figures[key] for key in METRICS} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("seed", range(25))
def test_the_figures_equal_pycocotools_with_crowds_and_ties(seed):
    truth, results = random_case(seed)
    write_truth(truth)
    figures = scored(results)
    oracle = pycocotools(truth, results)
    oracle.summarize()
    np.testing.assert_allclose([figures[key] for key in METRICS], oracle.stats, atol=1e-9)

    dataset = open_dataset("data")
    curves = score(dataset, read_results(Path("results.json"), dataset)).precision  # only the report has them
    for label, key in enumerate(dataset.category_ids):
        precision = oracle.eval["precision"][:, :, oracle.params.catIds.index(key), 0, -1]
        np.testing.assert_allclose(curves[label], precision[0], atol=1e-9)
        expected = None if precision.max() < 0 else pytest.approx(precision.mean())
        assert figures["ap_per_class"][f"class {key}"] == expected


@pytest.mark.parametrize(("image_ids", "category_ids"), [((0, 7), (0, 5, 90)), (("b", 3), ("x", "y", "z"))])
def test_perfect_predictions_score_one_whatever_the_ids(image_ids, category_ids, capfd):
    truth = truth_of(*[[((1, 2, 11, 22), 0), ((20, 20, 60, 45), 1)]] * 2, ids=category_ids)
    rows = [row | {"image_id": image_ids[row["image_id"] - 1]} for row in truth["annotations"]]
    write_truth(truth | {"images": [{"id": key} for key in image_ids], "annotations": rows})
    figures = scored([row | {"score": 0.5} for row in rows])
    assert figures["ap_per_class"] == {"a": pytest.approx(1), "b": pytest.approx(1), "c": None}
    assert capfd.readouterr() == ("", "")


def test_no_detections_score_zero_and_a_size_without_boxes_is_undefined():
    write_truth(truth_of([(BOX, 0)]))
    figures = scored([])
    assert (figures["AP"], figures["AR100"], figures["APl"]) == (0, 0, -1)


def test_classes_of_one_name_are_told_apart():
    dataset = dataclasses.replace(make_dataset([make_sample()]), class_names=("cell", "cell", "dust"))
    found = Prediction(np.ones((1, 4)), np.ones(1), np.array([0]))
    assert list(score(dataset, [found]).ap_per_class) == ["cell (1)", "cell (2)", "dust"]


def test_data_and_predictions_that_cannot_be_scored_are_refused():
    one_box, found = make_dataset([make_sample()]), Prediction(np.ones((1, 4)), np.ones(1), np.array([0]))
    assert set(score(make_dataset([make_sample(boxes=[])]), [found]).metrics.values()) == {-1}
    with pytest.raises(InputError, match="share an id"):
        score(make_dataset([make_sample(), make_sample()]), [])
    with pytest.raises(InputError, match="no images"):
        score(one_box[:0], [])
    with pytest.raises(InputError, match="0 images, but the data set has 1"):
        score(one_box, [])
    with pytest.raises(InputError, match="class beyond"):
        score(one_box, [found._replace(labels=np.array([3]))])


def tray(count, side=8):
    """Write the labels of one image with so many objects, and give their perfect detections."""
    corners = (side + 4) * np.stack(np.divmod(np.arange(count), 100), axis=1)
    boxes = np.hstack([corners, corners + side]).tolist()
    write_truth(truth_of([(box, 0) for box in boxes]), 2400, 2400)
    return results_of(zip(boxes, [0] * count, np.linspace(0.9, 0.5, count), strict=True))


def test_in_a_dense_scene_every_detection_counts_and_the_cap_is_reported():
    results = tray(500)
    figures = scored(results)
    assert (figures["max_detections"], figures["AP"]) == (500, pytest.approx(1))
    assert (figures["AR100"], figures["ARs"]) == pytest.approx((0.2, 1))
    assert scored(results, "--max-detections", 100)["AP"] == pytest.approx(21 / 101)
    assert "results stop at 300 detections" in run_eval(results[:300]).stderr
    assert scored(tray(100))["max_detections"] == 100


@pytest.mark.parametrize(("seed", "cap"), [(0, 1000), (1, 150)])
def test_dense_images_score_as_in_pycocotools_with_crowds_and_ties(seed, cap):
    rng, objects, results = np.random.default_rng(seed), [], []
    for image, count in enumerate((240, 5, 130), 1):
        boxes = np.hstack([rng.integers(0, 16, (count, 2)), rng.integers(2, 12, (count, 2))]) * 10
        objects.append([((x, y, x + w, y + h), 0, rng.random() < 0.03) for x, y, w, h in boxes])
        moved = boxes[rng.integers(count, size=count + 20)] + 3 * rng.integers(-2, 3, (count + 20, 4))
        place = {"image_id": image, "category_id": 1}
        results += [place | {"bbox": box, "score": round(rng.random(), 1)} for box in moved.tolist()]
    truth = truth_of(*objects, classes=["cell"])
    write_truth(truth)
    oracle = pycocotools(truth, results, caps=(1, 10, 100, cap))
    precision, recall = oracle.eval["precision"][..., -1], oracle.eval["recall"]
    wanted = {"AP": precision[..., 0], "AP75": precision[5, ..., 0], "APs": precision[..., 1]}
    wanted |= {"AR1": recall[..., 0, 0], "AR100": recall[..., 0, 2], "ARm": recall[..., 2, 3]}
    figures = scored(results, "--max-detections", cap)
    assert [figures[key] for key in wanted] == pytest.approx([x.mean() for x in wanted.values()])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak memory from /proc")
def test_thousands_of_boxes_in_an_image_are_scored_and_reported_in_under_a_gibibyte():
    results = [
        row | {"bbox": [row["bbox"][0] + shift, *row["bbox"][1:]], "score": 1 - shift / 10}
        for row in tray(9000, side=20)
        for shift in (1, 7)
    ]
    Path("results.json").write_text(json.dumps(results))
    Image.new("L", (2400, 2400)).save("data/1.png")
    program = """from autoassign_jax.cli.main import main
main(["eval", "results.json", "--data", "data", "--json", "--report", "report.html"])
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    figures, peak_kib = done.stdout.splitlines()
    assert json.loads(figures)["AP50"] == pytest.approx(1) and int(peak_kib) < 2**20
    assert "data:image/jpeg" in Path("report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("is_labelled", "absent", "partial", "ap"),
    [(False, [2], [], 1), (False, [1], [], 1 / 2), (True, [], [], 2 / 3), (True, [], [1], 1)],
)
def test_a_federated_data_set_holds_false_only_what_it_has_ruled_out(is_labelled, absent, partial, ap):
    hit, false = (BOX, 0, 0.5), (STRAY, 0, 0.9)
    images = [
        {"id": 1, "neg_category_ids": [], "not_exhaustive_category_ids": []},
        {"id": 2, "neg_category_ids": absent, "not_exhaustive_category_ids": partial},
    ]
    write_truth(truth_of([(BOX, 0)], [(BOX, 0)] if is_labelled else []) | {"images": images})
    figures = scored(results_of([hit], [false, hit] if is_labelled else [false]))
    assert (figures["AP"], figures["max_detections"]) == (pytest.approx(ap), 300)


def test_visdrone_is_scored_by_the_rules_of_its_toolkit():
    rows = {
        "two regions that overlap": ["0,0,30,100,0,0,0,0", "20,0,30,100,0,0,0,0"],
        "a car, and one that the regions cover together": ["120,10,20,20,1,4,0,0", "5,5,70,20,1,4,0,0"],
        "an unscored car": ["120,50,20,20,0,4,0,0"],
        "others": ["160,50,20,20,0,11,0,0"],
        "a van": ["160,10,20,20,1,5,0,0"],
    }
    for folder in ("annotations", "images"):
        Path("data", folder).mkdir(parents=True)
    Path("data/annotations/a.txt").write_text("".join(f"{x}\n" for own in rows.values() for x in own))
    Image.new("L", (200, 100)).save("data/images/a.png")
    hits = [(4, [120, 10, 20, 20]), (5, [160, 10, 20, 20])]
    excused = [(4, [5, 60, 80, 20]), (5, [10, 30, 9, 9]), (4, [120, 50, 20, 20])]
    false = [(5, [20, 60, 70, 20]), (5, [160, 50, 20, 20])]  # 43% in the regions, and on "others"
    results = [
        {"image_id": "a", "category_id": key, "bbox": box, "score": score}
        for score, own in ((0.5, hits), (0.9, excused + false))
        for key, box in own
    ]
    done = run_eval(results, "--class-ids", "data", "--json", "--min-score", 0.4, "--report", "report.html")
    figures = json.loads(done.stdout)
    assert [figures["ap_per_class"][name] for name in ("car", "van")] == pytest.approx([1, 1 / 3])
    assert [figures["errors"]["recall"]["car"], figures["errors"]["precision"]["car"]] == [1, 1]
    assert "2 found, 2 false, 0 missed" in Path("report.html").read_text("utf-8")
    assert "Warning" not in done.stderr
    (sample,) = with_classes(open_dataset("data"), ["van"])
    assert sample.ignored_regions == ((0, 0, 30, 100), (20, 0, 50, 100))
