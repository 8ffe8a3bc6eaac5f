"""A detector's predictions for a whole data set, over all of this host's devices."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable

import jax
import numpy as np

from autoassign_jax.config.data import DataConfig
from autoassign_jax.data.dataset import Dataset, Sample
from autoassign_jax.data.loader import eval_batches
from autoassign_jax.errors import InputError
from autoassign_jax.inference.detector import Detector
from autoassign_jax.inference.runner import Runner, rescaled
from autoassign_jax.structures import Prediction

logger = logging.getLogger(__name__)


def predict_dataset(
    detector: Detector,
    dataset: Dataset,
    data_config: DataConfig,
    *,
    host_index: int = 0,
    host_count: int = 1,
    advance: Callable[[int], None] | None = None,
    on_unreadable: Callable[[Sample], None] | None = None,
) -> dict[int, Prediction]:
    """The predictions for this host's share of `dataset`, by index. Hosts do not talk to each other.

    `advance` is told how many images each batch finished. An image that cannot be read is named in a
    warning, is passed to `on_unreadable`, and has no detections, so its objects count as missed.
    """
    runner = Runner(detector.model, detector.decode, jax.local_devices())
    unreadable: set[int] = set()
    batches = eval_batches(
        _noting_failures(dataset, unreadable),
        dataclasses.replace(data_config, resize=detector.resize),
        batch_size=runner.batch_size,
        host_index=host_index,
        host_count=host_count,
    )
    predictions = {}
    with contextlib.closing(batches):
        for batch in batches:
            found = runner(batch.images, batch.image_sizes)
            rows = np.flatnonzero(np.asarray(batch.indices) >= 0)
            for row in rows:
                sample = dataset[index := int(batch.indices[row])]
                size = batch.image_sizes[row].tolist()
                predictions[index] = rescaled(found[row], size, (sample.height, sample.width))
            if advance:
                advance(len(rows))

    for index in sorted(unreadable):  # the loader passed a blank on, and what is seen in that means nothing
        predictions[index] = Prediction(*(field[:0] for field in predictions[index]))
        if on_unreadable:
            on_unreadable(dataset[index])
    if unreadable:
        logger.warning(
            "%d of %d images could not be read. Their objects count as missed, which lowers the AP.",
            *(len(unreadable), len(predictions)),
        )
    return dict(sorted(predictions.items()))


def _noting_failures(dataset: Dataset, failed: set[int]) -> Dataset:
    """`dataset`, with samples that add their index to `failed` when their pixels cannot be read."""

    def watched(index: int, sample: Sample) -> Sample:
        def read_image() -> np.ndarray:
            try:
                return sample.image
            except (InputError, OSError):
                failed.add(index)
                raise

        return dataclasses.replace(sample, read_image=read_image)

    return dataclasses.replace(dataset, samples=[watched(*pair) for pair in enumerate(dataset)])
