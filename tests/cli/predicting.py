"""What the tests of `autoassign predict` share. They run in an empty folder, with the stand-in network."""

import json
from pathlib import Path

from PIL import Image

from autoassign_jax import Detector
from tests.inference.finder import make_detector, paint

BOX = (20, 30, 100, 80)


def use_finder(monkeypatch, folder):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(Detector, "load", lambda *_, config: make_detector(("[red]", "=1+1", "猫")))


def photo(name, label=0):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(paint(96, 128, BOX, label)).save(name, "PNG")


def rows(folder="predictions"):
    return json.loads(Path(folder, "predictions.json").read_text())
