"""The two promises: programs of the first release keep working, and its stored data keeps opening."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.training.runs import arrays_at

pytestmark = pytest.mark.slow

TESTS = Path(__file__).parent
RELEASE = TESTS / "release_1"


@pytest.fixture
def python(tmp_path):
    """Runs Python in a folder that holds what the fixtures were made from, and returns its log."""
    shutil.copytree(TESTS / "training/format_1/data", tmp_path / "data")
    shutil.copy(TESTS / "golden/tiny_pytorch.pth", tmp_path / "resnet18.pth")
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}

    def run(*arguments):
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stderr

    return run


def test_a_program_with_every_name_and_flag_gives_its_numbers(python, tmp_path):
    shutil.copytree(RELEASE / "model", tmp_path / "model")
    python(RELEASE / "program.py")
    got, want = (json.loads((folder / "program.json").read_text()) for folder in (tmp_path, RELEASE))
    assert got.keys() == want.keys()
    for name in want:
        np.testing.assert_allclose(got[name], want[name], rtol=1e-4, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("name", ["quickstart", "finetune"])
def test_an_unfinished_run_resumes_with_the_command_that_started_it(python, tmp_path, name):
    run = shutil.copytree(RELEASE / name, tmp_path / name)
    stopped = arrays_at(4, run)
    flags = json.loads((RELEASE / "commands.json").read_text())[name].split()
    assert "checkpoint of step 4" in python("-m", "autoassign_jax", "train", *flags, "--out", name)

    steps = [json.loads(line)["step"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert steps == list(range(1, 9))
    got, want = load_file(next(run.glob("model/*.safetensors"))), np.load(RELEASE / f"{name}.npz")
    assert got.keys() == set(want)
    for key in want:
        before = next(
            stopped[at] for kind in ("average", "params", "frozen") if (at := f"{kind}.{key}") in stopped
        )
        assert np.linalg.norm(got[key] - want[key]) <= 1e-2 * np.linalg.norm(want[key] - before), key
