"""Take a batch of queries through the shards of a snapshot, on all threads and with no Dask graph.

Which shards there are follows from the budget. As many as fit stay in the cache.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from streamhash.arrays.blocks import size_of
from streamhash.arrays.offsets import ceil_div
from streamhash.index.rows import n_votes, n_words
from streamhash.index.tree import arrays_to_load, load_shard, n_codes
from streamhash.kernels.search import Shard
from streamhash.kernels.tiles import TOGETHER
from streamhash.runtime import cache
from streamhash.runtime.budget import Budget, current_budget
from streamhash.runtime.threads import TaskContext, in_threads, in_turn, thread_count, thread_pool
from streamhash.storage.ids import IdSet
from streamhash.storage.manifest import Segment
from streamhash.storage.segments import read_live
from streamhash.storage.snapshot import Snapshot

_SEGMENT_COST = 20_000  # keeping a query's nearest rows in one more segment takes as long as scanning this many
_THREAD_COST = 500_000  # waking a thread takes as long as scanning this many 64-bit words
_FEW_ALLOWED = 16  # if fewer than one row in this many is allowed, it is quicker to scan those than to trim a tree


class ShardPlan(NamedTuple):
    """A shard that can be loaded."""

    segment: Segment
    # None for the whole segment. A segment that was written under a larger budget is scanned in ranges of rows.
    rows: range | None
    nbytes: int  # the size of the arrays that are read for it


class Shards:
    """The shards of a snapshot: with label sums if `votes`, and else with serial numbers."""

    def __init__(self, snapshot: Snapshot, votes: bool, budget: Budget) -> None:
        self._votes, self._n_votes = votes, n_votes(snapshot.manifest) if votes else 0
        segments = sorted(snapshot.manifest.segments, key=lambda segment: -segment.size)
        whole = [ShardPlan(segment, None, self._size(segment)) for segment in segments]
        self._plans, self.nbytes = [[plan] for plan in whole], sum(map(self._loaded_size, whole))
        if self.nbytes > budget.cache:  # otherwise each is loaded only once, with little else in memory
            self._plans = [[one] if one.nbytes <= budget.shard else self._ranges(one.segment, budget) for one in whole]
            self.nbytes = sum(self._loaded_size(plan) for plans in self._plans for plan in plans)
        compared = sum(n_codes(one) // 4 if "nodes" in one.group.arrays else one.size for one in segments)
        # A guess at the time that one query takes, counted in 64-bit words scanned.
        self.cost = (compared + _SEGMENT_COST * len(segments)) * n_words(snapshot.manifest.n_bits)

    @classmethod
    def of(cls, snapshot: Snapshot, votes: bool, budget: Budget) -> "Shards":
        """Return the shards, which are planned once for each commit and budget."""
        return snapshot.for_commit(("shards", votes, budget), cls, snapshot, votes, budget)

    def _size(self, segment: Segment, with_tree: bool = True) -> int:
        arrays = segment.group.arrays
        return sum(arrays[name].nbytes for name in arrays_to_load(arrays, self._votes, not segment.deleted, with_tree))

    def _loaded_size(self, plan: ShardPlan) -> int:
        """A shard whose rows are not simply the segment's, in order, also holds a serial number for each."""
        segment = plan.segment
        is_plain = plan.rows is not None or plan.nbytes == self._size(segment, with_tree=False)
        in_order = is_plain and segment.deleted is None
        serials = 0 if self._votes or in_order else 8 * len(plan.rows or range(segment.size))
        return plan.nbytes + serials + cache.ENTRY_OVERHEAD

    def _ranges(self, segment: Segment, budget: Budget) -> list[ShardPlan]:
        row_bytes = ceil_div(self._size(segment, with_tree=False), segment.size)
        step = max(1, max(budget.segment, budget.batch) // row_bytes)
        ranges = [range(start, min(start + step, segment.size)) for start in range(0, segment.size, step)]
        return [ShardPlan(segment, rows, len(rows) * row_bytes) for rows in ranges]

    def waves(self, snapshot: Snapshot, share: slice, allowed: IdSet | None = None) -> Iterator[list[Shard]]:
        """Yield the shards of a share of the segments, or of their `allowed` rows.

        The cached shards come first and together. The others then come one at a time, while the next are being read.
        Large ones come early, as they set tight limits for the rest.
        """
        cached, unread = [], []
        for plan in chain.from_iterable(self._plans[share]):
            shard = cache.peek(self._key(snapshot, plan)) if allowed is None else None
            if shard is None:
                unread.append(plan)
            else:
                cached.append(shard)
        cached_bytes = size_of(cached) if unread else 0  # now, as the caller empties each wave
        if cached:
            yield cached
        if not unread:
            return
        # Shards that pushed each other out would gain no hits, and leave holes in each reading thread's heap. So if
        # some must pass through, they get a third of the cache. Reading threads do not return all that they free at
        # once: measured peaks were up to a quarter of the budget above the arrays that were alive.
        budget, sizes = current_budget(), [plan.nbytes for plan in unread]
        room = (budget.cache if cached_bytes + sum(sizes) <= budget.cache else 2 * budget.cache // 3) - cached_bytes
        context, pool = TaskContext.here(), thread_pool("read")
        reads = (pool.submit(context.run, self._load, snapshot, plan, allowed) for plan in unread)
        ahead = min(thread_count(), budget.shards_ahead(max(sizes)))
        for plan, shard in zip(unread, in_turn(reads, ahead), strict=True):
            if allowed is None and size_of(shard) <= room:
                cache.put(self._key(snapshot, plan), shard)
                room -= size_of(shard)
            if shard and shard.size:
                yield [shard]

    @classmethod
    def keys_if_few(cls, snapshot: Snapshot) -> list[cache.Key]:
        """Return the keys of the shards with serial numbers, if a query needs neither cells nor a second thread."""
        shards = cls.of(snapshot, False, current_budget())
        few = shards.cost < _THREAD_COST and not snapshot.manifest.cells
        return [shards._key(snapshot, plan) for plans in shards._plans for plan in plans if few]

    def _key(self, snapshot: Snapshot, plan: ShardPlan) -> cache.Key:
        segment = plan.segment
        deletions = segment.deleted.path if segment.deleted else None
        return snapshot.owner.name, segment.group.path, deletions, plan.rows, self._n_votes

    def _load(self, snapshot: Snapshot, plan: ShardPlan, allowed: IdSet | None) -> Shard | None:
        segment, rows = plan.segment, plan.rows
        if allowed is None:
            keep = read_live(snapshot.files, segment) if segment.deleted else None
            read, with_tree = partial(snapshot.read_whole, segment.group), True
        else:  # such a shard serves one query, so the cache keeps the arrays that it is made from instead
            positions = snapshot.locate(segment, allowed)
            if not len(positions):
                return None
            keep = np.zeros(segment.size, bool)
            keep[positions] = True
            read, with_tree = partial(snapshot.array, segment.group), len(positions) >= segment.size // _FEW_ALLOWED
        if rows is not None:
            keep = None if keep is None else keep[rows.start : rows.stop]
            read, with_tree = partial(snapshot.read_range, segment.group, start=rows.start, stop=rows.stop), False
            if "serials" not in segment.group.arrays:
                segment = segment._replace(first=segment.first + rows.start)
        return load_shard(snapshot.manifest, read, segment, keep, self._votes, with_tree)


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
