"""`remember=True` carries a piece size over to other batch lengths."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from autoassign_jax.guard import GuardReport, OutOfMemoryError, oom_guard
from tests.guard.shortage import at_most, expects_fallbacks, only_if, rows, rungs_tried, split_only

pytestmark = expects_fallbacks
LENGTHS = [100, 37, 250, 64, 21, 129]


@pytest.mark.parametrize("pairwise", [False, True])
def test_other_lengths_cause_no_failed_attempt_and_few_sizes_of_piece(pairwise):
    sizes = []

    def products(a, b):
        sizes.extend([] if isinstance(a, jax.core.Tracer) else [len(a)])
        return (a[:, None] * b).sum(-1)

    guarded = oom_guard(only_if(at_most(20), products), split=(0, None), remember=True)
    guarded(rows(90), rows(90 if pairwise else 64))
    for length in LENGTHS:
        a, b = rows(length), rows(length if pairwise else 64)
        want = products(a, b)
        sizes.clear()
        np.testing.assert_array_equal(guarded(a, b), want)
        assert guarded.last_report() == GuardReport("split")
        assert sum(sizes) == length  # each row runs once
        assert set(sizes) <= {16, 8, 4, 2, 1}


def test_a_short_batch_and_rows_of_another_shape_are_not_split():
    guarded = oom_guard(only_if(lambda given: given[0].size <= 12, np.sin), split=0, remember=True)
    guarded(rows(9))
    for x in (rows(4), rows(9)[:, :1]):
        guarded(x)
        assert guarded.last_report() == GuardReport("plain")


def test_the_piece_size_shrinks_with_the_memory():
    limits = [8]
    guarded = oom_guard(only_if(lambda given: len(given[0]) <= limits[-1], np.sin), split=0, remember=True)
    guarded(rows(16))
    limits.append(4)
    for failed in (["split"], []):
        guarded(rows(20))
        assert (guarded.last_report().rung, rungs_tried(guarded.last_report())) == ("split", failed)


@pytest.mark.parametrize("read", [np.asarray, jnp.asarray], ids=["untraceable", "traceable"])
def test_a_remembered_split_is_checked_for_each_batch(read):
    def fn(x, shift):
        return read(x) - shift * read(x).mean(0) if shift else read(x) * 2

    guarded = oom_guard(only_if(at_most(6), fn), split=0, remember=True, **split_only)
    guarded(rows(8), 0.0)
    np.testing.assert_array_equal(guarded(rows(6), 1.0), fn(rows(6), 1.0))
    assert (guarded.last_report().rung, rungs_tried(guarded.last_report())) == ("plain", ["split"])
    with pytest.raises(OutOfMemoryError, match="rows interact"):
        guarded(rows(8), 1.0)


def test_a_sharded_call_is_compiled_for_its_shardings_only_once(monkeypatch):
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    x = jax.device_put(rows(8), NamedSharding(mesh, P("data")))
    guarded = oom_guard(only_if(at_most(4), jax.jit(lambda x: x * 2)), split=0, remember=True)
    guarded(x)
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda self: pytest.fail("compiled again"))
    assert guarded(x).sharding.is_equivalent_to(x.sharding, 2)
