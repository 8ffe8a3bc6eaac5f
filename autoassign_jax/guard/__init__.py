"""`oom_guard`: fallbacks for JAX calls that run out of memory. Depends on JAX alone."""

from autoassign_jax.guard.classify import is_out_of_memory
from autoassign_jax.guard.ladder import GuardReport, OutOfMemoryError, OutOfMemoryWarning
from autoassign_jax.guard.wrapper import oom_guard

__all__ = ["GuardReport", "OutOfMemoryError", "OutOfMemoryWarning", "is_out_of_memory", "oom_guard"]
