"""Take a batch of queries through the shards of a snapshot, on all threads and with no Dask graph."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, Protocol

import numpy as np

from streamhash.index.ids import IdSet
from streamhash.index.segments import row_bytes
from streamhash.index.snapshot import Snapshot
from streamhash.kernels.collect import Shard
from streamhash.kernels.jit import frozen
from streamhash.kernels.tiles import TOGETHER
from streamhash.runtime.resources import as_task, in_threads, memory_budget, thread_count, thread_pool
from streamhash.storage.manifest import Segment

_THREAD_WORTHY_WORDS = 500_000  # waking a thread costs about as much as scanning this much


class Collector(Protocol):
    """Gathers the answers to some queries from the runs of shards that it is shown."""

    votes: bool

    def collect(self, shard: Shard, start: int, stop: int) -> None: ...


def _work(segment: Segment) -> int:
    """A guess at how many codes a query meets. Keeping the nearest costs about as much as 20,000."""
    groups = segment.group.arrays.get("group_codes")
    return 20_000 + (groups.shape[0] // 4 if groups else segment.size)


def scan(
    snapshot: Snapshot,
    segments: Sequence[Segment],
    queries: np.ndarray,
    new_collector: Callable[[np.ndarray], Any],
    allowed: IdSet | None = None,
) -> list[list[Any]]:
    """For each consecutive slice of the queries, the collectors that shared the rows between them.

    Threads split the queries where there are enough, so that each query's limit carries over from shard to
    shard. Otherwise they split every shard.
    """
    threads = thread_count()
    segments = sorted(segments, key=lambda segment: -segment.size)  # a large one sets tight limits for the rest
    if threads > 1 and len(queries) * sum(map(_work, segments)) * queries.shape[1] < _THREAD_WORTHY_WORDS:
        threads = 1
    n_slices = max(1, min(threads, len(queries) // (2 * TOGETHER)))
    if threads > 1:
        n_slices *= max(1, min(4, len(queries) // (128 * threads)))  # evens out the threads' loads
    step = max(1, -(-len(queries) // (n_slices * TOGETHER))) * TOGETHER
    shares = max(1, threads // n_slices)
    slices = [frozen(queries[start : start + step]) for start in range(0, max(1, len(queries)), step)]
    teams = [[new_collector(part) for _ in range(shares)] for part in slices]
    jobs = [(collector, share) for team in teams for share, collector in enumerate(team)]
    for wave in _waves(snapshot, segments if len(queries) else (), teams[0][0].votes, allowed):

        def work(job: tuple[Collector, int], wave: list[Shard] = wave) -> None:
            collector, share = job
            for shard in wave:
                collector.collect(shard, shard.size * share // shares, shard.size * (share + 1) // shares)

        in_threads(work, jobs, threads)
        wave.clear()
    return teams


def _waves(
    snapshot: Snapshot, segments: Sequence[Segment], votes: bool, allowed: IdSet | None
) -> Iterator[list[Shard]]:
    """All hot shards at once, before a read can push one out, and then the others while the next are read."""
    hot, cold = [], []
    for segment in segments:
        if shard := None if allowed else snapshot.hot_shard(segment, votes):
            hot.append(shard)
        else:
            cold.append(segment)
    if hot:
        yield hot
    if not cold:
        return

    def load(segment: Segment) -> Shard | None:
        return snapshot.allowed_shard(segment, allowed) if allowed else snapshot.shard(segment, votes)

    memory = memory_budget()
    largest = max(segment.size for segment in cold) * row_bytes(snapshot.manifest)
    ahead = max(1, min(thread_count(), memory // 8 // largest))
    pool = thread_pool(os.getpid(), os.cpu_count() or 1, "read")
    reads = (pool.submit(as_task, memory, load, segment) for segment in cold)
    under_way = deque(islice(reads, ahead))
    while under_way:
        shard = under_way.popleft().result()
        under_way.extend(islice(reads, 1))
        if shard:
            yield [shard]
