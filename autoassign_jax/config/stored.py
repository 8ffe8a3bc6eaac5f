"""Reading a run's config.json. See docs/file-formats.md."""

import importlib
import json
from typing import Any

from autoassign_jax.config.records import flatten, from_record, functions_of, to_record, with_fields
from autoassign_jax.config.training import Config
from autoassign_jax.errors import InputError, require
from autoassign_jax.remote import Place

FORMAT_VERSION = 2
RUN_RECORD = "config.json"
CODE_FIELDS = (
    "model.backbone.build",
    "loss.method",
    "loss.positive_term",
    "loss.negative_term",
    "loss.box_loss",
    "data.augment.transform",
    "optimizer.build",
)


def read_run_record(path: Place, advice: str = "Give the config.json in a run's folder") -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
        is_newer = record["format_version"] > FORMAT_VERSION
        is_whole = isinstance(record["config"], dict) and isinstance(record["data_digest"], str)
    except (OSError, ValueError, LookupError, TypeError):
        is_newer = is_whole = False
    require(not is_newer, f"A newer autoassign-jax wrote {path}. Upgrade to use this run.")
    require(is_whole, f"{path} is not the config.json of a run, or is damaged. {advice}.")
    return record


def stored_fields(record: dict[str, Any]) -> dict[str, Any]:
    """A run's fields by their dotted names. Those that did not exist yet had their defaults."""
    return dict(flatten(to_record(Config()))) | dict(flatten(record["config"]))


def stored_config(path: Place, code: Config | None = None) -> Config:
    """The config of a run, with all its choices made. `code` brings the functions that it names."""
    record = read_run_record(path)
    named = {name: text for name, text in stored_fields(record).items() if name in CODE_FIELDS and text}
    functions = functions_of(code) if code else {}
    if named.get("loss.method") == "autoassign_jax.dw_loss":  # ours, and so no code of the user's
        functions["loss.method"] = importlib.import_module("autoassign_jax").dw_loss
    missing = [f"{name} is {text}" for name, text in named.items() if name not in functions]
    require(
        not missing,
        f"The run of {path} has code of its own ({'; '.join(missing)}), which is never imported from a "
        "stored name. Give the config file that defines it: --config FILE.",
    )
    try:
        plain = from_record(Config, _without(record["config"], list(named)))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return with_fields(plain, {"auto": (), **{name: functions[name] for name in named}})


def _without(record: dict[str, Any], names: list[str], prefix: str = "") -> dict[str, Any]:
    return {
        key: _without(value, names, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in record.items()
        if prefix + key not in names
    }
