import collections
import json
import logging

import numpy as np
import pytest
from pycocotools.coco import COCO

from autoassign_jax import DataConfig, InputError, open_dataset
from autoassign_jax.formats.open import open_splits, share_classes
from tests.formats.exports import BOX, coco, described, write_tree


def boxes_per_class(dataset):
    return collections.Counter(name for boxes in described(dataset) for name, _ in boxes)


def names(dataset):
    return [sample.name for sample in dataset]


@pytest.mark.parametrize("folder", ["exports", "more_exports"])
def test_every_export_gives_its_counts_from_its_annotations(shared, folder):
    root = shared(f"data/{folder}")
    for name, expected in json.loads((root / "expected.json").read_text()).items():
        for split, counts in {None: expected, **expected.get("other_splits", {})}.items():
            dataset = open_dataset(root / expected["annotations"], split=split)
            assert (len(dataset), boxes_per_class(dataset)) == (
                counts["images"],
                counts["boxes_per_class"],
            ), name
            assert all(sample.image.shape == (sample.height, sample.width, 3) for sample in dataset), name
        given = open_dataset(root / expected["annotations"], images=root / expected["images_dir"])
        assert [s.read_image for s in given] == [
            s.read_image for s in open_dataset(root / expected["annotations"])
        ]
        assert described(given) == described(open_dataset(root / expected["annotations"])), name


@pytest.mark.parametrize("split", ["train", "val"])
def test_bccd_is_the_same_as_coco_and_as_voc(shared, split):
    as_coco, as_voc = (open_dataset(shared(path), split=split) for path in ("data/bccd", "data/bccd/voc"))
    assert described(as_coco) == described(as_voc)
    for one, other in zip(as_coco, as_voc, strict=True):
        assert (one.name, one.read_image) == (other.name, other.read_image)
        np.testing.assert_array_equal([one.areas, one.crowd], [other.areas, other.crowd])


def test_coco_reads_as_pycocotools_reads_it(shared):
    dataset = open_dataset(shared("data/coco_mini"), split="val2017")
    truth = COCO(shared("data/coco_mini/annotations/instances_val2017.json"))
    assert [sample.image_id for sample in dataset] == list(truth.imgs) and len(dataset.class_names) == 80
    for sample in dataset:
        rows = [
            [*a["bbox"], a["category_id"], a["iscrowd"], a["area"]] for a in truth.imgToAnns[sample.image_id]
        ]
        sizes, ids = sample.boxes[:, 2:] - sample.boxes[:, :2], np.array(dataset.category_ids)[sample.labels]
        ours = np.column_stack([sample.boxes[:, :2], sizes, ids, sample.crowd, sample.areas])
        np.testing.assert_allclose(ours, np.reshape(rows, (-1, 7)), atol=1e-9)


def test_a_split_answers_to_all_its_names(tmp_path):
    root = write_tree(tmp_path, {"train.json": coco(["t.jpg"]), "valid/x.json": coco(["v.jpg"])})
    assert names(open_dataset(str(root))) == ["t.jpg"]
    for split in ("val", "valid", "Validation", "val2017"):
        assert names(open_dataset(root, split=split)) == ["v.jpg"]
    with pytest.raises(InputError, match="Its splits: 'train', 'val'"):
        open_dataset(root, split="test")


def test_splits_are_chosen_by_the_config(tmp_path):
    root = write_tree(tmp_path, {f"{name}.json": coco([name]) for name in ("train", "val", "test")})
    for chosen, expected in [
        ((None, None), "train val"),
        (("val", "test"), "val test"),
        (("val", "val"), "val val"),
    ]:
        train, val, *_ = open_splits(DataConfig(path=str(root), train_split=chosen[0], val_split=chosen[1]))
        assert names(train) + names(val) == expected.split()


def test_splits_that_list_classes_differently_are_matched_by_name(tmp_path):
    train, val = coco(categories=[(1, "cat"), (2, "dog")]), coco(categories=[(1, "dog"), (2, "owl")])
    root = write_tree(tmp_path, {"train.json": train, "val.json": val})
    train, val = share_classes(*open_splits(DataConfig(path=str(root)))[:2])
    assert train.class_names == val.class_names == ("cat", "dog", "owl")
    assert train.category_ids == val.category_ids == (1, 2, 3)
    assert described(train) + described(val) == [[("cat", BOX)], [("dog", BOX)]]


def test_coco_wins_over_other_formats_and_says_so(shared, caplog):
    caplog.set_level(logging.INFO)
    assert open_dataset(shared("data/bccd")).class_names == ("RBC", "WBC", "Platelets")
    assert "COCO JSON and Pascal VOC; COCO JSON is read" in caplog.text
