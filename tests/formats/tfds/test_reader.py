import json
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ExifTags, Image
from tensorboardX.record_writer import RecordWriter

from autoassign_jax import InputError, open_dataset
from autoassign_jax.data.coco_categories import COCO_CATEGORIES
from autoassign_jax.formats.tfds import reader
from autoassign_jax.formats.tfds.layout import import_tfds
from autoassign_jax.formats.tfds.prepare import prepare_coco
from tests.formats.tfds.coco_folder import (
    SPLITS,
    assert_same_as_json,
    instances_path,
    is_tfds_directory,
    split_names,
    write_coco,
)


def write_stock_tfrecords(source, root):
    """What TFDS's own builder leaves, from TFDS's encoder and tensorboardX's TFRecord writer."""
    tfds, folder = import_tfds(), root / "coco/2017/1.1.0"
    folder.mkdir(parents=True)
    objects = {"id": np.int64, "area": np.int64, "bbox": tfds.features.BBoxFeature(), "is_crowd": np.bool_}
    label = tfds.features.ClassLabel(names=COCO_CATEGORIES.values())
    features = tfds.features.FeaturesDict(
        {
            "image": tfds.features.Image(encoding_format="jpeg"),
            "image/filename": tfds.features.Text(),
            "image/id": np.int64,
            "objects": tfds.features.Sequence({**objects, "label": label}),
        }
    )
    features.save_config(folder)

    def record(name, image, annotations):
        def encoded(a):
            x, y, w, h = np.divide(a["bbox"], [image["width"], image["height"]] * 2).tolist()
            box = tfds.features.BBox(ymin=y, xmin=x, ymax=min(y + h, 1.0), xmax=min(x + w, 1.0))
            label = COCO_CATEGORIES[a["category_id"]]
            return {
                "id": a["id"],
                "area": a["area"],
                "bbox": box,
                "label": label,
                "is_crowd": bool(a["iscrowd"]),
            }

        return features.serialize_example(
            {
                "image": str(source / name / image["file_name"]),
                "image/filename": image["file_name"],
                "image/id": image["id"],
                "objects": [encoded(a) for a in annotations if a["image_id"] == image["id"]],
            }
        )

    splits = [{"name": "test", "shardLengths": ["40670"]}]
    for split, name in SPLITS.items():
        content = json.loads(instances_path(source, name).read_text())
        parts = [content["images"][::2], content["images"][1::2]]
        splits.append({"name": split, "shardLengths": [str(len(part)) for part in parts]})
        for number, part in enumerate(parts):
            writer = RecordWriter(str(folder / f"coco-{split}.tfrecord-0000{number}-of-00002"))
            for image in part:
                writer.write(record(name, image, content["annotations"]))
            writer.close()
    info = {"name": "coco", "configName": "2017", "version": "1.1.0", "splits": splits}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    return folder


@pytest.fixture
def coco(tmp_path):
    return write_coco(tmp_path / "source", COCO_CATEGORIES)


@pytest.fixture(params=["array_record", "tfrecord"])
def prepare(request, tmp_path):
    if request.param == "tfrecord":
        return lambda source: write_stock_tfrecords(source, tmp_path / "tfds")
    return lambda source: prepare_coco(tmp_path / "tfds", source)


@pytest.fixture
def folder(prepare, coco):
    return prepare(coco)


def first_shard(folder):
    return min(folder.glob("coco-train.*"))


def test_samples_are_those_of_the_json(folder, coco):
    assert_same_as_json(folder, coco)


@pytest.mark.slow
def test_real_coco_reads_like_its_json(shared, tmp_path):
    source = shared("data/coco_mini")
    assert_same_as_json(prepare_coco(tmp_path / "tfds", source), source)


def test_stock_coco_without_its_label_file_has_cocos_classes(coco, tmp_path):
    folder = write_stock_tfrecords(coco, tmp_path / "tfds")
    (folder / "objects-label.labels.txt").unlink()
    assert_same_as_json(folder, coco)


def test_every_level_of_the_directory_is_accepted(folder, tmp_path):
    renamed = shutil.copytree(folder, tmp_path / "renamed")
    for path in (folder, *folder.parents[:3], renamed):
        assert is_tfds_directory(path)
        assert split_names(path) == ["train", "validation"]


def test_other_paths_are_not_tfds_directories(coco, tmp_path):
    (tmp_path / "unfinished/coco/2017/1.1.0.incompleteAB12").mkdir(parents=True)
    (tmp_path / "unfinished/coco/2017/1.1.0.incompleteAB12/dataset_info.json").write_text("{}")
    (coco / "dataset_info.json").write_text("{}")  # as Hugging Face's data sets have
    for path in (coco, instances_path(coco), tmp_path / "missing", tmp_path / "unfinished"):
        assert not is_tfds_directory(path)


def test_a_split_is_read_only_when_asked_for(folder):
    first_shard(folder).unlink()
    assert len(open_dataset(folder, split="validation")) == 4
    with pytest.raises(InputError, match=r"coco-train.*-00000-of"):
        open_dataset(folder)


def test_the_second_open_reads_no_record_and_nothing_is_written_beside_the_data(folder, coco, monkeypatch):
    files = set(folder.parents[2].rglob("*"))
    assert_same_as_json(folder, coco)
    monkeypatch.setattr(reader, "scan_records", None)
    assert_same_as_json(folder, coco)
    assert set(folder.parents[2].rglob("*")) == files


def test_a_damaged_or_unwritable_cache_does_no_harm(folder, coco, tmp_path, monkeypatch, caplog):
    assert_same_as_json(folder, coco)
    for path in (tmp_path / "cache/tfds").iterdir():
        path.write_bytes(path.read_bytes()[:500])
    assert_same_as_json(folder, coco)
    monkeypatch.setenv("AUTOASSIGN_CACHE", str(instances_path(coco)))
    assert_same_as_json(folder, coco)
    assert "Cannot cache the index" in caplog.text


@pytest.mark.parametrize("keep", [0, 5, 3000])
def test_a_shard_cut_short_is_refused_despite_the_cache(folder, keep):
    open_dataset(folder)
    shard = first_shard(folder)
    shard.write_bytes(shard.read_bytes()[:keep])
    with pytest.raises(InputError, match=shard.name):
        open_dataset(folder)


def test_threads_and_pickled_copies_read_the_same_pixels(folder):
    dataset = open_dataset(folder)
    expected = [sample.image for sample in dataset]
    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_equal(list(pool.map(lambda s: s.image, list(dataset) * 20)), expected * 20)
    np.testing.assert_equal([sample.image for sample in pickle.loads(pickle.dumps(dataset))], expected)


def test_boxes_refer_to_the_stored_pixels_whatever_exif_says(prepare, coco):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for path in (coco / "val2017").iterdir():
        with Image.open(path) as image:
            image.copy().save(path, exif=exif)
    assert_same_as_json(prepare(coco), coco)


def test_an_unreadable_image_is_a_problem_and_leaves_the_others_right(coco, tmp_path):
    intact = open_dataset(write_stock_tfrecords(coco, tmp_path / "intact"))
    bad = next(sample for sample in intact if len(sample.boxes) == 2)
    (coco / "train2017" / bad.name).write_bytes(b"not an image")
    dataset = open_dataset(write_stock_tfrecords(coco, tmp_path / "tfds"))
    assert [(problem.severity, problem.entry) for problem in dataset.problems] == [("warning", bad.name)]
    np.testing.assert_equal([s.boxes for s in dataset], [s.boxes for s in intact if s is not bad])


def test_records_of_another_kind_are_refused(coco, tmp_path):
    shard = first_shard(write_stock_tfrecords(coco, tmp_path / "tfds"))
    shard.write_bytes(shard.read_bytes().replace(b"objects/bbox", b"objects/mask"))
    with pytest.raises(InputError, match="lack objects/bbox"):
        open_dataset(tmp_path / "tfds")


def test_without_array_record_the_modules_import_and_the_message_is_clear(coco, tmp_path):
    prepare_coco(tmp_path / "tfds", coco)
    program = """
import sys
sys.modules["array_record"] = None
from autoassign_jax import open_dataset
from autoassign_jax.formats.tfds import prepare
print(prepare.has_local_coco(), "tensorflow_datasets" in sys.modules)
open_dataset(sys.argv[1])
"""
    result = subprocess.run(
        [sys.executable, "-c", program, tmp_path / "tfds"], capture_output=True, text=True
    )
    assert result.stdout.split() == ["True", "False"]
    message = "InputError: Preparing COCO and reading a TFDS directory need array-record"
    assert message in result.stderr.splitlines()[-1]
