"""The frame of the command line."""

import subprocess
import sys

from tests.commands import run_command

COMMANDS = ("train", "eval", "predict", "check-data", "prepare-coco", "export", "doctor")
EVERY_HELP = """
import contextlib, sys
from autoassign_jax.cli.main import main
for command in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
    assert "jax" not in sys.modules, command
"""


def test_the_help_lists_every_command_and_a_wrong_one_is_named():
    listed = run_command("--help").stdout
    assert all(f"  {command} " in listed for command in COMMANDS)
    assert "There is no command 'trian'" in run_command("trian", status=2).stderr
    assert run_command(status=2).stderr == listed


def test_no_help_imports_jax():
    done = subprocess.run([sys.executable, "-c", EVERY_HELP, *COMMANDS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(f"autoassign {command} " in done.stdout for command in COMMANDS)


def test_bad_input_gets_one_message_and_no_traceback(tmp_path):
    done = run_command("check-data", tmp_path / "absent", status=2)
    assert done.stderr.startswith("Error: ") and done.stderr.count("\n") == 1 and not done.stdout
