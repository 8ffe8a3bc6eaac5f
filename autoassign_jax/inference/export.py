"""The detector as one function from padded pixels to detections, and its export as StableHLO."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from autoassign_jax.config.records import to_record
from autoassign_jax.files import atomic_path, write_text
from autoassign_jax.inference.decode import decode
from autoassign_jax.weights.saved import SavedModel
from autoassign_jax.weights.tensors import blank_model, fill, tensors_of

FORMAT_VERSION = 1
PLATFORMS = ("cpu", "cuda", "tpu")
INPUT_NAMES = ("images", "image_sizes")

InputShape = tuple[int, int, int]
"""Images per call, and their padded height and width."""


def detection_function(saved: SavedModel, *, dtype: Any = None) -> Callable[..., tuple[Array, ...]]:
    """`(images, image_sizes)` to the fields of `Detections`, in a plain tuple that any process can unpack."""
    config = saved.model.config
    # Other compilers know a convolution when they see one, and not when it is written as matrix products.
    model = blank_model(dataclasses.replace(config, convolution="xla", dtype=dtype or config.dtype))
    fill(model, tensors_of(saved.model))
    model.eval()  # a custom backbone may have dropout or batch norm

    def detect(images: Array, image_sizes: Array) -> tuple[Array, ...]:
        return tuple(decode(model(images, image_sizes), image_sizes, saved.decode))

    return detect


def input_types(shape: InputShape) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    """The arguments of `detection_function`."""
    return jax.ShapeDtypeStruct((*shape, 3), np.uint8), jax.ShapeDtypeStruct((shape[0], 2), np.int32)


def metadata(saved: SavedModel, shape: InputShape) -> dict[str, Any]:
    """What it takes to prepare an exported model's input, and to read its output."""
    about = saved.description
    return {
        "format_version": FORMAT_VERSION,
        "input_shape": [*shape, 3],
        "class_names": about.class_names,
        "category_ids": about.category_ids,
        "resize": to_record(about.resize),
        "decode": to_record(about.decode),
    }


def export_stablehlo(saved: SavedModel, shape: InputShape, path: Path, metadata_path: Path) -> None:
    """Write the file that `jax.export.deserialize` reads, and the metadata as JSON."""
    exported = jax.export.export(jax.jit(detection_function(saved)), platforms=PLATFORMS)(*input_types(shape))
    with atomic_path(path) as temporary:
        temporary.write_bytes(exported.serialize())
        write_text(metadata_path, json.dumps(metadata(saved, shape), indent=2) + "\n")
