"""Queries that list stored rows, and the route by which any query is divided between the cells and the scan."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from streamhash.arrays.blocks import stack
from streamhash.arrays.offsets import filled, sorted_by
from streamhash.index.cells.build import Calibration
from streamhash.index.cells.pages import Coverage, pages_bytes
from streamhash.index.cells.search import CellSearch, Effort
from streamhash.index.scan import Shards, scan
from streamhash.index.tree import search_shard
from streamhash.kernels.jit import frozen
from streamhash.kernels.search import EVERY_ROW, LAST_RANK, NEAREST, RANGE, SERIAL_BITS, SERIAL_MASK, Found, Shard
from streamhash.runtime import cache
from streamhash.runtime.budget import Budget, current_budget
from streamhash.runtime.planner import Output
from streamhash.runtime.queries import ALL, Query
from streamhash.storage.ids import IdSet
from streamhash.storage.manifest import Cells
from streamhash.storage.snapshot import Snapshot

_MAX_SHARE = 0.35  # a search of the cells that compares more of the rows than this is slower than the scan
_FEW_VISIBLE = 32  # if fewer than one row in this many counts, it is quicker to scan those than to pass over the others
_BEST_BATCH = 8192  # queries share the cost of bringing a page into the processor's cache, up to about this many


class Route(NamedTuple):
    """A search of the cells, if they pay, and a snapshot of the segments that are to be scanned besides."""

    cells: CellSearch | None
    scanned: Snapshot

    @property
    def row_bytes(self) -> int:
        """The memory that the search of the cells takes for one query."""
        return self.cells.row_bytes if self.cells else 0

    @property
    def max_shares(self) -> int:
        """How many tasks can share the work on one batch. With cells, tasks share the queries instead."""
        return 1 if self.cells else len(self.scanned.manifest.segments)

    @property
    def best_batch(self) -> int:
        """The number of queries up to which a larger batch is quicker, even from memory."""
        return _BEST_BATCH if self.cells else 0

    def reads_store(self, votes: bool, budget: Budget) -> bool:
        """Say whether what the query reads exceeds the cache."""
        size = Shards.of(self.scanned, votes, budget).nbytes
        if self.cells and (cells := (whole := self.cells.snapshot).manifest.cells):
            size += whole.for_commit("pages bytes", pages_bytes, cells)
            size += whole.stored_bytes("labels") + whole.stored_bytes("label_sums") if votes else 0
        return size > budget.cache


def nearest_route(snapshot: Snapshot, k: int, recall: float, allowed: IdSet | None = None, n_allowed: int = 0) -> Route:
    """Return the way to each query's k nearest rows, out of the `n_allowed` rows that have allowed ids."""
    cells = snapshot.manifest.cells
    if cells is None or k == 0:
        return Route(None, snapshot)
    if allowed is None:
        effort = snapshot.for_commit(("effort", k, recall), _effort, snapshot, cells, k, recall, 1)
    else:
        effort = _effort(snapshot, cells, k, recall, n_allowed / snapshot.size)
    return _route(snapshot, cells, effort, allowed)


def _effort(snapshot: Snapshot, cells: Cells, k: int, recall: float, allowed_share: float) -> Effort | None:
    """Return how far a search of the cells has to go, or None if the scan is quicker."""
    coverage, n_bits = Coverage.of(snapshot, cells), snapshot.manifest.n_bits
    visible = allowed_share * coverage.live / coverage.size
    if visible * _FEW_VISIBLE < 1:
        return None
    calibration, effort = Calibration.of(snapshot, cells), Effort.exact(k, n_bits)
    share = max(calibration.exact_share(round(k / visible)), k / visible / coverage.size)
    # A query that stops early may have passed over k hidden rows, so its k-th row may be the 2k-th of the cells.
    if recall < 1 and (enough := calibration.enough_for(recall, k, k if visible == 1 else 2 * k)):
        n_probes, usual_limit = enough
        effort = Effort(k, n_bits, n_probes, min(usual_limit, n_bits - 1))
        share = min(share, n_probes / int(calibration.probes[-1]))
    return effort if share <= _MAX_SHARE else None


def range_route(snapshot: Snapshot, radius: int) -> Route:
    """Return the way to all rows within a radius, which is no more than the number of bits."""
    cells = snapshot.manifest.cells
    if cells is None or Calibration.of(snapshot, cells).shares[radius] > _MAX_SHARE:
        return Route(None, snapshot)
    return _route(snapshot, cells, Effort(EVERY_ROW, radius, 0), None)


def _route(snapshot: Snapshot, cells: Cells, effort: Effort | None, allowed: IdSet | None) -> Route:
    coverage = Coverage.of(snapshot, cells)
    needs_mask = allowed is not None or coverage.live < coverage.size
    if effort is None or (needs_mask and coverage.mask_bytes > current_budget().search_state):
        return Route(None, snapshot)
    return Route(CellSearch(snapshot, effort, allowed), coverage.uncovered)


# The kernels rank a row by one number: its distance above its serial number.
_RANK_COPIES = 6  # a rank is held in the heap, joined, sorted, and split into a distance, a serial and an id
_FEW_RANKS = 1000  # these fit any budget
_PAIRS = 256  # the room that a scan within a radius starts with for each query
_NO_COUNTS, _NO_TOTALS = np.empty(0, np.int64), np.empty((0, 0, 0))


def nearest_query(snapshot: Snapshot, k: int, allowed: IdSet | None = None, recall: float = 1.0) -> Query:
    """Return the query for the distances and ids of each code's k nearest rows, or of as many as there are."""
    snapshot.require_room_for_ids()
    query = serials_query(snapshot, k, allowed, recall)
    outputs = [query.outputs[0], query.outputs[1]._replace(dtype=snapshot.id_dtype)]
    return query._replace(outputs=outputs, finalise=partial(_distances_and_ids, snapshot))


def serials_query(snapshot: Snapshot, k: int, allowed: IdSet | None = None, recall: float = 1.0) -> Query:
    """Return the same with serial numbers in the place of ids."""
    segments, budget = snapshot.manifest.segments, current_budget()
    available = snapshot.size if allowed is None else sum(len(snapshot.locate(one, allowed)) for one in segments)
    k = min(k, available)
    _require_room_for_ranks(k)
    route = nearest_route(snapshot, k, recall, allowed, available)
    return Query(
        outputs=[Output(k, np.int32), Output(k, np.int64)],
        chunk=partial(_nearest_ranks, route, k, allowed),
        combine=partial(_best, k),
        finalise=_distances_and_serials,
        row_bytes=8 * _RANK_COPIES * max(1, k) + route.row_bytes,
        max_shares=route.max_shares,
        reads_store=allowed is not None or route.reads_store(False, budget),
        best_batch=route.best_batch,
    )


def nearest_now(snapshot: Snapshot, k: int, recall: float, code: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Answer that query for a single code, which is quicker than it is to plan for more."""
    k = min(k, snapshot.size)
    snapshot.require_room_for_ids()
    if k > _FEW_RANKS:
        _require_room_for_ranks(k)
    shards = [*map(cache.peek, snapshot.for_commit("few shards", Shards.keys_if_few, snapshot))]
    if not shards or not all(shards):
        return _distances_and_ids(snapshot, _nearest_ranks(nearest_route(snapshot, k, recall), k, None, code, ALL))
    ranks = filled((1, k), LAST_RANK)
    found = Found(NEAREST, k, filled(1, snapshot.manifest.n_bits), _NO_COUNTS, ranks, _NO_TOTALS)
    for shard in shards:
        search_shard(shard, code, found, 0, shard.size)
    ranks.sort()
    return _distances_and_ids(snapshot, ranks)


def _require_room_for_ranks(k: int) -> None:
    current_budget().require({"the ranks of one query's neighbours": 3 * 8 * k}, "Ask for fewer neighbours")


class _Nearest:
    """Keeps a heap of the best ranks for each query. Rows beyond its limit are known not to be among them."""

    def __init__(self, k: int, codes: np.ndarray, limits: np.ndarray, queries: slice) -> None:
        self._codes, own_limits = codes[queries], limits[queries].copy()
        self.found = Found(NEAREST, k, own_limits, _NO_COUNTS, filled((len(own_limits), k), LAST_RANK), _NO_TOTALS)

    def collect(self, shard: Shard, start: int, stop: int) -> None:
        search_shard(shard, self._codes, self.found, start, stop)


def _nearest_ranks(route: Route, k: int, allowed: IdSet | None, codes: np.ndarray, share: slice) -> np.ndarray:
    scanned, n_bits = route.scanned, route.scanned.manifest.n_bits
    if route.cells is None:
        return _scanned_ranks(scanned, k, allowed, codes, filled(len(codes), n_bits), share)
    ranks = route.cells.nearest(codes)
    if not scanned.size:
        return ranks
    limits = np.minimum(ranks[:, -1] >> SERIAL_BITS, n_bits)
    return _best(k, [ranks, _scanned_ranks(scanned, k, allowed, codes, limits, share)])


def _scanned_ranks(
    snapshot: Snapshot, k: int, allowed: IdSet | None, codes: np.ndarray, limits: np.ndarray, share: slice
) -> np.ndarray:
    new_collector = partial(_Nearest, k, frozen(codes), limits)
    teams = scan(snapshot, share, len(codes), new_collector, False, allowed)
    return stack([_best(k, [member.found.keys for member in team]) for team in teams])


def _best(k: int, partials: list[np.ndarray]) -> np.ndarray:
    ranks = np.concatenate(partials, axis=1)
    ranks.sort()
    return ranks[:, :k]


def _distances_and_serials(ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (ranks >> SERIAL_BITS).astype(np.int32), ranks & SERIAL_MASK


def _distances_and_ids(snapshot: Snapshot, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (ranks >> SERIAL_BITS).astype(np.int32), snapshot.ids_of(ranks & SERIAL_MASK)


class _InRange:
    """Lists pairs of a query and a rank. A shard that overflows the list is searched again, with room for all."""

    def __init__(self, radius: int, codes: np.ndarray, queries: slice) -> None:
        self._codes = frozen(codes[queries])
        self._first_query, n = queries.start, len(self._codes)
        limits, room = np.full(n, radius, np.int64), np.empty((_PAIRS * n, 2), np.int64)
        self._found = Found(RANGE, 0, limits, np.zeros(n, np.int64), room, _NO_TOTALS)
        self.pairs: list[np.ndarray] = []

    def collect(self, shard: Shard, start: int, stop: int) -> None:
        while True:
            self._found.counts[0] = 0
            search_shard(shard, self._codes, self._found, start, stop)
            met = int(self._found.counts[0])
            if met <= len(self._found.keys):
                self.pairs.append(self._found.keys[:met] + np.array([self._first_query, 0]))
                return
            self._found = self._found._replace(keys=np.empty((met, 2), np.int64))


def range_row_bytes(snapshot: Snapshot, radius: int) -> int:
    """Return the memory that `in_range` starts with for each query."""
    return 16 * _PAIRS + range_route(snapshot, radius).row_bytes


def in_range(snapshot: Snapshot, radius: int, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the number of rows within the radius of each code, and then their distances and ids, nearest first."""
    snapshot.require_room_for_ids()
    route = range_route(snapshot, radius)
    pairs = [route.cells.in_range(codes) if route.cells else np.empty((0, 2), np.int64)]
    new_collector = partial(_InRange, radius, codes)
    for team in scan(route.scanned, ALL, len(codes), new_collector, votes=False):
        pairs += [listed for member in team for listed in member.pairs]
    queries, found = np.concatenate(pairs).T
    order, starts = sorted_by(queries, len(codes))
    ranks = found[order]
    for low, high in pairwise(starts):
        ranks[low:high].sort()
    return np.diff(starts), *_distances_and_ids(snapshot, ranks)
