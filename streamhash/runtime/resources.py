"""The memory and the threads that work may use."""

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import ContextVar, copy_context
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import dask
import dask.system
import psutil
from dask.utils import parse_bytes

from streamhash.runtime.process import reused_memory

T = TypeVar("T")

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_task_budget: ContextVar[int | None] = ContextVar("task_budget", default=None)


def configured_size(key: str, least: str = "0") -> int | None:
    setting = dask.config.get(key, None)
    if setting is None:
        return None
    try:
        size = parse_bytes(setting)
    except (ValueError, AttributeError):
        raise ValueError(f"{key} must be a size such as '2GB', but is {setting!r}.") from None
    if size < parse_bytes(least):
        raise ValueError(f"{key} must be at least {least}, but is {setting!r}.")
    return size


def configured_memory() -> int | None:
    return configured_size("streamhash.memory", least="1MB")


@cache
def _machine_memory() -> int:
    limits = [Path(path).read_text().strip() for path in _CGROUP_LIMITS if os.access(path, os.R_OK)]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def default_memory(worker_limit: int | None = None) -> int:
    """Half of a Dask worker's limit, or else a quarter of what the machine or container allows."""
    return worker_limit // 2 if worker_limit else _machine_memory() // 4


def _worker_limit() -> int | None:
    workers = sys.modules.get("distributed.worker")
    worker = getattr(workers.thread_state, "execution_state", {}).get("worker") if workers else None
    return worker.memory_manager.memory_limit if worker else None


def memory_budget() -> int:
    """The bytes that this process may use."""
    return _task_budget.get() or configured_memory() or default_memory(_worker_limit())


def thread_count() -> int:
    """The threads that this call may use. A task has one, since its neighbours have the others."""
    return 1 if _task_budget.get() else dask.config.get("num_workers", None) or dask.system.CPU_COUNT


def as_task(memory: int | None, function: Callable[..., T], *args: Any) -> T:
    """Call a function on one thread. `memory` brings the caller's setting to wherever the task runs."""
    token = _task_budget.set(memory or memory_budget())
    try:
        with reused_memory():
            return function(*args)
    finally:
        _task_budget.reset(token)


@cache
def thread_pool(process: int, size: int, purpose: str) -> ThreadPoolExecutor:
    """A lasting pool. It is keyed by process id, since a fork inherits the pool without its threads."""
    return ThreadPoolExecutor(size, thread_name_prefix=f"streamhash-{purpose}")


def in_threads(function: Callable[[Any], T], items: Sequence[Any], threads: int | None = None) -> list[T]:
    """Map a function over items with no Dask graph. This thread takes part, so a busy pool stalls nobody."""
    threads = min(threads or thread_count(), thread_count(), len(items))
    if threads <= 1:
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)
    pending = list(reversed(range(len(items))))

    def work() -> None:
        while True:
            try:
                index = pending.pop()
            except IndexError:
                return
            try:
                results[index] = function(items[index])
            except BaseException:
                pending.clear()
                raise

    memory, pool = memory_budget(), thread_pool(os.getpid(), thread_count(), "work")
    helpers = [pool.submit(copy_context().run, as_task, memory, work) for _ in range(threads - 1)]
    try:
        as_task(memory, work)
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()
    return results
