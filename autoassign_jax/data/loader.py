"""The input pipeline for training: augmented and padded batches, made ahead of time by threads.

Each row of a batch is pasted together from pieces of images. A piece is a whole image or, with `data.canvas`,
a crop, of which a mosaic has four. All random numbers of a row follow from the seed, the step and the row,
so the batches are the same for any number of hosts and threads, and after any resume. The order in which
they are drawn is therefore part of what a stored run resumes on.
"""

import collections
import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Callable, Generator
from typing import NamedTuple

import jax
import numpy as np

from autoassign_jax.config.fields import without_auto
from autoassign_jax.config.training import Config
from autoassign_jax.data import augment
from autoassign_jax.data.augment import Example
from autoassign_jax.data.checks import training_subset
from autoassign_jax.data.classes import classes_in_use
from autoassign_jax.data.dataset import Dataset, Sample
from autoassign_jax.data.feature_cache import FeatureCache, Piece
from autoassign_jax.data.plan import MOSAIC_PIECES, BatchPlan, cached_sides
from autoassign_jax.data.prefetch import prefetched, worker_count
from autoassign_jax.data.resize import Shape, scale_in_prediction, scaled_size
from autoassign_jax.data.resolve import resolve_for
from autoassign_jax.errors import InputError, TrainingError, require
from autoassign_jax.models.dinov2 import TOKEN_STRIDE
from autoassign_jax.models.features import FeatureExtractor, Room
from autoassign_jax.structures import Batch, WithFeatures

logger = logging.getLogger(__name__)

CELL = TOKEN_STRIDE
"""Crops are cut and placed on a grid of so many pixels, which is that of the cached features."""
CENTRE_RANGE = (0.3, 0.7)
"""Where a mosaic's four pieces meet, as a share of its side."""
MAX_UNREADABLE_IN_A_ROW = 32
"""So many unreadable training images in a row mean that the disk is gone, not that a file is bad."""
USES_TO_FILL = 2
"""A cache is filled ahead of steps that use each copy so often, on average. They then use nearly all."""
_CACHE_STREAM = 2**31
"""Keeps the random numbers of cached copies apart from those of steps."""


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
    chosen = classes_in_use(dataset, config.data)
    notes: list[str] = []
    usable = training_subset(chosen[: config.data.max_train_images], config.data, notes)
    for note in notes:
        logger.info("%s", note)
    return Pipeline(usable, resolve_for(config, usable)).batches()


class Place(NamedTuple):
    """A rectangle of a batch's row, in pixels."""

    top: int
    left: int
    height: int
    width: int


class Pipeline:
    """The batches of a run. With an `extractor`, their images come with cached features.

    Attributes:
        plan: The images and the padded shape of each step.
        room: The memory that is left for cached features.
    """

    def __init__(self, dataset: Dataset, config: Config, extractor: FeatureExtractor | None = None) -> None:
        config = without_auto(config)
        self.plan = BatchPlan(
            dataset, config.data, batch_size=config.batch_size, seed=config.seed, tile=config.decode.tile
        )
        self._config, self._tile, self._seed = config.data, config.decode.tile, config.seed
        self._read = _Reader(dataset)
        self.room, self._cache = Room(config.data.cache_gib), None
        if extractor and config.data.cached_views:
            self._cache = FeatureCache(
                extractor, self._fixed_copy, len(dataset), config.data.cached_views, self.room
            )
        self._has_pixels = not (self._cache and self._cache.extractor.replaces_pixels)

    def copies_to_fill(self, steps: int, *, host_count: int = 1) -> int:
        """How many copies `fill_cache` should compute ahead of so many steps: all, or for a trial none."""
        pieces = self.plan.batch_size * (1 + (MOSAIC_PIECES - 1) * self._config.augment.mosaic_probability)
        copies = self._cache.missing if self._cache else 0
        return copies if steps * pieces / host_count >= USES_TO_FILL * copies else 0

    def fill_cache(self) -> Generator[int, None, None]:
        """Compute the copies' features while there is room, and yield how many each part of the work adds."""
        if self._cache:
            yield from self._cache.fill(workers=worker_count(self._config))

    def largest_batch(self) -> Batch:
        """The shapes and dtypes of the global batch with the most pixels."""
        return self._abstract_batch(self.plan.batch_size, max(self.plan.shapes, key=math.prod))

    def batches(
        self, *, start: int = 0, total_steps: float = math.inf, host_index: int = 0, host_count: int = 1
    ) -> Generator[Batch, None, None]:
        """This host's rows of the batches from the step `start` on, without end. `close()` ends its threads.

        `total_steps` is the length of the run, whose last stretch has no mosaics.
        """
        rows = np.split(np.arange(self.plan.batch_size), host_count)[host_index].tolist()
        load = functools.partial(self._batch, rows=rows, total_steps=total_steps)
        return prefetched(load, itertools.count(start), workers=worker_count(self._config))

    def _abstract_batch(self, batch_size: int, shape: Shape) -> Batch:
        batch = Batch.abstract(batch_size, shape, self.plan.max_boxes)
        if self._cache is None:
            return batch
        features = self._cache.extractor.abstract(batch.images.shape)
        return batch._replace(images=WithFeatures(batch.images, features))  # type: ignore[arg-type]

    def _batch(self, step: int, *, rows: list[int], total_steps: float) -> Batch:
        shape, indices = self.plan.batch(step)
        batch = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self._abstract_batch(len(rows), shape))
        batch.indices[:] = indices[rows]
        pixels, features = batch.images if self._cache else (batch.images, None)
        if self.plan.canvas and self._has_pixels:
            pixels[:] = augment.BLANK
        allows_mosaic = step < self._config.augment.mosaic_until * total_steps

        for slot, row in enumerate(rows):
            rng = np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(step, row)))
            for index, place in self._layout(int(indices[row]), shape, rng, allows_mosaic=allows_mosaic):
                example, cells = self._piece(index, (place.height, place.width), rng)
                if self._has_pixels:
                    example = augment.recoloured(example, self._config.augment, rng)
                    _paste(example.image, pixels[slot], place.top, place.left)
                if cells is not None:
                    _paste(cells, features[slot], place.top // CELL, place.left // CELL)  # type: ignore[index]
                _add_boxes(example, batch, slot, place)
            batch.image_sizes[slot] = shape if self.plan.canvas else example.image.shape[:2]
        return batch

    def _layout(
        self, index: int, shape: Shape, rng: np.random.Generator, *, allows_mosaic: bool
    ) -> list[tuple[int, Place]]:
        """Which images go where in a row: the planned one alone, or in a mosaic with three random others."""
        may_be_mosaic = self.plan.canvas and allows_mosaic
        if not (may_be_mosaic and rng.random() < self._config.augment.mosaic_probability):
            return [(index, Place(0, 0, *shape))]
        side = self.plan.canvas
        y, x = (np.round(rng.uniform(*CENTRE_RANGE, 2) * side / CELL).astype(int) * CELL).tolist()
        places = [
            Place(0, 0, y, x),
            Place(0, x, y, side - x),
            Place(y, 0, side - y, x),
            Place(y, x, side - y, side - x),
        ]
        others = rng.integers(len(self.plan.dataset), size=len(places) - 1).tolist()
        return list(zip([index, *others], places, strict=True))

    def _piece(self, index: int, shape: Shape, rng: np.random.Generator) -> Piece:
        """The image `index`, zoomed, flipped and turned at random, and cut to at most `shape`."""
        if not self.plan.canvas:
            return Piece(augment.whole_image(self._example(index, rng), shape, self._config, rng))
        if self._cache:
            example, features = self._cache[index, int(rng.integers(self._config.cached_views))]
        else:
            example, features = (
                self._copy(index, rng, lambda sides: np.minimum(sides, self.plan.canvas)),
                None,
            )
        top, left = augment.crop_corner(example, shape, rng, step=CELL)
        if features is not None:
            features = features[top // CELL :, left // CELL :][: shape[0] // CELL, : shape[1] // CELL]
        return Piece(augment.cropped(example, top, left, shape), features)

    def _fixed_copy(self, index: int, number: int) -> Example:
        """One of the few augmented copies of an image whose features are cached."""
        rng = np.random.default_rng(
            np.random.SeedSequence(self._seed, spawn_key=(_CACHE_STREAM, index, number))
        )
        longest = max(self._config.cached_side, self.plan.canvas)
        copy = self._copy(index, rng, functools.partial(cached_sides, longest=longest))
        return copy if self._has_pixels else augment.recoloured(copy, self._config.augment, rng)

    def _copy(
        self, index: int, rng: np.random.Generator, kept_sides: Callable[[Shape], np.ndarray]
    ) -> Example:
        """An augmented copy to cut crops from. `kept_sides` gives its shape for that of the zoomed image."""
        example = self._example(index, rng)
        scale = scale_in_prediction(example.size, self._config.resize, self._tile)
        scale *= augment.random_zoom(self._config.augment, rng)
        height, width = kept_sides(scaled_size(example.size, scale)).tolist()
        return augment.zoomed_part(example, scale, (height, width), self._config.augment, rng)

    def _example(self, index: int, rng: np.random.Generator) -> Example:
        classes = len(self.plan.dataset.class_names)
        return augment.transformed_example(self._read(index), self._config.augment, rng, classes=classes)


def _paste(piece: np.ndarray, onto: np.ndarray, top: int, left: int) -> None:
    onto[top : top + piece.shape[0], left : left + piece.shape[1]] = piece


def _add_boxes(example: Example, batch: Batch, slot: int, place: Place) -> None:
    """Write the boxes of a pasted example into the next free slots of its row."""
    boxes, labels, valid = (np.asarray(field)[slot] for field in batch.targets)
    start = valid.sum()
    end = start + len(example.labels)
    require(
        end <= len(valid),
        f"data.augment.transform returned {end} boxes for one image, and batches of this data set have "
        f"room for {len(valid)}. Let it add fewer.",
    )
    boxes[start:end] = example.boxes + np.array([place.left, place.top] * 2)
    labels[start:end] = example.labels
    valid[start:end] = True


class _Reader:
    """Gives a sample with its pixels read, or else a black one. One bad file must not end a long run."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._were_readable = collections.deque([True], maxlen=MAX_UNREADABLE_IN_A_ROW)

    def __call__(self, index: int) -> Sample:
        sample = self._dataset[index]
        try:
            pixels = sample.image
        except (InputError, OSError) as error:
            logger.warning("Using a blank in place of %r, which cannot be read: %s", sample.name, error)
            return self._blank(sample)
        self._were_readable.append(True)
        return dataclasses.replace(sample, read_image=lambda: pixels)

    def _blank(self, sample: Sample) -> Sample:
        self._were_readable.append(False)
        if True not in self._were_readable:
            raise TrainingError(
                f"{MAX_UNREADABLE_IN_A_ROW} training images in a row cannot be read. Once the data is back, "
                "the same command resumes from the last checkpoint."
            )
        black = np.zeros((sample.height, sample.width, 3), np.uint8)
        no_targets = np.ones_like(sample.crowd)
        return dataclasses.replace(sample, read_image=lambda: black, crowd=no_targets)
