"""AutoAssign in JAX, and `oom_guard`."""
