"""The saved-model folder: model.json, the tensors' file that it names, and a card. See docs/file-formats.md.

The tensors' file is named after its hash. New weights therefore go beside the old ones, and replacing
model.json switches from one whole model to the other, whenever the process is killed.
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
from pathlib import Path
from typing import Any

import msgspec
import safetensors.numpy

from autoassign_jax.config.data import ResizeConfig
from autoassign_jax.config.decode import DecodeConfig
from autoassign_jax.config.functions import describe
from autoassign_jax.config.model import ModelConfig
from autoassign_jax.config.records import from_record, to_record, with_fields
from autoassign_jax.errors import InputError, require
from autoassign_jax.files import atomic_path, locked, write_text
from autoassign_jax.models.saved import DEFAULT_MIN_SCORE, SavedModel, Training, checked_min_score
from autoassign_jax.models.tensors import Tensors, blank_model, check_fit, fill, shapes_of, tensors_of
from autoassign_jax.remote import Place, local_copy, place
from autoassign_jax.weights.card import write_card
from autoassign_jax.weights.privacy import without_private_places
from autoassign_jax.weights.safetensors_file import read_safetensors

logger = logging.getLogger(__name__)

FORMAT, FORMAT_VERSION = "autoassign-jax model", 1
INDEX = "model.json"
_LOCK = ".lock"
_HOW_TO_COMPUTE = ("convolution", "dtype", "matmul_precision")
WEIGHTS = re.compile(r"weights-([0-9a-f]{16})\.safetensors")
_UNFINISHED = re.compile(r"\.[0-9a-f]{8}\.tmp\.(json|md|safetensors)")


def save_model(path: str | os.PathLike[str], saved: SavedModel) -> None:
    """Write the folder `path`. A saved model that is there is replaced, all of it or none."""
    path, record, tensors = place(path), index_of(saved), tensors_of(saved.model)
    try:
        if path.exists():
            require(
                _is_replaceable(path),
                f"{path} exists and is not a saved model, so it is left alone. Choose a new or empty folder.",
            )
        if not isinstance(path, Path):  # model.json comes last, and is then whole
            _write(path, tensors, record)
            return
        if path.exists():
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


def index_of(saved: SavedModel) -> dict[str, Any]:
    """All that model.json says, but for the name of the tensors' file."""
    architecture = to_record(saved.model.config.resolved(), "model.")
    record = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "architecture": without_private_places(architecture),
        "class_names": list(saved.class_names),
        "category_ids": [int(i) if isinstance(i, numbers.Integral) else i for i in saved.category_ids],
        "resize": to_record(saved.resize),
        "decode": to_record(saved.decode),
        "min_score": checked_min_score(saved.min_score),
        "training": saved.training and without_private_places(dataclasses.asdict(saved.training)),
    }
    _check_classes(record, saved.model.config.num_classes)
    return record


def read_folder(path: Place, given: ModelConfig | None) -> SavedModel:
    """The saved model in `path`. `given` brings a custom backbone's code, and how to compute."""
    try:
        record = _read_index(path)
        _check_index(record)
        architecture = stored_architecture(record["architecture"], given)
        _check_classes(record, architecture.num_classes)
        resize, decode = (
            from_record(ResizeConfig, record["resize"]),
            from_record(DecodeConfig, record["decode"]),
        )
        min_score = checked_min_score(record.get("min_score", DEFAULT_MIN_SCORE))
        training = _training(record.get("training"))
        named = WEIGHTS.fullmatch(str(record.get("weights")))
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
    model = blank_model(architecture, resize)
    check_fit(tensors, shapes_of(model), f"{file} does not fit the architecture in {INDEX}.")
    require(intact, f"{file} is damaged: its SHA-256 does not start as its name says. Copy it again.")
    fill(model, tensors)
    names, ids = record["class_names"], record["category_ids"]
    saved = SavedModel(model, names, category_ids=ids, resize=resize, decode=decode, min_score=min_score)
    saved.training = training
    return saved


def _training(record: Any) -> Training | None:
    try:
        training = msgspec.convert(record, Training | None)
    except msgspec.ValidationError as error:
        raise InputError(f'its "training" is damaged: {error}.') from None
    require(training is None or 0 < training.scale < math.inf, 'its "training" needs a scale above 0.')
    return training


def stored_architecture(record: dict[str, Any], given: ModelConfig | None) -> ModelConfig:
    """A stored `ModelConfig`. A custom backbone is stored by name, so its code comes from `given`."""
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
    return bool(WEIGHTS.fullmatch(file.name) or _UNFINISHED.fullmatch(file.name))


def _is_replaceable(path: Place) -> bool:
    if not path.is_dir():
        return False
    if (path / INDEX).exists():
        with contextlib.suppress(InputError):
            return bool(_read_index(path))
        return any(WEIGHTS.fullmatch(file.name) for file in path.iterdir())  # ours, but damaged
    return all(file.name.startswith(_LOCK) or _is_weights_or_leftover(file) for file in path.iterdir())


def _read_index(folder: Place) -> dict[str, Any]:
    try:
        record = json.loads((folder / INDEX).read_bytes())
    except OSError as error:
        raise InputError(f"{error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not valid JSON ({error}). Copy it again.") from None
    require(isinstance(record, dict) and record.get("format") == FORMAT, "autoassign-jax did not write it.")
    return record


def _check_index(record: dict[str, Any]) -> None:
    version = record.get("format_version")
    require(
        version == FORMAT_VERSION,
        f"it has format version {version!r}, and this autoassign-jax reads version {FORMAT_VERSION}. "
        "Upgrade autoassign-jax.",
    )
    for key in ("architecture", "resize", "decode"):
        require(isinstance(record.get(key), dict), f'"{key}" must be an object.')
    for key in ("class_names", "category_ids"):
        require(isinstance(record.get(key), list), f'"{key}" must be a list.')


def _check_classes(record: dict[str, Any], count: int) -> None:
    names, ids = record["class_names"], record["category_ids"]
    require(
        len(names) == count and all(isinstance(name, str) for name in names),
        f"class_names must hold a text for each of the model's {count} classes.",
    )
    require(
        len(ids) == count and all(isinstance(key, int | str) for key in ids),
        f"category_ids must hold a whole number or a text for each of the model's {count} classes.",
    )
