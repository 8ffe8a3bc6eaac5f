"""Exporting a detector in any of the formats."""

import importlib.util
import logging
import numbers
import os
import tempfile
from pathlib import Path
from typing import Literal, get_args

from autoassign_jax.data.limits import MAX_IMAGE_PIXELS
from autoassign_jax.errors import InputError, require
from autoassign_jax.export.stablehlo import export_stablehlo
from autoassign_jax.files import atomic_paths
from autoassign_jax.mmdet.export import export_mmdet
from autoassign_jax.models.saved import SavedModel
from autoassign_jax.remote import require_local

logger = logging.getLogger(__name__)

Format = Literal["stablehlo", "onnx", "mmdet"]
BatchSize = int | Literal["dynamic"]
_COMPANION_SUFFIXES = {"stablehlo": ".json", "mmdet": ".py"}


def export_detector(
    detector: SavedModel,
    path: str | os.PathLike[str],
    *,
    format: Format,
    size: tuple[int, int] | None = None,
    batch_size: BatchSize = 1,
    overwrite: bool = False,
) -> list[Path]:
    """Write a detector for use without this package, as `autoassign export` does.

    Args:
        detector: The trained model.
        path: The file to write.
        format: "stablehlo" and "onnx" hold the network, decoding and NMS. "mmdet" is a checkpoint for
            mmdetection 3.
        size: The padded height and width of the input. By default, what holds any resized landscape image.
        batch_size: The images in each call, or "dynamic" for any number.
        overwrite: Whether to replace files that exist. Without it, such a file raises `InputError`.

    Returns:
        The files that were written: `path`, and beside it StableHLO's metadata or mmdetection's config.

    Example:
        >>> files = export_detector(Detector.load("runs/quickstart"), "detector.pth", format="mmdet")
        >>> [file.name for file in files]
        ['detector.pth', 'detector.pth.py']
    """
    require(
        isinstance(detector, SavedModel),
        f"export_detector takes a Detector, not a {type(detector).__name__}.",
    )
    check_options(format, size, batch_size)
    files = files_of(Path(path).expanduser(), format)
    check_destination(files, overwrite=overwrite)
    if detector.decode.tile:
        logger.warning(
            "The model predicts on tiles of %d pixels, but the export takes one image as it is. Cut large "
            "images into tiles before you pass them to it.",
            detector.decode.tile,
        )
    height, width = size or detector.resize.landscape_shape
    shape = None if batch_size == "dynamic" else int(batch_size), int(height), int(width)
    try:
        with atomic_paths(files, overwrite=overwrite) as temporaries:
            if format == "mmdet":
                export_mmdet(detector, *temporaries)
            elif format == "stablehlo":
                export_stablehlo(detector, shape, *temporaries)
            else:
                from autoassign_jax.export.onnx import export_onnx

                logger.info("Converting to ONNX. This can take a minute or two.")
                export_onnx(detector, shape, *temporaries)
    except OSError as error:
        raise _cannot_write(files[0], error) from error
    return files


def files_of(path: Path, format: Format) -> list[Path]:
    suffix = _COMPANION_SUFFIXES.get(format)
    return [path, Path(f"{path}{suffix}")] if suffix else [path]


def check_options(format: Format, size: tuple[int, int] | None, batch_size: BatchSize) -> None:
    require(format in get_args(Format), f"The format must be one of {get_args(Format)}, not {format!r}.")
    sides = (1, 1) if size is None else size
    require(
        isinstance(sides, tuple | list) and len(sides) == 2,
        f"The size is a height and a width, not {size!r}.",
    )
    height, width, images = *sides, 1 if batch_size == "dynamic" else batch_size
    require(
        all(isinstance(x, numbers.Integral) and x >= 1 for x in (height, width, images))
        and height * width * images <= MAX_IMAGE_PIXELS,
        "--size and --batch-size must be whole numbers of at least 1, and make at most "
        f'{MAX_IMAGE_PIXELS:,} pixels per call. The batch size may also be "dynamic".',
    )
    require(
        format != "mmdet" or (size, batch_size) == (None, 1),
        "An mmdetection checkpoint takes any input: leave out --size and --batch-size.",
    )
    require(
        format != "onnx" or all(map(importlib.util.find_spec, ("jax2onnx", "onnxruntime"))),
        "The export as ONNX needs more packages: pip install jax2onnx onnxruntime",
    )


def check_destination(files: list[Path], *, overwrite: bool) -> None:
    """Better to hear now than after the conversion."""
    require_local(files[0], "An export's file")
    try:
        for file in files:
            require(not file.is_dir(), f"{file} is a folder. Name the file to write.")
            is_model = file.name == "model.json" and any(file.parent.glob("weights-*.safetensors"))
            require(
                not is_model and not (file.match("weights-*.safetensors") and file.exists()),
                f"Writing {file} would replace the model that is saved there. Choose another --out.",
            )
        existing = [str(file) for file in files if os.path.lexists(file)]
        require(
            overwrite or not existing,
            f"The export would replace {' and '.join(existing)}. Choose another --out, or pass --overwrite "
            "(overwrite=True in Python).",
        )
        folder = next(parent for parent in files[0].absolute().parents if parent.exists())
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise _cannot_write(files[0], error) from error


def _cannot_write(path: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write {path}: {error.strerror}. Choose another --out.")
