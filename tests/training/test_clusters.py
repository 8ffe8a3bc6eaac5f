"""Clusters: Slurm's layouts, other ranks after a restart, early signals and stale locks."""

import errno
import os
import signal
import subprocess
import sys
from unittest import mock

import jax
import pytest

from autoassign_jax import Config, InputError, RuntimeConfig, files, train
from autoassign_jax.training import hosts
from autoassign_jax.training.slurm import own_gpus
from autoassign_jax.training.store import RunStore
from tests.training.runs import assert_same_run, copy_up_to, finish

FOUR = {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_GPUS_ON_NODE": "4"}


@pytest.mark.parametrize(
    ("tasks", "local_id", "variables", "expected"),
    [
        ("1(x2)", 0, FOUR, [0, 1, 2, 3]),
        ("1(x2)", 0, {"SLURM_GPUS_ON_NODE": "4"}, [0, 1, 2, 3]),
        ("4(x2)", 3, FOUR, [3]),
        ("4,2", 1, FOUR, [2, 3]),
        ("4(x2)", 3, {"CUDA_VISIBLE_DEVICES": "0", "SLURM_GPUS_PER_TASK": "1"}, [0]),
        ("4(x2)", 3, {"CUDA_VISIBLE_DEVICES": "3"}, [0]),
        ("2(x2)", 1, {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": "a100:2"}, [0, 1]),
        ("2(x2)", 1, {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_TRES_PER_TASK": "cpu=4,gres/gpu=2"}, [0, 1]),
        ("4(x2)", 2, FOUR | {"SLURM_GPUS_PER_TASK": "1"}, [2]),  # with --gpu-bind=none
        ("4(x2)", 2, FOUR | {"JAX_LOCAL_DEVICE_IDS": "1"}, None),
        ("4(x2)", 2, {}, None),
    ],
)
def test_a_slurm_task_takes_the_gpus_that_are_meant_for_it(tasks, local_id, variables, expected):
    step = {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_NODEID": "1", "SLURM_LOCALID": str(local_id)}
    assert own_gpus(step | variables) == expected


def test_those_gpus_reach_jax(monkeypatch):
    calls = []
    step = {
        "SLURM_STEP_NODELIST": "n[1-2]",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
    }
    monkeypatch.setattr(os, "environ", step | FOUR | {"SLURM_LOCALID": "0"})
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: calls.append(options))
    hosts.join_hosts(RuntimeConfig())
    assert [call["local_device_ids"] for call in calls] == [[0, 1, 2, 3]]


def test_gpus_that_nccl_cannot_reach_get_advice_in_place_of_a_traceback(tmp_path, monkeypatch):
    failure = jax.errors.JaxRuntimeError(
        "INTERNAL: NCCL operation ncclGroupEnd() failed: unhandled cuda error. Last NCCL warning(error) log "
        "entry (may be unrelated) 'Cuda failure 101 'invalid device ordinal''."
    )
    monkeypatch.setattr(jax.distributed, "initialize", mock.Mock())
    monkeypatch.setattr(hosts, "gather", mock.Mock(side_effect=failure))
    runtime = RuntimeConfig(coordinator="localhost:1", num_processes=2, process_id=0)
    with pytest.raises(InputError, match="--gpus-per-node in place of --gpus-per-task"):
        train(Config(out=tmp_path, runtime=runtime))


@pytest.mark.slow
def test_sigterm_while_hosts_start_ends_them_and_other_ranks_resume_the_run(trainer, reference, tmp_path):
    # The disk that was the leader's now belongs to process 1. The new leader has an older copy.
    old_leader, new_leader = (
        copy_up_to(9, reference, tmp_path / "a"),
        copy_up_to(2, reference, tmp_path / "b"),
    )
    leader, follower = trainer.start_pair(new_leader, follower=("--out", old_leader))
    try:
        assert any("its folder is copied" in line for line in leader.stdout)  # the hosts have met
        leader.terminate()
        finish(leader, status=-signal.SIGTERM)
    finally:
        follower.kill()
        follower.communicate()

    output, _ = map(finish, trainer.start_pair(new_leader, follower=("--out", old_leader)))
    assert "checkpoint of step 9" in output
    assert_same_run(new_leader, reference)


HOLDER = """
import fcntl, pathlib, socket, sys, time
def flock(*_): raise OSError({number}, "no locks here")
fcntl.flock, socket.gethostname = flock, lambda: "another-node"
from autoassign_jax import files
files.LEASE_SECONDS = 1.0
with files.locked(pathlib.Path(sys.argv[1])):
    print("held", flush=True)
    time.sleep(60)
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_live_run_is_respected_and_a_killed_one_is_not(tmp_path, monkeypatch, number):
    def flock(*_):
        raise OSError(number, "no locks here")

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr(files, "LEASE_SECONDS", 1.0)
    command = [sys.executable, "-c", HOLDER.format(number=number), tmp_path / ".lock"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as holder:
        try:
            assert holder.stdout.readline() == "held\n"
            with pytest.raises(InputError, match="Another process"), RunStore(str(tmp_path)).claimed():
                pass
        finally:
            holder.kill()
    assert (tmp_path / ".lock.lease").exists()
    with RunStore(str(tmp_path)).claimed():
        pass
    assert not (tmp_path / ".lock.lease").exists()
