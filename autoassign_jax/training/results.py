"""What a run gives: evaluations, the saved model, a picture of its detections and the report."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import NamedTuple

import jax

from autoassign_jax.config.model import ModelConfig
from autoassign_jax.config.training import Config
from autoassign_jax.data.dataset import Dataset
from autoassign_jax.errors import InputError, TrainingError
from autoassign_jax.files import write_text
from autoassign_jax.inference.detector import Detector
from autoassign_jax.inference.evaluation import predict_dataset
from autoassign_jax.inference.metrics import Evaluation, coco_results, score_results
from autoassign_jax.structures import Prediction
from autoassign_jax.training.history import read_history
from autoassign_jax.training.hosts import from_leader, gather
from autoassign_jax.training.state import TrainState, with_weights
from autoassign_jax.viz.boxes import save_picture
from autoassign_jax.viz.contact_sheet import contact_sheet, draw_tile
from autoassign_jax.viz.report import write_report
from autoassign_jax.weights.tensors import blank_model

logger = logging.getLogger(__name__)

PICTURE = "detections.png"
PICTURED_IMAGES, PICTURED_SCORE = 9, 0.3


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainResult:
    """A finished run."""

    folder: Path
    """The run folder, which `Detector.load` opens."""
    metrics: dict[str, float]
    """COCO's 12 figures for the saved model on the validation set: AP, AP50, AP75, ..."""


class Evaluated(NamedTuple):
    """The weights of one step, and how they did."""

    step: int
    detector: Detector
    predictions: list[Prediction]
    evaluation: Evaluation


def evaluate(
    state: TrainState, step: int, architecture: ModelConfig, val: Dataset, config: Config
) -> Evaluated:
    """Each host predicts its share of `val`, and the leader scores all of it."""
    weights = {name: x.addressable_data(0) for name, x in state.weights.items()}  # type: ignore[union-attr]
    detector = Detector(
        with_weights(blank_model(architecture), weights),
        val.class_names,
        category_ids=val.category_ids,
        resize=config.data.resize,
        decode=config.decode,
    )
    own = predict_dataset(
        detector, val, config.data, host_index=jax.process_index(), host_count=jax.process_count()
    )
    by_index = {index: prediction for share in gather(own) for index, prediction in share.items()}
    predictions = [by_index[index] for index in range(len(val))]
    evaluation = from_leader(lambda: score_results(val, coco_results(val, predictions)))
    logger.info("Step %d: AP %.3f, AP50 %.3f.", step, evaluation.metrics["AP"], evaluation.metrics["AP50"])
    return Evaluated(step, detector, predictions, evaluation)


def write_evaluation(folder: Path, result: Evaluated, *, with_model: bool) -> None:
    if with_model:
        try:
            result.detector.save(folder / "model")
        except InputError as error:
            raise TrainingError(f"{error} Once that is mended, the same command goes on.") from error
    record = result.evaluation.metrics | {"step": result.step, "ap_per_class": result.evaluation.ap_per_class}
    write_text(folder / "eval.json", json.dumps(record, indent=2) + "\n")


def write_pictures(folder: Path, result: Evaluated, val: Dataset, *, report: bool) -> None:
    """The first validation images with their detections, and the report."""
    pictures, captions = [], []
    for sample, found in zip(val[:PICTURED_IMAGES], result.predictions, strict=False):
        boxes, scores, labels = (field[found.scores >= PICTURED_SCORE] for field in found)
        try:
            pictures.append(draw_tile(sample.image, boxes, labels, val.class_names, scores))
        except (InputError, OSError):  # the evaluation has named it
            continue
        captions.append(sample.name)
    save_picture(folder / PICTURE, contact_sheet(pictures, captions))
    if report:
        write_report(
            folder / "report.html",
            history=read_history(folder),
            detector=result.detector,
            dataset=val,
            predictions=result.predictions,
            evaluation=result.evaluation,
        )
