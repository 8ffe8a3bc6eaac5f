"""The fixed augmented copies of the training images, with the features that a frozen backbone gives them."""

import contextlib
import logging
import threading
from collections.abc import Callable, Generator
from typing import NamedTuple

import numpy as np

from autoassign_jax.data.augment import Example
from autoassign_jax.data.prefetch import prefetched
from autoassign_jax.models.features import FeatureExtractor, Room
from autoassign_jax.structures import Features

logger = logging.getLogger(__name__)

Key = tuple[int, int]
"""An image's index, and the number of one of its copies."""


class Piece(NamedTuple):
    """An augmented image or a crop of one, with its features if they are cached."""

    example: Example
    features: Features | None = None


class FeatureCache:
    """`cache[index, number]` is that fixed copy of an image, with its features, whether it is kept or not."""

    def __init__(
        self,
        extractor: FeatureExtractor,
        fixed_copy: Callable[[int, int], Example],
        images: int,
        views: int,
        room: Room,
    ) -> None:
        self.extractor, self._fixed_copy, self._room = extractor, fixed_copy, room
        self._images, self._views = range(images), range(views)
        self._kept: dict[Key, Piece] = {}
        self._is_full, self._lock = False, threading.Lock()

    def __getitem__(self, key: Key) -> Piece:
        return self._kept.get(key) or self._compute(*key)

    @property
    def missing(self) -> int:
        """How many copies are yet to be kept."""
        return 0 if self._is_full else len(self._images) * len(self._views) - len(self._kept)

    def fill(self, *, workers: int) -> Generator[int, None, None]:
        """Compute the copies until all are kept or the room is used up. It yields the number of new ones."""
        keys = (
            (index, number) for number in self._views for index in self._images[:: self.extractor.batch_size]
        )
        before = len(self._kept)
        with contextlib.closing(prefetched(self.__getitem__, keys, workers=workers)) as pieces:
            for _ in pieces:
                if self._is_full:
                    return
                new = len(self._kept) - before
                before += new
                yield new

    def _compute(self, index: int, number: int) -> Piece:
        """While there is room, the neighbouring images fill the extractor's batch."""
        count = 1 if self._is_full else self.extractor.batch_size
        neighbours = self._images[index - index % count :][:count]
        examples = [self._fixed_copy(other, number) for other in neighbours]
        features = self.extractor([example.image for example in examples])
        with self._lock:
            for other, example, own in zip(neighbours, examples, features, strict=True):
                if (other, number) not in self._kept and not self._is_full:
                    self._keep((other, number), example, own)
        return Piece(examples[index % count], features[index % count])

    def _keep(self, key: Key, example: Example, features: Features) -> None:
        size = features.nbytes
        if self.extractor.replaces_pixels:  # then only the shape of the image counts
            example = example._replace(image=np.broadcast_to(np.uint8(0), example.image.shape))
        else:
            size += example.image.nbytes
        if self._room.take(size):
            self._kept[key] = Piece(example, features)
        else:
            self._is_full = True
            logger.warning("The feature cache is full, which slows training. Raise --data.cache-gib.")
