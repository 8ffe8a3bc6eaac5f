import importlib
import json
import os
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from autoassign_jax import InputError, open_dataset
from autoassign_jax.cli.prepare_coco import main
from autoassign_jax.formats.tfds import writer
from autoassign_jax.formats.tfds.layout import import_tfds
from autoassign_jax.formats.tfds.prepare import prepare_coco
from tests.formats.tfds.coco_folder import (
    assert_same_as_json,
    edit,
    instances_path,
    is_tfds_directory,
    split_names,
    write_zips,
)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "tfds"


def modification_times(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.rglob("coco-*")}


def test_the_command_writes_to_the_users_directory_or_to_another(coco, root, tmp_path, capsys):
    assert main(["--from", str(coco)]) == 0
    assert "train: 9 images\nvalidation: 4 images" in capsys.readouterr().out
    assert_same_as_json(root, coco)
    assert main(["--from", str(coco), "--to", str(tmp_path / "other")]) == 0
    assert open_dataset(tmp_path / "other").category_ids == (0, 7, 300)


def test_zips_are_read_without_unpacking_even_beside_a_half_unpacked_folder(coco, root, tmp_path):
    write_zips(coco, tmp_path / "zips")
    (tmp_path / "zips/train2017").mkdir()
    assert_same_as_json(prepare_coco(root, tmp_path / "zips"), coco)


def test_zips_unpacked_each_into_its_own_folder_are_found(coco, root, tmp_path):
    write_zips(coco, tmp_path / "zips")
    for path in (tmp_path / "zips").iterdir():
        shutil.unpack_archive(path, tmp_path / "unpacked" / path.stem)
    assert_same_as_json(prepare_coco(root, tmp_path / "unpacked"), coco)


def test_tfds_itself_opens_the_result_without_tensorflow_or_the_cloud(coco, root, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 10_000)
    folder = prepare_coco(root, coco)
    tfds = import_tfds()
    assert tfds.core.utils.gcs_utils._is_gcs_disabled
    assert os.environ["NO_GCE_CHECK"] == "true"

    assert tfds.builder_from_directory(folder).info.features["objects"]["label"].names[1] == "Bär"
    records = tfds.data_source("coco/2017:1.1.0", data_dir=root, split="train", download=False)
    truth = json.loads(instances_path(coco).read_text())
    by_id = {record["image/id"]: record for record in records}
    assert len(by_id) == 9
    for image in truth["images"]:
        record, size = by_id[image["id"]], [image["height"], image["width"]]
        own = [a for a in truth["annotations"] if a["image_id"] == image["id"]]
        assert record["image"].shape == (*size, 3)
        assert list(record["objects"]["id"]) == [a["id"] for a in own]
        for box, (x, y, w, h) in zip(record["objects"]["bbox"], (a["bbox"] for a in own), strict=True):
            np.testing.assert_allclose(box * (size * 2), [y, x, y + h, x + w], atol=1e-4)
    assert "tensorflow" not in sys.modules


def test_more_data_than_tfds_shuffles_in_memory_needs_no_tensorflow(coco, root, monkeypatch):
    # Past this size, which only the full COCO reaches, TFDS's own writer spills to disk through TensorFlow.
    import_tfds()
    shuffle = importlib.import_module("tensorflow_datasets.core.shuffle")
    monkeypatch.setattr(shuffle, "MAX_MEM_BUFFER_SIZE", 1)
    monkeypatch.setattr(writer, "SHARD_BYTES", 1)
    folder = prepare_coco(root, coco)
    assert len(list(folder.glob("coco-train.*"))) == 9
    assert_same_as_json(root, coco)
    assert "tensorflow" not in sys.modules


def test_an_interrupted_run_looks_unfinished_and_the_next_keeps_its_shards(coco, root, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 1)
    record, calls = writer._record, []

    def interrupted_once(*arguments):
        calls.append(arguments)
        if len(calls) == 6:
            raise KeyboardInterrupt
        return record(*arguments)

    monkeypatch.setattr(writer, "_record", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        prepare_coco(root, coco)
    assert not any(is_tfds_directory(path) for path in (root, *root.rglob("*")))

    assert_same_as_json(prepare_coco(root, coco), coco)
    assert len(calls) == 13 + 1
    assert not list(root.rglob(".incomplete*"))


def test_running_again_changes_nothing_and_other_data_is_not_taken_for_it(coco, root):
    before = modification_times(prepare_coco(root, coco))
    prepare_coco(root, coco)
    edit(coco, lambda content: content["annotations"].pop())
    with pytest.raises(InputError, match="prepared from other data"):
        prepare_coco(root, coco)
    assert modification_times(root) == before


def test_too_little_disk_is_reported_before_writing(coco, root, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(InputError, match="GB free"):
        prepare_coco(root, coco)
    assert not modification_times(root)


def test_one_split_alone_is_prepared_with_a_warning(coco, root, caplog):
    shutil.rmtree(coco / "train2017")
    assert split_names(prepare_coco(root, coco)) == ["validation"]
    assert "train2017: it is left out" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_annotations_saved_on_windows_read_the_same(coco, root, encoding):
    instances_path(coco).write_text(instances_path(coco).read_text(), encoding=encoding)
    assert_same_as_json(prepare_coco(root, coco), coco)


def test_optional_fields_may_be_missing_and_boxes_may_pass_the_edge(coco, root):
    def strip(content):
        image = content["images"][0]
        content["images"] = [{"id": image["id"], "file_name": image["file_name"]}]
        content["annotations"] = [{"image_id": image["id"], "category_id": 7, "bbox": [-2, 3, 200, 10]}]

    edit(coco, strip)
    (sample,) = open_dataset(prepare_coco(root, coco))
    assert sample.boxes.tolist() == [[-2, 3, 198, 13]]
    assert (sample.areas.tolist(), sample.crowd.tolist()) == ([2000], [False])


def test_a_photo_annotated_after_its_exif_turn_is_stored_upright(coco, root):
    image = json.loads(instances_path(coco).read_text())["images"][1]
    path = coco / "train2017" / image["file_name"]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    with Image.open(path) as file:
        file.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)
    prepare_coco(root, coco)
    with Image.open(path) as file:
        ImageOps.exif_transpose(file).save(path, "PNG")
    assert image["height"] != image["width"]
    assert_same_as_json(root, coco)


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("images", {"file_name": "gone.jpg"}, "lacks 1 of the 9 images.*gone.jpg"),
        ("images", {"width": 1000}, "its annotations say 1000x"),
        ("images", {"id": "first"}, "id 'first', which is no 64-bit"),
        ("annotations", {"image_id": -5}, "Image -5 is not in"),
        ("annotations", {"category_id": 8}, "Category 8 is not in"),
        ("annotations", {"bbox": [1, 2, -3, 4]}, "size is negative"),
        ("categories", {"name": "ant"}, "have the name 'ant'"),
    ],
)
def test_bad_annotations_are_refused_with_the_cause(coco, root, section, change, message):
    edit(coco, lambda content: content[section][0].update(change))
    with pytest.raises(InputError, match=message):
        prepare_coco(root, coco)
    assert not is_tfds_directory(root)


def test_bad_sources_are_refused_with_the_cause(coco, root, tmp_path):
    write_zips(coco, tmp_path / "zips")
    os.truncate(tmp_path / "zips/train2017.zip", 1000)
    os.truncate(instances_path(coco), 100)
    causes = {
        tmp_path / "missing": "is not a folder",
        coco / "val2017": "does not hold COCO 2017",
        tmp_path / "zips": "train2017.zip is cut short",
        coco: "instances_train2017.json is not valid JSON",
    }
    for source, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            prepare_coco(root, source)
