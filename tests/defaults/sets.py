"""Small labelled data sets on disk, and what `train` decides about them before its first step."""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from PIL import Image

import autoassign_jax as aa
from tests.commands import run_command

SHAPES = ("circle", "square", "triangle")
TINY = Path(__file__).parents[1] / "training/tiny.py"


class Item(NamedTuple):
    name: str
    image: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray

    def emptied(self):
        return self._replace(boxes=np.zeros((0, 4)), labels=np.zeros(0, int))


def scenes(count, seed, prefix="scene", size=64):
    samples = aa.generate_scenes(count, seed=seed, size=size)
    return [Item(f"{prefix}{at}.png", x.image, x.boxes, x.labels) for at, x in enumerate(samples)]


def names(items):
    return {item.name for item in items}


def write_images(folder, items):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for item in items:
        Image.fromarray(item.image).save(Path(folder, item.name))


def write_coco(file, items, images=None):
    write_images(images or Path(file).parent / "images", items)
    entries, boxes = [], []
    for key, (name, image, corners, labels) in enumerate(items):
        entries.append({"id": key, "file_name": name, "height": image.shape[0], "width": image.shape[1]})
        for (x1, y1, x2, y2), label in zip(corners.tolist(), labels.tolist(), strict=True):
            box = [x1, y1, x2 - x1, y2 - y1]
            boxes.append({"id": len(boxes), "image_id": key, "category_id": label, "bbox": box})
    categories = [{"id": key, "name": name} for key, name in enumerate(SHAPES)]
    Path(file).write_text(json.dumps({"images": entries, "annotations": boxes, "categories": categories}))


def write_voc(folder, items):
    write_images(folder, items)
    for item in items:
        objects = "".join(
            f"<object><name>{SHAPES[label]}</name><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
            f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
            for (x1, y1, x2, y2), label in zip(item.boxes, item.labels, strict=True)
        )
        Path(folder, item.name).with_suffix(".xml").write_text(f"<annotation>{objects}</annotation>")


def write_yolo(folder, items):
    write_images(Path(folder, "images"), items)
    Path(folder, "labels").mkdir(exist_ok=True)
    for name, image, boxes, labels in items:
        low, high = (boxes / (image.shape[1::-1] * 2)).reshape(-1, 2, 2).swapaxes(0, 1)
        rows = np.column_stack([labels, (low + high) / 2, high - low])
        np.savetxt(Path(folder, "labels", name).with_suffix(".txt"), rows, fmt="%g")


def problems(path, *flags):
    """What `check-data` reports, as text by kind."""
    found = {}
    for problem in json.loads(run_command("check-data", path, "--json", *flags).stdout)["problems"]:
        found[problem["kind"]] = f"{found.get(problem['kind'], '')} {json.dumps(problem)}"
    return found


class Plan(NamedTuple):
    config: dict
    train: set
    val: set
    log: str


class _Compiling(Exception):
    pass


def split_of(run):
    split = json.loads(Path(run, "split.json").read_text())
    return set(split["train"]), set(split["val"])


def planned(*flags, config=TINY):
    """What `train` records in a new run, which is stopped where it would trace its step."""
    with tempfile.TemporaryDirectory() as out:
        with mock.patch.object(jax, "shard_map", side_effect=_Compiling):
            log = run_command("train", "--config", config, "--out", out, *flags, until=_Compiling).stderr
        return Plan(json.loads(Path(out, "config.json").read_text())["config"], *split_of(out), log)
