"""What `eval` makes of dense images, of other box formats and of VisDrone's ignored regions."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from autoassign_jax import generate_scenes, open_dataset
from autoassign_jax.cli.eval import main
from autoassign_jax.data.subset import with_classes


@pytest.fixture(autouse=True)
def _in_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def write_truth(rows, height, width):
    """Rows with an image_id and a bbox, of one class."""
    Path("data/images").mkdir(parents=True)
    keys = sorted({row["image_id"] for row in rows})
    for key in keys:
        Image.new("L", (width, height)).save(f"data/images/{key}.png")
    usual = {"category_id": 1, "iscrowd": 0}
    truth = {
        "info": {},
        "images": [{"id": key, "file_name": f"{key}.png", "height": height, "width": width} for key in keys],
        "categories": [{"id": 1, "name": "cell"}],
        "annotations": [
            usual | x | {"id": n, "area": x["bbox"][2] * x["bbox"][3]} for n, x in enumerate(rows, 1)
        ],
    }
    Path("data/val.json").write_text(json.dumps(truth))
    return truth


def write_results(rows):
    rows = [{"image_id": 1, "category_id": 1, "score": 0.9} | row for row in rows]
    Path("results.json").write_text(json.dumps(rows))
    return rows


def scored(capsys, *flags):
    capsys.readouterr()
    assert main(["results.json", "--data", "data", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(("seed", "cap"), [(0, 1000), (1, 150)])
def test_dense_images_score_as_in_pycocotools_with_crowds_and_ties(capsys, seed, cap):
    rng, objects, found = np.random.default_rng(seed), [], []
    for image, count in enumerate((240, 5, 130), 1):
        boxes = np.hstack([rng.integers(0, 16, (count, 2)), rng.integers(2, 12, (count, 2))]) * 10
        objects += [
            {"image_id": image, "bbox": x, "iscrowd": int(rng.random() < 0.03)} for x in boxes.tolist()
        ]
        moved = boxes[rng.integers(count, size=count + 20)] + 3 * rng.integers(-2, 3, (count + 20, 4))
        found += [{"image_id": image, "bbox": x, "score": round(rng.random(), 1)} for x in moved.tolist()]
    coco = COCO()
    coco.dataset = write_truth(objects, 300, 300)
    coco.createIndex()
    oracle = COCOeval(coco, coco.loadRes(write_results(found)), "bbox")
    oracle.params.maxDets = [1, 10, 100, cap]
    oracle.evaluate()
    oracle.accumulate()
    precision, recall = oracle.eval["precision"][..., -1], oracle.eval["recall"]
    wanted = {"AP": precision[..., 0], "AP75": precision[5, ..., 0], "APs": precision[..., 1]}
    wanted |= {"AR1": recall[..., 0, 0], "AR100": recall[..., 0, 2], "ARm": recall[..., 2, 3]}
    figures = scored(capsys, "--max-detections", str(cap))
    assert {key: figures[key] for key in wanted} == pytest.approx(
        {key: x.mean() for key, x in wanted.items()}
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak memory from /proc")
def test_thousands_of_boxes_in_an_image_are_scored_and_reported_in_under_a_gibibyte():
    corners = [(number % 100 * 24, number // 100 * 24) for number in range(9000)]
    write_truth([{"image_id": 1, "bbox": [x, y, 20, 20]} for x, y in corners], 2400, 2400)
    write_results({"bbox": [x + by, y, 20, 20], "score": 1 - by / 10} for x, y in corners for by in (1, 7))
    program = """from autoassign_jax.cli.main import main
main(["eval", "results.json", "--data", "data", "--json", "--report", "report.html"])
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    figures, peak_kib = done.stdout.splitlines()
    assert json.loads(figures)["AP50"] == pytest.approx(1) and int(peak_kib) < 2**20


FORMATS = {
    "xywh": lambda x1, y1, x2, y2: [x1, y1, x2 - x1, y2 - y1],
    "xyxy": lambda x1, y1, x2, y2: [x1, y1, x2, y2],
    "cxcywh": lambda x1, y1, x2, y2: [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1],
    "yxyx": lambda x1, y1, x2, y2: [y1, x1, y2, x2],
}


@pytest.mark.parametrize("name", [*FORMATS, *(f"{name}-fractions" for name in FORMATS)])
def test_results_in_another_box_format_are_named_and_rescored_only_by_the_flag(capsys, caplog, name):
    boxes = [(scene.image_id, box) for scene in generate_scenes(4, seed=7) for box in scene.boxes]
    write_truth([{"image_id": key, "bbox": FORMATS["xywh"](*box)} for key, box in boxes], 128, 160)
    unit, written = (160, 128) * 2 if "-" in name else 1, FORMATS[name.split("-")[0]]
    write_results({"image_id": key, "bbox": written(*box / unit)} for key, box in boxes)
    if name != "xywh":
        assert scored(capsys)["AP"] < 0.2
        assert caplog.records[-1].getMessage().endswith(f"pass --results-format {name}.")
        caplog.clear()
    assert scored(capsys, *["--results-format", name] * (name != "xywh"))["AP"] == pytest.approx(1)
    assert "WARNING" not in caplog.text


def test_poor_results_are_not_put_down_to_their_format(capsys, caplog):
    rng = np.random.default_rng(0)
    boxes = [
        (scene.image_id, FORMATS["xywh"](*x)) for scene in generate_scenes(9, seed=7) for x in scene.boxes
    ]
    write_truth([{"image_id": key, "bbox": box} for key, box in boxes], 128, 128)
    write_results({"image_id": key, "bbox": rng.uniform(5, 90, 4).tolist()} for key, _ in boxes * 30)
    assert scored(capsys)["AP"] < 0.05 and "WARNING" not in caplog.text


def test_visdrone_is_scored_by_the_rules_of_its_toolkit(capsys, caplog):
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
    write_results(
        {"category_id": key, "bbox": box, "score": score}
        for score, own in ((0.5, hits), (0.9, excused + false))
        for key, box in own
    )
    figures = scored(capsys, "--min-score", "0.4", "--report", "report.html")
    assert [figures["ap_per_class"][name] for name in ("car", "van")] == pytest.approx([1, 1 / 3])
    assert [figures["errors"]["recall"]["car"], figures["errors"]["precision"]["car"]] == [1, 1]
    assert "2 found, 2 false, 0 missed" in Path("report.html").read_text("utf-8")
    assert "WARNING" not in caplog.text
    (sample,) = with_classes(open_dataset("data"), ["van"])
    assert sample.ignored_regions == ((0, 0, 30, 100), (20, 0, 50, 100))
