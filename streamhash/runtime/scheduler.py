"""Run task graphs on threads, on processes or on a cluster, whichever Dask is set to use."""

import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import dask.base
import dask.multiprocessing
import dask.threaded
from dask.optimization import cull
from dask.task_spec import DataNode

from streamhash.runtime import cache, progress
from streamhash.runtime.resources import configured_memory, default_memory, memory_budget, thread_count


class Threads:
    """Dask's threads, or any other scheduler that works inside this process."""

    remote = False

    def __init__(self, get: Any = dask.threaded.get) -> None:
        self._get = get
        self._options: dict[str, Any] = {}
        self.slots = thread_count()  # tasks that can run at once
        self.memory = memory_budget()  # of each process
        self.room = cache.capacity()  # bytes that may be kept between passes

    def run(self, graph: dict, keys: Sequence[Any], task_bytes: int = 1, steps: float = 1) -> list[Any]:
        """Compute `keys`, moving the progress bar by `steps`, with as many tasks at once as fit the budget."""
        graph, _ = cull(graph, list(keys))
        options = dict(self._options)
        if progress.is_shown():
            share = steps / max(1, sum(not isinstance(node, DataNode) for node in graph.values()))
            options["callbacks"] = [(None, None, None, lambda *_: progress.advance(share), None)]
        workers = max(1, min(self.slots, self.memory // 2 // task_bytes))
        if self._get is not dask.threaded.get:
            return list(self._get(graph, list(keys), num_workers=workers, **options))
        if workers == 1:
            return list(dask.get(graph, list(keys), **options))
        # Dask's own pool does not survive a fork, and would let tasks run on after one has failed.
        with ThreadPoolExecutor(workers) as pool:
            return list(self._get(graph, list(keys), pool=pool, **options))

    def keep(self, graph: dict, keys: Sequence[Any], task_bytes: int) -> tuple[list[Any], int]:
        """Compute `keys` and hold them in memory. Returns graph nodes that give them, and their bytes."""
        values = self.run(graph, keys, task_bytes, steps=0)
        return [DataNode(None, value) for value in values], cache.size_of(values)

    def close(self) -> None:
        pass


class Processes(Threads):
    """Dask's process scheduler, with one pool for all passes. Nothing can be kept where its tasks run."""

    remote = True

    def __init__(self) -> None:
        super().__init__(dask.multiprocessing.get)
        self.room = 0
        self._options = {"optimize_graph": False, "chunksize": 1}
        if dask.config.get("pool", None) is None:
            self._options["pool"] = ProcessPoolExecutor(self.slots, dask.multiprocessing.get_context())

    def close(self) -> None:
        if "pool" in self._options:
            self._options["pool"].shutdown(cancel_futures=True)


class Cluster(Threads):
    remote = True

    def __init__(self, client: Any) -> None:
        self._client = client
        self._kept: list[Any] = []
        workers = client.scheduler_info(n_workers=-1)["workers"].values()
        budgets = [configured_memory() or default_memory(worker["memory_limit"]) for worker in workers]
        self.slots = max(1, sum(worker["nthreads"] for worker in workers))
        self.memory = min(budgets, default=memory_budget())
        self.room = sum(budgets) // 2

    def run(self, graph: dict, keys: Sequence[Any], task_bytes: int = 1, steps: float = 1) -> list[Any]:
        graph, _ = cull(graph, list(keys))
        if not progress.is_shown():
            return self._client.gather(self._client.get(graph, list(keys), sync=False))
        from distributed import as_completed

        watched = [*keys, *(key for key in graph if str(key).startswith("('fold-") and key not in keys)]
        futures = self._client.get(graph, watched, sync=False)
        results, finished = futures[: len(keys)], as_completed(futures)
        del futures  # each partial result is freed once it has been counted
        for future in finished:
            if future.status == "error":
                future.result()
            progress.advance(steps / len(watched))
        return self._client.gather(results)

    def keep(self, graph: dict, keys: Sequence[Any], task_bytes: int) -> tuple[list[Any], int]:
        futures = self._client.get(cull(graph, list(keys))[0], list(keys), sync=False)
        self._kept += futures
        return futures, sum(self._client.gather(self._client.map(cache.size_of, futures)))

    def close(self) -> None:
        for future in self._kept:
            future.release()


def current_scheduler(in_memory: bool = False) -> Threads:
    """Where work runs now. Rows that are all in this process's memory stay in it."""
    get = None if in_memory else dask.base.get_scheduler()
    owner = getattr(get, "__self__", None)
    if "distributed" in sys.modules and isinstance(owner, sys.modules["distributed"].Client):
        return Cluster(owner)
    return Processes() if get is dask.multiprocessing.get else Threads(get or dask.threaded.get)
