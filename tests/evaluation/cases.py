"""Labels and results in COCO's format, and `autoassign eval` on them, in the working folder."""

import json
from pathlib import Path

import numpy as np

from tests.commands import run_command


def truth_of(*images, classes=("a", "b", "c"), ids=None):
    """An image is a list of objects, and an object is its corners, its label and perhaps `iscrowd`."""
    ids = ids or range(1, len(classes) + 1)
    annotations = [
        {"image_id": key, "category_id": ids[label], "bbox": coco_box(*box), "iscrowd": int(any(crowd))}
        for key, objects in enumerate(images, 1)
        for box, label, *crowd in objects
    ]
    return {
        "images": [{"id": key} for key in range(1, len(images) + 1)],
        "categories": [{"id": key, "name": name} for key, name in zip(ids, classes, strict=True)],
        "annotations": [
            row | {"id": number, "area": row["bbox"][2] * row["bbox"][3]}
            for number, row in enumerate(annotations, 1)
        ],
    }


def results_of(*images):
    """An image is a list of detections, and a detection is its corners, its label and its score."""
    return [
        {"image_id": key, "category_id": label + 1, "bbox": coco_box(*box), "score": score}
        for key, detections in enumerate(images, 1)
        for box, label, score in detections
    ]


def coco_box(x1, y1, x2, y2):
    return [float(x) for x in (x1, y1, x2 - x1, y2 - y1)]


def write_truth(truth, height=400, width=400):
    """data/val.json, with the names and sizes that `truth` leaves out. Results are scored without images."""
    images = [{"file_name": f"{x['id']}.png", "height": height, "width": width} | x for x in truth["images"]]
    categories = [{"name": f"class {x['id']}"} | x for x in truth["categories"]]
    Path("data").mkdir(exist_ok=True)
    Path("data/val.json").write_text(json.dumps(truth | {"images": images, "categories": categories}))


def run_eval(results, *flags, status=0):
    """What the command prints for these rows and the data set in data/."""
    Path("results.json").write_text(json.dumps(results))
    return run_command("eval", "results.json", "--data", "data", *flags, status=status)


def scored(results, *flags):
    return json.loads(run_eval(results, "--json", "--errors", *flags).stdout)


def refusal(results, *flags):
    return run_eval(results, *flags, status=2).stderr


def cocoapi_sample(folder):
    names = "instances_val2014_100.json", "instances_val2014_fakebbox100_results.json"
    return [json.loads((folder / name).read_text()) for name in names]


def cluttered_case(seed):
    """Every kind of error, with crowds, an image without objects and a class without any."""
    rng = np.random.default_rng(seed)
    annotations, results = [], []
    for number in range(1, 121):
        place = {"image_id": int(rng.integers(12)), "category_id": int(rng.integers(1, 5))}
        box = np.concatenate([rng.uniform(0, 200, 2), rng.uniform(20, 70, 2)])
        crowd = int(rng.random() < 0.05)
        annotations.append(
            place | {"id": number, "bbox": box.tolist(), "area": box[2] * box[3], "iscrowd": crowd}
        )
        for _ in range(rng.integers(4)):
            moved = np.abs(box + rng.normal(0, rng.choice([2, 10]), 4))
            wrong = {"image_id": int(rng.integers(13))}, {"category_id": int(rng.integers(1, 6))}, {}, {}
            results.append(place | wrong[rng.integers(4)] | {"bbox": moved.tolist(), "score": rng.random()})
    images, categories = [{"id": key} for key in range(13)], [{"id": key} for key in range(1, 6)]
    return {"images": images, "categories": categories, "annotations": annotations}, results
