import contextlib
import dataclasses
import itertools
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

from autoassign_jax.config.data import AugmentConfig, DataConfig, ResizeConfig
from autoassign_jax.data.loader import eval_batches, train_batches
from autoassign_jax.data.plan import BatchPlan
from autoassign_jax.data.resize import resize_image
from autoassign_jax.errors import InputError, TrainingError
from tests.data.synthetic import make_dataset, make_sample

PLAIN = DataConfig(
    resize=ResizeConfig(short_side=60, long_side=120), augment=AugmentConfig(flip_probability=0)
)
AUGMENTED = dataclasses.replace(PLAIN, augment=AugmentConfig(scale_range=(0.5, 2), brightness=0.3, hue=0.1))
DATASET = make_dataset(
    make_sample(*[(30, 60), (60, 30)][i % 2], boxes=[(i % 7, 2, 12 + i % 11, 20)] * (i % 3))
    for i in range(45)
)


def take(count, dataset=DATASET, config=AUGMENTED, *, start_step=0, seed=0, **host):
    plan = BatchPlan(dataset, config, batch_size=4, seed=seed)
    with contextlib.closing(train_batches(plan, start_step=start_step, **host)) as batches:
        return list(itertools.islice(batches, count))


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
    batches = take(2, DATASET[1:2], config) + take(2, DATASET[1:2], config, seed=1)
    assert len({image.tobytes() for batch in batches for image in batch.images}) == 16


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
    for load in (lambda: take(1, dataset, PLAIN), lambda: list(eval_batches(dataset, PLAIN, batch_size=2))):
        caplog.clear()
        (batch,) = load()
        broken = batch.indices == 1
        assert broken.any() and batch.images[~broken].any()
        assert not batch.images[broken].any() and not batch.targets.valid[broken].any()
        assert "gone.jpg" in caplog.text and "cut short" in caplog.text


def test_training_stops_when_no_image_can_be_read_any_more():
    def fail():
        raise OSError("The disk is gone.")

    with pytest.raises(TrainingError, match="32 training images in a row"):
        take(40, make_dataset([make_sample(read_image=fail)] * 4), PLAIN)


def test_a_batch_that_does_not_divide_among_hosts_is_refused():
    with pytest.raises(InputError, match=r"batch size \(4\).*hosts \(3\)"):
        take(1, host_count=3)
    with pytest.raises(InputError, match="host index"):
        take(1, host_index=2, host_count=2)


@pytest.mark.parametrize(("batch_size", "hosts"), [(4, 1), (3, 2), (64, 1), (2, 30)])
def test_evaluation_sees_each_image_once_and_alike_for_any_batch_size_and_hosts(batch_size, hosts):
    alone = {int(batch.indices[0]): batch for batch in eval_batches(DATASET, AUGMENTED, batch_size=1)}
    seen = []
    for host in range(hosts):
        for batch in eval_batches(DATASET, PLAIN, batch_size=batch_size, host_index=host, host_count=hosts):
            assert len(batch.images) == batch_size
            assert not batch.images[batch.indices == -1].any()
            for row in np.flatnonzero(batch.indices != -1):
                seen.append(index := int(batch.indices[row]))
                np.testing.assert_array_equal(batch.images[row], alone[index].images[0])
                assert batch.image_sizes[row].tolist() == [
                    2 * DATASET[index].height,
                    2 * DATASET[index].width,
                ]
    assert sorted(seen) == list(range(len(DATASET)))


def test_an_empty_data_set_has_no_evaluation_batches():
    assert list(eval_batches(DATASET[:0], PLAIN, batch_size=2)) == []


def test_without_grain_the_batches_are_the_same(monkeypatch):
    expected = take(3)
    monkeypatch.setitem(sys.modules, "grain", None)
    np.testing.assert_equal(take(3), expected)


@pytest.mark.slow
def test_a_program_that_never_closes_the_pipeline_ends_without_a_word():
    program = """
from autoassign_jax.config.data import DataConfig
from autoassign_jax.data.loader import train_batches
from autoassign_jax.data.plan import BatchPlan
from autoassign_jax.data.scenes import generate_scenes
plan = BatchPlan(generate_scenes(4, seed=0), DataConfig(), batch_size=2, seed=0)
batches = train_batches(plan, start_step=0)
next(batches)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
