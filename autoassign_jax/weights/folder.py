"""The saved-model folder: model.json, and the safetensors file that it names. See docs/file-formats.md.

The tensors' file is named after its hash. New weights therefore go beside the old ones, and replacing
model.json switches from one whole model to the other, whenever the process is killed.
"""

import contextlib
import dataclasses
import hashlib
import json
import re
import shutil
import uuid
from pathlib import Path
from typing import Any

import safetensors.numpy

from autoassign_jax.config.data import ResizeConfig
from autoassign_jax.config.model import DecodeConfig, ModelConfig
from autoassign_jax.config.records import from_record, to_record, with_fields
from autoassign_jax.errors import InputError, require
from autoassign_jax.files import atomic_path, locked, write_text
from autoassign_jax.models.autoassign import AutoAssign
from autoassign_jax.weights.description import Description
from autoassign_jax.weights.tensors import (
    Tensors,
    blank_model,
    check_fit,
    fill,
    read_safetensors,
    shapes_of,
)

FORMAT, FORMAT_VERSION = "autoassign-jax model", 1
INDEX = "model.json"
_LOCK = ".lock"
_WEIGHTS = re.compile(r"weights-([0-9a-f]{16})\.safetensors")
_UNFINISHED = re.compile(r"\.[0-9a-f]{8}\.tmp\.(json|safetensors)")


def write_folder(path: Path, tensors: Tensors, description: Description) -> None:
    """Make `path` a saved model, or replace the one that is there."""
    record = {"format": FORMAT, "format_version": FORMAT_VERSION, **to_record(description)}
    backbone = record["architecture"]["backbone"]
    if "://" in (backbone["weights"] or ""):  # models are passed on, and a URL may hold a password or token
        backbone["weights"] = re.sub(r"(?<=//)[^/]*@|\?[^#]*", "", backbone["weights"])
    try:
        if path.exists():
            require(
                _is_replaceable(path),
                f"{path} exists and is not a saved model, so it is left alone. Choose a new or empty folder.",
            )
            with locked(path / _LOCK):
                _write(path, tensors, record)
            return
        staging = path.with_name(f".{uuid.uuid4().hex[:8]}.tmp")
        try:
            _write(staging, tensors, record)
            staging.rename(path)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise InputError(f"Cannot save the model in {path}: {error.strerror or error}.") from error


def read_folder(path: Path, given: ModelConfig | None) -> tuple[AutoAssign, Description]:
    """The saved model in `path`. `given` brings a custom backbone's code, and how to compute."""
    try:
        record = _read_index(path)
        description = _description(record, given)
        named = _WEIGHTS.fullmatch(str(record.get("weights")))
        if named is None:
            raise InputError('"weights" must name a file weights-HASH.safetensors.')
    except InputError as error:
        raise InputError(f"Cannot load {path / INDEX}: {error}") from None
    file = path / named[0]
    require(file.is_file(), f"{file} is missing. Copy the whole folder of a saved model.")
    tensors = read_safetensors(file)
    model = blank_model(description.architecture)
    check_fit(tensors, shapes_of(model), f"{file} does not fit the architecture in {INDEX}.")
    with file.open("rb") as stream:
        intact = hashlib.file_digest(stream, "sha256").hexdigest().startswith(named[1])
    require(intact, f"{file} is damaged: its SHA-256 does not start as its name says. Copy it again.")
    fill(model, tensors)
    return model, description


def _write(folder: Path, tensors: Tensors, record: dict[str, Any]) -> None:
    data = safetensors.numpy.save(tensors)
    name = f"weights-{hashlib.sha256(data).hexdigest()[:16]}.safetensors"
    with atomic_path(folder / name) as temporary:
        temporary.write_bytes(data)
    write_text(folder / INDEX, json.dumps(record | {"weights": name}, indent=2) + "\n")
    for file in folder.iterdir():
        if file.name != name and _is_weights_or_leftover(file):
            file.unlink()


def _is_weights_or_leftover(file: Path) -> bool:
    return bool(_WEIGHTS.fullmatch(file.name) or _UNFINISHED.fullmatch(file.name))


def _is_replaceable(path: Path) -> bool:
    if not path.is_dir():
        return False
    if (path / INDEX).exists():
        with contextlib.suppress(InputError):
            return bool(_read_index(path))
        return any(_WEIGHTS.fullmatch(file.name) for file in path.iterdir())  # ours, but damaged
    return all(file.name == _LOCK or _is_weights_or_leftover(file) for file in path.iterdir())


def _read_index(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / INDEX).read_bytes())
    except OSError as error:
        raise InputError(f"{error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not valid JSON ({error}). Copy it again.") from None
    require(isinstance(record, dict) and record.get("format") == FORMAT, "autoassign-jax did not write it.")
    return record


def _description(record: dict[str, Any], given: ModelConfig | None) -> Description:
    version = record.get("format_version")
    require(
        version == FORMAT_VERSION,
        f"it has format version {version!r}, and this autoassign-jax reads version {FORMAT_VERSION}. "
        "Upgrade autoassign-jax.",
    )
    for field in dataclasses.fields(Description):
        kind, wording = (dict, "an object") if dataclasses.is_dataclass(field.type) else (list, "a list")
        require(isinstance(record.get(field.name), kind), f'"{field.name}" must be {wording}.')
    return Description(
        architecture=_architecture(record["architecture"], given),
        class_names=tuple(record["class_names"]),
        category_ids=tuple(record["category_ids"]),
        resize=from_record(ResizeConfig, record["resize"]),
        decode=from_record(DecodeConfig, record["decode"]),
    )


def _architecture(record: dict[str, Any], given: ModelConfig | None) -> ModelConfig:
    backbone = record.get("backbone")
    build_name = backbone.pop("build", None) if isinstance(backbone, dict) else None
    config = from_record(ModelConfig, record)
    if build_name is not None:
        build = given and given.backbone.build
        require(
            build,
            f"its backbone is built by {build_name!r}, and code is never imported from a model. Give the "
            "config that defines it: Detector.load(path, config=load_config(FILE)), or --config FILE.",
        )
        config = with_fields(config, {"backbone.build": build})
    return dataclasses.replace(config, convolution=given.convolution, dtype=given.dtype) if given else config
