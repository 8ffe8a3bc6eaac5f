"""Reading a trained detector from any of the places where it may be."""

import hashlib
import logging
import os
import shutil
from pathlib import Path
from typing import Any

from autoassign_jax.config.fields import without_auto
from autoassign_jax.config.model import ModelConfig
from autoassign_jax.config.training import Config
from autoassign_jax.download import cached_download
from autoassign_jax.errors import InputError, require
from autoassign_jax.files import cache_directory, locked
from autoassign_jax.mmdet.checkpoint import read_checkpoint
from autoassign_jax.remote import Place, local_copy, place
from autoassign_jax.weights.folder import INDEX, read_folder, weights_named_in, write_folder
from autoassign_jax.weights.hub import download_description, download_weights, is_hub_name

logger = logging.getLogger(__name__)

COCO = "coco"
COCO_URL = (
    "https://download.openmmlab.com/mmdetection/v2.0/autoassign/auto_assign_r50_fpn_1x_coco/"
    "auto_assign_r50_fpn_1x_coco_20210413_115540-5e17991f.pth"
)
MIRROR_VARIABLE = "AUTOASSIGN_COCO_MODEL_URL"

_KINDS = f"Give a run folder, a saved model's folder, an mmdetection .pth file, a hub name or {COCO}."
_PARTS_OF_A_MODEL = (INDEX, "*.safetensors", "*.pth", "model", "checkpoints", "config.json")


def read_detector(path: str | os.PathLike[str], config: Config | ModelConfig | None) -> dict[str, Any]:
    """The fields of the detector in a folder or file, or of that name. What is on the disk wins over a name.

    `config` gives a custom backbone's code, how to compute, and the settings that a checkpoint without a
    config of its own leaves open. Otherwise the file wins.
    """
    require(
        isinstance(config, Config | ModelConfig | None),
        f"config must be a Config or a ModelConfig, not {config!r}. load_config reads one from a file.",
    )
    config = Config(model=config) if isinstance(config, ModelConfig) else config
    config = config and without_auto(config)
    given = config.model if config else None
    name, path = os.fspath(path).replace(os.sep, "/"), place(path)
    try:
        if name == COCO and _holds_no_model(path):
            return _coco(given)
        folder = _from_hub(name) if _is_meant_for_the_hub(name) else _model_folder(path)
        if folder is not None:
            return read_folder(folder, given)
        with local_copy(path) as file:
            return read_checkpoint(file, config or Config())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None


def _holds_no_model(path: Place) -> bool:
    """Many people keep the data set in a folder called coco. That must not hide the ready model."""
    if not path.is_dir():
        return not path.exists()
    if not any(path.iterdir()) or any(any(path.glob(part)) for part in _PARTS_OF_A_MODEL):
        return False
    logger.info("The folder %s holds no model, so the name stands for the ready one.", path)
    return True


def _coco(given: ModelConfig | None) -> dict[str, Any]:
    """The ready model: mmdetection's published checkpoint, fetched once and kept converted."""
    url = os.environ.get(MIRROR_VARIABLE) or COCO_URL
    folder = cache_directory() / "models" / f"{COCO}-{hashlib.sha256(url.encode()).hexdigest()[:16]}"
    try:
        if folder.exists():  # without the lock, so that a read-only cache will do
            try:
                return read_folder(folder, given)
            except InputError as error:
                logger.warning("The cached COCO model is fetched again. %s", error)
                shutil.rmtree(folder)
        with locked(folder.with_name(f"{folder.name}.lock")):
            if not folder.exists():
                logger.info("Fetching the COCO model. This happens once: it is then kept in %s.", folder)
                with cached_download(url) as checkpoint:
                    fields = read_checkpoint(checkpoint, Config())
                write_folder(folder, fields)
                checkpoint.unlink()
    except OSError as error:
        raise InputError(
            f"Cannot keep the COCO model in {folder}: {error.strerror}. Set AUTOASSIGN_CACHE to another "
            "folder."
        ) from error
    return read_folder(folder, given)


def _is_meant_for_the_hub(name: str) -> bool:
    """A mistyped or misplaced local path is not sent to the hub, where a stranger may own that name."""
    owner = Path(name.partition("/")[0])
    return is_hub_name(name) and not owner.exists() and owner != Path(Config().out).parent


def _from_hub(name: str) -> Path:
    """The newest version of a saved model, or with the hub out of reach, the cached one."""
    index = download_description(name, INDEX)
    if index is None:
        raise InputError(f"The hub's {name} is not a saved model: it has no {INDEX}.")
    weights = weights_named_in(index.parent)  # and not those of earlier uploads
    if weights and not index.with_name(weights).exists():
        download_weights(name, [weights], beside=index)
    return index.parent


def _model_folder(path: Place) -> Place | None:
    """The saved model that `path` stands for, or None if it is some other file."""
    require(path.exists(), f"There is no {path}. {_KINDS}")
    if not path.is_dir() and path.suffix not in (".json", ".safetensors"):
        return None
    for folder in (path, path / "model") if path.is_dir() else (path.parent,):
        if (folder / INDEX).exists():
            return folder
    require(
        not (path / "checkpoints").is_dir(),
        f"The run in {path} has not saved its model yet. Run its training command again to finish it.",
    )
    raise InputError(f"{path} is not a saved model: there is no {INDEX}. {_KINDS}")
