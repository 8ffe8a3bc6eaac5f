"""The only place that imports TFDS and array-record, so that everything else works without them."""

import importlib
import os
from typing import Any

from autoassign_jax.errors import InputError

_PYTHONS = "Python 3.11 to 3.14"
"""Those that array-record has wheels for. TFDS depends on it."""


def import_tfds() -> Any:
    """TFDS, kept from asking Google Cloud Storage and the cloud's metadata address for anything."""
    os.environ["NO_GCE_CHECK"] = "true"
    tfds = _import("tensorflow_datasets", f"`pip install .` brings it with {_PYTHONS} only.")
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    return tfds


def import_example_class() -> Any:
    """The protocol buffer that a record holds: TFDS's own copy of `tf.train.Example`."""
    import_tfds()
    return importlib.import_module("tensorflow_datasets.proto").tf_example_pb2.Example


def import_array_record() -> Any:
    """The module with `ArrayRecordReader` and `ArrayRecordWriter`."""
    return _import(
        "array_record.python.array_record_module",
        f"It exists for Linux and Apple silicon only (on Windows, use WSL), with {_PYTHONS}.",
    )


def _import(module: str, remedy: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0].replace("_", "-")
        raise InputError(
            f"Preparing COCO and reading a TFDS directory need {package}, which cannot be imported "
            f"({error}). {remedy} Use such an environment, or give the folder of COCO's unpacked JSON files "
            "and images as --data, which needs neither TFDS nor preparing."
        ) from error
