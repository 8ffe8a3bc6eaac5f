"""The hosts of a run: joining them, their devices, and passing values between them.

One host alone needs no network, and sends nothing.
"""

import importlib.util
import logging
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from autoassign_jax.config.records import flatten, to_record
from autoassign_jax.config.training import Config, RuntimeConfig
from autoassign_jax.errors import InputError, TrainingError, require
from autoassign_jax.training.slurm import in_slurm_step, own_gpus

logger = logging.getLogger(__name__)

T = TypeVar("T")

_PER_HOST = ("out", "data.path", "data.images", "data.workers", "runtime.coordinator", "runtime.process_id")


def join_hosts(config: RuntimeConfig) -> None:
    """Connect to the other processes of the run, if the config names them or a cluster started them."""
    flags = config.coordinator, config.num_processes, config.process_id
    is_expected = config.coordinator or in_slurm_step(os.environ)
    if jax.distributed.is_initialized() or not (is_expected or _on_tpu_vm()):
        return
    jax.config.update("jax_enable_preemption_service", False)  # its handler would swallow SIGTERM
    try:
        jax.distributed.initialize(
            *flags,
            local_device_ids=own_gpus(os.environ),
            heartbeat_timeout_seconds=config.peer_timeout_seconds,
            shutdown_timeout_seconds=config.peer_timeout_seconds,
        )
    except (ValueError, RuntimeError) as error:
        if is_expected:
            raise InputError(f"Cannot join the other processes of the run: {error}") from error
        logger.info("No TPU slice was found, so this host trains alone (%s).", error)
    if jax.process_count() > 1:
        # Only the leader writes the cache, and a program from there can hang with one that was just compiled.
        jax.config.update("jax_enable_compilation_cache", False)
    _connect_devices()


def _connect_devices() -> None:
    """Collectives set up their connections at first use, and give up on a host that is still compiling."""
    try:
        gather(None)
    except jax.errors.JaxRuntimeError as error:
        if "invalid device ordinal" not in str(error):
            raise
        raise InputError(
            'NCCL cannot reach the other GPUs of this node ("invalid device ordinal"), as happens when each '
            "task sees only its own. With Slurm, ask for --gpus-per-node in place of --gpus-per-task, and "
            "leave out --gpu-bind. Elsewhere, start one process for each node."
        ) from error


def check_same_everywhere(config: Config, data_digest: str) -> None:
    """Hosts that differ would wait for each other for ever, or drift apart in silence."""
    shared = {name: value for name, value in flatten(to_record(config)) if name not in _PER_HOST}
    first, *others = gather(shared | {"the data": data_digest})
    differing = [name for name in first if any(other.get(name) != first[name] for other in others)]
    require(not differing, f"The hosts differ in {', '.join(differing)}. Give each the same config and data.")


def training_devices(batch_size: int) -> list[Any]:
    """As many devices of each host as share its rows of the batch evenly, in the order of the hosts."""
    hosts = jax.process_count()
    require(
        batch_size % hosts == 0,
        f"batch_size ({batch_size}) must be a multiple of the number of processes ({hosts}).",
    )
    by_host = [[device for device in jax.devices() if device.process_index == host] for host in range(hosts)]
    each = largest_divisor(batch_size // hosts, at_most=min(map(len, by_host)))
    return [device for devices in by_host for device in devices[:each]]


def largest_divisor(number: int, *, at_most: int) -> int:
    return max((divisor for divisor in range(1, at_most + 1) if number % divisor == 0), default=1)


def _on_tpu_vm() -> bool:
    has_chips = any(Path(device).exists() for device in ("/dev/accel0", "/dev/vfio/0"))
    return has_chips and importlib.util.find_spec("libtpu") is not None


def is_leader() -> bool:
    """Whether this is the process that reads and writes the run folder."""
    return jax.process_index() == 0


def from_leader(work: Callable[[], T]) -> T:
    """Run `work` on the leader alone. Every host gets its result, or its error."""
    return from_host(0, work)


def from_host(host: int, work: Callable[[], T]) -> T:
    """The same for the process of any number."""
    if jax.process_count() == 1:
        return work()
    is_source = jax.process_index() == host
    try:
        outcome: Any = work() if is_source else None
    except (InputError, TrainingError, OSError) as error:
        outcome = error
    words = _pack(outcome)
    padded = np.resize(words, int(multihost_utils.broadcast_one_to_all(np.int32(len(words)), is_source)))
    outcome = pickle.loads(np.asarray(multihost_utils.broadcast_one_to_all(padded, is_source)).tobytes())
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def gather(value: T) -> list[T]:
    """Every host's `value`, on every host."""
    if jax.process_count() == 1:
        return [value]
    words = _pack(value)
    longest = int(multihost_utils.process_allgather(np.int32(len(words))).max())
    rows = multihost_utils.process_allgather(np.resize(words, longest))
    return [pickle.loads(row.tobytes()) for row in rows]


def _pack(value: object) -> np.ndarray:
    """Bytes as 32-bit words, a power of two of them while few, so that few lengths need compiling."""
    data = pickle.dumps(value)  # it only ever travels between the processes of one run
    words = -(-len(data) // 4)
    unit = min(1 << words.bit_length(), 1 << 20)
    return np.frombuffer(data.ljust(4 * (words + -words % unit), b"\0"), np.uint32)
