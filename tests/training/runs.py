"""Training runs of the tiny config, as real processes."""

import dataclasses
import json
import logging
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import autoassign_jax as aa  # lazily, since the gpu tests run without the image decoders
from autoassign_jax import load_config
from autoassign_jax.config.records import with_fields

TINY = Path(__file__).with_name("tiny.py")
STEPS = 12
PATIENCE = 600


def write_data(folder):
    """16 training images of which 9 have no boxes, and 7 validation images, as COCO JSON.

    So some devices get no box in a step, and two hosts cannot share the validation set evenly.
    """
    (folder / "images").mkdir(parents=True)
    for split, count, seed in (("train", 16, 1), ("val", 7, 2)):
        scenes, images, annotations = aa.generate_scenes(count, seed=seed, size=64), [], []
        for number, sample in enumerate(scenes):
            Image.fromarray(sample.image).save(folder / "images" / (name := f"{split}{number}.png"))
            images.append({"id": number, "file_name": name, "height": 64, "width": 64})
            for (x1, y1, x2, y2), label in zip(sample.boxes.tolist(), sample.labels.tolist(), strict=True):
                box = {"image_id": number, "category_id": 10 + label, "bbox": [x1, y1, x2 - x1, y2 - y1]}
                annotations += [box | {"id": len(annotations) + 1}] * (number < 7)
        categories = [{"id": 10 + label, "name": name} for label, name in enumerate(scenes.class_names)]
        record = {"images": images, "annotations": annotations, "categories": categories}
        (folder / f"{split}.json").write_text(json.dumps(record))
    return folder


@dataclasses.dataclass
class Trainer:
    data: Path

    def config(self, out, **fields):
        dotted = {name.replace("__", "."): value for name, value in fields.items()}
        return with_fields(load_config(TINY), {"out": out, "data.path": self.data} | dotted)

    def start(self, out, *flags, devices=1, module="autoassign_jax", **options):
        """A run that saves after every step."""
        environment = os.environ | {
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": str(devices),
        }
        command = [sys.executable, "-m", module, "train", "--config", TINY, "--data", self.data]
        command += ["--out", out, "--runtime.checkpoint-minutes", "0", *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, env=environment, **(pipes | options))

    def start_pair(self, out, follower=()):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        flags = "--runtime.coordinator", address, "--runtime.num-processes", "2", "--runtime.process-id"
        return [self.start(out, *flags, "0"), self.start(out, *flags, "1", *follower)]

    def run(self, out, *flags, **options):
        return finish(self.start(out, *flags, **options))


def finish(process, status=0):
    """The output of a process that ends with `status`; None stands for any failure."""
    try:
        output, _ = process.communicate(timeout=PATIENCE)
    finally:
        process.kill()
    assert process.returncode != 0 if status is None else process.returncode == status, output
    return output


def wait_for(condition, process):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)


class _Announced(Exception):
    pass


class _StopAtFirstStep(logging.Handler):
    def emit(self, record):
        if record.getMessage().startswith("Training for"):
            raise _Announced


def begin(config, **options):
    """`train`, up to where it announces its steps. The run is then recorded, and nothing compiled."""
    logger, handler = logging.getLogger("autoassign_jax"), _StopAtFirstStep()
    level = logger.level
    logger.setLevel("INFO")
    logger.addHandler(handler)
    try:
        with pytest.raises(_Announced):
            aa.train(config, **options)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def record_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def saved_steps(folder):
    return sorted(int(path.name) for path in folder.glob("checkpoints/*") if path.name.isdecimal())


def arrays_at(step, folder):
    """A checkpoint's arrays, read by Orbax alone, as docs/file-formats.md describes them."""
    import orbax.checkpoint as ocp

    return ocp.PyTreeCheckpointer().restore(folder.absolute() / "checkpoints" / str(step) / "state")


def final_arrays(folder):
    return arrays_at(STEPS, folder)


def lines_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def copy_up_to(step, folder, copy):
    """The run as it would be had it died just after its checkpoint of `step`."""
    shutil.copytree(
        folder, copy, ignore=lambda _, names: [n for n in names if n.isdecimal() and int(n) > step]
    )
    return copy


def assert_same_run(folder, reference, *, exactly=False):
    got, want = final_arrays(folder), final_arrays(reference)
    assert got.keys() == want.keys()
    for name in want:
        np.testing.assert_allclose(got[name], want[name], rtol=0, atol=0 if exactly else 1e-5, err_msg=name)
    assert [line["step"] for line in lines_of(folder)] == list(range(1, STEPS + 1))
    ap, wanted_ap = (json.loads((run / "eval.json").read_text())["AP"] for run in (folder, reference))
    assert wanted_ap > 0
    assert abs(ap - wanted_ap) <= (0 if exactly else 1e-6)
