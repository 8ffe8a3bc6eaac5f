import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autoassign_jax import DataConfig, InputError
from autoassign_jax.data.checks import training_subset
from autoassign_jax.data.plan import MIN_SAVED_FRACTION, MIN_SAVED_IMAGES, BatchPlan, group_by_shape
from autoassign_jax.data.resize import padded_shape, resized_size
from tests.data.synthetic import make_dataset, make_sample

SIDES = st.integers(1, 900)


def with_sizes(counts):
    return make_dataset(sample for size, count in counts.items() for sample in [make_sample(*size)] * count)


def tight_shape(sample):
    resize = DataConfig().resize
    return padded_shape(resized_size(sample.height, sample.width, resize), resize)


@settings(max_examples=100)
@given(
    counts=st.dictionaries(st.tuples(SIDES, SIDES), st.integers(1, 40), min_size=1, max_size=8),
    batch_size=st.integers(1, 20),
    max_shapes=st.integers(1, 4),
    epoch=st.integers(0, 3),
)
def test_every_epoch_holds_every_image_in_a_shape_that_fits(counts, batch_size, max_shapes, epoch):
    dataset = with_sizes(counts)
    plan = BatchPlan(dataset, DataConfig(max_shapes=max_shapes), batch_size=batch_size, seed=0)
    batches = [plan.batch(epoch * plan.steps_per_epoch + step) for step in range(plan.steps_per_epoch)]
    assert {shape for shape, _ in batches} == set(plan.shapes)
    assert len(plan.shapes) <= max_shapes
    for shape, indices in batches:
        assert len(indices) == batch_size
        assert shape[0] % 32 == shape[1] % 32 == 0
        assert all(np.less_equal(tight_shape(dataset[index]), shape).all() for index in indices)
    seen = np.concatenate([indices for _, indices in batches])
    assert set(seen) == set(range(len(dataset)))
    assert len(seen) - len(dataset) < batch_size * len(plan.shapes)
    assert np.bincount(seen).max() <= 2 or len(dataset) < batch_size


@settings(max_examples=25)
@given(counts=st.dictionaries(st.tuples(SIDES, SIDES), st.integers(1, 60), min_size=1, max_size=6))
def test_no_other_cut_into_groups_is_cheaper(counts):
    dataset = with_sizes(counts)
    shapes = np.array(sorted(map(tight_shape, dataset), key=lambda shape: shape[1] / shape[0]))
    charge = shapes.prod(axis=1).sum() * max(MIN_SAVED_FRACTION, MIN_SAVED_IMAGES / len(dataset))
    changes = np.flatnonzero(np.diff(shapes, axis=0).any(axis=1)) + 1
    cheapest = min(
        sum(len(run) * run.max(axis=0).prod() + charge for run in np.split(shapes, cuts))
        for count in range(3)
        for cuts in itertools.combinations(changes, count)
    )
    groups = group_by_shape(dataset, DataConfig(max_shapes=3))
    assert sum(len(group) * h * w + charge for (h, w), group in groups.items()) == pytest.approx(cheapest)


@pytest.mark.parametrize(
    ("counts", "shapes"),
    [
        (
            {(480, 640): 400, (360, 640): 100, (427, 640): 200, (640, 480): 200, (640, 360): 100},
            ((1344, 768), (1088, 800), (800, 1088), (800, 1344)),
        ),
        ({(480, 640): 500, (240, 320): 500}, ((800, 1088),)),
        ({(480, 640): 10, (427, 640): 10}, ((800, 1216),)),
    ],
    ids=["varied", "alike", "few"],
)
def test_a_shape_is_compiled_only_where_it_saves_enough(counts, shapes):
    assert BatchPlan(with_sizes(counts), DataConfig(), batch_size=4, seed=0).shapes == shapes


def test_a_rare_shape_is_not_repeated_to_fill_a_batch_of_its_own():
    plan = BatchPlan(with_sizes({(480, 640): 200, (640, 480): 2}), DataConfig(), batch_size=64, seed=0)
    seen = np.concatenate([plan.batch(step)[1] for step in range(plan.steps_per_epoch)])
    assert np.bincount(seen).max() <= 2
    assert plan.shapes == ((1088, 1088), (800, 1088))


def test_the_order_depends_on_seed_and_epoch_but_not_on_what_was_asked_before():
    dataset = with_sizes({(480, 640): 40, (640, 480): 40})

    def batches(seed, steps):
        plan = BatchPlan(dataset, DataConfig(), batch_size=4, seed=seed)
        return [plan.batch(step)[1].tolist() for step in steps]

    assert batches(0, range(70)) == batches(0, reversed(range(70)))[::-1]
    assert batches(0, range(20)) != batches(0, range(20, 40))
    assert batches(0, range(20, 40)) != batches(1, range(20))


def test_the_box_count_covers_the_fullest_image():
    dataset = make_dataset([make_sample(), make_sample(boxes=[(1, 1, 9, 9)] * 3001)])
    assert BatchPlan(dataset, DataConfig(), batch_size=1, seed=0).max_boxes == 3008


def test_images_that_are_small_or_have_no_target_are_left_out_and_counted():
    dataset = make_dataset(
        [
            make_sample(name="good", height=32),
            make_sample(name="small", height=31),
            make_sample(name="empty", boxes=[]),
            make_sample(name="crowd", crowd=np.array([True])),
            make_sample(name="outside", boxes=[(70, 0, 90, 9)]),
        ]
    )
    notes, without_backgrounds = [], DataConfig(keep_empty_images=False)
    assert [sample.name for sample in training_subset(dataset, without_backgrounds, notes)] == ["good"]
    for count in (
        "1 of 5 images",
        "1 without boxes",
        "2 unlabelled, or without a usable",
        "1 with a side under 32",
    ):
        assert count in notes[0]
    assert [sample.name for sample in training_subset(dataset, DataConfig(), [])] == ["good", "empty"]
    with pytest.raises(InputError, match="keep_empty_images"):
        training_subset(dataset[2:], without_backgrounds, [])
    with pytest.raises(InputError, match="no images"):
        training_subset(dataset[:0], DataConfig(), [])
