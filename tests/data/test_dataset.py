import numpy as np
import pytest
from PIL import Image

from autoassign_jax import Dataset, InputError
from autoassign_jax.data.classes import with_classes
from autoassign_jax.data.dataset import Origin
from tests.data.synthetic import make_dataset, make_sample

IMAGE, BOX = np.arange(24 * 32 * 3, dtype=np.uint8).reshape(24, 32, 3), [2, 4, 12, 9]


def test_arrays_paths_and_pil_images_give_the_same_samples(tmp_path):
    Image.fromarray(IMAGE).save(path := tmp_path / "a.png")
    images = [IMAGE, path, str(path), Image.fromarray(IMAGE)]
    dataset = Dataset.from_arrays(images, np.array([[BOX]] * 4), np.ones((4, 1)), ["cat", "dog"])
    assert (dataset.class_names, dataset.category_ids) == (("cat", "dog"), (0, 1))
    assert len({sample.image_id for sample in dataset}) == 4
    for sample in dataset:
        np.testing.assert_array_equal(sample.image, IMAGE)
        assert (sample.height, sample.width, sample.boxes.tolist()) == (24, 32, [BOX])
        assert (sample.labels.tolist(), sample.areas.tolist(), sample.crowd.tolist()) == ([1], [50], [False])


def test_a_stack_of_images_will_do_and_an_image_may_have_no_box():
    dataset = Dataset.from_arrays(np.stack([IMAGE] * 2), [[], [BOX]], [[], [0]], ["cat"])
    assert [sample.boxes.shape for sample in dataset] == [(0, 4), (1, 4)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"images": [IMAGE] * 2}, r"equally long, not \[2, 1, 1\]"),
        ({"images": "a.png"}, "list of arrays or paths"),
        ({"images": ["absent.png"]}, "Image 0: .*absent.png"),
        ({"images": [IMAGE / 255]}, "Image 0: .*ambiguous"),
        ({"boxes": [BOX]}, r"Image 0: .*\(n, 4\)"),
        ({"boxes": [[[20, 4, 10, 5]]]}, "a width and a height"),
        ({"boxes": [[[0, 0, np.nan, 5]]]}, "is not x1, y1, x2, y2"),
        ({"boxes": [[[0.1, 0.1, 0.5, 0.5]]]}, "Multiply the coordinates"),
        ({"labels": [[1]]}, "label 1 is no class"),
        ({"labels": [[-1]]}, "label -1 is no class"),
        ({"labels": [["cat"]]}, "indices into class_names"),
        ({"class_names": "cat"}, "must be a list"),
        ({"class_names": ["cat", "cat"]}, "a name of its own"),
    ],
)
def test_what_would_be_misread_is_refused(changes, message):
    given = {"images": [IMAGE], "boxes": [[BOX]], "labels": [[0]], "class_names": ["cat"]}
    with pytest.raises(InputError, match=message):
        Dataset.from_arrays(**(given | changes))


def test_choosing_classes_renumbers_all_that_a_sample_says_of_them():
    origin = Origin("a.txt", "line", [7, 8, 9])
    full = make_sample(boxes=[BOX] * 3, origin=origin, absent_labels=(1, 2), partial_labels=(0, 1))
    chosen = with_classes(make_dataset([full, make_sample(boxes=[], labels=np.array([]))]), ["c", "a"])
    assert (chosen.class_names, chosen.category_ids) == (("a", "c"), (1, 3))
    full, empty = chosen
    assert (full.labels.tolist(), len(full.boxes), full.origin.entries) == ([0, 1], 2, [7, 9])
    assert (full.absent_labels, full.partial_labels) == ((1,), (0,))
    assert (len(empty.labels), empty.absent_labels) == (0, None)
