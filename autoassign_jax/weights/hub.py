"""Files from the Hugging Face hub. Its client retries a download, and falls back on its cache."""

import contextlib
import logging
import re
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from autoassign_jax.errors import InputError

logger = logging.getLogger(__name__)

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
SETTINGS_FILE = "config.json"
REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
}
"""The commits of the backbones that the configs and the docs name, so that their figures stay repeatable."""

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", re.ASCII)
_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".pkl", ".tar", ".json")


def is_hub_name(text: str) -> bool:
    """Whether it has the form OWNER/NAME or OWNER/NAME@REVISION, and is not named like a file."""
    return bool(_NAME.fullmatch(text)) and not text.endswith(_FILE_SUFFIXES)


def hub_folder(spec: str, patterns: list[str]) -> Path:
    """A local folder with those files of the hub's model `spec` that match a pattern."""
    name, revision = _name_and_revision(spec)
    try:
        return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub's HTTP library has errors of its own
        raise InputError(
            f"{spec} is no file or folder, and cannot be fetched from the Hugging Face hub. {_advice(error)}"
        ) from error


def hub_weights(spec: str) -> Path:
    """A backbone's weights, with any config.json beside them. Once cached, they need no connection."""
    name, revision = _name_and_revision(spec)
    for file in WEIGHT_FILES:
        with contextlib.suppress(errors.HFValidationError):  # the download reports it
            cached = huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
            if isinstance(cached, str):
                return Path(cached)
    logger.info("Downloading %s from the Hugging Face hub.", name)
    hub_folder(spec, [SETTINGS_FILE])  # first, so that cached weights are never without it
    for file in WEIGHT_FILES:  # one at a time, since many models have both
        path = hub_folder(spec, [file]) / file
        if path.exists():
            return path
    raise InputError(f"The Hugging Face hub has no {' or '.join(WEIGHT_FILES)} for {name}. Check the name.")


def _name_and_revision(spec: str) -> tuple[str, str | None]:
    name, _, revision = spec.partition("@")
    return name, revision or REVISIONS.get(name)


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
        case _:
            advice = "Try again later, or copy its files from elsewhere and give their folder."
    reason = " ".join(str(error).split()) or type(error).__name__
    return f"{advice}\nThe hub's client says: {reason}"
