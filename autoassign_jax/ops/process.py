"""What this process runs on: its kind of device, and its memory. Importing this file imports no JAX."""

import ctypes
import os
import platform
from pathlib import Path
from typing import Any

ACCELERATOR_BATCH = 8
"""The images that keep a GPU or TPU busy. A CPU is fastest with one, whose maps stay in its cache."""

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MALLOC_SETTINGS = (
    (_M_TRIM_THRESHOLD, -1),
    (_M_ARENA_MAX, 1),
    (_M_MMAP_THRESHOLD, 32 * 2**20),  # the most that an older glibc accepts
    (_M_MMAP_THRESHOLD, 512 * 2**20),
)
"""Freed memory is kept, since every page that is given back faults again in the next step. Blocks of 512 MiB
are not: a small allocation in the hole that one leaves would make the next take as much memory again."""
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
"""By controller, for cgroup v2 and v1: the limit, the use, and the part of that which is idle cache."""


def has_accelerator() -> bool:
    import jax

    return jax.default_backend() != "cpu"


def images_per_device() -> int:
    """How many images a device should be given at once."""
    return ACCELERATOR_BATCH if has_accelerator() else 1


def keep_freed_memory() -> None:
    """Tell glibc to keep freed memory between steps, unless the user has set a MALLOC_ variable."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        for option, value in _MALLOC_SETTINGS:
            ctypes.CDLL(None).mallopt(option, value)


def release_freed_memory() -> None:
    """Give freed host memory back to the system. The compiler leaves hundreds of megabytes of it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def free_bytes(device: Any) -> int | None:
    """What can still be allocated on `device`, or None where that is not known."""
    if device.platform == "cpu":
        import psutil  # a step on an accelerator does without it

        return min([psutil.virtual_memory().available, *cgroup_headrooms()])
    stats = device.memory_stats() or {}
    return stats["bytes_limit"] - stats.get("bytes_in_use", 0) if "bytes_limit" in stats else None


def cgroup_headrooms(root: Path = Path("/")) -> list[int]:
    """What is left under each limit of a container or a Slurm job. Past one, the kernel kills the process."""
    memberships = root / "proc/self/cgroup"
    if not memberships.exists():
        return []
    headrooms = []
    for line in memberships.read_text().splitlines():
        _, controller, name = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit, usage, cache = _CGROUP_FILES[controller]
        group = Path(name.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controller / part for part in (group, *group.parents)):
            try:
                stats = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage).read_text()) - int(stats.get(cache, 0))
                headrooms.append(int((folder / limit).read_text()) - used)
            except (OSError, ValueError):  # not visible from here, or "max"
                continue
    return headrooms
