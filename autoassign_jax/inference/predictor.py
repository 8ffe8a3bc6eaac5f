"""The one path from images to detections: read ahead, look at each image whole, and then in any tiles."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Bool

from autoassign_jax.config.fields import AUTO
from autoassign_jax.config.method import DecodeConfig
from autoassign_jax.data.pixels import Pixels
from autoassign_jax.data.prefetch import prefetched
from autoassign_jax.errors import InputError
from autoassign_jax.inference.network import Input
from autoassign_jax.inference.selection import DEFAULT_MIN_SCORE, checked_count, selected, wanted_classes
from autoassign_jax.inference.tiles import Windows, merge_tiles, tile_windows
from autoassign_jax.inference.zoom import Joiner, Zoom, zoom_in, zooms_for
from autoassign_jax.models.features import KeptFeatures
from autoassign_jax.structures import Prediction

if TYPE_CHECKING:
    from autoassign_jax.inference.detector import Detector

T = TypeVar("T")

BATCHES_AT_ONCE = 4
"""So many batches' worth of images are taken at once, so that those of one shape can share a batch."""
_CANDIDATES_EACH = 10
"""Several points find each object, so a higher cap is of no use unless NMS gets more candidates too."""


class Found(NamedTuple):
    """An image with its detections."""

    image: Pixels
    prediction: Prediction
    tile: int | None = None
    """The side of the tiles in which it was searched, if any."""


Outcome = Found | InputError | OSError


class Predictor:
    """A detector at work, with the options of one call or command. It leaves out nothing for a low score.

    Args:
        detector: The model and its settings.
        min_score: `decode.max_detections` gives way to all detections that reach this score, the detector's
            threshold or the default one.
        is_capped: Whether `decode.max_detections` holds at any score, as in COCO's benchmark.
        classes, tile, max_detections: As for `Detector.predict`.
        devices: The local devices to use. By default, the first.
        batch_size: The most images in a call of the network. By default, what suits the devices.
        features: Keeps what the detector's frozen backbone gives, for images that come again.
    """

    def __init__(
        self,
        detector: "Detector",
        *,
        min_score: float = 0.0,
        is_capped: bool = False,
        classes: Sequence[str] | None = None,
        tile: int | None = None,
        max_detections: int | None = None,
        devices: Sequence[jax.Device] | None = None,
        batch_size: int | None = None,
        features: KeptFeatures | None = None,
    ) -> None:
        self.wanted = wanted_classes(detector.class_names, classes)
        self._resize, self._training, self._limit = detector.resize, detector.training, max_detections
        self._decode = detector.decode
        if tile not in (None, AUTO):  # a shipped config's `decode.tile` may be "auto"
            self._decode = dataclasses.replace(detector.decode, tile=tile)
        # A low threshold would make evidence of any speck.
        self._joiner = Joiner(max(detector.min_score, DEFAULT_MIN_SCORE), self._decode.class_agnostic)
        thresholds = [score for score in (min_score, detector.min_score, DEFAULT_MIN_SCORE) if score > 0]
        self._network = detector._network(
            with_room_for(max_detections, self._decode),
            devices=devices,
            batch_size=batch_size,
            keeps_from=math.inf if is_capped else min(thresholds),
            features=features,
        )

    def each(
        self, items: Iterable[T], read: Callable[[T], Pixels], *, workers: int = 0, one_by_one: bool = False
    ) -> Generator[tuple[T, Outcome], None, None]:
        """Each item in order, with what was found in the image that `read` gives for it, or with its error.

        Images are read as they are needed, so any number of them fits in memory. With `one_by_one`,
        no image waits for those that follow to fill a batch.
        """

        def load(item: T) -> tuple[T, Input | InputError | OSError]:
            try:
                return item, self._network.prepare(read(item))
            except (InputError, OSError) as error:
                return item, error

        batch_size = self._network.batch_size
        at_once = 1 if one_by_one or batch_size == 1 else BATCHES_AT_ONCE * batch_size
        if self._decode.tile:  # such an image may be huge, and takes far longer to search than to read
            at_once, workers = 1, 0
        with contextlib.closing(prefetched(load, items, workers=workers)) as loaded:
            while group := list(itertools.islice(loaded, at_once)):
                yield from self._outcomes(group)
                del group  # before the next images are read

    def _outcomes(self, group: list[tuple[T, Input | InputError | OSError]]) -> Iterator[tuple[T, Outcome]]:
        wholes = iter(self._network([x for _, x in group if isinstance(x, Input)], self.wanted))
        for item, loaded in group:
            yield item, self.search_tiles(loaded.image, next(wholes)) if isinstance(loaded, Input) else loaded

    def search_tiles(self, image: Pixels, whole: Prediction) -> Found:
        """Complete the detections of the whole image with those of the tiles that are asked for or needed."""
        if self._decode.tile:
            return Found(image, self._with_tiles(image, whole, self._decode.tile), self._decode.tile)
        height, width, _ = image.shape
        if not self.may_zoom(height, width):
            return Found(image, self._limited(whole))
        # With all classes, so that a filter does not change whether the image is tiled.
        detect = functools.partial(self._in_windows, image, np.ones_like(self.wanted))
        of_all = whole if self.wanted.all() else detect(np.array([[0, 0, width, height]]))[0]
        zoomed, tile = zoom_in(image, of_all, self._zooms(height, width), detect, self._joiner)
        prediction = selected(zoomed, self.wanted[zoomed.labels]) if tile else whole
        return Found(image, self._limited(prediction), tile)

    def may_zoom(self, height: int, width: int) -> bool:
        """Whether an image of this size is shrunk so far that it may get tiles which nobody asked for."""
        return self._decode.tile is None and bool(self._zooms(height, width))

    def _zooms(self, height: int, width: int) -> list[Zoom]:
        """A model without a record of its training is taken to know its objects in their own pixels."""
        return zooms_for(height, width, self._resize, self._training.scale if self._training else 1.0)

    def _with_tiles(self, image: Pixels, whole: Prediction, side: int) -> Prediction:
        height, width, _ = image.shape
        whole, windows = self._limited(whole), tile_windows(height, width, side, self._short_side(side))
        if not len(windows):
            return whole
        tiles = [self._limited(found) for found in self._in_windows(image, self.wanted, windows)]
        return merge_tiles(whole, tiles, windows, class_agnostic=self._decode.class_agnostic)

    def _short_side(self, side: int) -> int:
        """A model that learned from whole images gets tiles that are as narrow as those were.

        The resize limits the shorter side, so a square of 640 would be shrunk more than a photo of 640 x 480.
        """
        training, resize = self._training, self._resize
        if not training or training.config.get("decode", {}).get("tile"):
            return side
        narrowest = side * resize.short_side / resize.long_side
        return max(1, round(np.clip(resize.short_side / training.scale, narrowest, side)))

    def _in_windows(
        self, image: Pixels, wanted: Bool[np.ndarray, " classes"], windows: Windows
    ) -> list[Prediction]:
        """The detections in each window, in its own pixels. Only a batch of them is resized at a time."""
        predictions, step = [], self._network.batch_size
        for start in range(0, len(windows), step):
            crops = (image[y1:y2, x1:x2] for x1, y1, x2, y2 in windows[start : start + step])
            predictions += self._network([self._network.prepare(crop) for crop in crops], wanted)
        return predictions

    def _limited(self, prediction: Prediction) -> Prediction:
        return selected(prediction, slice(self._limit))


def with_room_for(limit: int | None, config: DecodeConfig) -> DecodeConfig:
    if limit is None:
        return config
    limit = checked_count(limit, "max_detections")
    return dataclasses.replace(
        config,
        max_detections=max(config.max_detections, limit),
        candidates_per_level=max(config.candidates_per_level, _CANDIDATES_EACH * limit),
    )
