"""The saved-model folder: model.json, the tensors' file that it names, and a card. See docs/file-formats.md.

The tensors' file is named after its hash. New weights therefore go beside the old ones, and replacing
model.json switches from one whole model to the other, whenever the process is killed.

Here and in the other readers, a detector's `fields` are the arguments of `Detector`, by name.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
import math
import numbers
import os
import re
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
import safetensors.numpy

from autoassign_jax import migrations
from autoassign_jax.config.data import ResizeConfig
from autoassign_jax.config.functions import describe
from autoassign_jax.config.method import DecodeConfig
from autoassign_jax.config.model import ModelConfig
from autoassign_jax.config.records import from_record, to_record, with_fields
from autoassign_jax.errors import InputError, require
from autoassign_jax.files import atomic_path, locked, write_text
from autoassign_jax.models.tensors import Tensors, blank_model, check_fit, fill, shapes_of, tensors_of
from autoassign_jax.remote import Place, local_copy, place
from autoassign_jax.weights.card import without_private_places, write_card

logger = logging.getLogger(__name__)

FORMAT, FORMAT_VERSION = "autoassign-jax model", 1
EXPORT_VERSION = 1
INDEX, WEIGHTS_PATTERN = "model.json", "weights-*.safetensors"
_WEIGHTS = re.compile(r"weights-([0-9a-f]{16})\.safetensors")
_UNFINISHED = re.compile(r"\.[0-9a-f]{8}\.tmp\.(json|md|safetensors)")
_LOCK = ".lock"
_EXPORTED = ("class_names", "category_ids", "resize", "decode", "min_score", "training")
_HOW_TO_COMPUTE = ("convolution", "dtype", "matmul_precision")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training:
    """What a run notes about the model that it saves."""

    scale: float
    """The factor by which the larger of its images were resized for the network."""
    shape: tuple[int, int] | None = None
    """The least padded height and width that holds its usual images, or their tiles, once resized."""
    step: int
    images: int
    """The size of the validation set, on which the figures below were measured."""
    max_detections: int
    metrics: dict[str, float]
    ap_per_class: list[float | None]
    config: dict[str, Any]


class _Index(msgspec.Struct):
    """What model.json must hold, besides its format and the name of the tensors' file."""

    architecture: dict[str, Any]
    class_names: list[str]
    category_ids: list[int | str]
    resize: dict[str, Any]
    decode: dict[str, Any]
    min_score: Annotated[float, msgspec.Meta(ge=0, le=1)]
    training: Training | None


def write_folder(path: str | os.PathLike[str], fields: Mapping[str, Any]) -> None:
    """Save a detector. A saved model that is there is replaced, all of it or none."""
    path, record, tensors = place(path), index_of(fields), tensors_of(fields["model"])
    try:
        require(
            not path.exists() or _is_replaceable(path),
            f"{path} exists and is not a saved model, so it is left alone. Choose a new or empty folder.",
        )
        if not isinstance(path, Path):  # model.json comes last, and is then whole
            _write(path, tensors, record)
        elif path.exists():
            with locked(path / _LOCK):
                _write(path, tensors, record)
        else:
            staging = path.with_name(f".{uuid.uuid4().hex[:8]}.tmp")
            try:
                _write(staging, tensors, record)
                staging.rename(path)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise InputError(f"Cannot save the model in {path}: {error.strerror or error}.") from error


def index_of(fields: Mapping[str, Any]) -> dict[str, Any]:
    """All that model.json says, but for the name of the tensors' file."""
    config, training, min_score = fields["model"].config, fields.get("training"), fields["min_score"]
    record = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "architecture": without_private_places(to_record(config.resolved(), "model.")),
        "class_names": list(fields["class_names"]),
        "category_ids": [int(i) if isinstance(i, numbers.Integral) else i for i in fields["category_ids"]],
        "resize": to_record(fields["resize"]),
        "decode": to_record(fields["decode"]),
        "min_score": float(min_score) if isinstance(min_score, numbers.Real) else min_score,
        "training": training and without_private_places(dataclasses.asdict(training)),
    }
    try:  # attributes may have been assigned to, and what is written must open again
        _check_classes(_checked(json.loads(json.dumps(record))), config.num_classes)
    except (InputError, TypeError) as error:
        raise InputError(f"The detector cannot be stored: {error}") from None
    return record


def export_metadata(fields: Mapping[str, Any]) -> dict[str, Any]:
    """What it takes to prepare an exported model's input, and to read its output."""
    index = index_of(fields)
    return {"format_version": EXPORT_VERSION} | {key: index[key] for key in _EXPORTED}


def exported_fields(metadata: Mapping[str, str]) -> dict[str, Any]:
    """A detector's fields, less its model, from the `export_metadata` that an ONNX file holds as JSON."""
    require("format_version" in metadata, "autoassign-jax did not write it, or its metadata was removed.")
    try:
        record = {key: json.loads(metadata[key]) for key in ("format_version", *_EXPORTED) if key in metadata}
    except ValueError as error:
        raise InputError(f"its metadata is damaged ({error}). Export it again.") from None
    index = _checked(_upgraded(record | {"architecture": {}}, EXPORT_VERSION))
    return _described(index) | {
        "class_names": tuple(index.class_names),
        "category_ids": tuple(index.category_ids),
    }


def _described(index: _Index) -> dict[str, Any]:
    fields = {key: getattr(index, key) for key in _EXPORTED}
    return fields | {
        "resize": from_record(ResizeConfig, index.resize),
        "decode": from_record(DecodeConfig, index.decode),
    }


def _write(folder: Place, tensors: Tensors, record: dict[str, Any]) -> None:
    data = safetensors.numpy.save(tensors)
    name = f"weights-{hashlib.sha256(data).hexdigest()[:16]}.safetensors"
    with atomic_path(folder / name) as temporary:
        temporary.write_bytes(data)
    write_text(folder / INDEX, json.dumps(record | {"weights": name}, indent=2) + "\n")
    write_card(folder, record)
    for file in folder.iterdir():
        if file.name != name and _is_weights_or_leftover(file):
            file.unlink()


def _is_weights_or_leftover(file: Place) -> bool:
    return bool(_WEIGHTS.fullmatch(file.name) or _UNFINISHED.fullmatch(file.name))


def _is_replaceable(path: Place) -> bool:
    if not path.is_dir():
        return False
    if (path / INDEX).exists():
        with contextlib.suppress(InputError):
            return bool(_read_index(path))
        return any(_WEIGHTS.fullmatch(file.name) for file in path.iterdir())  # ours, but damaged
    return all(file.name.startswith(_LOCK) or _is_weights_or_leftover(file) for file in path.iterdir())


def read_folder(path: Place, given: ModelConfig | None) -> dict[str, Any]:
    """The fields of the saved model in `path`. `given` brings a backbone's code, and how to compute."""
    try:
        record = _read_index(path)
        index = _checked(_upgraded(record, FORMAT_VERSION))
        architecture = stored_architecture(index.architecture, given)
        _check_classes(index, architecture.num_classes)
        fields = _described(index)
        named = _WEIGHTS.fullmatch(str(record.get("weights")))
        if named is None:
            raise InputError('"weights" must name a file weights-HASH.safetensors.')
    except InputError as error:
        raise InputError(f"Cannot load {path / INDEX}: {error}") from None
    if given:
        architecture = with_fields(architecture, {name: getattr(given, name) for name in _HOW_TO_COMPUTE})
    file = path / named[0]
    require(file.exists(), f"{file} is missing. Copy the whole folder of a saved model.")
    with local_copy(file) as local:
        tensors = read_safetensors(local)
        with local.open("rb") as stream:
            intact = hashlib.file_digest(stream, "sha256").hexdigest().startswith(named[1])
    model = blank_model(architecture, fields["resize"])
    check_fit(tensors, shapes_of(model), f"{file} does not fit the architecture in {INDEX}.")
    require(intact, f"{file} is damaged: its SHA-256 does not start as its name says. Copy it again.")
    fill(model, tensors)
    return {"model": model} | fields


def weights_named_in(folder: Place) -> str | None:
    """The file that model.json names. There is none if that is damaged, which `read_folder` will report."""
    with contextlib.suppress(InputError):
        name = str(_read_index(folder).get("weights"))
        return name if _WEIGHTS.fullmatch(name) else None
    return None


def stored_architecture(record: dict[str, Any], given: ModelConfig | None) -> ModelConfig:
    """A stored `ModelConfig`. A custom backbone is stored by name, so its code comes from `given`."""
    record = migrations.completed(record, "model.")
    backbone = record.get("backbone")
    if not isinstance(backbone, dict) or backbone.get("build") is None:
        return from_record(ModelConfig, record)
    build = given and given.backbone.build
    require(
        build,
        f"its backbone is built by {backbone['build']!r}, and code is never imported from a model. Give the "
        "config that defines it: Detector.load(path, config=load_config(FILE)), or --config FILE.",
    )
    with contextlib.suppress(InputError):  # a lambda will do for loading
        name = describe(build, "model.backbone.build")
        if backbone["build"] not in (name, without_private_places(name, "build")):
            logger.warning("The backbone was built by %s, and is now built by %s.", backbone["build"], name)
    plain = from_record(ModelConfig, record | {"backbone": backbone | {"build": None}})
    return with_fields(plain, {"backbone.build": build})


def read_safetensors(path: Path) -> Tensors:
    """The tensors of a .safetensors file."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:  # the last two: unknown dtypes
        raise InputError(
            f"Cannot read {path}: it is damaged, or no safetensors file ({error}). Download or copy it again."
        ) from None


def _read_index(folder: Place) -> dict[str, Any]:
    try:
        record = json.loads((folder / INDEX).read_bytes())
    except OSError as error:
        raise InputError(f"{error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not valid JSON ({error}). Copy it again.") from None
    require(isinstance(record, dict) and record.get("format") == FORMAT, "autoassign-jax did not write it.")
    return record


def _upgraded(record: dict[str, Any], known: int) -> dict[str, Any]:
    version = record.get("format_version")
    require(
        version == known,
        f"it has format version {version!r}, and this autoassign-jax reads version {known}. "
        "Upgrade autoassign-jax.",
    )
    for key in ("resize", "decode"):
        require(isinstance(record.get(key), dict), f'"{key}" must be an object.')
    return migrations.upgraded_model(record)


def _checked(record: dict[str, Any]) -> _Index:
    try:
        index = msgspec.convert(record, _Index)
    except msgspec.ValidationError as error:
        raise InputError(f"{error}.") from None
    require(not index.training or 0 < index.training.scale < math.inf, '"training" needs a scale above 0.')
    return index


def _check_classes(index: _Index, count: int) -> None:
    require(
        len(index.class_names) == len(index.category_ids) == count,
        f"class_names and category_ids must have an entry for each of the model's {count} classes.",
    )
