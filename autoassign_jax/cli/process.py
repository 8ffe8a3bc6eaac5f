"""Settings for the whole process. The command line may make them; importing the library makes none."""

import ctypes
import os
import platform

from autoassign_jax.files import cache_directory

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MALLOC_SETTINGS = (
    (_M_TRIM_THRESHOLD, -1),
    (_M_ARENA_MAX, 1),
    (_M_MMAP_THRESHOLD, 32 * 2**20),  # the most that an older glibc accepts
    (_M_MMAP_THRESHOLD, 512 * 2**20),
)
"""Freed memory is kept, since every page that is given back faults again in the next step. Blocks of 512 MiB
are not: a small allocation in the hole that one leaves would make the next take as much memory again."""


def tune_process() -> None:
    """Keep compiled programs between runs, and freed memory between steps. Call it before importing JAX."""
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_directory() / "compiled"))
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        for option, value in _MALLOC_SETTINGS:
            ctypes.CDLL(None).mallopt(option, value)
