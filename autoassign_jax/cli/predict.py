"""`autoassign predict`."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import tyro

from autoassign_jax.cli.model_flags import ModelFlags
from autoassign_jax.errors import require

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments(ModelFlags):
    """Find the objects in images and videos: a labelled copy of each, and predictions.json in COCO's format.

    Results are written as they come, so Ctrl-C keeps what is done, and the same command completes them. A
    file that cannot be read is reported and the rest go on; the exit status is then 2.
    """

    model: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="MODEL")]
    """A run folder, a saved model, an exported .onnx file, an mmdetection .pth, a hub name, or coco."""
    images: Annotated[tyro.conf.Positional[list[str]], tyro.conf.arg(metavar="FILES...")]
    """Images, videos, folders (with their subfolders), patterns such as 'photos/*.jpg', the addresses of
    streams, or the numbers of cameras."""
    out: Annotated[Path | None, tyro.conf.arg(metavar="DIR")] = None
    """Where to write. By default the first of predictions, predictions-2 and so on that is free."""
    overwrite: bool = False
    """Replace the earlier results, pictures and pre-labels in DIR, or without --out those in predictions."""
    min_score: Annotated[float | None, tyro.conf.arg(metavar="SCORE")] = None
    """The least score that is drawn, counted and labelled, in place of the model's own."""
    classes: Annotated[list[str] | None, tyro.conf.arg(metavar="NAME...")] = None
    """Look for these classes only."""
    labels: Annotated[Literal["coco", "yolo", "voc"] | None, tyro.conf.DisallowNone] = None
    """Also write the images and their boxes to DIR/labels, as a data set to correct in a labelling tool."""
    every: Annotated[int, tyro.conf.arg(metavar="N")] = 1
    """Take only every Nth frame of a video."""
    pictures: bool = True
    """Whether to write the labelled pictures and videos."""


def main(argv: Sequence[str]) -> int:
    """Predict, write the results, and print what was found."""
    arguments = tyro.cli(Arguments, args=list(argv), prog="autoassign predict")
    arguments.check(arguments.min_score)

    from autoassign_jax.inference.predictor import Predictor
    from autoassign_jax.inference.selection import checked_count
    from autoassign_jax.predict.folder import Plan, claimed_folder
    from autoassign_jax.predict.inputs import find_files
    from autoassign_jax.predict.job import Job
    from autoassign_jax.remote import require_local

    require_local(arguments.out, "--out")
    every, inputs = checked_count(arguments.every, "--every"), find_files(arguments.images)
    detector = arguments.load(arguments.model)
    predictor = Predictor(
        detector,
        min_score=arguments.min_score or 0,
        classes=arguments.classes,
        max_detections=arguments.max_detections,
    )
    min_score = detector.min_score if arguments.min_score is None else arguments.min_score
    settings = repr(dataclasses.replace(arguments, images=[], out=None, overwrite=False))
    plan = Plan(
        inputs, settings, min_score, pictures=arguments.pictures, labels=arguments.labels, every=every
    )

    with claimed_folder(arguments.out, plan, overwrite=arguments.overwrite) as folder:
        job = Job(detector, predictor, folder)
        try:
            job.run()
        except KeyboardInterrupt:
            if job.done:
                advice = "" if inputs.has_streams else " To complete it, run the same command again."
                logger.info("Stopped. What was done is kept.%s", advice)
                print(job.summary())
            raise
    require(job.done, "None of the images or videos could be read, so nothing was written.")
    print(job.summary())
    if job.failures:
        logger.error("Not everything worked: see the errors above (%d).", job.failures)
    return 2 if job.failures else 0
