"""Run the planner's graphs on threads, on processes or on a cluster, whichever Dask is set to use."""

import asyncio
import itertools
import sys
import time
import uuid
from collections import ChainMap
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar

import dask.base
import dask.multiprocessing
import dask.threaded
from dask.callbacks import Callback
from dask.typing import Key

from streamhash.arrays.blocks import size_of
from streamhash.runtime import progress
from streamhash.runtime.budget import Budget, configured_total, current_budget, default_total
from streamhash.runtime.planner import Box, Graph, Node, as_node
from streamhash.runtime.threads import TaskContext, in_threads, thread_count

if TYPE_CHECKING:
    from distributed import Client, Queue

T = TypeVar("T")
_Keys = Sequence[Key]

_UNKNOWN_SLOTS = 64  # planned for while a cluster has no workers, so that those that come find enough tasks
_MAX_IDLE_SECONDS = 10  # a scheduler that sees no task for long may shut down
_POLL_SECONDS = 0.2  # between looks at the progress of a job on a worker


class Executor(ExitStack[None]):
    """Runs graphs on this process's threads. Use it in a `with` block, which frees what it has kept."""

    remote = False  # whether tasks run in other processes

    def __init__(self, get: Callable[..., Any] | None = None, pool: futures.Executor | None = None) -> None:
        super().__init__()
        self._get, self._pool = get, pool
        # How many tasks can run at once.
        self.slots = self.slots_per_process = getattr(pool, "_max_workers", None) or thread_count()
        self.budget = current_budget()  # the budget of each process that runs tasks

    @property
    def room(self) -> int:
        return current_budget().cache

    def map(self, name: str, function: Callable[[Any], T], items: Sequence[Any], task_bytes: float) -> list[T]:
        """Call a function on each item, in a task of its own."""
        graph = Graph()
        return self.run(graph, graph.add(name, function, [[item] for item in items]), task_bytes) if items else []

    def lead(self, job: "Callable[[Executor], T]") -> T:
        """Run a job that makes passes with the executor that it is given, and takes in their rows.

        On a cluster it runs on a worker, so that those rows never reach the client.
        """
        return job(self)

    def n_places(self, size: float) -> int:
        """Return how many workers a leading job can hand a function of this size, counting its own."""
        return 1

    def spread(self, function: Callable[[Any], T], items: Sequence[Any], size: float, task_bytes: float) -> list[T]:
        """Call a leading job's function on each item: on those workers, or else on this process's threads."""
        return in_threads(function, items, current_budget().tasks_at_once(task_bytes))

    def run(self, graph: Graph, keys: _Keys, task_bytes: float, steps: float = 1, watched: _Keys = ()) -> list[Any]:
        """Compute `keys`, with as many tasks at once as fit the budget.

        The progress bar moves by `steps` in all as the `watched` tasks finish, which by default are `keys`.
        """
        options: dict[str, Any] = {}
        if progress.is_shown():
            counted = set(watched or keys)

            def count(key: Key, *details: object) -> None:
                if key in counted:
                    progress.advance(steps / len(counted))

            options["callbacks"] = [*Callback.active, (None, None, None, count, None)]
        at_once = min(self.slots, current_budget().tasks_at_once(task_bytes))
        return list(self._compute(graph.needed_for(keys), list(keys), at_once, options))

    def _compute(self, tasks: dict[Key, Any], keys: list[Key], at_once: int, options: dict[str, Any]) -> Any:
        if self._get is not None:
            return self._get(tasks, keys, num_workers=at_once, **options)
        if self._pool is not None:
            return dask.local.get_async(self._pool.submit, at_once, tasks, keys, **options)
        if at_once == 1:
            return dask.get(tasks, keys, **options)
        # Dask's own pool does not survive a fork, and would let tasks run on after one has failed.
        with futures.ThreadPoolExecutor(at_once) as pool:
            return dask.threaded.get(tasks, keys, pool=pool, **options)

    def keep(self, graph: Graph, keys: _Keys, task_bytes: float) -> tuple[list[Node], int]:
        """Compute `keys` and hold their results. Returns nodes that give those, and their bytes."""
        values = self.run(graph, keys, task_bytes, steps=0)
        return list(map(as_node, values)), size_of(values)

    def call_on_kept(self, calls: Sequence[Callable[[Any], T]], nodes: Sequence[Node]) -> list[T] | None:
        """Make each call on the value of its node without a graph. Returns None if a graph has to do that."""
        return None


class _Processes(Executor):
    """Runs graphs on a pool of processes that serves all passes. Nothing can be kept where its tasks run."""

    remote = True
    room = 0

    def __init__(self, pool: futures.Executor | None) -> None:
        super().__init__(pool=pool)
        self.slots_per_process = 1
        if pool is None:
            self._pool = futures.ProcessPoolExecutor(self.slots, dask.multiprocessing.get_context())
            self.callback(self._pool.shutdown, cancel_futures=True)

    def _compute(self, tasks: dict[Key, Any], keys: list[Key], at_once: int, options: dict[str, Any]) -> Any:
        pool: Any = self._pool
        if isinstance(pool, futures.Executor):  # Dask asks it for a private attribute, which not every one has
            pool = SimpleNamespace(submit=pool.submit, _max_workers=self.slots)
        return dask.multiprocessing.get(tasks, keys, pool=pool, optimize_graph=False, chunksize=1, **options)


class _Cluster(Executor):
    """Runs graphs on a Dask cluster, whose workers keep blocks between passes."""

    remote = True

    def __init__(self, client: "Client") -> None:
        super().__init__()
        self._client, self._turns, self._last_graph = client, itertools.count(), 0.0
        workers = client.scheduler_info(n_workers=-1)["workers"].values()
        self._totals = [configured_total() or default_total(worker["memory_limit"]) for worker in workers]
        self.slots = sum(worker["nthreads"] for worker in workers) or _UNKNOWN_SLOTS
        self.slots_per_process = max((worker["nthreads"] for worker in workers), default=1)
        self.budget = Budget(min(self._totals, default=current_budget().total))

    @property
    def room(self) -> int:
        """The bytes that all workers together may keep.

        If there were no workers at first, this waits for one. Its task makes an adaptive cluster grow.
        """
        if not self._totals:
            with self._waiting():
                self._client.submit(int, pure=False).result()
            self._totals = _Cluster(self._client)._totals
        return sum(Budget(total).cache for total in self._totals)

    def _waiting(self) -> AbstractContextManager[Any]:
        """Inside a Dask task, give up the worker's thread while waiting, or the tasks that we wait for have none."""
        from distributed import worker_client
        from distributed.worker import thread_state

        return worker_client() if getattr(thread_state, "key", None) else nullcontext()

    def lead(self, job: Callable[[Executor], T]) -> T:
        from distributed import Queue

        moves = Queue(client=self._client) if progress.is_shown() else None
        context = TaskContext.here(self.slots_per_process)
        future = self._client.submit(context.run, partial(_lead_on_worker, job, moves), key=f"lead-{uuid.uuid4().hex}")
        try:
            with self._waiting():
                while moves and not future.done():
                    time.sleep(_POLL_SECONDS)
                    for steps, note in moves.get(batch=True):
                        progress.advance(steps, note)
                return future.result()
        finally:
            future.release()
            if moves:
                moves.close()

    def n_places(self, size: float) -> int:
        return max(1, len(self._totals)) if size <= self.budget.cache else 1

    def spread(self, function: Callable[[Any], T], items: Sequence[Any], size: float, task_bytes: float) -> list[T]:
        from distributed import get_worker

        others = [worker for worker in self._client.nthreads() if worker != get_worker().address]
        if not others or min(self.n_places(size), len(items)) == 1:
            return super().spread(function, items, size, task_bytes)
        job = self._client.scatter(Box(function), hash=False)  # it stays here, and the others fetch it directly
        submit = partial(self._client.submit, TaskContext.here().run, _call_boxed, job, allow_other_workers=True)
        places = zip(items[1:], itertools.cycle(others))
        sent = [submit(item, workers=worker, key=f"spread-{uuid.uuid4().hex}") for item, worker in places]
        first = function(items[0])
        with self._waiting():
            return [first, *(result.value for result in self._client.gather(sent))]

    def run(self, graph: Graph, keys: _Keys, task_bytes: float, steps: float = 1, watched: _Keys = ()) -> list[Any]:
        from distributed import as_completed

        self._last_graph = time.monotonic()
        wanted = list(dict.fromkeys([*keys, *watched])) if progress.is_shown() else list(keys)
        submitted = self._client.get(graph.for_cluster(wanted), wanted, sync=False)
        results = submitted[: len(keys)]
        with self._waiting():
            if progress.is_shown():
                finished = as_completed(submitted)
                del submitted  # so that each partial result is freed once it has been counted
                for future in finished:
                    if future.status == "error":
                        future.result()
                    progress.advance(steps / len(wanted))
            return self._client.gather(results)

    def keep(self, graph: Graph, keys: _Keys, task_bytes: float) -> tuple[list[Node], int]:
        tasks, kept = graph.for_cluster(keys), []
        if isinstance(tasks, dict) and (slots := [w for w, n in self._client.nthreads().items() for _ in range(n)]):
            # Later passes wait for the worker that holds the most, and Dask's own choice is often uneven.
            for key in keys:
                place = {"workers": slots[next(self._turns) % len(slots)], "allow_other_workers": True}
                kept += self._client.get(graph.needed_for([key]), [key], sync=False, **place)
        else:  # the chunks of a user's array stay where they are
            kept = self._client.get(tasks, list(keys), sync=False)
        for future in kept:
            self.callback(future.release)
        with self._waiting():
            return kept, sum(self._client.gather(self._client.map(size_of, kept)))

    def call_on_kept(self, calls: Sequence[Callable[[Any], T]], nodes: Sequence[Node]) -> list[T] | None:
        """Ask the workers directly, which takes 3 ms where a graph takes 20 or more. A graph deals with any failure."""
        keys = [getattr(node, "key", None) for node in nodes]
        if None in keys or time.monotonic() > self._last_graph + _MAX_IDLE_SECONDS:
            return None
        holders = {worker for workers in self._client.who_has(nodes).values() for worker in workers}
        context = TaskContext.here()
        context = context._replace(settings={**context.settings, "memory": self.budget.total})
        with self._waiting():
            job = context, dict(zip(keys, calls, strict=True))
            answers = self._client.run(_call_on_held, *job, workers=list(holders), on_error="ignore")
        results = ChainMap(*(answer.value for answer in answers.values()))
        return [results[key] for key in keys] if len(results) == len(keys) else None


async def _call_on_held(context: TaskContext, calls: dict[Key, Callable[[Any], Any]], dask_worker: Any) -> Box:
    loop: Any = asyncio.get_running_loop()
    submit = partial(loop.run_in_executor, dask_worker.executor, context.run)
    started = {key: submit(call, dask_worker.data[key]) for key, call in calls.items() if key in dask_worker.data}
    return Box(dict(zip(started, await asyncio.gather(*started.values()), strict=True)))


def _call_boxed(function: Box, item: Any) -> Box:
    return Box(function.value(item))


def _lead_on_worker(job: Callable[[Executor], T], moves: "Queue | None") -> T:
    from distributed import get_client

    relay = progress.relayed(lambda steps, note: moves.put([steps, note])) if moves else progress.hidden()
    with relay, _Cluster(get_client()) as executor:
        return job(executor)


def current_executor(in_memory: bool = False) -> Executor:
    """Return the executor that Dask's settings ask for. Rows that are all in this process's memory stay in it."""
    if in_memory:
        return Executor()
    pool = dask.config.get("scheduler", None)
    if isinstance(pool, futures.Executor):
        return Executor(pool=pool) if isinstance(pool, futures.ThreadPoolExecutor) else _Processes(pool)
    get = dask.base.get_scheduler()
    owner = getattr(get, "__self__", None)
    if "distributed" in sys.modules and isinstance(owner, sys.modules["distributed"].Client):
        return _Cluster(owner)
    if get is dask.multiprocessing.get:
        return _Processes(dask.config.get("pool", None))
    return Executor(None if get is dask.threaded.get else get)
