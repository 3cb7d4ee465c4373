"""Queries that list stored rows: the k nearest, and all within a radius."""

from functools import partial
from itertools import pairwise

import numpy as np

from streamhash.arrays.offsets import offsets_of
from streamhash.index.ids import IdSet
from streamhash.index.lookup import ids_of, locate, require_room_for_ids
from streamhash.index.scan import scan
from streamhash.index.shards import Shards
from streamhash.index.snapshot import Snapshot
from streamhash.index.structures import SearchStructure
from streamhash.kernels.collect import NEAREST, RANGE, SERIAL_BITS, Found, Shard
from streamhash.kernels.jit import frozen
from streamhash.runtime.budget import current_budget
from streamhash.runtime.planner import Output
from streamhash.runtime.queries import ALL, Query

# The kernels rank a row by one number: its distance above its serial number.
_LAST_RANK = np.iinfo(np.int64).max
_RANK_COPIES = 6  # a rank is held in the heap, joined, sorted, and split into a distance, a serial and an id
_NO_TOTALS = np.empty((0, 0, 0))


def nearest_query(snapshot: Snapshot, k: int, allowed: IdSet | None = None) -> Query:
    """Return the query for the distances and ids of each code's k nearest rows, or of as many as there are."""
    require_room_for_ids(snapshot)
    segments, budget = snapshot.manifest.segments, current_budget()
    available = snapshot.size if allowed is None else sum(len(locate(snapshot, one, allowed)) for one in segments)
    k = min(k, available)
    budget.require({"the ranks of one query's neighbours": 3 * 8 * k}, "Ask for fewer neighbours")
    return Query(
        outputs=[Output(k, np.int32), Output(k, snapshot.id_dtype)],
        chunk=partial(_nearest_ranks, snapshot, k, allowed),
        combine=partial(_best, k),
        finalise=partial(_distances_and_ids, snapshot),
        row_bytes=8 * _RANK_COPIES * max(1, k),
        max_shares=len(segments),
        reads_store=allowed is not None or Shards.of(snapshot, False, budget).nbytes > budget.cache,
    )


class _Nearest:
    """Keeps a heap of the best ranks for each query."""

    def __init__(self, structure: SearchStructure, n_bits: int, k: int, codes: np.ndarray, queries: slice) -> None:
        self._structure, self._codes = structure, frozen(codes[queries])
        n = len(self._codes)
        limits, heaps = np.full(n, n_bits, np.int64), np.full((n, k), _LAST_RANK)
        self.found = Found(NEAREST, k, limits, np.zeros(n, np.int64), heaps, _NO_TOTALS)

    def collect(self, shard: Shard, start: int, stop: int) -> None:
        self._structure.search(shard, self._codes, self.found, start, stop)


def _nearest_ranks(snapshot: Snapshot, k: int, allowed: IdSet | None, codes: np.ndarray, share: slice) -> np.ndarray:
    new_collector = partial(_Nearest, snapshot.schema.structure, snapshot.manifest.n_bits, k, codes)
    teams = scan(snapshot, share, len(codes), new_collector, votes=False, allowed=allowed)
    return np.concatenate([_best(k, [member.found.keys for member in team]) for team in teams])


def _best(k: int, partials: list[np.ndarray]) -> np.ndarray:
    return np.sort(np.concatenate(partials, axis=1))[:, :k]


def _distances_and_ids(snapshot: Snapshot, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (ranks >> SERIAL_BITS).astype(np.int32), ids_of(snapshot, ranks & ((1 << SERIAL_BITS) - 1))


class _InRange:
    """Lists pairs of a query and a rank. A shard that overflows the list is searched again, with room for all."""

    def __init__(self, structure: SearchStructure, radius: int, codes: np.ndarray, queries: slice) -> None:
        self._structure, self._codes = structure, frozen(codes[queries])
        self.n_queries = n = len(self._codes)
        limits, room = np.full(n, radius, np.int64), np.empty((256 * n, 2), np.int64)
        self._found = Found(RANGE, 0, limits, np.zeros(n, np.int64), room, _NO_TOTALS)
        self.pairs = [np.empty((0, 2), np.int64)]

    def collect(self, shard: Shard, start: int, stop: int) -> None:
        while True:
            self._found.counts[0] = 0
            self._structure.search(shard, self._codes, self._found, start, stop)
            met = int(self._found.counts[0])
            if met <= len(self._found.keys):
                self.pairs.append(self._found.keys[:met].copy())
                return
            self._found = self._found._replace(keys=np.empty((met, 2), np.int64))


RANGE_ROW_BYTES = 256 * 16  # the room that `_InRange` starts with for each query


def in_range(snapshot: Snapshot, radius: int, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the number of rows within the radius of each code, and then their distances and ids, nearest first."""
    require_room_for_ids(snapshot)
    new_collector = partial(_InRange, snapshot.schema.structure, min(radius, snapshot.manifest.n_bits), codes)
    counts, ranks = [], []
    for team in scan(snapshot, ALL, len(codes), new_collector, votes=False):
        queries, found = np.concatenate([pairs for member in team for pairs in member.pairs]).T
        counts.append(np.bincount(queries, minlength=team[0].n_queries))
        ranks.append(found[np.argsort(queries, kind="stable")])
        for low, high in pairwise(offsets_of(counts[-1])):
            ranks[-1][low:high].sort()
    return np.concatenate(counts), *_distances_and_ids(snapshot, np.concatenate(ranks))
