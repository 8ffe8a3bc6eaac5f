"""Writes tiny data sets as labelling tools do. By default an image is 100 wide and 50 high."""

import json

import pillow_heif
from PIL import Image

from autoassign_jax import open_dataset
from tests.commands import run_command

BOX = [10.0, 5.0, 50.0, 45.0]
"""The box that each writer gives by default, as corners."""
YOLO_ROW = "0.3 0.5 0.4 0.8"
YAML = "train: images\nnames: [cat, dog]\n"


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_image(path, size=(100, 50), colour=(200, 30, 30), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path, **options)
    return path


def write_heic(path, image=None, **options):
    image = image or Image.new("RGB", (100, 50))
    path.parent.mkdir(parents=True, exist_ok=True)
    pillow_heif.encode(image.mode, image.size, image.tobytes(), path, **options)
    return path


def coco(names=("a.jpg",), categories=((1, "cat"),), **fields):
    """A document with one box per image, of the first category. `fields` replace those of each box."""
    box = {"category_id": categories[0][0], "bbox": [10, 5, 40, 40]} | fields
    return {
        "images": [{"id": i, "file_name": name, "width": 100, "height": 50} for i, name in enumerate(names)],
        "annotations": [{"id": 70 + i, "image_id": i, **box} for i in range(len(names))],
        "categories": [{"id": key, "name": name} for key, name in categories],
    }


def write_coco(path, document, images=None):
    for image in document["images"] if images else []:
        write_image(images / image["file_name"])
    return write(path, json.dumps(document, ensure_ascii=False))


def voc(filename="a.jpg", name="cat", extra=""):
    corners = "<xmin>10</xmin><ymin>5</ymin><xmax>50</xmax><ymax>45</ymax>"
    return (
        f"<annotation><filename>{filename}</filename><size><width>100</width><height>50</height></size>"
        f"<object><name>{name}</name>{extra}<bndbox>{corners}</bndbox></object></annotation>"
    )


def write_tree(root, files):
    """Write `files`, a mapping from path to content in which None stands for an image."""
    for name, content in files.items():
        if content is None:
            write_image(root / name)
        else:
            write(root / name, json.dumps(content) if isinstance(content, dict) else content)
    return root


def described(dataset):
    """Each sample's boxes as (class name, corners)."""
    return [
        [
            (dataset.class_names[label], box.round(6).tolist())
            for label, box in zip(s.labels, s.boxes, strict=True)
        ]
        for s in dataset
    ]


def kinds(problems):
    return sorted(problem.kind for problem in problems)


def read(root, files):
    """The boxes of the data set that `files` are, and the kinds of its problems."""
    dataset = open_dataset(write_tree(root, files))
    return described(dataset), sorted(set(kinds(dataset.problems)))


def open_yolo(root, labels=f"0 {YOLO_ROW}", description=YAML):
    return open_dataset(
        write_tree(root, {"data.yaml": description, "images/a.jpg": None, "labels/a.txt": labels})
    )


def checked(path):
    """What `check-data --json` prints of a data set without errors."""
    return json.loads(run_command("check-data", path, "--json").stdout)
