"""The folder that `autoassign predict` writes to: which one it is, and what may be replaced in it.

A command notes itself in the folder until it has finished, so that the same command may do its work over. It
builds the pre-labels out of sight, so that nobody corrects a set that is half written.
"""

import contextlib
import hashlib
import logging
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import filelock

from autoassign_jax.data.file_names import fold
from autoassign_jax.data.problems import printable
from autoassign_jax.errors import InputError, require
from autoassign_jax.files import folder_suffixes, locked, remove_temporaries, write_text
from autoassign_jax.inference.sources import PICTURE_SUFFIX, VIDEO_SUFFIX, is_drawn, suffix_of
from autoassign_jax.predict.inputs import LABELS, RESULTS, Inputs, stem_of
from autoassign_jax.predict.labels import LabelFormat, has_label_layout

logger = logging.getLogger(__name__)

_DEFAULT = "predictions"
_LOCK, _UNFINISHED = ".predict.lock", ".predict.unfinished"
_NEW_LABELS, _OLD_LABELS = ".predict.new-labels", ".predict.old-labels"


class Plan(NamedTuple):
    """What a command reads and writes. `settings` is all else that decides its results."""

    inputs: Inputs
    settings: str
    min_score: float
    """What scores less is not drawn, counted or labelled."""
    pictures: bool
    labels: LabelFormat | None
    every: int = 1


class OutputFolder:
    """A folder as one command sees it."""

    def __init__(self, path: Path, plan: Plan, command: str) -> None:
        """`command` is a digest that is the same whenever the plan and the files that it reads are."""
        self.path, self.new_labels = path, path / _NEW_LABELS
        self.plan, self._command = plan, command

    def is_free(self) -> bool:
        """Whether it holds nothing, or only what this very command left unfinished."""
        if not os.path.lexists(self.path):
            return True
        try:
            is_empty = all(name.startswith(".") for name in os.listdir(self.path))  # noqa: PTH208
            return is_empty or (self._command in self._notes() and not self._in_the_way())
        except OSError:
            return False

    def check(self, *, overwrite: bool) -> None:
        """Raise `InputError` if writing here would lose something."""
        labels = self.path / LABELS
        if self.plan.labels and _holds_anything(labels):
            require(
                has_label_layout(labels),
                f"{labels} is no set of pre-labels, so it is never replaced. Choose another --out.",
            )
            real, paths = labels.resolve(), self.plan.inputs.stems
            require(
                not any(Path(os.path.realpath(path)).is_relative_to(real) for path in paths),
                f"The pre-labels would replace the images in {labels} that are given. Choose another --out.",
            )
        names = [] if overwrite else self._in_the_way()
        if names:
            more = f" and {len(names) - 1:,} more" if names[1:] else ""
            note = ", which may hold corrected labels," if names[0] == LABELS else ""
            raise InputError(
                f"This would replace {printable(str(self.path / names[0]))}{note}{more}".removesuffix(",")
                + ". Choose another --out, or pass --overwrite."
            )

    def start(self) -> None:
        if (self.path / _UNFINISHED).exists():
            for suffix in (PICTURE_SUFFIX, VIDEO_SUFFIX):
                remove_temporaries(self.path, suffix_of(suffix))
        self._remove_hidden_labels()
        if self._command not in self._notes():
            write_text(self.path / _UNFINISHED, self._command)

    def publish_labels(self) -> None:
        """Put the new pre-labels in place. They are noted first, to tell later if anyone corrected them."""
        labels = self.path / LABELS
        with writing(f"into {self.path}"):
            write_text(self.path / _UNFINISHED, "\n".join([*self._notes(), _state_of(self.new_labels)]))
            if os.path.lexists(labels):
                (self.path / _OLD_LABELS).mkdir()
                labels.rename(self.path / _OLD_LABELS / LABELS)
            self.new_labels.rename(labels)

    def mark_finished(self) -> None:
        with writing(f"into {self.path}"):
            (self.path / _UNFINISHED).unlink(missing_ok=True)

    def tidy(self) -> None:
        with contextlib.suppress(OSError):  # what stays is hidden, and the next command removes it
            self._remove_hidden_labels()
            (self.path / _LOCK).unlink()

    def _remove_hidden_labels(self) -> None:
        for name in (_NEW_LABELS, _OLD_LABELS):
            if (self.path / name).exists():
                shutil.rmtree(self.path / name)

    def _notes(self) -> list[str]:
        """The digests of the unfinished command and of the pre-labels that it wrote."""
        try:
            return (self.path / _UNFINISHED).read_text("utf-8", "replace").split()
        except FileNotFoundError:
            return []

    def _in_the_way(self) -> list[str]:
        """The names of what would be replaced, other than this very command's unfinished work."""
        notes, labels, names = self._notes(), self.path / LABELS, []
        is_repeat = self._command in notes
        if self.plan.labels and _holds_anything(labels) and not (is_repeat and _state_of(labels) in notes):
            names.append(LABELS)
        if is_repeat:
            return names
        if os.path.lexists(self.path / RESULTS):
            names.append(RESULTS)
        if self.plan.pictures:
            stems = set(map(fold, self.plan.inputs.stems.values()))
            drawn = (path.name for path in self.path.iterdir() if is_drawn(fold(path.name)))
            names += sorted(name for name in drawn if stem_of(stem_of(fold(name))) in stems)
        return names


@contextlib.contextmanager
def claimed_folder(out: Path | None, plan: Plan, *, overwrite: bool) -> Iterator[OutputFolder]:
    """`out`, or else the first numbered folder that is free. No other command writes there meanwhile."""
    once = uuid.uuid4().hex if plan.inputs.has_streams else ""  # what a stream showed will not come again
    command = _digest([plan.settings + once], ((path, Path(path)) for path in plan.inputs.stems))
    is_chosen = out is not None or overwrite
    path = (out or Path(_DEFAULT)).expanduser()
    for suffix in [""] if is_chosen else folder_suffixes(path):
        folder = OutputFolder(Path(f"{path}{suffix}"), plan, command)
        if not (is_chosen or folder.is_free()):
            continue
        with contextlib.ExitStack() as exits:
            with writing(f"into {folder.path}"):
                try:
                    exits.enter_context(locked(folder.path / _LOCK, waits=False))
                except filelock.Timeout:
                    require(not is_chosen, f"Another command is writing into {path}. Choose another --out.")
                    continue
                exits.callback(folder.tidy)
                if not (is_chosen or folder.is_free()):  # another command was quicker
                    continue
                folder.check(overwrite=overwrite)
                folder.start()
            if suffix:
                logger.info("Writing into %s, since %s is taken.", folder.path, path)
            yield folder
            return


def _holds_anything(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else os.path.lexists(path)


def _state_of(folder: Path) -> str:
    """A digest that changes with any file in a folder, but not when the folder is renamed."""
    files = sorted(path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
    return _digest([], ((str(path.relative_to(folder)), path) for path in files))


def _digest(texts: Iterable[str], files: Iterable[tuple[str, Path]]) -> str:
    """Of some texts, and of the name, size and time of change of each file."""
    digest = hashlib.sha256(ascii(list(texts)).encode())
    for name, path in files:
        with contextlib.suppress(OSError):  # reading it will say what is wrong
            status = path.stat()
            digest.update(ascii((name, status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()


@contextlib.contextmanager
def writing(what: object) -> Iterator[None]:
    """Turns a failure of the disk into a message."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {what}: {error.strerror or error}. Choose another --out.") from error
