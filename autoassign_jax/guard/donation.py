"""Keeping donated arguments alive. A jitted function uses them up even if it then runs out of memory."""

import functools
import inspect
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from autoassign_jax.guard.modules import Snapshot, leaves_of, reachable
from autoassign_jax.guard.placement import committed_sharding, put
from autoassign_jax.guard.room import bytes_needed, device_of, has_room
from autoassign_jax.guard.trees import wait

Attempt = Callable[[Any, Any, Snapshot], Any]  # the plain call on args and kwargs


def _donates(fn: Any) -> bool:
    """Whether `fn` is jitted, by JAX, NNX or Equinox, so that it donates an argument."""
    fn = fn.__func__ if inspect.ismethod(fn) else fn
    attributes, settings = getattr(fn, "__dict__", {}), _jit_settings(fn)
    if settings is None:
        return bool(attributes.get("donate_first") or attributes.get("donate_rest"))
    return bool(settings.donate_argnums or settings.donate_argnames)


def _jit_settings(fn: Any) -> Any:
    """Those of a function from `jax.jit` or `nnx.jit`, or None. There is no public way to ask."""
    attributes = getattr(fn, "__dict__", {}) if hasattr(type(fn), "lower") else {}
    return (
        _jit_settings(attributes["jitted_fn"]) if "jitted_fn" in attributes else attributes.get("_jit_info")
    )


class Donations:
    """Copies what a function may donate, unless it is one program for which there is shown to be room."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn: Any = fn
        self._settings = _jit_settings(fn)
        self.is_possible: bool | None = None  # found at the first call, when all its globals are defined
        self._needs: dict[Hashable, int] = {}
        self._donated: dict[int, set[int]] = {}  # by the number of arrays: those that calls have used up

    def protected(self, plain: Attempt, given: list[Any], attributes: list[dict[str, Any]]) -> Attempt:
        """`plain`, made to leave its arguments alive if it fails."""
        if self.is_possible is None:
            named = [value for each in attributes for value in each.values()]
            nearby = [self._fn] if self._settings else reachable([self._fn, *given, *named])
            self.is_possible = any(map(_donates, filter(callable, nearby)))
        if not self.is_possible:
            return plain
        attempts = itertools.count()

        def attempt(args: Any, kwargs: Any, snapshot: Snapshot) -> Any:
            run = functools.partial(plain, args, kwargs, snapshot)
            leaves = leaves_of([given, attributes]) + snapshot.arrays()
            is_retry = next(attempts) > 0
            if self._settings is None or is_retry:
                return self._with_copies(run, leaves, on_host=is_retry)
            key, device = self._key(leaves), device_of(leaves[:1])
            is_new = key not in self._needs
            if is_new:  # the call itself then reuses this compilation
                self._needs[key] = bytes_needed(self._fn.lower(*args, **kwargs).compile())
            if not has_room(self._needs[key], device):
                return self._with_copies(run, leaves, on_host=True)
            # The analysis omits the scratch memory of kernels, so it is trusted fully only after one call.
            if is_new and has_room(self._needs[key] + sum(getattr(x, "nbytes", 0) for x in leaves), device):
                need = self._needs.pop(key)
                result = self._with_copies(run, leaves, on_host=False)
                self._needs[key] = need
                return result
            return run()

        return attempt

    def _key(self, leaves: list[Any]) -> Hashable:
        key = list(map(getattr, leaves, itertools.repeat("aval"), itertools.repeat(None)))
        if np.ndarray in map(type, leaves):
            key += [getattr(leaf, "shape", None) for leaf in leaves]
        if self._settings.static_argnums or self._settings.static_argnames:
            key += [leaf for leaf in leaves if isinstance(leaf, int | str)]
        return tuple(key)

    def _with_copies(self, run: Callable[[], Any], leaves: list[Any], on_host: bool) -> Any:
        """Copy the arrays that earlier calls have used up, or at first all, and run."""
        arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
        at_risk = (arrays[index] for index in self._donated.get(len(arrays), range(len(arrays))))
        copies = [(x, committed_sharding(x), _copy(x, on_host)) for x in at_risk if not x.is_deleted()]
        try:
            result = run()
        except Exception:
            while copies:
                _revive(*copies.pop())
            raise
        gone = {index for index, array in enumerate(arrays) if array.is_deleted()}
        self._donated[len(arrays)] = self._donated.get(len(arrays), set()) | gone
        return result


def _copy(array: jax.Array, on_host: bool) -> jax.Array:
    has_cpu = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    if on_host and has_cpu and device_of([array]).platform != "cpu":
        return wait(jax.device_put(array, jax.local_devices(backend="cpu")[0]))
    return wait(array.copy())


def _revive(array: Any, sharding: Any, copy: jax.Array) -> None:
    """Give a deleted array its content again, so that each of the caller's references to it works."""
    if array.is_deleted():
        array._replace_with(copy if copy.sharding == array.sharding else put(copy, sharding))
