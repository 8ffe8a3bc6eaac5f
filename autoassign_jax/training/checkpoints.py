"""Checkpoints: written in the background, whole or not at all, and checked when they are read.

They hold NumPy arrays, so one opens on any number of devices.
"""

import concurrent.futures
import contextlib
import dataclasses
import hashlib
import json
import logging
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from autoassign_jax.errors import InputError, TrainingError, require
from autoassign_jax.models.tensors import Tensors
from autoassign_jax.remote import Place, copy_file, copy_folder, files_under, local_copy
from autoassign_jax.training.orbax_manager import restore_arrays, save_step

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_COMMIT = "commit_success.txt"
"""Orbax's name for the file that marks a checkpoint as whole."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Progress:
    """Where a run stands. The batches depend on the step alone, so this is the data position too."""

    architecture: dict[str, Any]
    """The `ModelConfig`, completed from the data and the pretrained weights."""
    step: int = 0
    best_step: int | None = None
    best_ap: float | None = None
    memory: dict[str, Any] | None = None
    """The `MemoryPlan` in use."""
    setting: dict[str, Any] | None = None
    """The devices and wishes that `memory` was chosen for."""


class Checkpoint(NamedTuple):
    progress: Progress
    arrays: Tensors


class Checkpoints:
    """The checkpoints of a run, one folder for each step number."""

    def __init__(self, folder: Place) -> None:
        self.folder = folder
        self._storage = _OnDisk(folder.absolute()) if isinstance(folder, Path) else _InBucket(folder)
        self._writer = concurrent.futures.ThreadPoolExecutor(1)
        self._pending: concurrent.futures.Future[None] | None = None

    def steps(self) -> list[int]:
        return self._storage.steps()

    def save(self, checkpoint: Checkpoint, *, keep: int) -> None:
        """Start writing, once the previous checkpoint is complete. The last `keep` stay, and the best."""
        self.wait()
        self._pending = self._writer.submit(self._write, checkpoint, keep)

    def wait(self) -> None:
        """Return when all that was saved is on disk. Raises `TrainingError` if it could not be written."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def raise_if_failed(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def newest(self) -> Checkpoint | None:
        """The last checkpoint that is intact."""
        self.wait()
        return next(filter(None, map(self.read, reversed(self.steps()))), None)

    def resume(self) -> Checkpoint | None:
        """`newest`, with damaged later ones set aside to make room. None if there are no checkpoints."""
        found, steps = self.newest(), self.steps()
        if found is None and steps:  # the cause may pass, and starting again would overwrite the run
            raise TrainingError(
                f"No checkpoint in {self.folder} can be read. Restore them from a copy, or choose another "
                "--out. With --init-from, a new run starts from this one's saved model."
            )
        for step in steps:
            if found and step > found.progress.step:
                self._storage.set_aside(step)
        return found

    def read(self, step: int) -> Checkpoint | None:
        """The checkpoint of `step`. A damaged one is reported, and gives None."""
        with local_copy(self.folder / str(step)) as path:  # a failed download is no damage
            try:
                record = _read_record(path)
                arrays = restore_arrays(path.parent, step)
                if _checksum(record["progress"], arrays) != record["sha256"]:
                    raise ValueError("its contents do not match their checksum")
                return Checkpoint(Progress(**record["progress"]), arrays)
            except (InputError, MemoryError, PermissionError):
                raise
            except Exception as error:  # Orbax, TensorStore and JSON each have their own
                shown = self.folder / str(step)
                logger.warning("The checkpoint %s is damaged, and is passed over: %s", shown, _cause(error))
                return None

    def _write(self, checkpoint: Checkpoint, keep: int) -> None:
        step, progress = checkpoint.progress.step, dataclasses.asdict(checkpoint.progress)
        checksum = _checksum(progress, checkpoint.arrays)
        record = {"format_version": FORMAT_VERSION, "sha256": checksum, "progress": progress}
        try:
            best = self._best_steps(checkpoint.progress, keep)
            with self._storage.writing(step) as local:
                save_step(local, step, checkpoint.arrays, record, keep=keep, best=best)
        except Exception as error:
            raise TrainingError(
                f"Cannot write the checkpoint {self.folder / str(step)}: {_cause(error)}. The earlier ones "
                "are intact. If the disk is full, make room; the same command then resumes."
            ) from error

    def _best_steps(self, newest: Progress, keep: int) -> list[int]:
        """Each kept checkpoint keeps its own best too, in case the run has to go back to it."""
        steps = self.steps()
        try:
            records = [_read_record(self.folder / str(step)) for step in steps[1 - keep :]]
        except Exception as error:  # it may name the best, so all stay until it is no longer among the last
            logger.warning("No checkpoint is deleted, since a recent one cannot be read: %s", _cause(error))
            return steps
        best = [newest.best_step, *(record["progress"]["best_step"] for record in records)]
        return [step for step in best if step is not None]


class _OnDisk:
    """Orbax writes under another name, and renames the folder at the end."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def steps(self) -> list[int]:
        return _numbered_in(self._folder)

    @contextlib.contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._remove_unfinished()
        try:
            yield self._folder
        finally:
            self._remove_unfinished()

    def set_aside(self, step: int) -> None:
        aside = self._folder / f"{step}.damaged"
        shutil.rmtree(aside, ignore_errors=True)
        (self._folder / str(step)).rename(aside)

    def _remove_unfinished(self) -> None:
        for path in self._folder.glob("*.orbax-checkpoint-tmp*"):
            shutil.rmtree(path, ignore_errors=True)


class _InBucket:
    """A bucket cannot rename. A checkpoint there counts once its last file, the mark, has arrived."""

    def __init__(self, folder: Place) -> None:
        self._folder = folder

    def steps(self) -> list[int]:
        return [step for step in _numbered_in(self._folder) if (self._folder / str(step) / _COMMIT).exists()]

    @contextlib.contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        """A local folder with a stand-in for each checkpoint. The bucket follows what is done there."""
        self._keep_only(self.steps())
        with tempfile.TemporaryDirectory() as temporary:
            local = Path(temporary)
            for earlier in self.steps():
                (local / str(earlier)).mkdir()
                (local / str(earlier) / _COMMIT).touch()
            yield local
            for name in sorted(set(files_under(local / str(step))) - {_COMMIT}):
                copy_file(local / str(step) / name, self._folder / str(step) / name)
            (self._folder / str(step) / _COMMIT).write_text("")
            self._keep_only(_numbered_in(local))

    def set_aside(self, step: int) -> None:
        copy_folder(self._folder / str(step), self._folder / f"{step}.damaged")
        (self._folder / str(step) / _COMMIT).unlink()

    def _keep_only(self, steps: list[int]) -> None:
        for step in set(_numbered_in(self._folder)) - set(steps):
            (self._folder / str(step) / _COMMIT).unlink(missing_ok=True)  # first, in case of a kill
            (self._folder / str(step)).rmtree(missing_ok=True)  # type: ignore[union-attr]


def _numbered_in(folder: Place) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def _read_record(path: Place) -> dict[str, Any]:
    record = json.loads((path / "progress" / "metadata").read_bytes())
    require(
        record["format_version"] <= FORMAT_VERSION,
        f"{path} has format version {record['format_version']}, and this autoassign-jax reads up to "
        f"{FORMAT_VERSION}. Upgrade autoassign-jax.",
    )
    return record


def _checksum(progress: dict[str, Any], arrays: Tensors) -> str:
    digest = hashlib.sha256(json.dumps(progress, sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(name.encode() + arrays[name].tobytes())
    return digest.hexdigest()


def _cause(error: Exception) -> str:
    """TensorStore follows its message with pages of details in brackets."""
    return (str(error).split(" [")[0].splitlines() or [type(error).__name__])[0].rstrip(".")
