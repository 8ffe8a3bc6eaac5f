"""Which images share each step's batch, and the shape that they are padded to.

Every host computes the same plan from the image sizes and the seed, so hosts never disagree on a
step's shape, and the step number is all the state that resuming needs.
"""

import functools

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from autoassign_jax.config.data import CANVAS_MULTIPLE, MIN_CANVAS, DataConfig
from autoassign_jax.config.fields import without_auto
from autoassign_jax.data.dataset import Dataset
from autoassign_jax.data.resize import Shape, padded_shape, resized_size
from autoassign_jax.errors import require

BOX_COUNT_MULTIPLE = 8
MOSAIC_PIECES = 4
TRANSFORM_ROOM = 4
"""A transform of the user's may paste objects in, so images get this many times the slots for boxes."""
SIDE_MULTIPLE = 128
"""A cached copy's sides are multiples of this, since each size costs a compilation of the backbone."""
MIN_SAVED_FRACTION, MIN_SAVED_IMAGES = 0.02, 8
"""Each shape costs a compilation, so it must save this share of the pixels, and so many images' worth."""


class BatchPlan:
    """The batch of every training step. An epoch holds every image, and repeats a few to fill up.

    Attributes:
        steps_per_epoch: The batches in one pass over the data set.
        shapes: Every padded (height, width) that a batch can have.
        max_boxes: The length that every image's boxes are padded to. No image has more.
        canvas: The side of the square that training images are cut to, or 0 where they stay whole.
    """

    def __init__(
        self, dataset: Dataset, config: DataConfig, *, batch_size: int, seed: int, tile: int | None = None
    ) -> None:
        require(len(dataset), "There is no image to train on: the training set has no images.")
        config = without_auto(config)
        self.dataset, self.config, self.batch_size, self.seed = dataset, config, batch_size, seed
        self.canvas = canvas_side(config, tile)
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
    """The side of the square crops, or 0 if nothing needs them."""
    augment = config.augment
    is_needed = augment.mosaic_probability or augment.quarter_turn_probability or config.cached_views or tile
    side = max(config.resize.short_side, MIN_CANVAS)
    return config.canvas or (side + -side % CANVAS_MULTIPLE if is_needed else 0)


def cached_sides(sides: ArrayLike, longest: int) -> Int[np.ndarray, "..."]:
    """The sides that an image's cached copy gets, for those of the zoomed image."""
    multiples = np.round(np.minimum(sides, longest) / SIDE_MULTIPLE).astype(int)
    return SIDE_MULTIPLE * np.maximum(multiples, 1)


def group_by_shape(
    dataset: Dataset, config: DataConfig, *, batch_size: int = 1
) -> dict[Shape, Int[np.ndarray, " _images"]]:
    """At most `max_shapes` padded shapes, from tall to wide, and the images in each.

    The groups are runs of aspect ratio, cut so that whole batches of them have the fewest pixels. None
    is smaller than a batch, unless the data set is, so filling up repeats an image once at most.
    """
    count = len(dataset)
    if not count:
        return {}
    sizes = (resized_size(sample.height, sample.width, config.resize) for sample in dataset)
    tight = np.array([padded_shape(size, config.resize) for size in sizes])
    order = np.argsort(tight[:, 1] / tight[:, 0], kind="stable")
    tight = tight[order]

    # Cut where the shape changes, or one batch from an end: a few odd images then share a larger shape
    # with their nearest neighbours, and spare the rest.
    smallest = min(batch_size, count)
    changes = np.flatnonzero(np.diff(tight, axis=0).any(axis=1)) + 1
    cuts = np.union1d(changes, [0, smallest, count - smallest, count])
    charge = tight.prod(axis=1).sum() * max(MIN_SAVED_FRACTION, MIN_SAVED_IMAGES / count)
    costs = np.full((len(cuts), len(cuts)), np.inf)
    for start in range(len(cuts) - 1):
        images = cuts[start + 1 :] - cuts[start]
        area = np.maximum.accumulate(tight[cuts[start:-1]]).prod(axis=1)
        pixels = np.ceil(images / batch_size) * batch_size * area
        costs[start, start + 1 :] = np.where(images >= smallest, pixels + charge, np.inf)

    groups = {}
    for run in _cheapest_runs(costs, max_runs=min(config.max_shapes, len(cuts))):
        members = slice(cuts[run.start], cuts[run.stop])
        height, width = tight[members].max(axis=0).tolist()
        groups[height, width] = np.sort(order[members])  # two runs of one shape are never the cheapest
    return groups


def _cheapest_runs(costs: Float[np.ndarray, "cuts cuts"], *, max_runs: int) -> list[slice]:
    """Cut a sequence into the runs of least total `costs[start, stop]`, by dynamic programming."""
    best = np.full(len(costs), np.inf)  # by stop: the least cost of all before it, in so many runs
    best[0] = 0
    starts = []
    for _ in range(max_runs):
        totals = best[:, None] + costs
        starts.append(totals.argmin(axis=0))
        best[1:] = totals.min(axis=0)[1:]

    runs: list[slice] = []
    stop = len(costs) - 1
    while stop:
        runs.insert(0, slice(int(starts.pop()[stop]), stop))
        stop = runs[0].start
    return runs
