"""A run's history: metrics.jsonl, and the same numbers for TensorBoard."""

import contextlib
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from autoassign_jax.files import write_text
from autoassign_jax.remote import Place, copy_folder

Line = dict[str, Any]
_FILE = "metrics.jsonl"
UPLOAD_SECONDS = 60


def read_history(folder: Place) -> list[Line]:
    """The lines of metrics.jsonl, without one that a kill or a full disk cut short."""
    lines = []
    for text in (folder / _FILE).read_bytes().splitlines() if (folder / _FILE).exists() else []:
        try:
            lines.append(json.loads(text))
        except ValueError:
            continue
    return lines


class History:
    """Appends lines after step `start`. Later ones that are there will be made again, so they are dropped.

    A remote file cannot be extended, so the lines go to a local one, which is uploaded now and then.
    The events are written without `SummaryWriter`, whose thread dies on a full disk and then blocks the loop.
    """

    def __init__(self, folder: Place, start: int) -> None:
        kept = [line for line in read_history(folder) if line["step"] <= start]
        self._folder, self._scratch, self._uploaded_at = folder, None, time.monotonic()
        if not isinstance(folder, Path):
            self._scratch = tempfile.TemporaryDirectory()
            folder = Path(self._scratch.name)
        self._path = folder / _FILE
        write_text(self._path, "".join(json.dumps(line) + "\n" for line in kept))
        (folder / "tensorboard").mkdir(exist_ok=True)
        self._events = EventsWriter(str(folder / "tensorboard" / "events"), f".{time.time_ns()}")
        self._events.write_event(Event(step=start + 1, session_log=SessionLog(status=SessionLog.START)))

    def append(self, line: Line) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line, allow_nan=False) + "\n")
        values = [Summary.Value(tag=name, simple_value=x) for name, x in line.items() if isinstance(x, float)]
        self._events.write_event(
            Event(wall_time=time.time(), step=line["step"], summary=Summary(value=values))
        )
        self._events.flush()
        if time.monotonic() - self._uploaded_at >= UPLOAD_SECONDS:
            with contextlib.suppress(OSError):  # the next checkpoint tries again, and says so
                self._upload()

    def sync(self) -> None:
        """Make sure that a checkpoint is never on disk before the lines that led to it."""
        with self._path.open("a") as file:
            os.fsync(file.fileno())
        self._upload()

    def close(self) -> None:
        self._events.close()
        try:
            self._upload()
        finally:
            if self._scratch:
                self._scratch.cleanup()

    def _upload(self) -> None:
        self._uploaded_at = time.monotonic()
        if self._scratch:
            copy_folder(self._path.parent, self._folder)
