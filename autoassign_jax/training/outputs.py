"""What a run leaves in its folder: eval.json, the saved model, a picture of its detections and the report."""

import dataclasses
import json
from pathlib import Path

from autoassign_jax.data.dataset import Dataset, shown_name
from autoassign_jax.errors import InputError, TrainingError
from autoassign_jax.files import write_text
from autoassign_jax.inference.selection import at_least
from autoassign_jax.remote import Place
from autoassign_jax.training.history import read_history
from autoassign_jax.training.validation import Evaluated
from autoassign_jax.viz.boxes import save_picture
from autoassign_jax.viz.contact_sheet import contact_sheet, draw_tile
from autoassign_jax.viz.report import Scored, write_report

PICTURE = "detections.png"
PICTURED_IMAGES = 9


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainResult:
    """A finished run, as `train` returns it.

    Attributes:
        folder: The run folder, which `Detector.load` opens. For a run on gs://, it is an `etils.epath.Path`.
        metrics: COCO's 12 figures for the saved model on the validation set: "AP" (mAP), "AP50" and so on.

    Example:
        >>> result = TrainResult(folder=Path("runs/quickstart"), metrics={"AP": 0.96})
        >>> detector = Detector.load(result.folder)
    """

    folder: Place
    metrics: dict[str, float]


def write_evaluation(folder: Place, result: Evaluated, *, with_model: bool) -> None:
    if with_model:
        try:
            result.detector.save(folder / "model")
        except InputError as error:
            raise TrainingError(f"{error} Once that is mended, the same command resumes.") from error
    evaluation = result.evaluation
    about = {
        "step": result.step,
        "max_detections": evaluation.max_detections,
        "min_score": result.detector.min_score,
    }
    record = evaluation.metrics | about | {"ap_per_class": evaluation.ap_per_class}
    write_text(folder / "eval.json", json.dumps(record, indent=2) + "\n")


def write_pictures(folder: Place, result: Evaluated, val: Dataset, *, report: bool) -> None:
    """The first validation images with their detections, and the report."""
    pictures, captions = [], []
    for sample, found in zip(val[:PICTURED_IMAGES], result.predictions, strict=False):
        boxes, scores, labels = at_least(found, result.detector.min_score)
        try:
            pictures.append(draw_tile(sample.image, boxes, labels, val.class_names, scores))
        except (InputError, OSError):  # the evaluation has named it
            continue
        captions.append(shown_name(sample))
    save_picture(folder / PICTURE, contact_sheet(pictures, captions))
    if report:
        scored = Scored(
            Path(folder).resolve().name, result.predictions, result.evaluation, result.detector.model.prior
        )
        write_report(folder / "report.html", val, [scored], history=read_history(folder))
