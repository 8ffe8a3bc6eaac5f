"""Pre-labels read back to their boxes, here and in another library."""

import contextlib
import json

import numpy as np
import pytest
from PIL import ExifTags, Image

from autoassign_jax import Prediction, open_dataset
from autoassign_jax.data.images import read_image
from autoassign_jax.predict.job import ResultsFile
from autoassign_jax.predict.labels import FORMATS
from tests.inference.finder import make_detector

NAMES = ("no", "<b> & 猫: 1", "=1+1")
FILES = ("plain.JPG", "turned.jpg", "with space.v2.png", "scan.tiff", "empty.png")


@pytest.fixture
def labelled(tmp_path):
    """Each image's file, upright pixels and boxes. One box touches the edges."""
    rng, rows = np.random.default_rng(0), []
    for name in FILES:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6 if name == "turned.jpg" else 1
        Image.linear_gradient("L").resize((90, 60)).convert("RGB").save(tmp_path / name, exif=exif)
        pixels = read_image(tmp_path / name)
        corners = rng.uniform(0, 30, (2, 2))
        boxes = np.float32(
            [[0, 0, *pixels.shape[1::-1]], *np.hstack([corners, corners + rng.uniform(2, 30, (2, 2))])]
        )
        count = 0 if name == "empty.png" else 3
        rows.append((tmp_path / name, pixels, Prediction(boxes[:count], np.ones(count), np.arange(count))))
    return rows


def read_by_supervision(kind, folder):
    datasets = pytest.importorskip("supervision").DetectionDataset
    read, *places = {
        "coco": (datasets.from_coco, "images", "annotations/instances_default.json"),
        "yolo": (datasets.from_yolo, "train/images", "train/labels", "data.yaml"),
        "voc": (datasets.from_pascal_voc, "JPEGImages", "Annotations"),
    }[kind]
    return read(*(str(folder / place) for place in places))


@pytest.mark.parametrize("kind", ["coco", "yolo", "voc"])
def test_each_format_reads_back_within_a_pixel(kind, labelled, tmp_path):
    folder = tmp_path / "out" / "labels"
    with contextlib.closing(
        FORMATS[kind](folder, make_detector(NAMES, (0, "x", 7)), np.ones(3, bool))
    ) as labels:
        for path, pixels, prediction in labelled:
            labels.add(path.stem, pixels, prediction, path)

    ours, theirs = open_dataset(folder), read_by_supervision(kind, folder)
    assert not ours.problems and ours.class_names == NAMES and len(ours) == len(theirs) == len(FILES)
    for path, pixels, prediction in labelled:
        sample = next(sample for sample in ours if path.stem in sample.name)
        detections = next(found for name, found in theirs.annotations.items() if path.stem in name[-20:])
        np.testing.assert_allclose(sample.image, pixels, atol=3)
        for boxes, names in (
            (sample.boxes, [ours.class_names[label] for label in sample.labels]),
            (detections.xyxy, [theirs.classes[label] for label in detections.class_id]),
        ):
            np.testing.assert_allclose(boxes, prediction.boxes, atol=0.51)
            assert names == [NAMES[label] for label in prediction.labels]
    assert next(folder.rglob("plain.jpg")).read_bytes() == (tmp_path / "plain.JPG").read_bytes()
    with Image.open(next(folder.rglob("turned.jpg"))) as turned:
        assert turned.size == (60, 90) and not turned.getexif()


def test_the_results_are_valid_json_after_every_image(labelled, tmp_path):
    path, counts = tmp_path / "predictions.json", []
    with contextlib.closing(ResultsFile(path, make_detector())) as results:
        for _, _, prediction in (labelled[-1], *labelled[:2], labelled[-1]):
            results.add(prediction, image_id=1, file_name="猫.png")
            counts.append(len(json.loads(path.read_bytes())))
    assert counts == [0, 3, 6, 6]
