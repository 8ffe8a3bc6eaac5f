"""TFDS's other detection sets, written with the features of TFDS's own builders, and sets on gs://."""

import concurrent.futures
import importlib
import io
import json
import time

import numpy as np
import pytest
from etils import epath
from PIL import Image
from tensorboardX.record_writer import RecordWriter

from autoassign_jax import DataConfig, InputError, open_dataset
from autoassign_jax.formats.open import open_splits
from autoassign_jax.formats.tfds import reader
from autoassign_jax.formats.tfds.layout import import_example_class, import_tfds
from autoassign_jax.formats.tfds.prepare import ensure_coco, prepare_coco
from autoassign_jax.remote import files_under
from tests.formats.tfds.coco_folder import assert_same_as_json, split_names

HEIGHT, WIDTH = 40, 80
BOXES = [[8.0, 4, 40, 12], [20, 10, 60, 30]]
SETS = {
    # The builder's name and config, the boxes' group, the label's and the ignoring feature, and class 1.
    "voc/2007": ("objects", "label", "is_difficult", "bicycle"),
    "voc/2012": ("objects", "label", "is_difficult", "bicycle"),
    "lvis": ("objects", "label", None, "air_conditioner"),
    "kitti": ("objects", "type", None, "Van"),
    "wider_face": ("faces", None, "invalid", "face"),
    "open_images_v4/300k": ("bobjects", "label", "is_group_of", "/m/011q46kg"),
}


def write_set(root, spec, splits=("train", "validation", "test")):
    """Two images a split, of which the first has `BOXES`. Features that no reader needs hold zeros."""
    tfds, (name, _, config) = import_tfds(), spec.partition("/")
    builder = tfds.builder_cls(name)(data_dir=root / "unused", **({"config": config} if config else {}))
    folder, (group, label, ignored, _) = root / spec / str(builder.version), SETS[spec]
    folder.mkdir(parents=True)
    features = builder.info.features
    features.save_config(folder)
    kitti = importlib.import_module("tensorflow_datasets.datasets.kitti.kitti_dataset_builder")

    def fractions(x1, y1, x2, y2):
        if name == "kitti":
            return kitti._build_bounding_box(
                kitti.RawBoundingBox(top=y1, bottom=y2, left=x1, right=x2), HEIGHT, WIDTH
            )
        return y1 / HEIGHT, x1 / WIDTH, y2 / HEIGHT, x2 / WIDTH

    def record(number):
        boxes, picture, fields = BOXES[: 2 - 2 * number], io.BytesIO(), {}
        Image.new("RGB", (WIDTH, HEIGHT), (200 * number, 0, 0)).save(picture, "PNG")
        given = {
            "image": [picture.getvalue()],
            "image/id": [7 + number],
            f"{group}/bbox": [value for box in boxes for value in fractions(*box)],
            f"{group}/{label}": [1] * len(boxes),
            f"{group}/{ignored}": [-1 if name == "open_images_v4" else 0, 1][: len(boxes)],
            f"{group}/area": [99] * len(boxes),
            "neg_category_ids": [5, 3],
            "not_exhaustive_category_ids": [1],
        }
        for key, info in tfds.core.utils.flatten_nest_dict(features.get_serialized_info()).items():
            kind = {"f": "float_list", "O": "bytes_list"}.get(np.dtype(info.np_dtype).kind, "int64_list")
            filler = f"{number}.png".encode() if kind == "bytes_list" else 0
            fields[key] = {kind: {"value": given.get(key, [filler] * (len(boxes) if group in key else 1))}}
        return import_example_class()(features={"feature": fields}).SerializeToString()

    for split in splits:
        writer = RecordWriter(str(folder / f"{name}-{split}.tfrecord-00000-of-00001"))
        for number in (1, 0):
            writer.write(record(number))
        writer.close()
    listed = [{"name": split, "shardLengths": ["2"]} for split in splits]
    (folder / "dataset_info.json").write_text(
        json.dumps({"name": name, "configName": config, "splits": listed})
    )
    return folder


@pytest.mark.parametrize("spec", SETS)
def test_boxes_classes_and_flags_are_read_by_their_features(tmp_path, spec):
    folder, (_, _, ignored, class_name) = write_set(tmp_path / "tfds", spec), SETS[spec]
    for path in {folder, folder.parent, tmp_path / "tfds" / spec.partition("/")[0], tmp_path / "tfds"}:
        dataset = open_dataset(path, split="val")
        full, empty = dataset
        np.testing.assert_array_equal(full.boxes, BOXES)
        assert [dataset.class_names[label] for label in full.labels] == [class_name] * 2
        assert full.crowd.tolist() == [False, bool(ignored)] and not len(empty.boxes)
        assert (full.image.max(), empty.image.max()) == (0, 200) and full.image_id != empty.image_id
    is_lvis = spec == "lvis"
    assert full.areas.tolist() == ([99, 99] if is_lvis else [256, 800])
    assert (full.absent_labels, full.partial_labels) == (((3, 5), (1,)) if is_lvis else (None, ()))
    assert ("test" in split_names(folder)) == (spec in ("voc/2007", "kitti", "open_images_v4/300k"))


def test_lvis_validates_on_its_whole_validation_split(tmp_path):
    folder = write_set(tmp_path, "lvis", ("train", "validation", "minival"))
    next(folder.glob("*minival*")).unlink()
    assert list(map(len, open_splits(DataConfig(path=str(folder)))[:2])) == [2, 2]


def test_a_directory_of_several_sets_asks_for_one(tmp_path):
    for spec in ("voc/2007", "voc/2012"):
        write_set(tmp_path, spec)
    with pytest.raises(InputError, match=r"several data sets.*voc/2007, .*voc/2012"):
        open_dataset(tmp_path)


def test_of_readers_that_start_together_one_builds_the_index(tmp_path, monkeypatch):
    folder, build, builds = write_set(tmp_path, "voc/2007"), reader._build_index, []
    monkeypatch.setattr(reader, "_build_index", lambda x: (builds.append(x), time.sleep(0.3), build(x))[-1])
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: len(open_dataset(folder)), range(3))) == [2, 2, 2]
    assert len(builds) == 1


def test_coco_is_prepared_into_a_bucket_and_copied_from_there_once(coco, bucket, monkeypatch):
    folder = prepare_coco(epath.Path(bucket) / "tfds", coco)
    assert "dataset_info.json" in files_under(folder)
    monkeypatch.setenv("TFDS_DATA_DIR", f"{bucket}/tfds")
    assert_same_as_json(ensure_coco(), coco)
    monkeypatch.setattr("autoassign_jax.formats.tfds.reader.copy_file", None)
    assert len(open_dataset(f"{bucket}/tfds", split="val")) == 4
    with pytest.raises(InputError, match="must be local"):
        open_dataset(f"{bucket}/photos")
