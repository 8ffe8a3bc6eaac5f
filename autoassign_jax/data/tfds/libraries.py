"""The only place that imports TFDS and array-record, so that everything else works without them."""

import importlib
import os
from typing import Any

from autoassign_jax.errors import InputError


def import_tfds() -> Any:
    """TFDS, kept from asking Google Cloud Storage and the cloud's metadata address for anything."""
    os.environ["NO_GCE_CHECK"] = "true"
    tfds = _import("tensorflow_datasets", "Install it with: pip install tensorflow-datasets.")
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
        "It exists for Linux and Apple silicon only (on Windows, use WSL): pip install array-record.",
    )


def _import(module: str, remedy: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0].replace("_", "-")
        raise InputError(
            f"This TFDS directory needs {package}, which cannot be imported ({error}). {remedy} "
            "COCO's JSON files and image folders are read without it: give their folder as --data."
        ) from error
