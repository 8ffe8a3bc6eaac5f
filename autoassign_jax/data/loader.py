"""The input pipeline for training: augmented and padded batches, made ahead of time by threads."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Generator, Sequence

import jax
import numpy as np

from autoassign_jax.config.training import Config
from autoassign_jax.data.augment import Example, training_example, transformed_example
from autoassign_jax.data.canvas import paint_canvas
from autoassign_jax.data.dataset import Dataset, Sample
from autoassign_jax.data.plan import BatchPlan
from autoassign_jax.data.prefetch import prefetched
from autoassign_jax.data.recipe import Recipe
from autoassign_jax.data.resize import Shape, pad_batch
from autoassign_jax.data.subset import training_subset, with_classes
from autoassign_jax.data.views import View, Views
from autoassign_jax.data.workers import worker_count
from autoassign_jax.errors import InputError, TrainingError, require
from autoassign_jax.structures import Batch, Extract, Targets

logger = logging.getLogger(__name__)

MAX_BLANKS_IN_A_ROW = 32
"""More unreadable training images in a row mean that the disk is gone, not that a file is bad."""


def batches(dataset: Dataset, config: Config) -> Generator[Batch, None, None]:
    """Endless shuffled and augmented batches, for a training loop of your own.

    They have the classes, sizes and augmentations that `train` would choose for this training set. They come
    in at most `config.data.max_shapes` padded shapes, so a jitted step compiles that many times.

    Args:
        dataset: The training images.
        config: Gives the `batch_size`, the `seed`, and under `data` the size and the augmentation.

    Returns:
        An iterator. Each batch has `images` (uint8, RGB), `image_sizes` (before padding) and `targets`.

    Example:
        >>> batch = next(batches(generate_scenes(32, seed=0), load_config("quickstart")))
        >>> batch.images.shape, batch.targets.boxes.shape
        ((8, 128, 128, 3), (8, 8, 4))
    """
    dataset = with_classes(dataset, config.data.classes) if config.data.classes else dataset
    notes: list[str] = []
    usable = training_subset(dataset[: config.data.max_train_images], config.data, notes)
    for note in notes:
        logger.info("%s", note)
    recipe = Recipe(config)
    recipe.fit_to_devices(jax.device_count())
    recipe.fit_to_data(usable)
    recipe.log()
    config = recipe.config
    plan = BatchPlan(
        usable, config.data, batch_size=config.batch_size, seed=config.seed, tile=config.decode.tile
    )
    return train_batches(plan, start_step=0)


def train_batches(
    plan: BatchPlan,
    *,
    start_step: int,
    host_index: int = 0,
    host_count: int = 1,
    extract: Extract | None = None,
) -> Generator[Batch, None, None]:
    """This host's rows of the batches from `start_step` on, without end. `close()` ends its threads.

    An image's augmentation depends on the seed, the step and its row in the global batch alone, so the
    global batches are the same for any number of hosts, and after any resume. With `extract`, the batches
    carry cached features.
    """
    rows = np.split(np.arange(plan.batch_size), host_count)[host_index].tolist()
    read, classes = _Reader(plan), len(plan.dataset.class_names)

    def read_example(index: int, rng: np.random.Generator) -> Example:
        return transformed_example(read(index), plan.config.augment, rng, classes=classes)

    views = Views(plan, read_example, extract)

    def view_of(index: int, shape: Shape, step: int, row: int) -> View:
        rng = np.random.default_rng(np.random.SeedSequence(plan.seed, spawn_key=(step, row)))
        if plan.canvas:
            return paint_canvas(plan, views, index, step, rng)
        return View(training_example(read(index), shape, plan.config, rng, classes=classes), None)

    def load(step: int) -> Batch:
        shape, indices = plan.batch(step)
        examples, features = zip(*(view_of(int(indices[row]), shape, step, row) for row in rows), strict=True)
        images, sizes = pad_batch([example.image for example in examples], shape, len(rows))
        targets, cached = _targets(examples, plan.max_boxes), np.stack(features) if extract else None
        return Batch(images, sizes, targets, indices[rows].astype(np.int32), cached)

    return prefetched(load, itertools.count(start_step), workers=worker_count(plan.config))


class _Reader:
    """Gives a sample with its pixels read, or else a blank. One bad file must not end a long run."""

    def __init__(self, plan: BatchPlan) -> None:
        self._dataset = plan.dataset
        self._is_blank = collections.deque([False], maxlen=MAX_BLANKS_IN_A_ROW)

    def __call__(self, index: int) -> Sample:
        sample = self._dataset[index]
        try:
            pixels = sample.image
        except (InputError, OSError) as error:
            logger.warning("Using a blank in place of %r, which cannot be read: %s", sample.name, error)
            return self._blank(sample)
        self._is_blank.append(False)
        return dataclasses.replace(sample, read_image=lambda: pixels)

    def _blank(self, sample: Sample) -> Sample:
        self._is_blank.append(True)
        if False not in self._is_blank:
            raise TrainingError(
                f"{MAX_BLANKS_IN_A_ROW} training images in a row cannot be read. Once the data is back, "
                "the same command resumes from the last checkpoint."
            )
        black = np.zeros((sample.height, sample.width, 3), np.uint8)
        no_targets = np.ones_like(sample.crowd)
        return dataclasses.replace(sample, read_image=lambda: black, crowd=no_targets)


def _targets(examples: Sequence[Example], slots: int) -> Targets:
    shape = len(examples), slots
    targets = Targets(np.zeros((*shape, 4), np.float32), np.zeros(shape, np.int32), np.zeros(shape, bool))
    for row, (_, boxes, labels) in enumerate(examples):
        count = len(labels)
        require(
            count <= slots,
            f"data.augment.transform returned {count} boxes for one image, and batches of this data set have "
            f"room for {slots}. Let it add fewer.",
        )
        targets.boxes[row, :count], targets.labels[row, :count] = boxes, labels
        targets.valid[row, :count] = True
    return targets
