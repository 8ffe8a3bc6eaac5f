"""Which images share each step's batch.

Every host computes the same plan from the image sizes and the seed, so hosts never disagree on a
step's shape, and the step number is all the state that resuming needs.
"""

import functools
import math

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike

from autoassign_jax.config.data import CANVAS_MULTIPLE, MIN_CANVAS, DataConfig
from autoassign_jax.data.dataset import Dataset
from autoassign_jax.data.resize import Shape
from autoassign_jax.data.shapes import group_by_shape
from autoassign_jax.errors import require

BOX_COUNT_MULTIPLE = 8
MOSAIC_PIECES = 4
TRANSFORM_ROOM = 4
"""A transform of the user's may paste objects in, so images get this many times the slots for boxes."""
SIDE_MULTIPLE = 128
"""A cached view's sides are multiples of this, since each size costs a compilation of the backbone."""
CACHED_SIDE = 640
"""The longest side of a cached view, unless the canvas is larger. Attention costs more beyond it."""


class BatchPlan:
    """The batch of every training step. An epoch holds every image, and repeats a few to fill up.

    Attributes:
        steps_per_epoch: The batches in one pass over the data set.
        shapes: Every padded (height, width) that a batch can have.
        max_boxes: The length that every image's boxes are padded to. No image has more.
        canvas: The side of the square that training images are cut to, or 0 where they stay whole.
        total_steps: The length of the run, for the last stretch without mosaics. It is endless until set.
    """

    def __init__(
        self, dataset: Dataset, config: DataConfig, *, batch_size: int, seed: int, tile: int | None = None
    ) -> None:
        require(len(dataset), "There is no image to train on: the training set has no images.")
        require(batch_size >= 1, f"The batch size must be at least 1, not {batch_size}.")
        require(seed >= 0, f"The seed must be at least 0, not {seed}.")
        self.dataset, self.config, self.batch_size, self.seed = dataset, config, batch_size, seed
        self.tile, self.canvas, self.total_steps = tile, canvas_side(config, tile), math.inf
        if self.canvas:
            self._groups = {(self.canvas, self.canvas): np.arange(len(dataset))}
        else:
            self._groups = group_by_shape(dataset, config, batch_size=batch_size)
        self.shapes = tuple(self._groups)
        self.steps_per_epoch = sum(self._batch_count(len(group)) for group in self._groups.values())
        most_boxes = max(1, max(len(sample.labels) for sample in dataset))
        self.max_boxes = most_boxes + -most_boxes % BOX_COUNT_MULTIPLE
        if config.augment.transform:
            self.max_boxes *= TRANSFORM_ROOM
        if config.augment.mosaic_probability:
            self.max_boxes *= MOSAIC_PIECES
        # Two, because prefetching reaches into the next epoch.
        self._epoch = functools.lru_cache(maxsize=2)(self._shuffle)

    def batch(self, step: int) -> tuple[Shape, Int[np.ndarray, " batch"]]:
        """The padded shape of a step, counted from 0, and the indices of its images over all hosts."""
        epoch, position = divmod(step, self.steps_per_epoch)
        shape, indices = self._epoch(epoch)[position]
        return shape, indices.copy()

    def _batch_count(self, images: int) -> int:
        return -(-images // self.batch_size)

    def _shuffle(self, epoch: int) -> list[tuple[Shape, Int[np.ndarray, " batch"]]]:
        rng = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(epoch,)))
        batches = []
        for shape, group in self._groups.items():
            # np.resize fills the last batch by going round again.
            rows = np.resize(rng.permutation(group), (self._batch_count(len(group)), self.batch_size))
            batches += [(shape, row) for row in rows]
        return [batches[position] for position in rng.permutation(len(batches))]


def canvas_side(config: DataConfig, tile: int | None) -> int:
    """The side of the canvas, or 0 if nothing needs one."""
    augment = config.augment
    is_needed = augment.mosaic_probability or augment.quarter_turn_probability or config.cached_views or tile
    side = max(config.resize.short_side, MIN_CANVAS)
    return config.canvas or (side + -side % CANVAS_MULTIPLE if is_needed else 0)


def cached_sides(sides: ArrayLike, canvas: int) -> Int[np.ndarray, "..."]:
    """The sides that a cached view gets, for those of the zoomed image."""
    multiples = np.round(np.minimum(sides, max(CACHED_SIDE, canvas)) / SIDE_MULTIPLE).astype(int)
    return SIDE_MULTIPLE * np.maximum(multiples, 1)
