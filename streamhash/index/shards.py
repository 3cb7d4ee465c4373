"""Segments laid out for search, as shards: plainly, or with the tree that a segment has if its codes cluster.

A tree holds equal codes once, as a "group", and its nodes keep the bits that the codes beneath them share.
Which shards a snapshot has follows from the budget. As many as fit stay in the cache.
"""

from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from streamhash.arrays.blocks import Arrays, size_of
from streamhash.arrays.offsets import ceil_div
from streamhash.index.rows import Read, n_votes, n_words, read_votes
from streamhash.kernels import tree
from streamhash.kernels.jit import frozen
from streamhash.kernels.search import Found, Shard, search
from streamhash.kernels.tiles import to_tiles
from streamhash.runtime import cache
from streamhash.runtime.budget import Budget, current_budget
from streamhash.runtime.threads import TaskContext, in_turn, thread_count, thread_pool
from streamhash.storage.ids import IdSet
from streamhash.storage.manifest import Manifest, Segment
from streamhash.storage.segments import Columns, read_live
from streamhash.storage.snapshot import Snapshot

_MIN_ROWS = 4096  # fewer are scanned in about the time that it takes to start a search
COLLAPSE = 32  # with this many rows for each distinct code, a tree is smaller and quicker than cells
_TREE_ARRAYS = ["group_codes", "group_starts", "nodes", "shared_bits"]
_SEGMENT_COST = 20_000  # keeping a query's nearest rows in one more segment takes as long as scanning this many
THREAD_COST = 500_000  # waking a thread takes as long as scanning this many 64-bit words
_FEW_ALLOWED = 16  # if fewer than one row in this many is allowed, it is quicker to scan those than to trim a tree

# Codes cluster if, in a sample, one of a few probes has several neighbours within a fifth of the bits.
_SAMPLE_ROWS, _PROBES, _NEAR_NEIGHBOURS = 16384, 64, 4

# The kernels take empty arrays for whatever a shard lacks: its nodes, shared bits and starts, or its members.
_NO_TREE = frozen(np.empty((0, 3), np.int32)), frozen(np.empty((0, 2), np.uint64)), frozen(np.empty(0, np.int32))
_NO_MEMBERS = frozen(np.empty(0, np.int64))


def tree_arrays(manifest: Manifest, min_rows_per_code: int, rows: Columns) -> Arrays:
    """Return the arrays of a tree to store beside a segment's rows, or none if a tree would not pay."""
    codes = rows["codes"]
    if len(codes) < _MIN_ROWS or not _clustered(codes, manifest.n_bits):
        return {}
    groups, firsts = tree.find_groups(frozen(codes))
    if len(firsts) * min_rows_per_code > len(codes):
        return {}
    words = np.empty((codes.shape[1] + 1, len(firsts)), np.uint64)
    words[:-1], words[-1] = codes[firsts].T, np.arange(len(firsts))
    nodes, shared = tree.build_tree(words)
    ranks = np.empty(len(firsts), np.int32)
    ranks[words[-1]] = np.arange(len(firsts))
    groups = ranks[groups]
    starts = running_total(np.bincount(groups))
    order = tree.list_members(groups, starts)
    arrays = dict(zip(_TREE_ARRAYS, (words[:-1].T, starts, nodes, shared), strict=True), group_rows=order)
    if n_votes(manifest) and len(firsts) <= len(codes) // 2:
        votes = read_votes(manifest, {"weights": np.ones(len(codes)), **rows}.__getitem__)
        arrays["group_label_sums"] = tree.sum_groups(frozen(votes), frozen(order), starts)
    return arrays


def _arrays_to_load(names: Collection[str], votes: bool, all_rows: bool, with_tree: bool) -> list[str]:
    """List the arrays that `_load_shard` reads, out of those that a segment has, so that their size can be known."""
    of_rows = [name for name in ["labels" if votes else "serials"] if name in names]
    if not with_tree or "nodes" not in names:
        return ["codes", *of_rows]
    if votes and all_rows and "group_label_sums" in names:
        return [*_TREE_ARRAYS, "group_label_sums"]
    return [*_TREE_ARRAYS, "group_rows", *of_rows]


def _load_shard(
    manifest: Manifest, read: Read, segment: Segment, keep: np.ndarray | None, votes: bool, with_tree: bool
) -> Shard:
    """Lay out the rows of a segment that are to `keep`, with the sums of their `votes` or else their serial numbers."""
    needed = _arrays_to_load(segment.group.arrays, votes, keep is None, with_tree)
    if "nodes" not in needed:
        rows = None if keep is None else np.flatnonzero(keep)
        shard = plain_shard(_some(read("codes"), rows), _some(read_votes(manifest, read), rows) if votes else None)
    else:
        codes, starts, nodes, shared = map(read, _TREE_ARRAYS)
        rows = read("group_rows") if "group_rows" in needed else None
        if rows is not None and keep is not None:
            codes, starts, nodes, rows = _restrict(codes, starts, nodes, rows, keep)
        sums = None
        if rows is None:
            sums = read("group_label_sums")
        elif votes:
            sums = tree.sum_groups(read_votes(manifest, read), rows, starts)
        shard = plain_shard(codes, sums)._replace(nodes=nodes, shared=shared, starts=starts)
    shard = shard._replace(first=segment.first)
    if "serials" in needed:
        return shard._replace(members=frozen(_some(read("serials"), rows)))
    return shard if votes or rows is None else shard._replace(members=frozen(rows.astype(np.int64)))


def plain_shard(codes: np.ndarray, votes: np.ndarray | None) -> Shard:
    """Return a shard of these codes that has no tree. Without votes, a vote only counts its rows."""
    label_sums = frozen(np.empty((len(codes), 0)) if votes is None else votes)
    return Shard(frozen(to_tiles(frozen(codes))), len(codes), *_NO_TREE, _NO_MEMBERS, 0, label_sums)


class Finder(NamedTuple):
    """Some queries, and what they have found in the shards so far."""

    codes: np.ndarray
    found: Found

    def collect(self, shard: Shard, start: int, stop: int) -> None:
        """Add what lies within each query's limit, among the shard's codes from `start` to `stop`."""
        search(tuple(shard), self.codes, tuple(self.found), start, stop)


def n_codes(segment: Segment) -> int:
    """Return how many codes a scan of a segment goes through, which with a tree are the distinct ones."""
    return segment.group.arrays.get("group_codes", segment.group.arrays["codes"]).shape[0]


def _clustered(codes: np.ndarray, n_bits: int) -> bool:
    """Say whether a tree could pay: some rows have neighbours that are far nearer than unrelated codes are."""
    picks = np.random.default_rng(0).choice(len(codes), min(len(codes), _SAMPLE_ROWS), replace=False)
    sample = np.ascontiguousarray(codes[picks].T)
    for probe in sample.T[:_PROBES]:
        distances = np.bitwise_count(sample ^ probe[:, None]).sum(axis=0, dtype=np.int32)
        if np.count_nonzero(distances <= n_bits // 5) > _NEAR_NEIGHBOURS:
            return True
    return False


def running_total(counts: np.ndarray) -> np.ndarray:
    """Return where each group of rows starts, and then where the last one stops, as the kernels take them."""
    totals = np.zeros(len(counts) + 1, np.int32)
    np.cumsum(counts, out=totals[1:])
    return frozen(totals)


def _restrict(
    codes: np.ndarray, starts: np.ndarray, nodes: np.ndarray, rows: np.ndarray, keep: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Drop rows, and the groups left empty. A node's shared bits still hold for the codes that stay."""
    kept = keep[rows]
    counts = np.diff(running_total(kept)[starts])
    nodes, bounds = nodes.copy(), [tree.START, tree.STOP]
    nodes[:, bounds] = running_total(counts > 0)[nodes[:, bounds]]
    return codes[counts > 0], running_total(counts[counts > 0]), frozen(nodes), frozen(rows[kept])


def _some(array: np.ndarray, rows: np.ndarray | None) -> np.ndarray:
    return array if rows is None else array[rows]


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
        return sum(arrays[name].nbytes for name in _arrays_to_load(arrays, self._votes, not segment.deleted, with_tree))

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
        few = shards.cost < THREAD_COST and not snapshot.manifest.cells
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
        return _load_shard(snapshot.manifest, read, segment, keep, self._votes, with_tree)
