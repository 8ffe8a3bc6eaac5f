"""`autoassign export`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import tyro


@dataclasses.dataclass(frozen=True)
class Arguments:
    """Write a trained detector for use elsewhere. docs/export.md shows how to run each format."""

    model: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="MODEL")]
    """A run folder, a saved model, an mmdetection .pth, a Hugging Face hub name, or coco."""
    format: Literal["stablehlo", "onnx", "mmdet"]
    """StableHLO and ONNX hold the network, decoding and NMS. mmdet is a checkpoint for mmdetection 3."""
    out: Annotated[Path, tyro.conf.arg(metavar="PATH")]
    """The file to write. StableHLO's class names go to PATH.json, and mmdetection's config to PATH.py."""
    size: Annotated[tuple[int, int] | None, tyro.conf.arg(metavar="HEIGHT WIDTH")] = None
    """The padded input of StableHLO or ONNX. Without it, what holds any landscape image once resized."""
    batch_size: Annotated[int | Literal["dynamic"], tyro.conf.arg(metavar="N|dynamic")] = 1
    """Images per call of StableHLO or ONNX. With dynamic, the file takes any number."""
    config: Annotated[str | None, tyro.conf.arg(metavar="FILE-or-NAME")] = None
    """The config that the model was trained with. Only a custom backbone needs it."""
    overwrite: bool = False
    """Replace PATH and its companion file if they exist."""


def main(argv: Sequence[str]) -> int:
    """Export, and print which files were written."""
    arguments = tyro.cli(Arguments, args=list(argv), prog="autoassign export")

    from autoassign_jax.export.detector import checked_files, export_detector
    from autoassign_jax.inference.detector import Detector
    from autoassign_jax.training.config_files import load_config

    options = {name: getattr(arguments, name) for name in ("format", "size", "batch_size", "overwrite")}
    sources = [Path(source) for source in (arguments.model, arguments.config) if source]
    checked_files(arguments.out, sources=sources, **options)  # before a model is downloaded or read
    config = load_config(arguments.config) if arguments.config else None
    detector = Detector.load(arguments.model, config=config)
    files = export_detector(detector, arguments.out, **options)
    size = arguments.size or detector.resize.landscape_shape
    shape = ", ".join(map(str, (arguments.batch_size, *size, 3)))
    summary = "" if arguments.format == "mmdet" else f", for images of shape ({shape})"
    print(f"Wrote {' and '.join(map(str, files))}{summary}.")
    return 0
