"""What the examples of the docs and docstrings run with: small files, short training, and no network."""

import ast
import dataclasses
import itertools
import json
import socket
from pathlib import Path

import cv2
from PIL import Image

import autoassign_jax as aa
from autoassign_jax import batches, load_config, train
from tests.commands import run_command

STEPS = 2
BATCH_SIZE = 2
IMAGES = 8
HUGE, SMALL = 4096, 64
"""A whole number from `HUGE` up is the size of an array that is meant to exhaust the memory."""


def write_photo(path, detector):
    Image.fromarray(aa.generate_scenes(1, seed=7)[0].image).save(path)


def write_photos(path, detector):
    path.mkdir()
    for scene in aa.generate_scenes(2, seed=7):
        Image.fromarray(scene.image).save(path / scene.name)


def write_video(path, detector):
    video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 10, (128, 128))
    for scene in aa.generate_scenes(3, seed=7):
        video.write(scene.image)
    video.release()


def write_coco(path, detector):
    (path / "annotations").mkdir(parents=True)
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(detector.class_names)]
    for seed, split in enumerate(("train2017", "val2017")):
        (path / split).mkdir()
        images, objects = [], []
        for scene in aa.generate_scenes(IMAGES, seed=seed):
            number = seed * IMAGES + scene.image_id
            name = f"{number:012d}.jpg"
            Image.fromarray(scene.image).save(path / split / name)
            images.append({"id": number, "file_name": name, "height": scene.height, "width": scene.width})
            for (x1, y1, x2, y2), label in zip(scene.boxes.tolist(), scene.labels.tolist(), strict=True):
                box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
                objects.append({"id": len(objects) + 1, "image_id": number, "category_id": label + 1, **box})
        labels = {"images": images, "annotations": objects, "categories": categories}
        (path / f"annotations/instances_{split}.json").write_text(json.dumps(labels))


def write_tfds(path, detector):
    source = path.with_name("source")
    write_coco(source, detector)
    run_command("prepare-coco", "--from", source, "--to", path)


def exporter(format):
    return lambda path, detector: aa.export_detector(detector, path, format=format)


PLACEHOLDERS = {
    "runs/quickstart": lambda path, detector: detector.save(path / "model"),
    "coco": lambda path, detector: detector.save(path),  # a model in this folder wins over the download
    "path/to/export": write_coco,
    "path/to/tfds": write_tfds,
    "path/to/photos": write_photos,
    "path/to/photo.png": write_photo,
    "photo.png": write_photo,
    "path/to/clip.mp4": write_video,
    "path/to/epoch_12.pth": exporter("mmdet"),
}
EXPORTS = {"detector.stablehlo": exporter("stablehlo"), "detector.onnx": exporter("onnx")}


def write_placeholders(code, detector):
    """Write the files that an example names and does not write itself, under the working directory."""
    writers = PLACEHOLDERS if "export_detector(" in code else PLACEHOLDERS | EXPORTS
    for name, write in writers.items():
        path = Path(name)
        if f'"{name}' in code and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write(path, detector)


def load_quick_config(source):
    config = load_config(source)
    model = dataclasses.replace(config.model, convolution="xla")  # the quicker to compile
    return dataclasses.replace(config, model=model)


def train_briefly(config, **options):
    brief = dataclasses.replace(
        config,
        batch_size=BATCH_SIZE,
        schedule=dataclasses.replace(config.schedule, steps=STEPS),
        data=dataclasses.replace(config.data, max_train_images=IMAGES, max_val_images=IMAGES),
        runtime=dataclasses.replace(config.runtime, report=False),
    )
    return train(brief, **options)


def first_batches(dataset, config):
    return itertools.islice(batches(dataset, dataclasses.replace(config, batch_size=BATCH_SIZE)), STEPS)


def keep_small(monkeypatch):
    """Let the public functions do their real work on a few steps and images."""
    monkeypatch.setitem(vars(aa), "load_config", load_quick_config)
    monkeypatch.setitem(vars(aa), "train", train_briefly)
    monkeypatch.setitem(vars(aa), "batches", first_batches)


def refuse_network(monkeypatch):
    def refuse(*arguments, **options):
        raise AssertionError("An example must not need the network.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


def with_small_arrays(code):
    """The syntax tree of an example, with `SMALL` for every huge size."""
    tree = ast.parse(code)
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, int) and node.value >= HUGE:
            node.value = SMALL
    return tree
