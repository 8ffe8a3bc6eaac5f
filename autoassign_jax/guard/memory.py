"""What `remember=True` keeps between calls."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from autoassign_jax.guard.batch import Batch
from autoassign_jax.guard.call import Call, Kind
from autoassign_jax.guard.ladder import PLAIN
from autoassign_jax.guard.options import Argument

T = TypeVar("T")
Signature = tuple[Kind, ...]
SPLIT = "split"


class Memory:
    """The rung that worked for each signature, and its programs. A piece size holds for any batch length."""

    def __init__(self) -> None:
        self.is_empty = True
        self._rungs: dict[Signature, tuple[str, frozenset[Argument]]] = {}
        self._sizes: dict[Signature, int] = {}
        self._made: dict[Hashable, tuple[Hashable, Any]] = {}

    def recall(self, call: Call, batch: Batch | None) -> tuple[str, frozenset[Argument], int | None]:
        """The rung at which `call` starts, the arguments that it updates, and the size of its pieces."""
        if call.signature in self._rungs:
            return *self._rungs[call.signature], None
        for key in _without_length(call.signature, batch) if batch else ():
            if batch and self._sizes.get(key, batch.length) < batch.length:
                return SPLIT, frozenset(), self._sizes[key]
        return PLAIN, frozenset(), None

    def keep(self, call: Call, rung: str, state: frozenset[Argument], batch: Batch | None, size: int) -> None:
        """Note the rung that gave a call its result."""
        for key in _without_length(call.signature, batch) if batch else ():
            self._sizes.pop(key, None)
            self._sizes.update({key: size} if rung == SPLIT else {})
        if rung not in (PLAIN, SPLIT):
            self._rungs[call.signature] = rung, state
        self.is_empty = not (self._rungs or self._sizes)

    def made(self, call: Call, purpose: Hashable, source: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave for the last call of this signature, unless that had another `source`."""
        slot = call.signature, purpose
        if slot not in self._made or self._made[slot][0] != source:
            self._made[slot] = source, make()
        return self._made[slot][1]


def _without_length(signature: Signature, batch: Batch) -> tuple[Signature, Signature]:
    """The signature without the split axes, and without any axis of their length, as `f(x, x)` needs."""
    split = list(signature)
    for place, axis in batch.axes.items():
        shape = split[place].shape
        split[place] = split[place]._replace(shape=(*shape[:axis], None, *shape[axis + 1 :]))
    alike = list(split)
    for place, kind in enumerate(split):
        if batch.length in kind.shape:
            shape = tuple(None if size == batch.length else size for size in kind.shape)
            alike[place] = kind._replace(shape=shape)
    return tuple(split), tuple(alike)
