"""What `oom_guard` adds to a call that fits: `python benchmarks/guard_overhead.py`.

Each case is timed against the plain call followed by `jax.block_until_ready`. The two alternate in
short rounds, and the fastest round of each counts, so that a busy machine does not favour either.
Exits with 1 if a call with a few arguments costs 20 microseconds more or over.
"""

import sys
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from autoassign_jax import oom_guard

LIMIT_MICROSECONDS = 20
ROUNDS = 300
CALLS = 10


def compare(name: str, fn: Callable[..., Any], *args: Any, is_step: bool = False) -> float:
    """Print both times, and return the difference in microseconds. A step is given its last result."""
    guarded = oom_guard(fn)
    sides: Any = (lambda: jax.block_until_ready(fn(*args)), lambda: guarded(*args))
    if is_step:
        state = list(args)
        sides = (
            lambda: state.append(jax.block_until_ready(fn(state.pop()))),
            lambda: state.append(guarded(state.pop())),
        )
    rounds = [[timeit.timeit(side, number=CALLS) for side in sides] for _ in range(ROUNDS)]
    plain, with_guard = (min(times) / CALLS * 1e6 for times in zip(*rounds, strict=True))
    print(f"{name:<40} {plain:>9.1f} {with_guard:>9.1f} {with_guard - plain:>+9.1f}")
    return with_guard - plain


def main() -> int:
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, microseconds per call")
    print(f"{'':<40} {'plain':>9} {'guarded':>9} {'extra':>9}")
    x = jnp.ones(8)
    double = jax.jit(lambda x: x * 2)
    total = jax.jit(lambda tree: sum(tree.values()))
    many = {f"layer{index}": x + index for index in range(200)}
    few = [compare("one array", double, x)]
    compare("200 arrays", total, many)
    donating = jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)
    compare("one array, donated", donating, x + 1, is_step=True)
    compare("200 arrays, donated", donating, jax.tree.map(jnp.copy, many), is_step=True)

    from flax import nnx  # from here on, the guard looks for modules among the arguments

    few.append(compare("one array, Flax imported", double, x))
    compare("200 arrays, Flax imported", total, many)
    model = nnx.Sequential(*(nnx.Linear(8, 8, rngs=nnx.Rngs(0)) for _ in range(10)))
    compare("NNX module of 20 variables, nnx.jit", nnx.jit(lambda model, x: model(x)), model, x)
    return int(max(few) >= LIMIT_MICROSECONDS)


if __name__ == "__main__":
    sys.exit(main())
