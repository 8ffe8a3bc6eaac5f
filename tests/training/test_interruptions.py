"""A run survives kills, signals, damaged checkpoints and a full disk."""

import contextlib
import functools
import os
import random
import resource
import signal
import sys
import time

import psutil
import pytest

from autoassign_jax import InputError, train
from autoassign_jax.training.history import read_history
from tests.training.runs import STEPS, assert_same_run, copy_up_to, finish, lines_of, saved_steps, wait_for

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("AUTOASSIGN_TEST_KILLS", "3"))


def test_a_run_killed_again_and_again_ends_as_an_unbroken_one(trainer, reference, tmp_path):
    run, rng, inside_a_save = tmp_path / "run", random.Random(0), 0

    def saves_under_way():
        """Each by its name and age, since a kill leaves one behind."""
        try:
            paths = (run / "checkpoints").glob("*.orbax-checkpoint-tmp")
            return {(path.name, path.stat().st_mtime_ns) for path in paths}
        except FileNotFoundError:
            return set()

    def is_saving(step, left_over):
        return any(int(name.split(".")[0]) >= step for name, _ in saves_under_way() - left_over)

    for kill in range(KILLS):
        left_over, process = saves_under_way(), trainer.start(run)
        target = 1 + kill * (STEPS - 3) // KILLS  # the kills are spread over the run
        try:
            wait_for(functools.partial(is_saving, target, left_over), process)
            time.sleep(rng.uniform(0, 0.3) if kill % 2 else 0)
        finally:
            process.kill()
        finish(process, status=-signal.SIGKILL)
        inside_a_save += bool(saves_under_way())
    assert inside_a_save
    assert "damaged" not in trainer.run(run)
    assert_same_run(run, reference, exactly=True)
    assert [line["loss"] for line in lines_of(run)] == [line["loss"] for line in lines_of(reference)]
    assert not saves_under_way()
    assert saved_steps(run)[-3:] == [STEPS - 2, STEPS - 1, STEPS] and len(saved_steps(run)) <= 4


def test_signals_save_and_exit_and_a_live_folder_is_refused(trainer, reference, tmp_path):
    run = tmp_path / "run"
    for number, step in ((signal.SIGTERM, 2), (signal.SIGINT, 6)):
        process = trainer.start(run)
        wait_for(lambda: any(saved >= step for saved in saved_steps(run)), process)  # noqa: B023
        process.send_signal(signal.SIGSTOP)  # so that it cannot finish meanwhile
        try:
            with pytest.raises(InputError, match="Another process is training"):
                train(trainer.config(run))
        finally:
            process.send_signal(number)
            process.send_signal(signal.SIGCONT)
        output = finish(process, status=128 + number)
        assert f"saved at step {lines_of(run)[-1]['step']}" in output and "Traceback" not in output
        assert saved_steps(run)[-1] == lines_of(run)[-1]["step"] < STEPS
    trainer.run(run)
    assert_same_run(run, reference, exactly=True)


def test_a_closed_terminal_and_ctrl_c_with_a_closed_pipe_each_save(trainer, reference, tmp_path):
    run = tmp_path / "run"
    for number, step, (ours, theirs) in ((signal.SIGHUP, 2, os.openpty()), (signal.SIGINT, 6, os.pipe())):
        flags = "--runtime.checkpoint-minutes", "99", "--runtime.evaluations", "2"
        process = trainer.start(run, *flags, stdout=theirs)
        os.close(theirs)
        os.set_blocking(ours, False)

        def has_reached(step=step, ours=ours):
            with contextlib.suppress(OSError):
                os.read(ours, 2**16)  # or the terminal would fill up
            return len(read_history(run)) >= step

        wait_for(has_reached, process)
        process.send_signal(signal.SIGSTOP)
        os.close(ours)
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        finish(process, status=128 + number)
        assert step <= saved_steps(run)[-1] == lines_of(run)[-1]["step"] < STEPS
    trainer.run(run)
    assert_same_run(run, reference, exactly=True)


def test_ctrl_c_during_the_first_compilation_ends_the_process_cleanly(trainer, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_LOG_COMPILES", "1")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "empty"))
    process = trainer.start(tmp_path / "run")
    assert any("MLIR module conversion jit(step)" in line for line in process.stdout)
    time.sleep(0.5)
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in finish(process, status=130)


@pytest.mark.skipif(sys.platform != "linux", reason="sets a limit of another process")
def test_a_full_disk_stops_the_run_and_a_damaged_checkpoint_is_passed_over(trainer, reference, tmp_path):
    run = copy_up_to(9, reference, tmp_path / "run")
    largest = max(
        (run / "checkpoints" / "9").rglob("*"), key=lambda path: path.is_file() and path.stat().st_size
    )
    room = largest.stat().st_size // 2
    os.truncate(largest, room)

    process = trainer.start(run)
    psutil.Process(process.pid).rlimit(resource.RLIMIT_FSIZE, (room, room))
    output = finish(process, status=1)
    assert "9 is damaged" in output and "checkpoint of step 8" in output
    assert "make room" in output and "Traceback" not in output
    assert saved_steps(run)[-1] == 8

    output = trainer.run(run)
    assert "checkpoint of step 8" in output and "damaged" not in output
    assert_same_run(run, reference, exactly=True)
