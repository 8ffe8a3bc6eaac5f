"""Whole training runs, started as a user starts them."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.workers import ROOT


class Finished(NamedTuple):
    seconds: float
    log: str
    history: list[dict[str, Any]]
    metrics: dict[str, Any]


def command(out: Path, *flags: object) -> list[str]:
    return [sys.executable, str(ROOT / "train.py"), "--out", str(out), *map(str, flags)]


def train(out: Path, *flags: object, environment: Mapping[str, str] = {}) -> Finished:
    started = time.perf_counter()
    done = subprocess.run(
        command(out, *flags), env={**os.environ, **environment}, capture_output=True, text=True
    )
    seconds = time.perf_counter() - started
    if done.returncode:
        sys.exit(done.stderr)
    history = list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))
    return Finished(seconds, done.stderr, history, json.loads((out / "eval.json").read_text()))
