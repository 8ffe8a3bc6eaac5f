"""`autoassign eval`."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import tyro

from autoassign_jax.cli.model_flags import ModelFlags
from autoassign_jax.config.data import BoxFormat
from autoassign_jax.errors import require

if TYPE_CHECKING:
    from autoassign_jax.data.dataset import Dataset
    from autoassign_jax.evaluation.metrics import Evaluation
    from autoassign_jax.formats.splits import Catalog
    from autoassign_jax.inference.detector import Detector

logger = logging.getLogger(__name__)

_FORMATS_WITH_IDS = ("COCO JSON", "TFDS")

ResultsFormat = Literal[
    "xywh", "xyxy", "cxcywh", "yxyx", "xywh-fractions", "xyxy-fractions", "cxcywh-fractions", "yxyx-fractions"
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments(ModelFlags):
    """Score models or results files on a data set: COCO's mAP and recall, and the AP of each class.

    Several are set side by side. An image that cannot be read is reported and counts as missed; the exit
    status is then 2.
    """

    models: Annotated[tyro.conf.Positional[list[Path]], tyro.conf.arg(metavar="MODEL...")]
    """A run folder, a saved model, an .onnx or .pth file, a hub name, coco, or COCO results as .json."""
    data: Annotated[Path, tyro.conf.arg(metavar="PATH")]
    """A TFDS directory, a data set's folder or its annotation file."""
    split: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None
    """Without it, the validation split, or else the test split, or else the only one."""
    images: Annotated[Path | None, tyro.conf.arg(metavar="DIR")] = None
    """The image folder, where it cannot be found."""
    box_format: Annotated[BoxFormat | None, tyro.conf.DisallowNone] = None
    """What a box's four numbers are, in a data set whose files do not say."""
    report: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None
    """Write an HTML page on why the model fails, with pictures. It implies --errors."""
    errors: tyro.conf.FlagCreatePairsOff[bool] = False
    """Also print the AP lost to each kind of error, each class's precision and recall, and the confusions."""
    min_score: Annotated[float | None, tyro.conf.arg(metavar="SCORE")] = None
    """The threshold of that analysis. Without it, the model's own, or a results file's best."""
    match_ids: tyro.conf.FlagCreatePairsOff[bool] = False
    """Match classes by their category ids, not by their names."""
    image_ids: Annotated[Literal["data", "names"] | None, tyro.conf.DisallowNone] = None
    """What a results file's image_id is: the data set's own id, or the image's file name or its number."""
    class_ids: Annotated[Literal["data", "from-0", "from-1"] | None, tyro.conf.DisallowNone] = None
    """What a results file's category_id is: the data set's own id, or the class's place from 0 or from 1."""
    results_format: Annotated[
        ResultsFormat | None, tyro.conf.DisallowNone, tyro.conf.arg(metavar="FORMAT")
    ] = None
    """What a results file's bbox is: xywh (COCO's), xyxy, cxcywh or yxyx, with -fractions if normalised."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print JSON."""


def main(argv: Sequence[str]) -> int:
    """Evaluate, and print the figures as fractions."""
    arguments = tyro.cli(Arguments, args=list(argv), prog="autoassign eval")
    arguments.check(arguments.min_score)
    require(arguments.models, "Give a model or a results file to score.")
    if arguments.report:
        _check_report(arguments.report)

    from autoassign_jax.cli import eval_output as output
    from autoassign_jax.evaluation.detector import renamed_as_in_training
    from autoassign_jax.formats.detect import detect

    source = detect(arguments.data, arguments.images, arguments.box_format)
    split, dataset = open_split(source, arguments.split, arguments.models)
    # All are loaded first, so that a mistyped name is heard of at once.
    detectors = {model: arguments.load(model) for model in arguments.models if not _is_results(model)}
    dataset = renamed_as_in_training(dataset, detectors.values())
    outcomes = []
    for model in arguments.models:
        if len(arguments.models) > 1:
            logger.info("Scoring %s.", model)
        if model in detectors:
            outcomes.append(output.Outcome(model, *_score_detector(detectors[model], dataset, arguments)))
        else:
            outcomes.append(output.Outcome(model, _score_results(model, source, dataset, arguments), []))

    with_errors = bool(arguments.errors or arguments.report)
    if arguments.json:
        output.print_json(outcomes, split, with_errors=with_errors)
    else:
        output.print_text(outcomes, with_errors=with_errors)
    if arguments.report:
        output.save_report(arguments.report.expanduser(), dataset, outcomes)
    return 2 if any(outcome.unreadable for outcome in outcomes) else 0


def _check_report(path: Path) -> None:
    """Better to hear now than after the last image."""
    from autoassign_jax.remote import require_local

    require_local(path, "--report")
    is_page = path.suffix.lower() in (".html", ".htm") and not path.expanduser().is_dir()
    require(
        is_page or not path.expanduser().exists(),
        f"{path} exists and is no HTML file, so it is left alone. Name one such as report.html.",
    )


def _is_results(path: Path) -> bool:
    from autoassign_jax.weights.folder import INDEX

    return path.suffix.lower() == ".json" and path.name != INDEX


def open_split(source: "Catalog", name: str | None, models: Sequence[Path]) -> tuple[str, "Dataset"]:
    """The name and the images of the split to evaluate on."""
    from autoassign_jax.data.problems import raise_errors, summarize
    from autoassign_jax.evaluation.metrics import is_federated

    chosen = [] if name is None else [source.find(name)]
    held_out = chosen or source.of_kind("val") or source.of_kind("test")
    split, *others = held_out or source.splits
    listed = ", ".join(map(repr, source.splits))
    require(not others, f"Choose the split to evaluate with --split: {source.path} has {listed}.")
    dataset = source.splits[split]()
    raise_errors(dataset.problems)
    for paragraph in summarize(dataset.problems):
        logger.warning("%s", paragraph)
    if not held_out and not all(map(_is_results, models)):
        dataset = _without_training_images(dataset, split, models)
    require(
        _has_boxes(dataset),
        f"The split {split!r} of {source.path} has no boxes to score against. Choose another with --split.",
    )
    logger.info("Evaluating on the %d images of the split %r.", len(dataset), split)
    if is_federated(dataset):
        logger.info("It is federated, so a class counts only in the images searched for it, as in LVIS.")
    return split, dataset


def _without_training_images(dataset: "Dataset", split: str, models: Sequence[Path]) -> "Dataset":
    """The only split of a data set, less what the runs trained on; or all of it, with a warning."""
    trained = _trained_places(dataset, models)
    unseen = dataset.select(place for place in range(len(dataset)) if place not in (trained or ()))
    if trained is None or not _has_boxes(unseen):
        logger.warning(
            "There is no validation split, so all of %r is evaluated. If the model was trained on these "
            "images, the AP says nothing about new ones.",
            split,
        )
        return dataset
    if trained:
        logger.info(
            "The %d images that were trained on are left out. --split %s keeps them.", len(trained), split
        )
    return unseen


def _trained_places(dataset: "Dataset", models: Sequence[Path]) -> set[int] | None:
    """Where the images are that any of the models was trained on. None unless all are runs that tell."""
    from autoassign_jax.data.checks import scan_images
    from autoassign_jax.data.dataset import path_of
    from autoassign_jax.data.problems import Problems
    from autoassign_jax.training.store import trained_fingerprints

    fingerprints: set[str] = set()
    for model in models:
        own = trained_fingerprints(model)
        if own is None:
            return None
        fingerprints |= own
    readable = scan_images(dataset, Problems())
    paths = {
        path_of(sample) for sample in readable if sample.look and sample.look.fingerprint in fingerprints
    }
    return {at for at, sample in enumerate(dataset) if path_of(sample) in paths}


def _has_boxes(dataset: "Dataset") -> bool:
    return any(len(sample.labels) for sample in dataset)


def _score_detector(
    detector: "Detector", dataset: "Dataset", arguments: Arguments
) -> tuple["Evaluation", list[str]]:
    """The evaluation, and the names of the images that could not be read."""
    from autoassign_jax.evaluation.classes import labels_by_id, labels_by_name
    from autoassign_jax.evaluation.detector import predict_and_score

    match_classes = labels_by_id if arguments.match_ids else labels_by_name
    labels = match_classes(detector.class_names, detector.category_ids, dataset)
    evaluation, unreadable = predict_and_score(
        detector, dataset, labels, min_score=arguments.min_score, max_detections=arguments.max_detections
    )
    for place, reason in sorted(unreadable.items()):
        logger.error("Cannot read %r, so its objects count as missed: %s", dataset[place].name, reason)
    return evaluation, [dataset[place].name for place in sorted(unreadable)]


def _score_results(path: Path, source: "Catalog", dataset: "Dataset", arguments: Arguments) -> "Evaluation":
    from autoassign_jax.evaluation.metrics import score
    from autoassign_jax.evaluation.results import Reading, read_results

    if (arguments.tile, arguments.size, arguments.class_agnostic) != (None, None, None):
        logger.warning("--tile, --size and --class-agnostic do not change the results in %s.", path)
    class_ids = arguments.class_ids or ("data" if arguments.match_ids else None)
    reading = Reading(arguments.image_ids, class_ids, arguments.results_format)
    has_own_ids = source.format in _FORMATS_WITH_IDS
    predictions = read_results(path.expanduser(), dataset, reading, has_own_ids=has_own_ids)
    return score(dataset, predictions, max_detections=arguments.max_detections, min_score=arguments.min_score)
