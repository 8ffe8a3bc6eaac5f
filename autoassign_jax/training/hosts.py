"""Joining the hosts of a run, and choosing their devices. One host alone needs no network."""

import importlib.util
import logging
import os
from pathlib import Path
from typing import Any

import jax

from autoassign_jax.config.records import flatten, to_record
from autoassign_jax.config.training import Config, RuntimeConfig
from autoassign_jax.errors import InputError, require
from autoassign_jax.training.collectives import gather
from autoassign_jax.training.slurm import in_slurm_step, own_gpus

logger = logging.getLogger(__name__)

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
