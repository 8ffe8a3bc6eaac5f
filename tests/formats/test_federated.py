"""LVIS's lists of the classes that an image lacks, or has only partly labelled."""

from autoassign_jax.formats.open import open_dataset, share_classes
from tests.formats.exports import coco, write_coco

CATEGORIES = ((10, "cat"), (20, "dog"), (30, "fox"))


def federated(tmp_path):
    document = coco(names=("a.jpg", "b.jpg"), categories=CATEGORIES)
    document["images"][0] |= {"neg_category_ids": [30, 99, 20], "not_exhaustive_category_ids": [10]}
    return open_dataset(write_coco(tmp_path / "lvis.json", document))


def test_the_lists_become_labels(tmp_path):
    assert [(s.absent_labels, s.partial_labels) for s in federated(tmp_path)] == [((1, 2), (0,)), ((), ())]


def test_an_ordinary_set_is_not_federated(tmp_path):
    [sample] = open_dataset(write_coco(tmp_path / "x.json", coco()))
    assert (sample.absent_labels, sample.partial_labels) == (None, ())


def test_the_lists_follow_the_classes_of_the_training_set(tmp_path):
    train = open_dataset(write_coco(tmp_path / "x.json", coco(categories=CATEGORIES[::-1])))
    _, val = share_classes(train, federated(tmp_path))
    assert [(s.absent_labels, s.partial_labels) for s in val] == [((0, 1), (2,)), ((), ())]
