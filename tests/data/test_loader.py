import contextlib
import dataclasses
import itertools
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

from autoassign_jax import AugmentConfig, Config, DataConfig, InputError, ResizeConfig, TrainingError, batches
from autoassign_jax.config.records import with_fields
from autoassign_jax.data.loader import Pipeline
from autoassign_jax.data.plan import BatchPlan
from autoassign_jax.data.resize import resize_image
from tests.data.synthetic import make_dataset, make_sample

PLAIN = DataConfig(
    resize=ResizeConfig(short_side=60, long_side=120), augment=AugmentConfig(flip_probability=0)
)
AUGMENTED = dataclasses.replace(
    PLAIN, augment=AugmentConfig(flip_probability=0.5, scale_range=(0.5, 2), brightness=0.3, hue=0.1)
)
DATASET = make_dataset(
    make_sample(*[(30, 60), (60, 30)][i % 2], boxes=[(i % 7, 2, 12 + i % 11, 20)] * (i % 3))
    for i in range(45)
)


def take(count, dataset=DATASET, config=AUGMENTED, *, start_step=0, seed=0, **host):
    pipeline = Pipeline(dataset, Config(batch_size=4, seed=seed, data=config))
    with contextlib.closing(pipeline.batches(start=start_step, **host)) as loaded:
        return list(itertools.islice(loaded, count))


def test_a_batch_holds_the_planned_images_padded_with_zeros():
    plan = BatchPlan(DATASET, PLAIN, batch_size=4, seed=0)
    assert len(plan.shapes) == 2
    for step, batch in enumerate(take(plan.steps_per_epoch + 2, config=PLAIN)):
        shape, indices = plan.batch(step)
        np.testing.assert_array_equal(batch.indices, indices)
        assert batch.images.shape == (4, *shape, 3)
        assert [leaf.dtype for leaf in jax.tree.leaves(batch)] == ["u1", "i4", "f4", "i4", "?", "i4"]
        for image, size, boxes, labels, valid, index in zip(*jax.tree.leaves(batch), strict=True):
            sample = DATASET[index]
            assert size.tolist() == [2 * sample.height, 2 * sample.width]
            np.testing.assert_array_equal(
                image[: size[0], : size[1]], resize_image(sample.image, PLAIN.resize)
            )
            assert not image[size[0] :].any() and not image[:, size[1] :].any()
            np.testing.assert_array_equal(boxes[valid], 2 * sample.boxes)
            np.testing.assert_array_equal(labels[valid], sample.labels)


@pytest.mark.parametrize(("hosts", "workers", "start_step"), [(1, 0, 0), (1, 3, 11), (2, 2, 0), (4, 1, 13)])
def test_hosts_threads_and_resuming_do_not_change_the_global_batches(hosts, workers, start_step):
    config = dataclasses.replace(AUGMENTED, workers=workers)
    shares = [
        take(4, config=config, start_step=start_step, host_index=h, host_count=hosts) for h in range(hosts)
    ]
    joined = jax.tree.map(lambda *parts: np.concatenate(parts), *shares)
    np.testing.assert_equal(joined, take(start_step + 4)[start_step:])


def test_every_row_step_and_seed_has_its_own_augmentation():
    config = dataclasses.replace(AUGMENTED, augment=AugmentConfig(scale_range=(0.2, 2), brightness=0.9))
    taken = take(2, DATASET[1:2], config) + take(2, DATASET[1:2], config, seed=1)
    assert len({image.tobytes() for batch in taken for image in batch.images}) == 16


def test_a_host_reads_only_its_own_images():
    read = []
    dataset = make_dataset(
        make_sample(read_image=lambda i=i: read.append(i) or np.zeros((48, 64, 3), np.uint8))
        for i in range(8)
    )
    (batch,) = take(1, dataset, dataclasses.replace(PLAIN, workers=0), host_index=1, host_count=2)
    assert read == batch.indices.tolist()
    assert len(read) == 2


def test_closing_ends_the_threads():
    before = set(threading.enumerate())
    take(3)
    assert set(threading.enumerate()) <= before


def test_an_unreadable_image_is_named_and_becomes_a_blank(caplog):
    def fail():
        raise InputError("It is cut short.")

    dataset = make_dataset([make_sample(), make_sample(name="gone.jpg", read_image=fail)])
    (batch,) = take(1, dataset, PLAIN)
    broken = batch.indices == 1
    assert broken.any() and batch.images[~broken].any()
    assert not batch.images[broken].any() and not batch.targets.valid[broken].any()
    assert "gone.jpg" in caplog.text and "cut short" in caplog.text


def test_training_stops_when_no_image_can_be_read_any_more():
    def fail():
        raise OSError("The disk is gone.")

    with pytest.raises(TrainingError, match="32 training images in a row"):
        take(40, make_dataset([make_sample(read_image=fail)] * 4), PLAIN)


def test_the_public_batches_are_those_of_training():
    config = Config(batch_size=4, seed=3, data=AUGMENTED)
    config = with_fields(config, {"data.min_image_size": 0})
    np.testing.assert_equal(list(itertools.islice(batches(DATASET, config), 9)), take(9, seed=3))


def with_transform(transform, **fields):
    return with_fields(PLAIN, {"augment.transform": transform} | fields)


def test_a_transform_gets_the_original_image_and_its_result_is_resized_to_fit():
    def turn(image, boxes, labels, rng):
        assert image.shape == (30, 60, 3)
        return image.swapaxes(0, 1), boxes[:, [1, 0, 3, 2]].tolist(), (labels + 1.0).tolist()

    (batch,) = take(1, make_dataset([make_sample(30, 60, [(15, 0, 45, 15)])]), with_transform(turn))
    assert batch.images.shape == (4, 64, 128, 3) and batch.image_sizes[0].tolist() == [64, 32]
    np.testing.assert_allclose(batch.targets.boxes[0, 0], [0, 16, 16, 48])
    assert batch.targets.labels[0, 0] == 1
    assert (batch.images[0, 17:47, :15] == 255).all() and not batch.images[0, :, 17:].any()


def test_a_transform_draws_from_the_seed_and_may_work_in_place_and_add_boxes():
    def scribble(image, boxes, labels, rng):
        image[rng.integers(len(image))] += 9
        return image, boxes.repeat(20, axis=0), labels.repeat(20)

    pixels = np.zeros((30, 60, 3), np.uint8)
    dataset = make_dataset([make_sample(30, 60, read_image=lambda: pixels)])
    first, again = (take(2, dataset, with_transform(scribble, workers=workers)) for workers in (0, 2))
    np.testing.assert_equal(first, again)
    assert not pixels.any() and (first[0].images != first[1].images).any()
    assert first[0].targets.valid.sum() == 4 * 20


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda image, boxes, labels, rng: image, r"must return \(image, boxes, labels\)"),
        (lambda image, boxes, labels, rng: (image / 255, boxes, labels), "ambiguous"),
        (lambda image, boxes, labels, rng: (image, boxes, []), r"shapes \(n, 4\) and \(n,\)"),
        (lambda image, boxes, labels, rng: (image, boxes, labels + 3), "label 3 is no class"),
        (lambda image, boxes, labels, rng: (image, boxes.repeat(99, 0), labels.repeat(99)), "room for 32"),
    ],
)
def test_a_wrong_result_of_a_transform_is_refused_and_not_taken_for_a_bad_file(transform, message):
    with pytest.raises(InputError, match=f"data.augment.transform.*{message}"):
        take(1, make_dataset([make_sample()]), with_transform(transform))


@pytest.mark.slow
def test_a_program_that_never_closes_the_pipeline_ends_without_a_word():
    program = """
import autoassign_jax as aa
batches = aa.batches(aa.generate_scenes(4, seed=0), aa.Config(batch_size=2))
next(batches)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
