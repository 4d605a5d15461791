"""Where shards are encoded: in this process, in a pool of forks, or on Ray. All run the same function."""

import gc
import mmap
import multiprocessing
import os
import pickle
import signal
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Protocol, TypeVar

import numpy as np
import psutil

from tuning_data.errors import DataError, TuningDataError
from tuning_data.forks import use_one_thread
from tuning_data.indexed.ray_workers import RayWorkers

Item = TypeVar("Item")

_AHEAD = 2  # items for each worker
_SLOT_BYTES = 4 << 20
_GRACE_SECONDS = 1  # for a fork to finish its item once the run has ended

# Set in each fork.
_job: Callable[[Any], Any]
_slots: list[mmap.mmap]


class Job(Protocol):
    """A picklable function of one item."""

    def __call__(self, item: Any, /) -> Any: ...

    def warm_up(self) -> None:
        """Load what forked workers should share."""


class Workers(Protocol):
    count: int

    def submit(self, item: Any) -> Future[Any]: ...

    def close(self) -> None: ...


def usable_cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


def run_in_order(
    job: Job, items: Iterable[Item], size: Callable[[Item], int], *, executor: str = "local", count: int | None = None
) -> Generator[tuple[Item, Any], None, None]:
    """Each item with its result, reading only a few items ahead. An item of size 0 needs no work, and gives None.

    The first half megabyte is done here, as starting workers would take longer. An item that raises, or gives one of
    our errors as its result, comes ahead of unfinished ones, since those may never end.
    """
    workers: Workers | None = None
    pending: deque[tuple[Item, Future[Any]]] = deque()
    seen = 0
    try:
        for item in items:
            seen += size(item)
            if workers is None and size(item) and (executor == "ray" or seen > 500_000):
                workers = RayWorkers(job) if executor == "ray" else _forks(job, count)
            pending.append(
                (item, workers.submit(item) if workers and size(item) else _done(job(item) if size(item) else None))
            )
            while pending and (pending[0][1].done() or len(pending) > _AHEAD * (workers.count if workers else 0)):
                yield _take_next(pending)
        while pending:
            yield _take_next(pending)
    except BrokenProcessPool:
        raise DataError(
            "A worker process died, perhaps out of memory. Run again to go on, with a lower `num_workers`. "
            "If there are handlers, check that none ends its process, as os._exit does."
        ) from None
    finally:
        if workers:
            workers.close()


def _take_next(pending: deque[tuple[Item, Future[Any]]]) -> tuple[Item, Any]:
    while True:
        unfinished = [future for _, future in pending if not future.done()]
        for at, (item, future) in enumerate(pending):
            if future not in unfinished and (isinstance(future.result(), TuningDataError) or at == 0):
                del pending[at]
                return item, future.result()
        wait(unfinished, return_when=FIRST_COMPLETED)


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def _forks(job: Job, count: int | None) -> Workers:
    _keep_freed_memory()
    job.warm_up()
    count = usable_cores() if count is None else count
    can_fork = "fork" in multiprocessing.get_all_start_methods() and not multiprocessing.current_process().daemon
    return _Forks(job, count) if count > 1 and can_fork else _InProcess(job)


def _keep_freed_memory() -> None:
    """glibc hands back each shard's arrays and faults them in again, until it has seen a larger block freed."""
    np.empty(30 << 20, np.uint8)


class _InProcess:
    """No workers: each item is done as it is submitted."""

    count = 0

    def __init__(self, job: Job) -> None:
        self._job = job

    def submit(self, item: Any) -> Future[Any]:
        return _done(self._job(item))

    def close(self) -> None:
        pass


class _Forks:
    """Forks start at once, share the loaded tokenizer, and run handlers that could not be pickled."""

    def __init__(self, job: Job, count: int) -> None:
        self.count = count
        # Items reach the forks through slots of shared memory, as a pipe takes dozens of reads and writes for each.
        self._slots = [mmap.mmap(-1, _SLOT_BYTES) for _ in range(_AHEAD * count + 1)]
        self._free_slots = deque(range(len(self._slots)))
        context = multiprocessing.get_context("fork")
        self._pool = ProcessPoolExecutor(count, context, _start_fork, (job, self._slots, os.getpid()))
        # Each fork is one thread by design, so there is nothing to warn of.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self._pool.submit(int)  # the first item forks them all

    def submit(self, item: Any) -> Future[Any]:
        content = pickle.dumps(item)
        if len(content) > _SLOT_BYTES or not self._free_slots:
            return self._pool.submit(_run, content)
        slot = self._free_slots.pop()
        self._slots[slot][: len(content)] = content
        future = self._pool.submit(_run, slot)
        future.add_done_callback(lambda _: self._free_slots.append(slot))
        return future

    def close(self) -> None:
        # The pool waits for its forks however long they take, and before Python 3.14 it offers no way to end them.
        pool: Any = self._pool
        deadline = threading.Timer(_GRACE_SECONDS, _kill, [list(pool._processes), pool._result_queue._writer])
        deadline.start()
        pool.shutdown(cancel_futures=True)
        deadline.cancel()  # not after a further Ctrl-C, as the forks are still there
        deadline.join()


def _kill(forks: list[int], results: Connection) -> None:
    """With the programs that their handlers started, which inherit that Ctrl-C is ignored."""
    for fork in [child for child in psutil.Process().children() if child.pid in forks]:
        with suppress(psutil.NoSuchProcess):
            for process in (fork, *fork.children(recursive=True)):
                with suppress(psutil.Error):
                    process.kill()
    results.close()  # or the pool would wait for the rest of a result that was half sent


def _start_fork(job: Job, slots: list[mmap.mmap], parent: int) -> None:
    global _job, _slots
    _job, _slots = job, slots
    use_one_thread()
    gc.freeze()  # or each collection walks, and so copies, all that the parent imported
    gc.set_threshold(50_000)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _exit_with(parent: int) -> None:
    """An orphan would wait for items forever, and keep the parent's locks."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _run(item: bytes | int) -> Any:
    """From its pickle, or the number of the slot that holds it."""
    return _job(pickle.loads(_slots[item] if isinstance(item, int) else item))
