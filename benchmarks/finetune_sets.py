"""A very small and a very large data set for benchmarks.finetune. Each is written into a new folder."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np

from autoassign_jax import Dataset, generate_scenes

FEW_PHOTOS = 20
TRAINING_SCENES, VALIDATION_SCENES = 10_000, 200
WIDTH, HEIGHT = 640, 480


def write_few_photos(folder: Path, data: Path) -> None:
    """`aquarium`, with its whole validation split and a few evenly spaced training photos."""
    shutil.copytree(data / "aquarium", folder, copy_function=shutil.copyfile)
    file = folder / "train.json"
    labels = json.loads(file.read_text("utf-8"))
    images = labels["images"][:: len(labels["images"]) // FEW_PHOTOS][:FEW_PHOTOS]
    ids = {image["id"] for image in images}
    boxes = [box for box in labels["annotations"] if box["image_id"] in ids]
    file.write_text(json.dumps(labels | {"images": images, "annotations": boxes}), "utf-8")


def write_many_scenes(folder: Path, _: Path) -> None:
    """The quickstart's pictures, as JPEG files of a photo's size."""
    _write_split(folder, "train", generate_scenes(TRAINING_SCENES, seed=1, size=HEIGHT))
    _write_split(folder, "val", generate_scenes(VALIDATION_SCENES, seed=2, size=HEIGHT))


def _write_split(folder: Path, split: str, scenes: Dataset) -> None:
    (folder / split).mkdir(parents=True)
    images, boxes = [], []
    for scene in scenes:
        name = f"{split}/{scene.image_id}.jpg"
        cv2.imwrite(str(folder / name), cv2.resize(scene.image[..., ::-1], (WIDTH, HEIGHT)))
        images.append({"id": scene.image_id, "file_name": name, "width": WIDTH, "height": HEIGHT})
        corners = scene.boxes * np.tile([WIDTH / scene.width, HEIGHT / scene.height], 2)
        for (x1, y1, x2, y2), label in zip(corners.tolist(), scene.labels.tolist(), strict=True):
            box = {"image_id": scene.image_id, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            boxes.append(box)
    labels = {
        "images": images,
        "annotations": [box | {"id": number} for number, box in enumerate(boxes, 1)],
        "categories": [{"id": label, "name": name} for label, name in enumerate(scenes.class_names)],
    }
    (folder / f"{split}.json").write_text(json.dumps(labels), "utf-8")
