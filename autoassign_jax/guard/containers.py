"""Dicts and lists of arrays that a function changes in place, as in `batch["image"] /= 255`."""

import operator
from collections.abc import Iterable
from typing import Any

from autoassign_jax.guard.trees import flatten, is_array

_KINDS = frozenset({dict, list})


class Containers:
    """The entries of the dicts and lists among `arguments`. Nested ones would cost every call too much."""

    def __init__(self, arguments: Iterable[Any]) -> None:
        self._saved = [(each, each.copy()) for each in arguments if type(each) in _KINDS]

    def changed(self) -> list[tuple[Any, Any]]:
        """Each that held arrays and has other entries now, with a copy of how it was."""
        return [
            (now, before)
            for now, before in self._saved
            if not _same_entries(now, before) and any(map(is_array, flatten(before, is_array)[0]))
        ]

    def roll_back(self) -> None:
        """Undo a failed call, so that the next attempt is given what the first was."""
        for now, before in self.changed():
            now.clear()
            (now.update if type(now) is dict else now.extend)(before)


def _same_entries(now: Any, before: Any) -> bool:
    if type(now) is dict:
        now, before = [*now, *now.values()], [*before, *before.values()]
    return len(now) == len(before) and all(map(operator.is_, now, before))
