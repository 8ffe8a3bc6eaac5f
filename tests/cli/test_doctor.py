from pathlib import Path

import jax
import pytest

from autoassign_jax import BackboneConfig, ModelConfig
from autoassign_jax.cli import doctor
from autoassign_jax.doctor import checks

pytestmark = pytest.mark.slow
RECOVERED = "recovered in chunks and in bfloat16"


def test_the_report_has_versions_devices_and_checks_but_no_path(capsys, monkeypatch):
    small = ModelConfig(
        backbone=BackboneConfig(weights=None, depth=18, width=4),
        channels=32,
        tower_depth=1,
        convolution="xla",
    )
    monkeypatch.setattr(checks, "ModelConfig", lambda **_: small)
    monkeypatch.setattr(checks, "CPU_SHAPE", (64, 64))
    assert doctor.main([]) == 0
    report = capsys.readouterr().out
    assert f"jax: {jax.__version__}" in report and "2 x cpu" in report
    assert report.count("of mmdetection") == 2 and RECOVERED in report and "images/s" in report
    assert str(Path.cwd()) not in report and "FAILED" not in report


def test_a_wrong_number_fails_and_the_other_checks_still_run(capsys, monkeypatch):
    loss = checks.autoassign_loss
    monkeypatch.setattr(checks, "autoassign_loss", lambda *x: jax.tree.map(lambda y: 1.001 * y, loss(*x)))
    monkeypatch.setattr(checks, "network_numbers", lambda: "fine")
    assert doctor.main(["--no-timing"]) == 1
    report = capsys.readouterr().out
    assert "Loss and gradients: FAILED" in report and RECOVERED in report
