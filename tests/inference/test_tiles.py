import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

from autoassign_jax import DecodeConfig, InputError, Prediction, evaluate
from autoassign_jax.inference.tiles import merge_tiles, tile_windows
from tests.data.synthetic import make_dataset, make_sample
from tests.inference.finder import Finder, make_detector, paint, trained_at

NOTHING = Prediction(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int32))


@hypothesis.given(st.integers(1, 3000), st.integers(1, 3000), st.integers(100, 900))
def test_tiles_cover_the_image_and_overlap(height, width, side):
    windows = tile_windows(height, width, side, side)
    assert (len(windows) == 0) == (max(height, width) <= side)
    for axis, length in enumerate((width, height) if len(windows) else ()):
        starts, ends = np.unique(windows[:, axis::2], axis=0).T
        assert (starts[0], ends[-1]) == (0, length) and set(ends - starts) == {min(side, length)}
        assert (ends[:-1] - starts[1:] >= side / 4 - 1).all()


class Measuring(Finder):
    """Notes the size of each image that it is shown."""

    sizes = []  # noqa: RUF012

    def __call__(self, images, image_sizes):
        jax.debug.callback(lambda size: self.sizes.append(size.tolist()), image_sizes[0])
        return super().__call__(images, image_sizes)


def test_tiles_are_as_narrow_as_the_training_images_unless_those_were_tiles():
    def tile_size(detector):
        detector.model = Measuring()
        detector.predict(np.zeros((400, 300, 3), np.uint8), tile=256)
        jax.effects_barrier()
        return Measuring.sizes[-1]

    assert tile_size(trained_at(96 / 192)) == [128, 96]  # photos of 256 x 192, upright as the image is
    assert tile_size(trained_at(96 / 192, tile=256)) == tile_size(make_detector()) == [96, 96]


def seen_through(window, boxes, labels, rng):
    """What a detector that finds every visible part gives for a tile."""
    parts = boxes.reshape(-1, 2, 2).clip(window[:2], window[2:]) - window[:2]
    visible = (parts[:, 1] - parts[:, 0] > 2).all(axis=1)
    scores = np.sort(rng.uniform(0.5, 1, visible.sum()))[::-1]
    return Prediction(parts[visible].reshape(-1, 4), scores, labels[visible])


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("cell", [40, 130, 400])
def test_each_object_is_found_once_and_whole_wherever_the_seams_lie(seed, cell):
    rng = np.random.default_rng(seed)
    cells = cell * np.indices((800 // cell, 800 // cell)).reshape(2, -1).T
    sizes = rng.uniform(0.3, 0.9, cells.shape) * cell
    corners = cells + rng.uniform(0, 1, cells.shape) * (cell - sizes)
    boxes, labels = np.hstack([corners, corners + sizes]), rng.integers(2, size=len(cells))
    windows = tile_windows(800, 830, 160, 160)
    merged = merge_tiles(NOTHING, [seen_through(window, boxes, labels, rng) for window in windows], windows)
    distances = np.abs(merged.boxes[:, None] - boxes).max(axis=2)
    assert len(merged.boxes) == len(boxes) and distances.min(axis=0).max() < 3
    np.testing.assert_array_equal(merged.labels, labels[distances.argmin(axis=1)])
    assert (np.diff(merged.scores) <= 0).all()


def test_the_whole_image_gives_the_large_objects_and_not_the_small():
    windows = tile_windows(400, 400, 100, 100)
    whole = Prediction(
        np.float32([[20, 30, 380, 300], [5, 5, 25, 25]]), np.float32([0.4, 0.3]), np.int32([1, 1])
    )
    assert merge_tiles(whole, [NOTHING] * len(windows), windows).boxes.tolist() == [[20, 30, 380, 300]]
    rng = np.random.default_rng(0)
    pieces = [seen_through(window, whole.boxes[:1], whole.labels[:1], rng) for window in windows]
    assert merge_tiles(whole, pieces, windows).boxes.tolist() == [[20, 30, 380, 300]]


def test_a_speck_is_found_only_with_tiles_which_the_model_may_store():
    box = (501, 333, 507, 339)
    image, detector = paint(768, 768, box), make_detector()
    assert len(detector.predict(image, tile=0).boxes) == 0
    np.testing.assert_allclose(detector.predict(image, tile=192).boxes, [box], atol=1)

    detector.decode = DecodeConfig(tile=192)
    np.testing.assert_allclose(next(detector.stream([image])).boxes, [box], atol=1)
    assert len(detector.predict(image, tile=0).boxes) == 0
    dataset = make_dataset([make_sample(768, 768, [box], read_image=image.copy)])
    detector.class_names = dataset.class_names
    assert evaluate(detector, dataset).metrics["AP50"] == pytest.approx(1)
    assert evaluate(detector, dataset, tile=0).metrics["AP50"] == 0
    with pytest.raises(InputError, match="tile must be at least 32"):
        detector.predict(image, tile=2)
