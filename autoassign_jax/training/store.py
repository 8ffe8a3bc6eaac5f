"""The run folder. It belongs to one run and, at any time, to one process. See docs/file-formats.md.

`RunStore` is all that a run knows of it, whether it lies on a disk or in a bucket, and however many hosts
there are. The functions below it read the folder of any run, in one process.
"""

import contextlib
import functools
import json
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import filelock
import msgspec

from autoassign_jax import migrations
from autoassign_jax.config.run_record import FORMAT_VERSION, RunRecord
from autoassign_jax.data.dataset import Dataset
from autoassign_jax.data.holdout import Side
from autoassign_jax.errors import InputError, TrainingError
from autoassign_jax.files import folder_suffixes, locked, write_text
from autoassign_jax.remote import Place, place
from autoassign_jax.splits import RunData
from autoassign_jax.training.checkpoints import Checkpoint, Checkpoints, Progress
from autoassign_jax.training.handover import bring_to_leader
from autoassign_jax.training.history import History, Line, read_history
from autoassign_jax.training.hosts import from_leader
from autoassign_jax.training.step import TrainState, to_stored
from autoassign_jax.training.teaching import ModelLabels
from autoassign_jax.training.validation import Evaluated
from autoassign_jax.viz.report import PICTURE, write_run_report

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

RECORD, SPLIT, MODEL_LABELS, LOCK = "config.json", "split.json", "model-labelled.json", ".lock"
NEW_RUN = "Choose another --out for a new run"
_RESULTS = ("checkpoints", "model", "metrics.jsonl", "eval.json", "report.html", PICTURE, "tensorboard")


class FolderTaken(InputError):
    """The folder holds something other than this run."""


class _Split(msgspec.Struct):
    """The names of a run's images, and the sides that later runs keep."""

    train: list[str]
    val: list[str]
    sides: dict[str, Side]


def _on_leader(method: Callable[P, T]) -> Callable[P, T]:
    """Every host calls the method, the leader alone runs it, and all get its result or its error."""

    @functools.wraps(method)
    def on_every_host(*args: P.args, **kwargs: P.kwargs) -> T:
        return from_leader(lambda: method(*args, **kwargs))

    return on_every_host


class RunStore:
    """The folder `out`, with its lock, record, history, checkpoints and results."""

    def __init__(self, out: str) -> None:
        folder = place(out)
        self.out, self.folder = out, folder.absolute() if isinstance(folder, Path) else folder
        self._checkpoints = Checkpoints(self.folder / "checkpoints")
        self._history: History | None = None

    def with_numbers(self) -> Iterator["RunStore"]:
        """The stores of `out`, `out-2` and so on. Those that exist come first, since one may be this run."""
        suffixes, stem = folder_suffixes(self.folder), self.out.rstrip("/\\")
        while True:
            suffix = from_leader(lambda: next(suffixes))
            yield RunStore(stem + suffix) if suffix else self

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder until the last checkpoint is complete. Raises `FolderTaken` if another does."""
        with contextlib.ExitStack() as stack:
            from_leader(lambda: stack.enter_context(self._locked()))
            try:
                if isinstance(self.folder, Path):
                    bring_to_leader(self.folder, lambda: read_record(self.folder / RECORD))
                try:
                    yield
                finally:
                    self._close_history()
                    self._checkpoints.wait()
            except OSError as error:
                raise TrainingError(
                    f"The run in {self.folder} cannot continue: {error}. Its checkpoints are intact. If the "
                    "disk is full, make room; the same command then resumes."
                ) from error

    @_on_leader
    def record(self) -> RunRecord | None:
        """The record of the run that is here, or None if no step has been taken and the folder is free."""
        folder = self.folder
        if not (folder / RECORD).exists():
            used = [name for name in _RESULTS if (folder / name).exists()]
            if used:
                raise FolderTaken(f"{folder} holds {', '.join(used)}, but no {RECORD} of a run. {NEW_RUN}.")
            return None
        try:
            record = read_record(folder / RECORD, NEW_RUN)
        except InputError as error:
            raise FolderTaken(str(error)) from None
        has_model = (folder / "model").exists()
        if has_model and not (folder / "checkpoints").exists():
            raise FolderTaken(
                f"{folder} holds a trained model, but no checkpoints to resume from. {NEW_RUN}, with "
                f"--init-from {folder} to start from that model."
            )
        is_used = has_model or any(folder.glob("checkpoints/[0-9]*")) or read_history(folder)
        return record if is_used else None

    @_on_leader
    def write_record(self, record: RunRecord, data: RunData) -> None:
        """Write config.json, and the side of each image."""
        split = _Split([x.name for x in data.train], [x.name for x in data.val], data.sides)
        _write_json(self.folder / SPLIT, split)
        _write_json(self.folder / RECORD, record)
        # The folder of checkpoints is made now, so that its absence means that it was deleted.
        if isinstance(self.folder, Path):
            (self.folder / "checkpoints").mkdir(exist_ok=True)
        else:
            write_text(self.folder / "checkpoints" / ".keep", "")

    @_on_leader
    def write_model_labels(self, labels: ModelLabels) -> None:
        _write_json(self.folder / MODEL_LABELS, labels)

    @_on_leader
    def model_labels(self) -> ModelLabels:
        """A run keeps what its teacher said, so it resumes on the same boxes, and without the teacher."""
        path = self.folder / MODEL_LABELS
        try:
            return msgspec.json.decode(path.read_bytes(), type=ModelLabels)
        except (FileNotFoundError, msgspec.DecodeError) as error:
            raise InputError(f"{path} is missing or damaged: {error}. Restore it. {NEW_RUN}.") from None

    @_on_leader
    def rewind_history(self, step: int) -> None:
        """Start logging after `step`. Later lines that are there will be made again."""
        self._close_history()
        self._history = History(self.folder, step)

    @_on_leader
    def log(self, lines: list[Line], *, sync: bool = False) -> None:
        """Add lines to the history. With `sync`, they are on disk before the checkpoint that follows."""
        assert self._history
        for line in lines:
            self._history.append(line)
        if sync:
            self._history.sync()
        self._checkpoints.raise_if_failed()

    @_on_leader
    def save_checkpoint(self, progress: Progress, state: TrainState, *, keep: int, wait: bool) -> None:
        """Write a checkpoint in the background, or `wait` until it is on disk."""
        self._checkpoints.save(Checkpoint(progress, to_stored(state)), keep=keep)
        if wait:
            self._checkpoints.wait()

    @_on_leader
    def last_checkpoint(self) -> Checkpoint | None:
        checkpoint = self._checkpoints.resume()
        if checkpoint:
            logger.info("Resuming from the checkpoint of step %d.", checkpoint.progress.step)
        return checkpoint

    @_on_leader
    def checkpoint(self, step: int) -> Checkpoint | None:
        self._checkpoints.wait()
        return self._checkpoints.read(step)

    @_on_leader
    def save_evaluation(self, result: Evaluated, *, with_model: bool) -> None:
        """Write eval.json, and the saved model if the run keeps these weights."""
        if with_model:
            try:
                result.detector.save(self.folder / "model")
            except InputError as error:
                raise TrainingError(f"{error} Once that is mended, the same command resumes.") from error
        evaluation = result.evaluation
        about = {
            "step": result.step,
            "max_detections": evaluation.max_detections,
            "min_score": result.detector.min_score,
            "ap_per_class": evaluation.ap_per_class,
        }
        _write_json(self.folder / "eval.json", evaluation.metrics | about)

    @_on_leader
    def finish(self, result: Evaluated, train: Dataset, val: Dataset, *, with_report: bool) -> None:
        """Note that the last step and the model have been saved, and draw the detections and the report."""
        self._checkpoints.wait()
        record = read_record(self.folder / RECORD)
        _write_json(self.folder / RECORD, msgspec.structs.replace(record, status="finished"))
        prior, history = result.detector.model.prior, read_history(self.folder)
        write_run_report(
            self.folder,
            val,
            result.evaluation,
            prior=prior,
            history=history,
            train=train,
            with_page=with_report,
        )

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """The lock is released however the process ends. A bucket has none."""
        folder = self.folder
        with contextlib.ExitStack() as stack:
            try:
                if isinstance(folder, Path):
                    if not folder.exists():
                        stack.callback(_remove_if_unused, folder)
                    stack.enter_context(locked(folder / LOCK, waits=False))
                else:
                    write_text(folder / LOCK, "")  # only to hear now if it cannot be written
                    (folder / LOCK).unlink()
            except filelock.Timeout:
                raise FolderTaken(
                    f"Another process is training in {folder}. Stop it, or choose another --out."
                ) from None
            except OSError as error:
                raise InputError(
                    f"Cannot use {folder} as a run folder: {error.strerror or error}. Choose another --out."
                ) from None
            yield

    def _close_history(self) -> None:
        history, self._history = self._history, None
        if history:
            with contextlib.suppress(OSError):  # every line was flushed, or has already raised this
                history.close()


def read_record(path: Place, advice: str = "Give the config.json in a run's folder") -> RunRecord:
    """A config.json of any release. `advice` says what to do if it is none."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] <= FORMAT_VERSION:
            return msgspec.convert(migrations.upgraded_run(stored, path.parent), RunRecord)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, msgspec.ValidationError):
        raise InputError(f"{path} is not the config.json of a run, or is damaged. {advice}.") from None
    raise InputError(f"A newer autoassign-jax wrote {path}. Upgrade to use this run.")


def record_in(folder: Place) -> RunRecord | None:
    """The record, where a path may be a run's folder or anything else."""
    with contextlib.suppress(InputError):
        return read_record(folder / RECORD)
    return None


def run_of(model: Place) -> Place:
    """The folder of the run whose saved model this may be."""
    return model.parent if model.name == "model" and (model.parent / RECORD).exists() else model


def stored_sides(folder: Place) -> dict[str, Side] | None:
    """Which side of the split each image of a run has been on, by its fingerprint."""
    if not (folder.is_dir() and (folder / SPLIT).exists()):
        return None
    try:
        return msgspec.convert(json.loads((folder / SPLIT).read_bytes()), _Split).sides
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"{folder / SPLIT} is damaged: {error}. Restore it, or delete it.") from None


def trained_fingerprints(model: str | Place) -> set[str] | None:
    """The images that a model was trained on, if its run is beside it and has recorded them."""
    sides = stored_sides(run_of(place(model)))
    return None if sides is None else {key for key, side in sides.items() if side == "train"}


def _write_json(path: Place, value: Any) -> None:
    plain = msgspec.structs.asdict(value) if isinstance(value, msgspec.Struct) else value
    write_text(path, json.dumps(plain, indent=2) + "\n")


def _remove_if_unused(folder: Path) -> None:
    """A run that was refused leaves no folder behind."""
    if folder.is_dir() and {path.name for path in folder.iterdir()} <= {LOCK}:
        (folder / LOCK).unlink(missing_ok=True)
        folder.rmdir()
