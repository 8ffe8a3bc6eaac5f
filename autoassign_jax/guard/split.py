"""The split rung: the same call, on a part of the batch at a time."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from autoassign_jax.guard.batch import Batch
from autoassign_jax.guard.call import Call, Outcome
from autoassign_jax.guard.graph import constants, fingerprint
from autoassign_jax.guard.independence import proves_independent
from autoassign_jax.guard.joining import CHANGING_STRUCTURE, Joiner, Rule, joined_shape, rule_for
from autoassign_jax.guard.ladder import Rung, Unsuitable
from autoassign_jax.guard.memory import SPLIT, Memory
from autoassign_jax.guard.options import Options
from autoassign_jax.guard.placement import compiled_shardings, resharded
from autoassign_jax.guard.reruns import require_same_in_other_pieces
from autoassign_jax.guard.room import require_room_for_result
from autoassign_jax.guard.trees import broadcast, is_among, same, wait


class Splitter:
    """Runs one call in pieces of at most `size` rows. That is then the size that worked."""

    def __init__(self, call: Call, batch: Batch, options: Options, memory: Memory, size: int | None) -> None:
        self._call = call
        self._batch = batch
        self._options = options
        self._memory = memory
        self.size = size or batch.length - 1
        self._rules: list[Rule] = []

    def rungs(self) -> Iterator[Rung[Any]]:
        """Rungs with pieces half as long each time. The caller stops when one is `Unsuitable`."""
        if self._batch.problem:
            yield Rung(SPLIT, "in pieces", self._refuse)
        for size in self._batch.piece_sizes(at_most=self.size):
            description = f"in pieces of {size} (of {self._batch.length})"
            yield Rung(SPLIT, description, functools.partial(self._in_pieces, size))

    def _refuse(self) -> None:
        raise Unsuitable(self._batch.problem)

    def _in_pieces(self, piece_size: int) -> Any:
        call, batch = self._call, self._batch
        if call.trace is not None:
            if call.trace.writes_refs:
                raise Unsuitable("it writes to a `Ref`, which pieces would do differently")
            require_room_for_result(call.trace.result_bytes, call.values)
        joiner = Joiner(batch.length)
        for start, size in batch.spans(piece_size):
            outcome = call.run(batch.cut(slice(start, start + size)))
            if start == 0:
                self._settle_rules(outcome, size)
                is_proven = self._options.rows_are_independent or self._is_proven(piece_size)
            joiner.add(outcome.result_leaves, self._rules, size)
            if start + size < batch.length:
                del outcome  # or one piece's gradients would be held while the next runs
        self._require_unchanged_state(outcome)
        try:
            outcome.leaves[: outcome.count] = wait(joiner.result())
        except Exception as error:
            if self._options.is_oom(error):  # smaller pieces would not help
                raise Unsuitable("the pieces fitted, but there is no room to join their results") from None
            raise
        del joiner
        if not is_proven:
            require_same_in_other_pieces(call, batch, outcome.result_leaves, self._rules, piece_size)
        if self._options.restore_device:
            shardings = self._memory.made(call, "shardings", SPLIT, lambda: compiled_shardings(call, outcome))
            outcome.leaves = resharded(outcome.leaves, shardings)
        self.size = piece_size
        return call.finish(outcome, outcome.leaves)

    def _settle_rules(self, outcome: Outcome, size: int) -> None:
        """Find from the first piece how each leaf is joined, and that the result can be what it should."""
        call, leaves = self._call, outcome.result_leaves
        self._require_unchanged_state(outcome)
        result = outcome.rebuild(outcome.leaves)[0]
        out_axes = broadcast(self._options.out_axes, result, functools.partial(is_among, call.modules.nodes))
        self._rules = list(map(rule_for, leaves, out_axes))
        if call.trace and call.trace.outcome.count != outcome.count:
            raise Unsuitable(CHANGING_STRUCTURE)
        nbytes = 0
        for leaf, rule, whole in zip(leaves, self._rules, call.expected(outcome), strict=False):
            shape = joined_shape(leaf, rule, size, self._batch.length)
            if whole is not None and shape != whole.shape:
                raise Unsuitable(f"the pieces join to shape {shape}, not to {whole.shape}; see out_axes")
            if isinstance(leaf, jax.Array) and isinstance(rule, int):
                nbytes += leaf.nbytes // size * self._batch.length
        require_room_for_result(nbytes, call.values, copies=2)

    def _require_unchanged_state(self, outcome: Outcome) -> None:
        call = self._call
        for index, leaf in enumerate(outcome.leaves[outcome.count :], outcome.count):
            if index not in outcome.replaces or not same(call.values[outcome.replaces[index]], leaf):
                raise Unsuitable("it updates the state of an argument, which pieces would do differently")
        if call.snapshot.has_changed() or call.snapshot.changed_containers():
            raise Unsuitable("it updates the state of an object, which pieces would do differently")

    def _is_proven(self, piece_size: int) -> bool:
        """Whether the trace shows that the rows are independent. It is read for each size of piece."""
        call, batch, whole = self._call, self._batch, self._call.full_trace
        if whole is None or not batch.axes.keys() <= set(whole.inputs):
            return False
        # JAX traces a single row otherwise, since an axis of length one broadcasts.
        sizes = frozenset(
            size if size > 1 else 2 + (batch.length == 2) for _, size in batch.spans(piece_size)
        )

        def prove() -> bool:
            for size in sizes:
                piece = call.trace_with(batch.types(size))
                if not (piece and proves_independent(whole, piece, size / batch.length, self._rules)):
                    return False
            return True

        numbers = tuple(repr(each) for each in constants(whole.traced.jaxpr) if np.ndim(each) == 0)
        return self._memory.made(call, SPLIT, (fingerprint(whole.traced.jaxpr), numbers, sizes), prove)
