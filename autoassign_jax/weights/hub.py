"""A backbone's files or a saved model from the Hugging Face hub, or from its cache.

The hub's client retries, waits out a rate limit, and falls back on its cache, so none of that is done here.
"""

import contextlib
import json
import logging
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from autoassign_jax.errors import InputError
from autoassign_jax.weights.folder import INDEX, WEIGHTS

logger = logging.getLogger(__name__)

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
SETTINGS_FILE = "config.json"
REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
}
"""The commits of the backbones that the configs and the docs name, so that their figures stay repeatable."""


def hub_weights(spec: str) -> Path:
    """The weights of the hub's model NAME or NAME@REVISION, with any config.json beside them."""
    name, _, chosen = spec.partition("@")
    revision = chosen or REVISIONS.get(name)
    try:
        for file in WEIGHT_FILES:
            cached = huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
            if isinstance(cached, str):
                return Path(cached)
        logger.info("Downloading %s from the Hugging Face hub.", name)
        _download(name, revision, SETTINGS_FILE)  # first, so that cached weights are never without it
        for file in WEIGHT_FILES:
            if path := _download(name, revision, file):
                return path
    except Exception as error:  # the hub's HTTP library has errors of its own
        raise InputError(
            f"{spec} is no file, and cannot be fetched from the Hugging Face hub. {_advice(error)}"
        ) from error
    raise InputError(f"The Hugging Face hub has no {' or '.join(WEIGHT_FILES)} for {name}. Check the name.")


def hub_model(name: str) -> Path:
    """The folder of the hub's saved model `name`: its newest version, or out of reach, the cached one."""
    try:
        index = Path(huggingface_hub.hf_hub_download(name, INDEX))
        weights = _weights_named_in(index)
        if weights:  # else reading the folder says what is wrong
            huggingface_hub.hf_hub_download(name, weights, revision=index.parent.name)  # the same commit
    except Exception as error:  # the hub's HTTP library has errors of its own
        raise InputError(
            f"There is no folder {name}, and it cannot be fetched from the Hugging Face hub. {_advice(error)}"
        ) from error
    return index.parent


def _advice(error: BaseException) -> str:
    """What to do about an error of the client, and the client's own reason."""
    if isinstance(error, errors.LocalEntryNotFoundError):  # which only says that the cache did not help
        error = error.__cause__ or error
    match error:
        case errors.GatedRepoError():
            advice = "The model is gated: ask for access on its page, and log in with `hf auth login`."
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            advice = "Check the name. For a private model, log in with `hf auth login`."
        case errors.RevisionNotFoundError():
            advice = "Check the revision after the @."
        case errors.RemoteEntryNotFoundError():
            advice = f"It is not a saved model, which has a {INDEX} and the weights that this names."
        case _:
            advice = "Try again later, or copy its files from elsewhere and give their folder."
    reason = " ".join(str(error).split()) or type(error).__name__
    return f"{advice}\nThe hub's client says: {reason}"


def _weights_named_in(index: Path) -> str | None:
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        name = json.loads(index.read_bytes())["weights"]
        return name if WEIGHTS.fullmatch(name) else None
    return None


def _download(name: str, revision: str | None, file: str) -> Path | None:
    with contextlib.suppress(errors.RemoteEntryNotFoundError):
        return Path(huggingface_hub.hf_hub_download(name, file, revision=revision))
    return None
