"""Threads inside this process, and the context that a task runs in wherever it lands."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import dask
import dask.system
from threadpoolctl import ThreadpoolController

from streamhash import settings
from streamhash.runtime.budget import current_budget, held_bytes

T = TypeVar("T")
Item = TypeVar("Item")

_MAX_REQUESTS = 128  # enough for one round of a search; Python's threads gain little from more
_task_threads: ContextVar[int | None] = ContextVar("streamhash_task_threads", default=None)


def thread_count() -> int:
    """Return how many threads this call may use. A task mostly has one, since its neighbours have the others."""
    return _task_threads.get() or dask.config.get("num_workers", None) or dask.system.CPU_COUNT


class TaskContext(NamedTuple):
    """What a task takes along from the call that planned it."""

    settings: Mapping[str, Any]
    held: int
    threads: int

    @classmethod
    def here(cls, threads: int = 1) -> "TaskContext":
        """Capture the settings, and the memory that the running job has set aside."""
        return cls(settings.current(), held_bytes.get(), threads)

    def run(self, function: Callable[..., T], *args: Any) -> T:
        return copy_context().run(self._run, function, *args)

    def _run(self, function: Callable[..., T], *args: Any) -> T:
        settings.of_task.set(self.settings)
        # A Dask worker's default budget shows only on the task's own thread, so it is settled here.
        settings.of_task.set({**self.settings, "memory": current_budget().total})
        held_bytes.set(self.held)
        _task_threads.set(self.threads)
        return function(*args)


@cache
def _pool(process: int, size: int, purpose: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size, thread_name_prefix=f"streamhash-{purpose}")


def thread_pool(purpose: str) -> ThreadPoolExecutor:
    """Return a lasting pool. Each process has its own, since a fork inherits a pool without its threads."""
    return _pool(os.getpid(), max(thread_count(), dask.system.CPU_COUNT), purpose)


def in_threads(function: Callable[[Item], T], items: Sequence[Item], threads: int | None = None) -> list[T]:
    """Map a function over items on at most `threads` threads. This one takes part, so a busy pool stalls nobody."""
    threads = min(threads or len(items), len(items))
    if threads > 1:
        threads = min(threads, thread_count())
    if threads <= 1:
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)
    pending = iter(range(len(items)))  # shared, so that each index goes to one thread

    def work() -> None:
        for index in pending:
            try:
                results[index] = function(items[index])
            except BaseException:
                deque(pending, maxlen=0)  # uses up the indexes, so the other threads stop
                raise

    context, pool = TaskContext.here(), thread_pool("work")
    helpers = [pool.submit(copy_context().run, context.run, work) for _ in range(threads - 1)]
    try:
        context.run(work)
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()
    return results


def in_flight(function: Callable[[Item], T], items: Sequence[Item], requests: int) -> list[T]:
    """Map a function that mostly waits for a service over items, with up to this many requests under way."""
    if min(requests, len(items)) <= 1:
        return [function(item) for item in items]
    context = TaskContext.here()
    with ThreadPoolExecutor(min(requests, _MAX_REQUESTS), thread_name_prefix="streamhash-request") as pool:
        return list(pool.map(partial(context.run, function), items))


def in_turn(futures: Iterable[Future[T]], n_ahead: int) -> Iterator[T]:
    """Yield the results of lazily submitted work in its order, while so many further pieces are under way."""
    under_way: deque[Future[T]] = deque()
    for future in futures:
        under_way.append(future)
        if len(under_way) > n_ahead:
            yield under_way.popleft().result()
    while under_way:
        yield under_way.popleft().result()


class ProcessLock:
    """A re-entrant lock that starts out free in a forked child, where the thread that held it does not exist."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __enter__(self) -> None:
        self._locks.setdefault(os.getpid(), threading.RLock()).acquire()

    def __exit__(self, *error: object) -> None:
        self._locks[os.getpid()].release()


class _BlasLimit:
    """BLAS has one setting for the whole process, so the first thread to enter sets it and the last restores it.

    NumPy and SciPy each bring their own BLAS, which an import loads. So enter after the import, even if nested.
    """

    def __init__(self) -> None:
        self._lock, self._limits, self._users = ProcessLock(), ExitStack(), 0
        self._controller: ThreadpoolController | None = None
        self._n_modules = 0  # when the libraries were last looked for, which is too slow to do for each query

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            known = self._controller
            if self._controller is None or self._n_modules != len(sys.modules):
                self._n_modules, self._controller = len(sys.modules), ThreadpoolController()
            if not self._users or self._controller is not known:
                self._limits.enter_context(self._controller.limit(limits=1, user_api="blas"))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._limits.close()


# Inside `with single_blas():` BLAS uses one thread, as our own threads fill the cores already.
single_blas = _BlasLimit()
