"""A tiny data set in COCO's layout, and the check that a `Dataset` says what its JSON says."""

import json
import zipfile

import numpy as np
from PIL import Image

from autoassign_jax import open_dataset
from autoassign_jax.formats.detect import detect
from autoassign_jax.formats.tfds.layout import find_version_folder

SPLITS = {"train": "train2017", "validation": "val2017"}
CATEGORIES = {7: "Bär", 0: "ant", 300: "traffic cone"}


def write_coco(root, categories=CATEGORIES):
    """Nine training and four validation images, with crowds and with an image that has no box."""
    random = np.random.default_rng(0)
    (root / "annotations").mkdir(parents=True)
    for name, count in (("train2017", 9), ("val2017", 4)):
        (root / name).mkdir()
        images, annotations = [], []
        for number, image_id in enumerate(random.choice(600_000, count, replace=False).tolist()):
            height, width = random.integers(40, 90, 2).tolist()
            file_name = f"{image_id:012d}.jpg"
            Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8)).save(
                root / name / file_name
            )
            images.append({"id": image_id, "file_name": file_name, "height": height, "width": width})
            annotations += [
                {
                    "id": 900_000_000_000 + image_id * 10 + box,
                    "image_id": image_id,
                    "category_id": int(random.choice(list(categories))),
                    "bbox": random.uniform(0, 20, 4).round(2).tolist(),
                    "area": random.uniform(1, 300),
                    "iscrowd": int(box == 1),
                }
                for box in range(number % 4)
            ]
        listed = [{"id": category, "name": label} for category, label in categories.items()]
        content = {"images": images, "annotations": annotations, "categories": listed}
        instances_path(root, name).write_text(json.dumps(content))
    return root


def instances_path(root, name="train2017"):
    return root / "annotations" / f"instances_{name}.json"


def edit(root, change):
    """Apply `change` to the training split's JSON."""
    content = json.loads(instances_path(root).read_text())
    change(content)
    instances_path(root).write_text(json.dumps(content))


def write_zips(root, out):
    """Pack a folder as COCO is published. Returns each zip by its path on the server."""
    paths = {
        "annotations": "/annotations/annotations_trainval2017.zip",
        "train2017": "/zips/train2017.zip",
        "val2017": "/zips/val2017.zip",
    }
    out.mkdir()
    for folder, path in paths.items():
        with zipfile.ZipFile(out / path.rpartition("/")[2], "w") as archive:
            for file in (root / folder).iterdir():
                archive.write(file, f"{folder}/{file.name}")
    return {path: (out / path.rpartition("/")[2]).read_bytes() for path in paths.values()}


def split_names(path):
    return list(detect(path).splits)


def is_tfds_directory(path):
    return find_version_folder(path) is not None


def assert_same_as_json(path, root):
    assert split_names(path) == list(SPLITS)
    for split, name in SPLITS.items():
        dataset, truth = open_dataset(path, split=split), json.loads(instances_path(root, name).read_bytes())
        categories = dict(zip(dataset.category_ids, dataset.class_names, strict=True))
        assert categories == {category["id"]: category["name"] for category in truth["categories"]}
        assert not dataset.problems
        for sample, image in zip(dataset, sorted(truth["images"], key=lambda i: i["id"]), strict=True):
            described = (sample.image_id, sample.name, sample.height, sample.width)
            assert described == (image["id"], image["file_name"], image["height"], image["width"])
            own = [a for a in truth["annotations"] if a["image_id"] == image["id"]]
            corners = [(x, y, x + w, y + h) for x, y, w, h in (a["bbox"] for a in own)]
            np.testing.assert_allclose(
                sample.boxes, np.reshape(corners, (-1, 4)), rtol=0, atol=1e-9, strict=True
            )
            assert [dataset.category_ids[label] for label in sample.labels] == [a["category_id"] for a in own]
            assert sample.crowd.tolist() == [bool(a["iscrowd"]) for a in own]
            assert sample.areas.tolist() == [int(a["area"]) for a in own]  # TFDS keeps whole numbers
            with Image.open(root / name / image["file_name"]) as file:
                np.testing.assert_array_equal(sample.image, np.asarray(file.convert("RGB")))
