"""Take a batch of queries through the shards of a snapshot, on all threads and with no Dask graph."""

from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar

from streamhash.arrays.offsets import ceil_div
from streamhash.index.ids import IdSet
from streamhash.index.shards import Shards
from streamhash.index.snapshot import Snapshot
from streamhash.kernels.collect import Shard
from streamhash.kernels.tiles import TOGETHER
from streamhash.runtime.budget import current_budget
from streamhash.runtime.threads import in_threads, thread_count

_THREAD_COST = 500_000  # waking a thread takes as long as scanning this many 64-bit words


class Collector(Protocol):
    """Gathers the answers to some queries from the shards that it is shown."""

    def collect(self, shard: Shard, start: int, stop: int) -> None:
        """Take in the shard's codes from `start` to `stop`."""


C = TypeVar("C", bound=Collector)


def scan(
    snapshot: Snapshot,
    share: slice,
    n_queries: int,
    new_collector: Callable[[slice], C],
    votes: bool,
    allowed: IdSet | None = None,
) -> list[list[C]]:
    """Show a share of the segments to collectors, and return those.

    Threads split the queries where there are enough, so that each query's limit carries over from shard to shard.
    Otherwise they split every shard. So the result has a team of collectors for each consecutive slice of the
    queries, and a team's members have each seen some of the rows.
    """
    shards = Shards.of(snapshot, votes, current_budget())
    threads = thread_count() if n_queries * shards.cost >= _THREAD_COST else 1
    if threads == 1:
        collector = new_collector(slice(0, n_queries))
        for wave in shards.waves(snapshot, share, allowed) if n_queries else ():
            _collect(wave, 1, (0, collector))
            wave.clear()  # so that these shards can go before the next are read
        return [[collector]]
    n_slices = max(1, min(threads, n_queries // (2 * TOGETHER)))
    n_slices *= max(1, min(4, n_queries // (128 * threads)))  # evens out the threads' loads
    step = max(1, ceil_div(n_queries, n_slices * TOGETHER)) * TOGETHER
    team_size = max(1, threads // n_slices)
    slices = [slice(start, start + step) for start in range(0, n_queries, step)]
    teams = [[new_collector(queries) for _ in range(team_size)] for queries in slices]
    members = [member for team in teams for member in enumerate(team)]
    for wave in shards.waves(snapshot, share, allowed):
        in_threads(partial(_collect, wave, team_size), members, threads)
        wave.clear()
    return teams


def _collect(wave: list[Shard], team_size: int, member: tuple[int, Collector]) -> None:
    place, collector = member
    for shard in wave:
        collector.collect(shard, shard.size * place // team_size, shard.size * (place + 1) // team_size)
