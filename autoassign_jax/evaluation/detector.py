"""A detector on a whole data set: its predictions, over all of this host's devices, and their metrics."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax

from autoassign_jax.data.classes import renamed
from autoassign_jax.data.dataset import Dataset
from autoassign_jax.data.resize import batch_shape, resized_size
from autoassign_jax.errors import InputError, require
from autoassign_jax.evaluation.classes import Labels, labels_by_name
from autoassign_jax.evaluation.metrics import COCO_CAP, Evaluation, cap_for, object_counts, score
from autoassign_jax.inference.detector import Detector
from autoassign_jax.inference.predictor import Predictor
from autoassign_jax.inference.selection import checked_min_score, no_detections, selected
from autoassign_jax.models.features import KeptFeatures
from autoassign_jax.progress import progress_bar
from autoassign_jax.structures import Prediction

logger = logging.getLogger(__name__)

READERS = 2
"""The threads that decode images while the network runs."""
WEAK_SCORE = 0.05
"""In dense data, no cap cuts off a detection with this score: AP rewards the weak ones too."""


class Predicted(NamedTuple):
    predictions: list[Prediction]
    unreadable: dict[int, str]
    """Why each image at these places could not be read. It has no detections."""


def evaluate(
    detector: Detector, dataset: Dataset, *, min_score: float | None = None, tile: int | None = None
) -> Evaluation:
    """COCO's mean average precision (mAP) and recall of a detector on a data set.

    Classes are matched by name, after any `data.rename` of the detector's training. The detections are
    those of `detector.predict`.

    Args:
        detector: The trained model.
        dataset: Labelled images that it was not trained on.
        min_score: The threshold for precision, recall and confusions, in place of the detector's. The AP
            does not depend on it.
        tile: As for `Detector.predict`.

    Returns:
        A result whose `metrics` holds COCO's 12 figures as fractions: "AP" (the mAP over IoU 0.5 to 0.95),
        "AP50", "AP75" and so on. Its `ap_per_class` holds the AP by class name, its `max_detections` the cap
        on the detections that counted in an image, and its `errors` the precision and recall of each class,
        the confusion matrix, the AP lost to each kind of error, and the likeliest labelling mistakes.

    Raises:
        InputError: An image cannot be read, so the figures would be too low.

    Example:
        >>> result = evaluate(Detector.load("runs/quickstart"), generate_scenes(4, seed=7))
        >>> list(result.ap_per_class)
        ['circle', 'square', 'triangle']
    """
    require(
        isinstance(detector, Detector),
        f"evaluate takes a Detector, not a {type(detector).__name__}. Wrap a network as "
        "Detector(model, class_names, resize=config.data.resize), or use Detector.load(path).",
    )
    require(len(dataset), "The data set to evaluate on has no images.")
    dataset = renamed_as_in_training(dataset, [detector])
    labels = labels_by_name(detector.class_names, detector.category_ids, dataset)
    evaluation, unreadable = predict_and_score(detector, dataset, labels, min_score=min_score, tile=tile)
    if unreadable:
        raise InputError(f"{unreadable_note(dataset, unreadable)} Restore them, or leave them out.")
    return evaluation


def renamed_as_in_training(dataset: Dataset, detectors: Iterable[Detector]) -> Dataset:
    """`dataset` after the renaming that the detectors were trained with, as far as it has those classes."""
    renamings = set()
    for detector in detectors:
        names = detector.training.config.get("data", {}).get("rename", ()) if detector.training else ()
        pairs = zip(names[::2], names[1::2], strict=True)
        renamings.add(tuple(sorted(pair for pair in pairs if pair[0] in dataset.class_names)))
    require(
        len(renamings) <= 1,
        "These models were trained with different --data.rename, so their classes cannot be set side by "
        "side. Evaluate them one at a time.",
    )
    own = renamings.pop() if renamings else ()
    if own:
        logger.info("As in training, %s.", ", ".join(f"{old!r} counts as {new!r}" for old, new in own))
    return renamed(dataset, [name for pair in own for name in pair])


def predict_and_score(
    detector: Detector,
    dataset: Dataset,
    labels: Labels,
    *,
    min_score: float | None = None,
    tile: int | None = None,
    max_detections: int | None = None,
) -> tuple[Evaluation, dict[int, str]]:
    """The evaluation with the detector's classes as `labels`, and why some images could not be read."""
    threshold = detector.min_score if min_score is None else checked_min_score(min_score)
    predictions, unreadable = predict_dataset(detector, dataset, tile=tile, max_detections=max_detections)
    predictions = [found._replace(labels=labels[found.labels]) for found in predictions]
    predictions = [selected(found, found.labels >= 0) for found in predictions]
    evaluation = score_detections(
        dataset, predictions, detector, min_score=threshold, max_detections=max_detections
    )
    return evaluation, unreadable


def predictor_for(
    detector: Detector,
    dataset: Dataset,
    *,
    tile: int | None = None,
    max_detections: int | None = None,
    features: KeptFeatures | None = None,
) -> Predictor:
    """COCO's benchmark gives each image a fixed number of detections. That holds unless the data is dense."""
    is_dense = object_counts(dataset).max(initial=0) > min(COCO_CAP, detector.decode.max_detections)
    return Predictor(
        detector,
        devices=jax.local_devices(),
        min_score=WEAK_SCORE,
        is_capped=not is_dense,
        tile=tile,
        max_detections=max_detections,
        features=features,
    )


def predict_dataset(
    detector: Detector,
    dataset: Dataset,
    places: Sequence[int] | None = None,
    *,
    tile: int | None = None,
    max_detections: int | None = None,
    features: KeptFeatures | None = None,
    workers: int = READERS,
    shows_progress: bool = True,
) -> Predicted:
    """The predictions for each image, or for those at `places` and none for the others."""

    def shape_of(place: int) -> tuple[int, int]:
        sample = dataset[place]
        return batch_shape(resized_size(sample.height, sample.width, detector.resize), detector.resize)

    order = sorted(range(len(dataset)) if places is None else places, key=shape_of)  # for full batches
    predictor = predictor_for(detector, dataset, tile=tile, max_detections=max_detections, features=features)
    predictions, unreadable = [no_detections()] * len(dataset), {}
    with progress_bar("Predicting", len(order), shown=shows_progress) as update:
        for place, outcome in predictor.each(order, lambda place: dataset[place].image, workers=workers):
            if isinstance(outcome, Exception):
                unreadable[place] = str(outcome)
            else:
                predictions[place] = outcome.prediction
            update(advance=1)
    return Predicted(predictions, unreadable)


def score_detections(
    dataset: Dataset,
    predictions: Sequence[Prediction],
    detector: Detector,
    *,
    min_score: float | None = None,
    max_detections: int | None = None,
) -> Evaluation:
    """Score a detector's own predictions. All that it may give count, even beyond COCO's 100.

    Without `min_score`, the errors are analysed at the threshold of the best F1.
    """
    cap = max(COCO_CAP, max_detections or detector.decode.max_detections)
    if max_detections is None or detector.decode.tile:  # with tiles, that limit is for each of them
        cap = max(cap, cap_for(dataset, predictions))
    return score(dataset, predictions, max_detections=cap, min_score=min_score)


def unreadable_note(dataset: Dataset, unreadable: Mapping[int, str]) -> str:
    first = min(unreadable)
    return (
        f"{len(unreadable):,} of the {len(dataset):,} images to score cannot be read, such as "
        f"{dataset[first].name!r}: {unreadable[first].removesuffix('.')}."
    )
