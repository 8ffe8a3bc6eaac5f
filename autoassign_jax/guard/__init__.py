"""`oom_guard`: fallbacks for JAX calls that run out of memory. It depends on JAX alone.

`wrapper` follows a guarded call from the decorator down its fallbacks, which are in `split`, `chunks`,
`precision` and `cpu`. Each of those runs a `Call` in another way, or raises `Unsuitable` with the reason.
"""

from autoassign_jax.guard.attempts import (
    Fallback,
    GuardReport,
    OutOfMemoryError,
    OutOfMemoryWarning,
    is_out_of_memory,
    run_with_fallbacks,
)
from autoassign_jax.guard.options import Options
from autoassign_jax.guard.wrapper import guard, oom_guard

__all__ = [
    "Fallback",
    "GuardReport",
    "Options",
    "OutOfMemoryError",
    "OutOfMemoryWarning",
    "guard",
    "is_out_of_memory",
    "oom_guard",
    "run_with_fallbacks",
]
