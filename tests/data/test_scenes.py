import cv2
import numpy as np
import pytest

from autoassign_jax import generate_scenes


@pytest.mark.parametrize("size", [128, 200])
def test_boxes_and_labels_describe_what_is_drawn(size):
    share_of_box = {"circle": np.pi / 4, "square": 1, "triangle": 0.5}
    scenes = generate_scenes(60, seed=0, size=size)
    for sample in scenes:
        image = sample.image
        assert (image.shape, image.dtype) == ((size, size, 3), np.uint8)
        _, _, blobs, _ = cv2.connectedComponentsWithStats((image.min(axis=2) < 170).astype(np.uint8))
        assert len(blobs) - 1 == len(sample.boxes) >= 1
        drawn = np.hstack([blobs[1:, :2], blobs[1:, :2] + blobs[1:, 2:4]])
        for box, label, area in zip(sample.boxes, sample.labels, sample.areas, strict=True):
            errors = np.abs(drawn - box).max(axis=1)
            assert errors.min() <= 1
            filled = blobs[1 + errors.argmin(), cv2.CC_STAT_AREA] / area
            assert filled == pytest.approx(share_of_box[scenes.class_names[label]], abs=0.08)
    assert set(np.concatenate([sample.labels for sample in scenes])) == {0, 1, 2}


def test_a_seed_fixes_the_scenes_and_another_gives_new_ones():
    def pictures(count, seed):
        return [sample.image.tobytes() for sample in generate_scenes(count, seed=seed)]

    assert pictures(20, 0)[:10] == pictures(10, 0)
    assert len(set(pictures(20, 0) + pictures(20, 1))) == 40
