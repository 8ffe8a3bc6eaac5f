"""Work done ahead of time by threads."""

import itertools
import threading
import time
import types

import jax
import pytest

from autoassign_jax import DataConfig
from autoassign_jax.data import prefetch
from autoassign_jax.data.prefetch import prefetched, worker_count


@pytest.mark.parametrize("workers", [0, 1, 4])
def test_results_come_in_order_and_no_thread_is_left(workers):
    def uneven(number):
        time.sleep(0.002 * (number % 3))
        return number * number

    before = set(threading.enumerate())
    assert list(prefetched(uneven, (n for n in range(20)), workers=workers)) == [n * n for n in range(20)]
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("workers", [1, 3])
def test_each_worker_keeps_one_result_ahead(workers):
    taken = itertools.count()
    results = prefetched(str, taken, workers=workers)
    assert next(results) == "0"
    time.sleep(0.2)
    results.close()
    assert next(taken) == 1 + workers


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("in_source", [True, False])
def test_an_error_comes_after_the_results_before_it(workers, in_source):
    function, items = (int, map(int, "12x4")) if in_source else (int, "12x4")
    results = prefetched(function, items, workers=workers)
    assert [next(results), next(results)] == [1, 2]
    with pytest.raises(ValueError, match="'x'"):
        next(results)


def test_closing_does_not_wait_for_a_source_that_hangs():
    delivered = threading.Event()

    def camera():
        yield 1
        delivered.wait(60)

    results, start = prefetched(str, camera(), workers=1), time.monotonic()
    next(results)
    results.close()
    assert time.monotonic() - start < 30
    delivered.set()


def test_work_goes_on_beside_a_block_and_is_closed_when_that_fails():
    has_begun, is_closed = threading.Event(), threading.Event()

    def endless():
        try:
            while True:
                yield has_begun.set()
        finally:
            is_closed.set()

    with pytest.raises(KeyError), prefetch.meanwhile(endless()):
        assert has_begun.wait(60) and not is_closed.is_set()
        raise KeyError
    assert is_closed.is_set()


@pytest.mark.parametrize(
    ("platform", "devices", "cores", "expected"),
    [("cpu", 2, 64, 2), ("gpu", 1, 2, 2), ("gpu", 1, 16, 4), ("gpu", 8, 16, 15), ("tpu", 16, 224, 32)],
)
def test_the_workers_follow_the_cores_and_devices(monkeypatch, platform, devices, cores, expected):
    monkeypatch.setattr(jax, "local_devices", lambda: [types.SimpleNamespace(platform=platform)] * devices)
    monkeypatch.setattr(prefetch, "usable_cores", lambda: cores)
    assert worker_count(DataConfig()) == expected
    assert worker_count(DataConfig(workers=0)) == 0
