"""Evaluating the weights of a run on its validation set, on all hosts."""

import logging
from typing import Any, NamedTuple

import jax

from autoassign_jax.config.model import ModelConfig
from autoassign_jax.config.records import to_record
from autoassign_jax.config.training import Config
from autoassign_jax.data.dataset import Dataset
from autoassign_jax.data.prefetch import worker_count
from autoassign_jax.errors import InputError, TrainingError
from autoassign_jax.evaluation.detector import (
    Predicted,
    predict_dataset,
    predictor_for,
    score_detections,
    unreadable_note,
)
from autoassign_jax.evaluation.metrics import COCO_CAP, Evaluation
from autoassign_jax.inference.detector import Detector
from autoassign_jax.inference.zoom import usual_scale, usual_shape
from autoassign_jax.models.features import KeptFeatures
from autoassign_jax.models.tensors import blank_model, with_weights
from autoassign_jax.structures import Prediction
from autoassign_jax.training.hosts import from_leader, gather
from autoassign_jax.training.step import TrainState
from autoassign_jax.weights.folder import Training

logger = logging.getLogger(__name__)


class LostImagesError(TrainingError):
    """Validation images have become unreadable, so an AP and a threshold would be wrong."""


class Evaluated(NamedTuple):
    """The weights of one step, and how they did."""

    step: int
    detector: Detector
    evaluation: Evaluation


def validate(
    state: TrainState,
    step: int,
    architecture: ModelConfig,
    val: Dataset,
    config: Config,
    features: KeptFeatures | None = None,
) -> Evaluated:
    """Each host predicts its share of `val`, and the leader scores all of it."""
    weights = {name: x.addressable_data(0) for name, x in state.weights.items()}  # type: ignore[union-attr]
    detector = Detector(
        with_weights(blank_model(architecture, config.data.resize), weights),
        val.class_names,
        category_ids=val.category_ids,
        resize=config.data.resize,
        decode=config.decode,
    )
    own = range(jax.process_index(), len(val), jax.process_count())

    # Whether an image is tiled unasked depends on the threshold, so that is found first, without such tiles.
    tile, workers = config.decode.tile or 0, worker_count(config.data)
    found = predict_dataset(
        detector, val, own, tile=tile, features=features, workers=workers, shows_progress=False
    )
    predictions = _from_all_hosts(found, val)
    evaluation = from_leader(lambda: score_detections(val, predictions, detector))
    detector.min_score = evaluation.analysis.best_min_score
    detector.training = _record(evaluation, step, architecture, val, config)

    predictor = predictor_for(detector, val, features=features)
    large = {at for at, sample in enumerate(val) if predictor.may_zoom(sample.height, sample.width)}
    if large:
        for at in large.intersection(own):
            try:
                found.predictions[at] = predictor.search_tiles(val[at].image, predictions[at]).prediction
            except (InputError, OSError) as error:
                found.unreadable[at] = str(error)
        tiled = _from_all_hosts(found, val)
        evaluation = from_leader(lambda: score_detections(val, tiled, detector, min_score=detector.min_score))
        detector.training = _record(evaluation, step, architecture, val, config)

    cap = evaluation.max_detections
    note = "" if cap == COCO_CAP else f", counting up to {cap:,} detections in an image"
    logger.info("Step %d: AP %.3f, AP50 %.3f%s.", step, *map(evaluation.metrics.get, ("AP", "AP50")), note)
    return Evaluated(step, detector, evaluation)


def _from_all_hosts(found: Predicted, val: Dataset) -> list[Prediction]:
    """The predictions of all images, of which each host has made every nth."""
    shares, hosts = gather(found), jax.process_count()
    unreadable = {at: cause for share in shares for at, cause in share.unreadable.items()}
    if unreadable:
        raise LostImagesError(
            f"The validation cannot be done: {unreadable_note(val, unreadable)} The run's checkpoint is "
            "intact. Once the images are back, the same command resumes."
        )
    return [shares[at % hosts].predictions[at] for at in range(len(val))]


def _record(
    evaluation: Evaluation, step: int, architecture: ModelConfig, val: Dataset, config: Config
) -> Training:
    return Training(
        scale=usual_scale(val, config.data.resize, config.decode.tile),
        shape=usual_shape(val, config.data.resize, config.decode.tile),
        step=step,
        images=len(val),
        max_detections=evaluation.max_detections,
        metrics=evaluation.metrics,
        ap_per_class=list(evaluation.ap_per_class.values()),
        config=_public_record(config, architecture),
    )


def _public_record(config: Config, architecture: ModelConfig) -> dict[str, Any]:
    """The config for a model's card: without the places of the data and the run, which are the user's own."""
    record = to_record(config) | {"model": to_record(architecture, "model.")}
    del record["out"], record["runtime"]
    for name in ("path", "images", "unlabelled", "workers"):
        del record["data"][name]
    return record
