"""Whether a device has room. XLA aborts the process if its own working memory is what does not fit."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from autoassign_jax.guard.ladder import Unsuitable

_RESERVE = 32 * 2**20  # for that working memory
_NEGLIGIBLE = 2**20


def has_room(nbytes: int, device: Any) -> bool:
    """Whether `device` can give `nbytes` more. True if it does not say, or if that is too little to ask."""
    if nbytes < _NEGLIGIBLE:
        return True
    if device.platform != "cpu":
        stats = device.memory_stats() or {}
        return nbytes + _RESERVE <= stats.get("bytes_limit", np.inf) - stats.get("bytes_in_use", 0)
    try:
        np.empty(nbytes + _RESERVE, np.uint8)  # as XLA would ask for it; untouched pages cost nothing
    except (MemoryError, ValueError):
        return False
    return True


def device_of(values: Iterable[Any]) -> Any:
    """A device on which a call with these values runs."""
    placed = next((value for value in values if getattr(value, "committed", False)), None)
    if placed is not None:
        return next(iter(placed.sharding.addressable_devices))
    default = jax.default_device.value  # a device, a platform's name or None
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]


def bytes_needed(compiled: Any) -> int:
    """What a compiled program takes on each device beside its inputs, by the compiler's analysis."""
    analysis = compiled.memory_analysis()
    if analysis is None:
        return 0
    return analysis.temp_size_in_bytes + analysis.output_size_in_bytes - analysis.alias_size_in_bytes


def require_room_for_result(nbytes: int, values: list[Any], *, copies: int = 1) -> None:
    """Raise `Unsuitable` unless a result of `nbytes`, spread over the devices of `values`, can be held."""
    shards = max((len(each.sharding.device_set) for each in values if isinstance(each, jax.Array)), default=1)
    if not has_room(copies * nbytes // shards, device_of(values)):
        why = "join the pieces of" if copies > 1 else "hold"
        raise Unsuitable(f"there is no room to {why} its result of {nbytes:,} bytes")
