"""Views: zoomed, cropped and turned copies of the training images, which canvases are cut from.

Where the backbone is frozen, each image has a few fixed views, whose features are computed once and kept.
"""

import logging
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from autoassign_jax.data.augment import Example, cropped, random_zoom, reoriented, resized
from autoassign_jax.data.plan import BatchPlan, cached_sides
from autoassign_jax.data.resize import Shape, scale_in_prediction, scaled_size
from autoassign_jax.structures import Extract, Features

logger = logging.getLogger(__name__)

BLANK = (124, 116, 104)
"""The colour of padding: ImageNet's mean, which is 0 after normalisation."""
ON_OBJECT = 0.5
"""The share of crops that are placed around an object. The others lie anywhere."""
_VIEW_STREAM = 2**31
"""Keeps the random numbers of views apart from those of steps."""


class View(NamedTuple):
    example: Example
    features: Features | None


class Views:
    """Draws a view of an image. The result depends on the random numbers alone, and not on what is cached."""

    def __init__(
        self, plan: BatchPlan, read: Callable[[int, np.random.Generator], Example], extract: Extract | None
    ) -> None:
        self._plan, self._read, self._extract = plan, read, extract
        self._cache: dict[tuple[int, int], View] = {}
        self._room, self._lock = plan.config.cache_gib * 2**30, threading.Lock()

    def __call__(self, index: int, rng: np.random.Generator) -> View:
        if self._extract is None:
            return View(self._zoomed(index, rng, lambda side: min(side, self._plan.canvas)), None)
        key = index, int(rng.integers(self._plan.config.cached_views))
        return self._cache.get(key) or self._compute(key, self._extract)

    def _compute(self, key: tuple[int, int], extract: Extract) -> View:
        """The view of `key`. While there is room, those of the next images are computed along with it."""
        index, number = key
        count = extract.batch_size if self._room >= 0 else 1
        batch = range(index - index % count, min(index - index % count + count, len(self._plan.dataset)))
        keys = [(other, number) for other in batch]
        examples = [self._fixed_example(key) for key in keys]
        views = dict(
            zip(keys, map(View, examples, extract.compute([x.image for x in examples])), strict=True)
        )
        with self._lock:
            for own, view in views.items():
                self._keep(own, view)
        return views[key]

    def _fixed_example(self, key: tuple[int, int]) -> Example:
        rng = np.random.default_rng(np.random.SeedSequence(self._plan.seed, spawn_key=(_VIEW_STREAM, *key)))
        return self._zoomed(key[0], rng, lambda side: int(cached_sides(side, self._plan.canvas)))

    def _keep(self, key: tuple[int, int], view: View) -> None:
        assert view.features is not None
        size = 0 if key in self._cache else view.example.image.nbytes + view.features.nbytes
        if 0 <= self._room < size:
            logger.warning("The feature cache is full, which slows training. Raise --data.cache-gib.")
        self._room -= size
        if self._room >= 0:
            self._cache[key] = view

    def _zoomed(self, index: int, rng: np.random.Generator, kept_side: Callable[[int], int]) -> Example:
        """The image at a random zoom, cropped or padded to the sides that `kept_side` gives for its own."""
        config, example = self._plan.config, self._read(index, rng)
        size = example.image.shape[0], example.image.shape[1]
        scale = scale_in_prediction(size, config.resize, self._plan.tile) * random_zoom(config.augment, rng)
        shape = [kept_side(side) for side in scaled_size(size, scale)]
        # Cropped first, so that a large image is never held at its zoomed size.
        height, width = np.minimum(size, scaled_size((shape[0], shape[1]), 1 / scale)).tolist()
        example = cropped(example, *crop_corner(example, (height, width), rng), (height, width))
        seen = np.minimum(scaled_size((height, width), scale), shape).tolist()
        example = resized(example, (seen[0], seen[1]))
        upright, example = example, reoriented(example, config.augment, rng)
        is_turned = example.image.shape != upright.image.shape
        return _padded(example, (shape[1], shape[0]) if is_turned else (shape[0], shape[1]))


def crop_corner(example: Example, shape: Shape, rng: np.random.Generator, *, step: int = 1) -> Shape:
    """The top and left of a random crop that fits the image, in multiples of `step`."""
    slack = np.maximum(np.subtract(example.image.shape[:2], shape), 0)
    low, high = np.zeros(2), slack
    if len(example.boxes) and rng.random() < ON_OBJECT:
        x1, y1, x2, y2 = example.boxes[rng.integers(len(example.boxes))]
        low, high = np.sort([np.subtract((y2, x2), shape), (y1, x1)], axis=0).clip(0, slack)
    top, left = rng.integers(low.astype(int) // step, high.astype(int) // step, endpoint=True) * step
    return int(top), int(left)


def _padded(example: Example, shape: Shape) -> Example:
    image = np.full((*shape, 3), BLANK, np.uint8)
    image[: example.image.shape[0], : example.image.shape[1]] = example.image
    return example._replace(image=image)
