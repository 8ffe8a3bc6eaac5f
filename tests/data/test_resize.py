import json

import numpy as np
import pytest

from autoassign_jax import ResizeConfig
from autoassign_jax.data.resize import padded_shape, resize_image, resized_size


def test_sizes_match_mmdetection(shared):
    cases = json.loads(shared("golden/resize.json").read_text())
    assert cases
    for case in cases:
        assert list(resized_size(*case["original_hw"], ResizeConfig())) == case["resized_hw"]


@pytest.mark.parametrize(
    ("original", "resized", "padded"),
    [
        ((480, 640), (800, 1067), (800, 1088)),
        ((640, 427), (1199, 800), (1216, 800)),
        ((100, 200), (667, 1333), (672, 1344)),  # 666.5 rounds up
        ((1, 10_000), (1, 1333), (32, 1344)),  # 0.13 does not round to nothing
    ],
)
def test_images_fit_the_recipes_size_either_way_round(original, resized, padded):
    assert resize_image(np.zeros((*original, 3), np.uint8), ResizeConfig()).shape == (*resized, 3)
    assert padded_shape(resized, ResizeConfig()) == padded


def test_resizing_is_bilinear_between_pixel_centres():
    image = np.array([[[0] * 3, [200] * 3]], np.uint8)
    assert resize_image(image, ResizeConfig(short_side=2, long_side=4))[0, :, 0].tolist() == [0, 50, 150, 200]
