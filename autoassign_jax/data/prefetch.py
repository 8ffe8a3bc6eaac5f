"""Doing the next pieces of work in threads while the caller uses the last."""

import collections
import contextlib
import os
import queue
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Generic, TypeVar

from autoassign_jax.config.data import DataConfig

S = TypeVar("S")
T = TypeVar("T")

MIN_WORKERS, MAX_WORKERS = 2, 32
WORKERS_PER_ACCELERATOR = 4
_PATIENCE_SECONDS = 2.0
"""How long closing waits for the next item. A camera or a socket may never deliver it."""


def prefetched(function: Callable[[S], T], items: Iterable[S], *, workers: int) -> Generator[T, None, None]:
    """`map(function, items)`, with `workers` threads that each keep one result ahead. `close()` ends them.

    The threads also take the items, in turn, so a slow source such as a video overlaps with the caller. A
    single worker finishes with one item before it takes the next. An error is raised in its item's place.
    """
    if not workers:
        yield from map(function, items)
        return
    pool = _Workers(function, items, workers)
    close = weakref.finalize(pool, pool.close)  # also at exit, which a thread in native code would crash
    try:
        while True:
            pool.request()
            if isinstance(pool.pending[0].exception(), _Exhausted):
                return
            yield pool.pending.popleft().result()
    finally:
        close()


class _Exhausted(Exception):
    """Stands in for the result after the last."""


class _Workers(Generic[S, T]):
    """Unlike the threads of an executor, these cannot keep the process alive by waiting for an item."""

    def __init__(self, function: Callable[[S], T], items: Iterable[S], count: int) -> None:
        self.pending = collections.deque[Future[T]]()
        self._function, self._items = function, iter(items)
        self._requests = queue.SimpleQueue[Future[T] | None]()
        self._turn = threading.Lock()
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(count)]
        for thread in self._threads:
            self.request()
            thread.start()

    def request(self) -> None:
        self.pending.append(Future())
        self._requests.put(self.pending[-1])

    def close(self) -> None:
        under_way = [future for future in self.pending if not future.cancel()]
        for _ in self._threads:
            self._requests.put(None)
        wait(under_way)
        if self._turn.acquire(timeout=_PATIENCE_SECONDS):
            self._turn.release()
            for thread in self._threads:
                thread.join()

    def _work(self) -> None:
        while self._answer_next():
            pass

    def _answer_next(self) -> bool:
        """Whether there was a request. Neither the item nor the result is held afterwards."""
        future = None
        try:
            with self._turn:
                future = self._requests.get()
                if future is None or future.cancelled():
                    return False
                item = self._take()
            if future.set_running_or_notify_cancel():
                future.set_result(self._function(item))
        except BaseException as error:
            if future and (future.running() or future.set_running_or_notify_cancel()):
                future.set_exception(error)
        return True

    def _take(self) -> S:
        for item in self._items:
            return item
        raise _Exhausted


@contextlib.contextmanager
def meanwhile(work: Generator[object, None, None]) -> Iterator[None]:
    """A head start: a thread goes through `work` until the block ends. An error only ends that thread."""
    is_over = threading.Event()

    def go_through() -> None:
        with contextlib.closing(work):
            any(is_over.is_set() for _ in work)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(go_through)
        try:
            yield
        finally:
            is_over.set()


def worker_count(config: DataConfig) -> int:
    """`config.workers`, or else as many as this host's accelerators need and its cores can run."""
    if config.workers is not None:
        return config.workers
    import jax  # which `check-data` does without

    accelerators = sum(device.platform != "cpu" for device in jax.local_devices())
    wanted = min(WORKERS_PER_ACCELERATOR * accelerators, usable_cores() - 1, MAX_WORKERS)  # one runs the loop
    return max(wanted, MIN_WORKERS)


def usable_cores() -> int:
    """A Slurm job or a container may have only some of the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
