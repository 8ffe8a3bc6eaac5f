"""A run's history: metrics.jsonl, and the same numbers for TensorBoard."""

import json
import os
import time
from pathlib import Path
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from autoassign_jax.files import write_text

Line = dict[str, Any]
_FILE = "metrics.jsonl"


def read_history(folder: Path) -> list[Line]:
    """The lines of metrics.jsonl, without one that a kill or a full disk cut short."""
    lines = []
    for text in (folder / _FILE).read_bytes().splitlines() if (folder / _FILE).exists() else []:
        try:
            lines.append(json.loads(text))
        except ValueError:
            continue
    return lines


class History:
    """Appends lines after step `start`. Later ones that are there will be made again, so they are dropped."""

    def __init__(self, folder: Path, start: int) -> None:
        self._path = folder / _FILE
        kept = [line for line in read_history(folder) if line["step"] <= start]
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

    def sync(self) -> None:
        """Make sure that a checkpoint is never on disk before the lines that led to it."""
        with self._path.open("a") as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        self._events.close()
