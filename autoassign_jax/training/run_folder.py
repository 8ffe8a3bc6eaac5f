"""A run folder belongs to one config, one data set and, at any time, one process."""

import contextlib
import importlib.metadata
import json
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import msgspec

from autoassign_jax.config.records import flatten, to_record
from autoassign_jax.config.stored import FORMAT_VERSION, RUN_RECORD, read_run_record, stored_fields
from autoassign_jax.config.training import Config
from autoassign_jax.data.holdout import Side
from autoassign_jax.errors import InputError
from autoassign_jax.files import locked, write_text
from autoassign_jax.remote import Place
from autoassign_jax.training.datasets import RunData
from autoassign_jax.training.history import read_history
from autoassign_jax.training.migrations import upgraded_record
from autoassign_jax.weights.folder import INDEX

_RESULTS = (
    "checkpoints",
    "model",
    "metrics.jsonl",
    "eval.json",
    "report.html",
    "detections.png",
    "tensorboard",
)
_MAY_CHANGE = ("out", "auto", "runtime.", "data.workers", "data.cache_gib")
_DATA_PLACES = ("data.path", "data.images")
_LENGTH = ("schedule.steps", "schedule.epochs", "schedule.min_steps", "schedule.max_steps")
_LOCK = ".lock"
_NEW_RUN = "Choose another --out for a new run"
_LIBRARIES = ("autoassign-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
_SPLIT = "split.json"
SELECTION = 2
"""The version of the rules that choose a run's images. A run keeps the one that it began with."""


class FolderTaken(InputError):
    """The folder holds something other than this run."""


@contextlib.contextmanager
def claimed(folder: Place) -> Iterator[None]:
    """Hold the folder's lock, which is released however the process ends. On gs:// there are no locks."""
    with contextlib.ExitStack() as stack:
        if isinstance(folder, Path) and not folder.exists():
            stack.callback(_remove_if_unused, folder)
        try:
            if isinstance(folder, Path):
                stack.enter_context(locked(folder / _LOCK, waits=False))
            else:
                write_text(folder / _LOCK, "")  # only to hear now if it cannot be written
                (folder / _LOCK).unlink()
        except filelock.Timeout:
            raise FolderTaken(
                f"Another process is training in {folder}. Stop it, or choose another --out."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot use {folder} as a run folder: {error.strerror or error}. Choose another --out."
            ) from None
        yield


def _remove_if_unused(folder: Path) -> None:
    """A run that was refused leaves no folder behind."""
    if folder.is_dir() and {path.name for path in folder.iterdir()} <= {_LOCK}:
        (folder / _LOCK).unlink(missing_ok=True)
        folder.rmdir()


class _Split(msgspec.Struct):
    """The names of a run's images, and the sides that later runs keep."""

    train: list[str]
    val: list[str]
    sides: dict[str, Side]


class RunChange(NamedTuple):
    """How a finished run may differ from its record."""

    is_longer: bool = False
    has_other_data: bool = False


def check_same_run(
    folder: Place, record: dict[str, Any], config: Config, data: RunData | None, allowed: RunChange
) -> RunChange:
    """Raise `FolderTaken` unless the folder holds this very run, but for `allowed`. Its data may have moved.

    Without `data`, only the config is compared.
    """
    if (folder / "model").exists() and not (folder / "checkpoints").exists():
        raise FolderTaken(
            f"{folder} holds a trained model, but no checkpoints to resume from. {_NEW_RUN}, with "
            f"--init-from {folder} to start from that model."
        )
    before, now, is_finished = stored_fields(record), dict(flatten(to_record(config))), _is_finished(record)
    changed = [name for name in now if now[name] != before[name] and not name.startswith(_MAY_CHANGE)]
    is_longer = allowed.is_longer and is_finished and any(name in _LENGTH for name in changed)
    if is_longer:
        changed = [name for name in changed if name not in _LENGTH]
    same_data = data is None or (record["data_digest"] == data.digest and _has_same_pixels(folder, data))
    has_same_classes = data is None or class_names_of(folder) in (None, data.val.class_names)
    may_differ = (data and data.is_corrected) or (is_longer and allowed.has_other_data)
    data_fits = same_data or (may_differ and has_same_classes)

    differences = [
        f"  {name}: {before[name]!r} there, {now[name]!r} now"
        for name in changed
        if not (data_fits and name in _DATA_PLACES)
    ]
    if not differences and not data_fits:
        differences = ["  the data: its images, boxes or classes have changed, or which images can be read"]
    if differences:
        resume = f"autoassign train --resume {folder}"
        advice = (
            f"To train it further, also on more images, run: {resume} --steps N --data PATH."
            if is_finished
            else f"To resume it, undo the change, or run: {resume}."
        )
        new_run = f"{_NEW_RUN}, with --init-from {folder} to start from this one's weights."
        raise FolderTaken("\n".join([f"{folder} holds another run:", *differences, f"{advice} {new_run}"]))
    return RunChange(is_longer, has_other_data=not same_data)


def _has_same_pixels(folder: Place, data: RunData) -> bool:
    """Other photos can have the same boxes. One is enough, since decoders may differ between machines."""
    stored = stored_sides(folder)
    looks = [sample.look for sample in data.train if sample.look]
    return not (stored and looks) or any(look.fingerprint in stored for look in looks)


def record_run(
    folder: Place, config: Config, data: RunData, *, status: str = "running", selection: int = SELECTION
) -> None:
    """Write config.json, and the side of each image."""
    split = _Split([sample.name for sample in data.train], [sample.name for sample in data.val], data.sides)
    write_text(folder / _SPLIT, json.dumps(msgspec.to_builtins(split), indent=1) + "\n")
    record: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "status": status,
        "config": to_record(config),
        "selection": selection,
        "data_digest": data.digest,
        "class_names": list(data.val.class_names),
        "working_directory": str(Path.cwd()),
        "versions": {"python": platform.python_version()} | {name: _version(name) for name in _LIBRARIES},
    }
    _write_record(folder, record)
    # The folder of checkpoints is made now, so that its absence means that it was deleted.
    if isinstance(folder, Path):
        (folder / "checkpoints").mkdir(exist_ok=True)
    else:
        write_text(folder / "checkpoints" / ".keep", "")


def mark_finished(folder: Place) -> None:
    """Note that the last step and the model that the run keeps have been saved."""
    _write_record(folder, _read_record(folder) | {"status": "finished"})


def is_finished(folder: Place) -> bool:
    return _is_finished(record_if_any(folder))


def run_of(model: Place) -> Place:
    """The folder of the run whose saved model this may be."""
    return model.parent if model.name == "model" and (model.parent / RUN_RECORD).exists() else model


def stored_sides(folder: Place) -> dict[str, Side] | None:
    """Which side of the split each image has been on, by its fingerprint."""
    if not (folder.is_dir() and (folder / _SPLIT).exists()):
        return None
    try:
        return msgspec.convert(json.loads((folder / _SPLIT).read_bytes()), _Split).sides
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"{folder / _SPLIT} is damaged: {error}. Restore it, or delete it.") from None


def stored_identity(folder: Place) -> dict[str, Any]:
    """What all copies of one run have in common, however far each has come."""
    fields = stored_fields(_read_record(folder))
    return {
        name: x for name, x in fields.items() if not name.startswith(_MAY_CHANGE + _DATA_PLACES + _LENGTH)
    }


def class_names_of(folder: Place) -> tuple[str, ...] | None:
    """The classes of a run. Version 0.1.0 wrote them only with the model, at the first evaluation."""
    for path in (folder / RUN_RECORD, folder / "model" / INDEX):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            return tuple(json.loads(path.read_bytes())["class_names"])
    return None


def record_under_way(folder: Place) -> dict[str, Any] | None:
    """The record of the run in the folder, or None if no step has been taken there."""
    if (folder / RUN_RECORD).exists():
        record = _read_record(folder)
        return None if _is_unused(folder) else record
    used = [name for name in _RESULTS if (folder / name).exists()]
    if used:
        raise FolderTaken(f"{folder} holds {', '.join(used)}, but no config.json of a run. {_NEW_RUN}.")
    return None


def record_if_any(folder: Place) -> dict[str, Any] | None:
    """The record, where a path may be a run's folder or anything else."""
    with contextlib.suppress(FolderTaken):
        return _read_record(folder)
    return None


def _read_record(folder: Place) -> dict[str, Any]:
    try:
        return upgraded_record(read_run_record(folder / RUN_RECORD, _NEW_RUN), folder)
    except InputError as error:
        raise FolderTaken(str(error)) from None


def _write_record(folder: Place, record: dict[str, Any]) -> None:
    write_text(folder / RUN_RECORD, json.dumps(record, indent=2) + "\n")


def _is_finished(record: dict[str, Any] | None) -> bool:
    return bool(record and record["status"] == "finished")


def _is_unused(folder: Place) -> bool:
    """Whether no step has been taken here."""
    has_checkpoints = any(folder.glob("checkpoints/[0-9]*"))
    return not (has_checkpoints or (folder / "model").exists() or read_history(folder))


def _version(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:  # run from a checkout
        return None
