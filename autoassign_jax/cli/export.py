"""`autoassign export`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import tyro

from autoassign_jax.errors import require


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

    from autoassign_jax.config.files import load_config
    from autoassign_jax.export.detector import check_destination, check_options, export_detector, files_of
    from autoassign_jax.weights.load import load_model

    kind, size, batch_size = arguments.format, arguments.size, arguments.batch_size
    check_options(kind, size, batch_size)
    files = files_of(arguments.out.expanduser(), kind)
    for what, source in (("model that is being exported", arguments.model), ("config", arguments.config)):
        for file in files:
            require(
                source is None or not _is_same_file(file, Path(source).expanduser()),
                f"Writing {file} would replace the {what}. Choose another --out.",
            )
    check_destination(files, overwrite=arguments.overwrite)
    saved = load_model(arguments.model, config=load_config(arguments.config) if arguments.config else None)
    export_detector(
        saved, files[0], format=kind, size=size, batch_size=batch_size, overwrite=arguments.overwrite
    )
    shape = ", ".join(map(str, (batch_size, *(size or saved.resize.landscape_shape), 3)))
    summary = "" if kind == "mmdet" else f", for images of shape ({shape})"
    print(f"Wrote {' and '.join(map(str, files))}{summary}.")
    return 0


def _is_same_file(first: Path, second: Path) -> bool:
    try:
        return first.is_file() and first.samefile(second)
    except OSError:
        return False
