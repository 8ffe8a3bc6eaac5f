"""Exporting a detector. StableHLO and ONNX hold it as one function from padded pixels to detections."""

import contextlib
import dataclasses
import importlib.util
import itertools
import json
import logging
import numbers
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import jax
import numpy as np
from jaxtyping import Array

from autoassign_jax.config.records import to_record
from autoassign_jax.data.problems import MAX_IMAGE_PIXELS
from autoassign_jax.errors import InputError, require
from autoassign_jax.export.mmdet import export_mmdet
from autoassign_jax.files import atomic_paths
from autoassign_jax.inference.detector import Detector
from autoassign_jax.models.autoassign import AutoAssign
from autoassign_jax.models.decode import decode
from autoassign_jax.models.tensors import blank_model, fill, tensors_of
from autoassign_jax.remote import require_local
from autoassign_jax.weights.folder import INDEX, WEIGHTS_PATTERN, export_metadata

logger = logging.getLogger(__name__)

Format = Literal["stablehlo", "onnx", "mmdet"]
Precision = Literal["float32", "float16", "int8"]
BatchSize = int | Literal["dynamic"]
InputShape = tuple[int | None, int, int]
"""Images per call (None for any number), and their padded height and width."""

PLATFORMS = ("cpu", "cuda", "tpu")
_COMPANION_SUFFIXES = {"stablehlo": ".json", "mmdet": ".py"}
_NO_LOCATIONS = {"jax_traceback_in_locations_limit": 0, "jax_include_full_tracebacks_in_locations": True}
"""Without full tracebacks, JAX ignores the limit and writes one frame."""


def export_detector(
    detector: Detector,
    path: str | os.PathLike[str],
    *,
    format: Format,
    size: tuple[int, int] | None = None,
    batch_size: BatchSize = 1,
    precision: Precision = "float32",
    overwrite: bool = False,
) -> list[Path]:
    """Write a detector for use without this package, as `autoassign export` does.

    Args:
        detector: The trained model.
        path: The file to write.
        format: "stablehlo" and "onnx" hold the network, decoding and NMS. "mmdet" is a checkpoint for
            mmdetection 3.
        size: The padded height and width of the input. By default, what the model's own images had.
        batch_size: The images in each call, or "dynamic" for any number.
        precision: How an ONNX file stores its weights. "float16" halves its size, and "int8" quarters it.
        overwrite: Whether to replace files that exist. Without it, such a file raises `InputError`.

    Returns:
        The files that were written: `path`, and beside it StableHLO's metadata or mmdetection's config.

    Example:
        >>> files = export_detector(Detector.load("runs/quickstart"), "detector.pth", format="mmdet")
        >>> [file.name for file in files]
        ['detector.pth', 'detector.pth.py']
    """
    require(
        isinstance(detector, Detector),
        f"export_detector takes a Detector, not a {type(detector).__name__}.",
    )
    files = checked_files(
        path, format=format, size=size, batch_size=batch_size, precision=precision, overwrite=overwrite
    )
    if detector.decode.tile:
        logger.warning(
            "The model predicts on tiles of %d pixels, but the export takes one image as it is. Cut large "
            "images into tiles before you pass them to it, as `autoassign predict` does for an ONNX file.",
            detector.decode.tile,
        )
    height, width = size or default_size(detector)
    shape = None if batch_size == "dynamic" else int(batch_size), int(height), int(width)
    try:
        with atomic_paths(files, overwrite=overwrite) as temporaries:
            if format == "mmdet":
                export_mmdet(detector, *temporaries)
            elif format == "stablehlo":
                _export_stablehlo(detector, shape, *temporaries)
            else:
                _export_onnx(detector, shape, temporaries[0], precision)
    except OSError as error:
        raise _cannot_write(files[0], error) from error
    return files


def default_size(detector: Detector) -> tuple[int, int]:
    """The padded size of the images that it was validated on, or else what holds any landscape image."""
    training = detector.training
    is_as_trained = training and training.config.get("data", {}).get("resize") == to_record(detector.resize)
    return (training and is_as_trained and training.shape) or detector.resize.landscape_shape


def checked_files(
    path: str | os.PathLike[str],
    *,
    format: Format,
    size: tuple[int, int] | None,
    batch_size: BatchSize,
    precision: Precision,
    overwrite: bool,
    sources: Sequence[Path] = (),
) -> list[Path]:
    """The files of an export, or an `InputError` ahead of the conversion. None may be one of `sources`."""
    _check_options(format, size, batch_size)
    precisions = get_args(Precision) if format == "onnx" else ("float32",)
    require(
        precision in precisions, f"--precision of {format} must be one of {precisions}, not {precision!r}."
    )
    require_local(path, "An export's file")
    path, suffix = Path(path).expanduser(), _COMPANION_SUFFIXES.get(format)
    files = [path, Path(f"{path}{suffix}")] if suffix else [path]
    for file, source in itertools.product(files, sources):
        with contextlib.suppress(OSError):  # one of them does not exist
            require(
                not (file.is_file() and file.samefile(source.expanduser())),
                f"Writing {file} would replace the model or config that is being read. Choose another --out.",
            )
    _check_destination(files, overwrite=overwrite)
    return files


def _check_options(format: Format, size: tuple[int, int] | None, batch_size: BatchSize) -> None:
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


def _check_destination(files: list[Path], *, overwrite: bool) -> None:
    try:
        for file in files:
            require(not file.is_dir(), f"{file} is a folder. Name the file to write.")
            is_model = file.name == INDEX and any(file.parent.glob(WEIGHTS_PATTERN))
            require(
                not is_model and not (file.match(WEIGHTS_PATTERN) and file.exists()),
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


def _export_stablehlo(detector: Detector, shape: InputShape, path: Path, metadata_path: Path) -> None:
    """Write the file that `jax.export.deserialize` reads, and the metadata as JSON."""
    images, height, width = shape
    (batch,) = (images,) if images else jax.export.symbolic_shape("batch")
    function = jax.jit(_as_function(detector))
    with _without_tracebacks():
        exported = jax.export.export(function, platforms=PLATFORMS)(*_input_types(batch, height, width))
        path.write_bytes(exported.serialize())
    metadata_path.write_text(json.dumps(_metadata(detector, shape), indent=2) + "\n", encoding="utf-8")


def _export_onnx(detector: Detector, shape: InputShape, path: Path, precision: Precision) -> None:
    """Write one file, which has the metadata inside."""
    from autoassign_jax.export.onnx import finished, to_onnx  # their packages are optional
    from autoassign_jax.export.precision import with_narrow_weights

    logger.info("Converting to ONNX.")
    images, height, width = shape
    inputs = _input_types(images or 1, height, width)
    model = to_onnx(_portable(detector, "float32"), detector.resize, detector.decode, inputs)
    if precision != "float32":
        model = with_narrow_weights(model, precision)
    path.write_bytes(finished(model, _metadata(detector, shape), takes_any_batch=images is None))


def _portable(detector: Detector, dtype: Any) -> AutoAssign:
    """Other compilers know a convolution when they see one, and not when it is written as matrix products."""
    model = blank_model(
        dataclasses.replace(detector.model.config, convolution="xla", dtype=dtype), detector.resize
    )
    fill(model, tensors_of(detector.model))
    model.eval()  # a custom backbone may have dropout or batch norm
    return model


def _as_function(detector: Detector) -> Callable[..., tuple[Array, ...]]:
    """`(images, image_sizes)` to the fields of `Detections`, in a plain tuple that any process can unpack."""
    model = _portable(detector, detector.model.config.dtype)

    def detect_one(image: Array, size: Array) -> tuple[Array, ...]:
        return tuple(field[0] for field in detect(image[None], size[None]))

    def detect(images: Array, image_sizes: Array) -> tuple[Array, ...]:
        if jax.export.is_symbolic_dim(images.shape[0]):  # a network's own code may need a number
            return jax.vmap(detect_one)(images, image_sizes)
        return tuple(decode(model(images, image_sizes), image_sizes, detector.decode))

    return detect


def _input_types(batch: Any, height: int, width: int) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    images = jax.ShapeDtypeStruct((batch, height, width, 3), np.uint8)
    return images, jax.ShapeDtypeStruct((batch, 2), np.int32)


def _metadata(detector: Detector, shape: InputShape) -> dict[str, Any]:
    return export_metadata(vars(detector)) | {"input_shape": [*shape, 3]}


@contextlib.contextmanager
def _without_tracebacks() -> Iterator[None]:
    """JAX notes the source lines behind each operation, and their paths name the user's folders."""
    before = {name: getattr(jax.config, name) for name in _NO_LOCATIONS}
    for name, value in _NO_LOCATIONS.items():
        jax.config.update(name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
