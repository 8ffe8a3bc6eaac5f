"""`autoassign eval`."""

import dataclasses
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import tyro

from autoassign_jax.cli.model_flags import ModelFlags
from autoassign_jax.config.data import BoxFormat
from autoassign_jax.errors import InputError, require

if TYPE_CHECKING:
    from autoassign_jax.data.dataset import Dataset
    from autoassign_jax.evaluation.detector import Predicted
    from autoassign_jax.evaluation.metrics import Evaluation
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
    """A run folder, a saved model, an mmdetection .pth, a hub name, coco, or COCO results as .json."""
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
    _check_report(arguments.report)

    from autoassign_jax.cli.eval_tables import print_figures

    split, dataset, has_own_ids = _open_split(
        arguments, needs_pixels=not all(map(_is_results, arguments.models))
    )
    # All are loaded first, so that a mistyped name is heard of at once.
    detectors = {model: arguments.load(model) for model in arguments.models if not _is_results(model)}
    results = []
    for model in arguments.models:
        if len(arguments.models) > 1:
            logger.info("Scoring %s.", model)
        if model in detectors:
            results.append(_score_detector(detectors[model], dataset, arguments))
        else:
            results.append(_score_results(model, dataset, arguments, has_own_ids=has_own_ids))
    names, errors = list(map(str, arguments.models)), bool(arguments.errors or arguments.report)
    if arguments.json:
        records = [_record(*result, dataset, split=split, errors=errors) for result in results]
        named = [{"model": name, **record} for name, record in zip(names, records, strict=True)]
        print(json.dumps(named if len(records) > 1 else records[0]))
    else:
        print_figures(names, [evaluation for evaluation, _ in results], errors=errors)
    if arguments.report:
        _write_report(arguments.report.expanduser(), dataset, names, results)
    return 2 if any(predicted.unreadable for _, predicted in results) else 0


def _is_results(path: Path) -> bool:
    from autoassign_jax.weights.folder import INDEX

    return path.suffix.lower() == ".json" and path.name != INDEX


def _score_detector(
    detector: "Detector", dataset: "Dataset", arguments: Arguments
) -> tuple["Evaluation", "Predicted"]:
    from autoassign_jax.evaluation.detector import evaluate_matched

    min_score = detector.min_score if arguments.min_score is None else arguments.min_score
    evaluation, predicted = evaluate_matched(
        detector, dataset, by_id=arguments.match_ids, min_score=min_score
    )
    for place, reason in sorted(predicted.unreadable.items()):
        logger.error("Cannot read %r, so its objects count as missed: %s", dataset[place].name, reason)
    return evaluation, predicted


def _score_results(
    model: Path, dataset: "Dataset", arguments: Arguments, *, has_own_ids: bool
) -> tuple["Evaluation", "Predicted"]:
    from autoassign_jax.evaluation.detector import Predicted
    from autoassign_jax.evaluation.metrics import score, warn_if_cut
    from autoassign_jax.evaluation.result_ids import as_predictions
    from autoassign_jax.evaluation.results_file import read_results

    if (arguments.tile, arguments.size, arguments.class_agnostic) != (None, None, None):
        logger.warning("--tile, --size and --class-agnostic do not change the results in %s.", model)
    predictions = as_predictions(
        dataset,
        read_results(model.expanduser()),
        has_own_ids=has_own_ids,
        image_ids=arguments.image_ids,
        class_ids=arguments.class_ids,
        classes_by_id=arguments.match_ids,
        box_format=arguments.results_format,
    )
    warn_if_cut(dataset, predictions)
    evaluation = score(
        dataset, predictions, max_detections=arguments.max_detections, min_score=arguments.min_score
    )
    return evaluation, Predicted(predictions, {})


def _record(
    evaluation: "Evaluation", predicted: "Predicted", dataset: "Dataset", *, split: str, errors: bool
) -> dict[str, object]:
    return {
        **evaluation.metrics,
        "ap_per_class": evaluation.ap_per_class,
        "max_detections": evaluation.max_detections,
        "split": split,
        "images": len(predicted.predictions),
        "unreadable": [dataset[place].name for place in sorted(predicted.unreadable)],
        **({"errors": evaluation.errors} if errors else {}),
    }


def _check_report(path: Path | None) -> None:
    """Better to hear now than after the last image."""
    from autoassign_jax.remote import require_local

    require_local(path, "--report")
    if path is not None:
        is_page = path.suffix.lower() in (".html", ".htm")
        require(
            not path.expanduser().is_dir() and (is_page or not path.expanduser().exists()),
            f"{path} exists and is no HTML file, so it is left alone. Name one such as report.html.",
        )


def _shortest_endings(paths: Sequence[str]) -> list[str]:
    """Names that tell the models apart without their folders, since a report is passed on."""
    parts = [Path(path).parts for path in paths]
    for length in range(1, max(map(len, parts)) + 1):
        endings = ["/".join(own[-length:]) for own in parts]
        if len(set(endings)) == len(set(parts)):
            return endings
    return list(paths)


def _write_report(
    path: Path, dataset: "Dataset", names: Sequence[str], results: Sequence[tuple["Evaluation", "Predicted"]]
) -> None:
    from autoassign_jax.viz.report import Scored, write_report

    models = [
        Scored(name, predicted.predictions, evaluation)
        for name, (evaluation, predicted) in zip(_shortest_endings(names), results, strict=True)
    ]
    note = ", in place of the earlier one" if path.exists() else ""
    try:
        write_report(path, dataset, models)
    except OSError as error:
        raise InputError(
            f"Cannot write the report {path}: {error.strerror}. Choose another --report."
        ) from error
    logger.info("Wrote the report %s%s.", path, note)


def _unseen(dataset: "Dataset", split: str, models: Sequence[Path]) -> "Dataset":
    """A data set without a validation split, less the images that the models' runs were trained on."""
    from autoassign_jax.data.dataset import path_of
    from autoassign_jax.data.problems import Problems
    from autoassign_jax.data.scan import scan_images
    from autoassign_jax.remote import place
    from autoassign_jax.training.run_folder import run_of, stored_sides

    runs = [stored_sides(run_of(place(model))) for model in models]
    known = [sides for sides in runs if sides is not None]
    if len(known) == len(runs):
        trained = {key for sides in known for key in sides if sides[key] == "train"}
        seen = {
            path_of(x) for x in scan_images(dataset, Problems()) if x.look and x.look.fingerprint in trained
        }
        unseen = dataset.select(at for at, sample in enumerate(dataset) if path_of(sample) not in seen)
        if any(len(sample.labels) for sample in unseen):
            if seen:
                logger.info(
                    "The %d images that were trained on are left out. --split %s keeps them.",
                    len(seen),
                    split,
                )
            return unseen
    logger.warning(
        "There is no validation split, so all of %r is evaluated. If the model was trained on these images, "
        "the AP says nothing about new ones.",
        split,
    )
    return dataset


def _open_split(arguments: Arguments, *, needs_pixels: bool) -> tuple[str, "Dataset", bool]:
    """The split's name, its images, and whether their format gives them ids of their own."""
    from autoassign_jax.data.formats.detect import detect
    from autoassign_jax.data.problems import raise_errors, summarize
    from autoassign_jax.evaluation.metrics import is_federated

    source = detect(arguments.data, arguments.images, arguments.box_format)
    held_out = source.of_kind("val") or source.of_kind("test")
    if arguments.split is not None:
        split = source.find(arguments.split)
    else:
        split, *others = held_out or source.splits
        listed = ", ".join(map(repr, source.splits))
        require(not others, f"Choose the split to evaluate with --split: {source.path} has {listed}.")
    dataset = source.splits[split]()
    raise_errors(dataset.problems)
    if needs_pixels and not (arguments.split or held_out):
        dataset = _unseen(dataset, split, arguments.models)
    for paragraph in summarize(dataset.problems):
        logger.warning("%s", paragraph)
    require(
        any(len(sample.labels) for sample in dataset),
        f"The split {split!r} of {source.path} has no boxes to score against. Choose another with --split.",
    )
    logger.info("Evaluating on the %d images of the split %r.", len(dataset), split)
    if is_federated(dataset):
        logger.info(
            "It is federated, so a class counts only in the images that were searched for it, as in LVIS."
        )
    return split, dataset, source.format in _FORMATS_WITH_IDS
