"""`autoassign export`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import tyro

from autoassign_jax.cli.model_flags import ModelFlags
from autoassign_jax.errors import require


@dataclasses.dataclass(frozen=True)
class Arguments:
    """Write a trained detector for use elsewhere. docs/deployment.md shows how to run each format."""

    model: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="MODEL")]
    """A run folder, a saved model, an mmdetection .pth, a Hugging Face hub name, or coco."""
    format: Literal["stablehlo", "onnx", "mmdet"]
    """StableHLO and ONNX hold the network, decoding and NMS. mmdet is a checkpoint for mmdetection 3."""
    out: Annotated[Path, tyro.conf.arg(metavar="PATH")]
    """The file to write. StableHLO's class names go to PATH.json, and mmdetection's config to PATH.py."""
    size: Annotated[tuple[int, int] | None, tyro.conf.arg(metavar="HEIGHT WIDTH")] = None
    """The padded input of StableHLO or ONNX. Without it, the size that the model's own images had."""
    batch_size: Annotated[int | Literal["dynamic"], tyro.conf.arg(metavar="N|dynamic")] = 1
    """Images per call of StableHLO or ONNX. With dynamic, the file takes any number."""
    precision: Literal["float32", "float16", "int8"] = "float32"
    """How an ONNX file stores its weights. float16 halves its size, and int8 quarters it."""
    max_detections: Annotated[int | None, tyro.conf.arg(metavar="N")] = None
    """The detections that the file gives for an image, in place of the model's decode.max_detections."""
    data: Annotated[Path | None, tyro.conf.arg(metavar="PATH")] = None
    """A data set on whose validation split to score the ONNX file beside the model."""
    split: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None
    """Another split of that data set."""
    config: Annotated[str | None, tyro.conf.arg(metavar="FILE-or-NAME")] = None
    """The config that the model was trained with. Only a custom backbone needs it."""
    overwrite: bool = False
    """Replace PATH and its companion file if they exist."""


def main(argv: Sequence[str]) -> int:
    """Export, and print which files were written."""
    arguments = tyro.cli(Arguments, args=list(argv), prog="autoassign export")
    require(
        arguments.format == "onnx" or not arguments.data, "--data can only score an ONNX file. Leave it out."
    )
    require(arguments.data or not arguments.split, "--split names a split of --data. Give that too.")

    from autoassign_jax.cli.eval import open_split
    from autoassign_jax.evaluation.detector import evaluate
    from autoassign_jax.export.detector import checked_files, default_size, export_detector
    from autoassign_jax.formats.detect import detect
    from autoassign_jax.inference.onnx import OnnxDetector
    from autoassign_jax.inference.predictor import with_room_for

    names = "format", "size", "batch_size", "precision", "overwrite"
    options = {name: getattr(arguments, name) for name in names}
    sources = [Path(source) for source in (arguments.model, arguments.config) if source]
    checked_files(arguments.out, sources=sources, **options)  # before a model is downloaded or read
    flags = ModelFlags(config=arguments.config, max_detections=arguments.max_detections)
    flags.check(None)
    scored = arguments.data and open_split(detect(arguments.data), arguments.split, [arguments.model])[1]
    detector = flags.load(arguments.model)
    if limit := arguments.max_detections:
        detector.decode = dataclasses.replace(with_room_for(limit, detector.decode), max_detections=limit)
    before = evaluate(detector, scored).metrics["AP"] if scored else None

    files = export_detector(detector, arguments.out, **options)
    shape = ", ".join(map(str, (arguments.batch_size, *(arguments.size or default_size(detector)), 3)))
    summary = "" if arguments.format == "mmdet" else f", for images of shape ({shape})"
    print(f"Wrote {' and '.join(map(str, files))} ({files[0].stat().st_size / 1e6:.1f} MB){summary}.")
    if scored and before is not None:
        after = evaluate(OnnxDetector(files[0]), scored).metrics["AP"]
        print(f"Its AP is {after:.3f}, and the model's {before:.3f}: a change of {after - before:+.3f}.")
    return 0
