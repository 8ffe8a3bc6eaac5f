from pathlib import Path

import jax
import pytest

from autoassign_jax import BackboneConfig, ModelConfig, doctor
from tests.commands import run_command

pytestmark = pytest.mark.slow
RECOVERED = "recovered in chunks and in bfloat16"


def test_the_report_has_versions_devices_and_checks_but_no_path(monkeypatch):
    small = ModelConfig(
        backbone=BackboneConfig(weights=None, depth=18, width=4),
        channels=32,
        tower_depth=1,
        convolution="xla",
    )
    monkeypatch.setattr(doctor, "ModelConfig", lambda **_: small)  # the real step takes minutes
    monkeypatch.setattr(doctor, "CPU_SHAPE", (64, 64))
    report = run_command("doctor").stdout
    assert f"jax: {jax.__version__}" in report and "2 x cpu" in report
    assert report.count("of mmdetection") == 2 and RECOVERED in report and "images/s" in report
    assert str(Path.cwd()) not in report and "FAILED" not in report


def test_a_wrong_number_fails_and_the_other_checks_still_run(monkeypatch):
    loss = doctor.autoassign_loss
    monkeypatch.setattr(doctor, "autoassign_loss", lambda *x: jax.tree.map(lambda y: 1.001 * y, loss(*x)))
    monkeypatch.setattr(doctor, "_network_numbers", lambda: "fine")  # to spare its compilation
    report = run_command("doctor", "--no-timing", status=1).stdout
    assert "Loss and gradients: FAILED" in report and RECOVERED in report and "images/s" not in report
