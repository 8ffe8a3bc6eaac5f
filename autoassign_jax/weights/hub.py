"""Files from the Hugging Face hub. Its client retries a download, and falls back on its cache."""

import contextlib
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from autoassign_jax.errors import InputError

logger = logging.getLogger(__name__)

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
SETTINGS_FILE = "config.json"
REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "timm/mobilenetv4_conv_small.e2400_r224_in1k": "331fb803779522b685cf942e15f914fb6741c1eb",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
}
"""The commits of the backbones that the configs and the docs name, so that their figures stay repeatable."""

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", re.ASCII)
_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".pkl", ".tar", ".json")


def is_hub_name(text: str) -> bool:
    """Whether it has the form OWNER/NAME or OWNER/NAME@REVISION, and is not named like a file."""
    return bool(_NAME.fullmatch(text)) and not text.endswith(_FILE_SUFFIXES)


def hub_weights(spec: str) -> Path:
    """A backbone's weights, with any config.json beside them. Once cached, they need no connection."""
    name, revision = _name_and_revision(spec)
    for file in WEIGHT_FILES:
        with _explained(spec):
            cached = huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
    logger.info("Downloading %s from the Hugging Face hub.", name)
    return download_weights(spec, WEIGHT_FILES, beside=download_description(spec, SETTINGS_FILE))


def download_description(spec: str, file: str) -> Path | None:
    """The small file that describes a model, or None if it has none.

    It goes first because this call has a timeout and retries. `snapshot_download` resolves a revision
    without either, and would wait for ever behind a firewall that drops packets.
    """
    name, revision = _name_and_revision(spec)
    with _explained(spec), contextlib.suppress(errors.RemoteEntryNotFoundError):
        return Path(huggingface_hub.hf_hub_download(name, file, revision=revision))
    return None


def download_weights(spec: str, files: Sequence[str], *, beside: Path | None) -> Path:
    """The first of `files` that the model has, from the commit of the description that they go `beside`."""
    name, revision = _name_and_revision(spec)
    revision = beside.parent.name if beside else revision
    for file in files:  # one at a time, since many models have several
        with _explained(spec):
            path = Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=file), file)
        if path.exists():
            return path
    # If the list of files does not arrive, the client gives the cached folder without a word.
    raise InputError(
        f"The Hugging Face hub gave no {' or '.join(files)} for {name}. If it has one, try again later."
    )


def _name_and_revision(spec: str) -> tuple[str, str | None]:
    name, _, revision = spec.partition("@")
    return name, revision or REVISIONS.get(name)


@contextlib.contextmanager
def _explained(spec: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's HTTP library has errors of its own
        raise InputError(
            f"{spec} is no file or folder, and cannot be fetched from the Hugging Face hub. {_advice(error)}"
        ) from error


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
