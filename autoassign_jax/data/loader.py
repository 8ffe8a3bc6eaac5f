"""The input pipeline: batches of any data set, made ahead of time by Grain's threads."""

import collections
import functools
import logging
import sys
import threading
from collections.abc import Callable, Generator

import numpy as np

from autoassign_jax.config.data import DataConfig
from autoassign_jax.data.augment import Example, training_example
from autoassign_jax.data.dataset import Dataset, Sample
from autoassign_jax.data.plan import BatchPlan, Shape, group_by_shape
from autoassign_jax.data.resize import resize_to, resized_size
from autoassign_jax.errors import InputError, TrainingError, require
from autoassign_jax.structures import Batch, Targets

logger = logging.getLogger(__name__)

MAX_BLANKS_IN_A_ROW = 32
"""More unreadable training images in a row mean that the disk is gone, not that a file is bad."""


def train_batches(
    plan: BatchPlan, *, start_step: int, host_index: int = 0, host_count: int = 1
) -> Generator[Batch, None, None]:
    """This host's rows of the batches from `start_step` on, without end. `close()` ends its threads.

    An image's augmentation depends on the seed, the step and its row in the global batch alone, so the
    global batches are the same for any number of hosts, and after any resume.
    """
    _check_host(host_index, host_count)
    require(
        plan.batch_size % host_count == 0,
        f"The batch size ({plan.batch_size}) must be a multiple of the number of hosts ({host_count}).",
    )
    share = plan.batch_size // host_count
    rows = range(host_index * share, (host_index + 1) * share)

    is_blank = collections.deque([False], maxlen=MAX_BLANKS_IN_A_ROW)

    def load(step: int) -> Batch:
        shape, indices = plan.batch(step)
        batch = _blank_batch(share, shape, plan.max_boxes)
        for slot, row in enumerate(rows):
            index = int(indices[row])
            rng = np.random.default_rng(np.random.SeedSequence(plan.seed, spawn_key=(step, row)))
            prepare = functools.partial(training_example, shape=shape, config=plan.config, rng=rng)
            example = _readable(prepare, plan.dataset[index])
            is_blank.append(example is None)
            if False not in is_blank:
                raise TrainingError(
                    f"{MAX_BLANKS_IN_A_ROW} training images in a row cannot be read. Once the data is back, "
                    "the same command goes on from the last checkpoint."
                )
            _fill(batch, slot, index, example or _blank(plan.dataset[index], plan.config))
        return batch

    return _prefetch(load, range(start_step, sys.maxsize), workers=plan.config.workers)


def eval_batches(
    dataset: Dataset, config: DataConfig, *, batch_size: int, host_index: int = 0, host_count: int = 1
) -> Generator[Batch, None, None]:
    """This host's share of the images, each once, resized only and without boxes.

    An image's padded shape depends on the data set alone, so its detections do not depend on the batch
    size or the hosts. Blanks of index -1 fill short batches. Hosts may get different numbers of batches.
    """
    _check_host(host_index, host_count)
    require(batch_size >= 1, f"The batch size must be at least 1, not {batch_size}.")
    batches = []
    for shape, group in group_by_shape(dataset, config).items():
        share = group[host_index::host_count].tolist()
        batches += [(shape, share[start : start + batch_size]) for start in range(0, len(share), batch_size)]

    def prepare(sample: Sample) -> Example:
        size = resized_size(sample.height, sample.width, config.resize)
        return Example.without_boxes(resize_to(sample.image, size))

    def load(position: int) -> Batch:
        shape, indices = batches[position]
        batch = _blank_batch(batch_size, shape, max_boxes=0)
        for slot, index in enumerate(indices):
            _fill(batch, slot, index, _readable(prepare, dataset[index]) or _blank(dataset[index], config))
        return batch

    return _prefetch(load, range(len(batches)), workers=config.workers)


def _check_host(index: int, count: int) -> None:
    require(0 <= index < count, f"The host index must be from 0 to {count - 1}, not {index}.")


def _readable(prepare: Callable[[Sample], Example], sample: Sample) -> Example | None:
    """One bad file must not end a run that is hours old."""
    try:
        return prepare(sample)
    except (InputError, OSError) as error:
        logger.warning("Using a blank in place of %r, which cannot be read: %s", sample.name, error)
        return None


def _blank(sample: Sample, config: DataConfig) -> Example:
    size = resized_size(sample.height, sample.width, config.resize)
    return Example.without_boxes(np.zeros((*size, 3), np.uint8))


def _blank_batch(size: int, shape: Shape, max_boxes: int) -> Batch:
    return Batch(
        images=np.zeros((size, *shape, 3), np.uint8),
        image_sizes=np.full((size, 2), shape, np.int32),
        targets=Targets(
            boxes=np.zeros((size, max_boxes, 4), np.float32),
            labels=np.zeros((size, max_boxes), np.int32),
            valid=np.zeros((size, max_boxes), bool),
        ),
        indices=np.full(size, -1, np.int32),
    )


def _fill(batch: Batch, slot: int, index: int, example: Example) -> None:
    height, width, _ = example.image.shape
    count = len(example.labels)
    batch.images[slot, :height, :width] = example.image
    batch.image_sizes[slot] = height, width
    batch.targets.boxes[slot, :count] = example.boxes
    batch.targets.labels[slot, :count] = example.labels
    batch.targets.valid[slot, :count] = True
    batch.indices[slot] = index


def _prefetch(load: Callable[[int], Batch], keys: range, *, workers: int) -> Generator[Batch, None, None]:
    """`map(load, keys)`, with `workers` threads that each keep one batch ahead."""
    try:
        import grain
    except ImportError as error:  # it has no wheels for Windows or Intel Macs
        logger.info("Images are read between steps, not ahead of them, as Grain is missing (%s).", error)
        yield from map(load, keys)
        return

    threads = set()

    def load_in_thread(key: int) -> Batch:
        threads.add(threading.current_thread())
        return load(key)

    options = grain.ReadOptions(num_threads=workers, prefetch_buffer_size=workers)
    batches = grain.MapDataset.source(keys).map(load_in_thread).to_iter_dataset(options).__iter__()
    try:
        yield from batches
    finally:
        batches.close()
        # Grain does not wait for its threads, which may still be reading files that the caller removes next.
        if workers:
            for thread in threads - {threading.current_thread()}:
                thread.join()
