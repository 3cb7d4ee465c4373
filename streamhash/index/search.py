"""Queries that list stored rows, and the route by which any query is divided between the cells and the scan."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from streamhash.arrays.blocks import stack
from streamhash.arrays.offsets import ceil_div, filled, sorted_by
from streamhash.index.cells.build import Calibration
from streamhash.index.cells.pages import Coverage
from streamhash.index.cells.search import CellSearch, Effort
from streamhash.index.shards import THREAD_COST, Finder, Shards
from streamhash.kernels import search as kernel
from streamhash.kernels.jit import frozen
from streamhash.kernels.search import EVERY_ROW, LAST_RANK, NEAREST, RANGE, SERIAL_BITS, SERIAL_MASK, Found, Shard
from streamhash.kernels.tiles import TOGETHER
from streamhash.runtime import cache
from streamhash.runtime.budget import current_budget
from streamhash.runtime.planner import Output
from streamhash.runtime.queries import ALL, Query
from streamhash.runtime.threads import in_threads, thread_count
from streamhash.storage.ids import IdSet
from streamhash.storage.manifest import Cells
from streamhash.storage.snapshot import Snapshot

_MAX_SHARE = 0.35  # a search of the cells that compares more of the rows than this is slower than the scan
_FEW_VISIBLE = 32  # if fewer than one row in this many counts, it is quicker to scan those than to pass over the others
_BEST_BATCH = 8192  # queries share the cost of bringing a page into the processor's cache, up to about this many

# The kernels rank a row by one number: its distance above its serial number.
_RANK_COPIES = 6  # a rank is held in the heap, joined, sorted, and split into a distance, a serial and an id
_FEW_RANKS = 1000  # these fit any budget
_PAIRS = 256  # the room that a scan within a radius starts with for each query
_NO_COUNTS, _NO_TOTALS = np.empty(0, np.int64), np.empty((0, 0, 0))


class Collector(Protocol):
    """Gathers the answers to some queries from the shards that it is shown."""

    def collect(self, shard: Shard, start: int, stop: int) -> None:
        """Take in the shard's codes from `start` to `stop`."""


C = TypeVar("C", bound=Collector)


class Route(NamedTuple):
    """The way to the `allowed` rows of a snapshot. It is small, so it can travel with a task."""

    snapshot: Snapshot
    allowed: IdSet | None
    scanned: Snapshot  # the segments that are to be scanned
    effort: Effort | None = None  # how far the cells are searched besides, if that pays

    @property
    def row_bytes(self) -> int:
        """The memory that the search of the cells takes for one query."""
        return self.effort.row_bytes(self.snapshot.manifest.n_bits) if self.effort else 0

    def query(self, votes: bool, own_bytes: int, **fields: Any) -> Query:
        """Return a query that takes this route. A row takes `own_bytes` apart from the search of the cells."""
        snapshot, budget = self.snapshot, current_budget()
        size = Shards.of(self.scanned, votes, budget).nbytes
        if self.effort:
            size += snapshot.stored_bytes("pages")
            size += snapshot.stored_bytes("labels") + snapshot.stored_bytes("label_sums") if votes else 0
        return Query(
            **fields,
            row_bytes=own_bytes + self.row_bytes,
            max_shares=1 if self.effort else len(snapshot.manifest.segments),  # with cells, tasks share the queries
            reads_store=self.allowed is not None or size > budget.cache,
            best_batch=_BEST_BATCH if self.effort else 0,
        )

    def scan(self, share: slice, n_queries: int, new_collector: Callable[[slice], C], votes: bool) -> list[list[C]]:
        """Show a share of the scanned segments to collectors, on all threads, and return those.

        Threads split the queries where there are enough, so that each query's limit carries over from shard to shard.
        Otherwise they split every shard. So the result has a team of collectors for each consecutive slice of the
        queries, and a team's members have each seen some of the rows.
        """
        shards = Shards.of(self.scanned, votes, current_budget())
        threads = thread_count() if n_queries * shards.cost >= THREAD_COST else 1
        if threads == 1:
            collector = new_collector(slice(0, n_queries))
            for wave in shards.waves(self.scanned, share, self.allowed) if n_queries else ():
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
        for wave in shards.waves(self.scanned, share, self.allowed):
            in_threads(partial(_collect, wave, team_size), members, threads)
            wave.clear()
        return teams


def _collect(wave: list[Shard], team_size: int, member: tuple[int, Collector]) -> None:
    place, collector = member
    for shard in wave:
        collector.collect(shard, shard.size * place // team_size, shard.size * (place + 1) // team_size)


def nearest_route(snapshot: Snapshot, k: int, recall: float, allowed: IdSet | None = None, n_allowed: int = 0) -> Route:
    """Return the way to each query's k nearest rows, out of the `n_allowed` rows that have allowed ids."""
    cells = snapshot.manifest.cells
    if cells is None or k == 0:
        return Route(snapshot, allowed, snapshot)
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
        return Route(snapshot, None, snapshot)
    return _route(snapshot, cells, Effort(EVERY_ROW, radius, 0), None)


def _route(snapshot: Snapshot, cells: Cells, effort: Effort | None, allowed: IdSet | None) -> Route:
    coverage = Coverage.of(snapshot, cells)
    needs_mask = allowed is not None or coverage.live < coverage.size
    if effort is None or (needs_mask and coverage.mask_bytes > current_budget().search_state):
        return Route(snapshot, allowed, snapshot)
    return Route(snapshot, allowed, coverage.uncovered, effort)


def nearest_query(snapshot: Snapshot, k: int, allowed: IdSet | None = None, recall: float = 1.0) -> Query:
    """Return the query for the distances and ids of each code's k nearest rows, or of as many as there are."""
    snapshot.require_room_for_ids()
    query = serials_query(snapshot, k, allowed, recall)
    outputs = [query.outputs[0], query.outputs[1]._replace(dtype=snapshot.id_dtype)]
    return query._replace(outputs=outputs, finalise=partial(_distances_and_ids, snapshot))


def serials_query(snapshot: Snapshot, k: int, allowed: IdSet | None = None, recall: float = 1.0) -> Query:
    """Return the same with serial numbers in the place of ids."""
    segments = snapshot.manifest.segments
    available = snapshot.size if allowed is None else sum(len(snapshot.locate(one, allowed)) for one in segments)
    k = min(k, available)
    _require_room_for_ranks(k)
    route = nearest_route(snapshot, k, recall, allowed, available)
    outputs, row_bytes = [Output(k, np.int32), Output(k, np.int64)], 8 * _RANK_COPIES * max(1, k)
    chunk, combine = partial(_nearest_ranks, route, k), partial(_best, k)
    return route.query(False, row_bytes, outputs=outputs, chunk=chunk, combine=combine, finalise=_distances_and_serials)


def nearest_now(snapshot: Snapshot, k: int, recall: float, code: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Answer that query for a single code, which is quicker than it is to plan for more."""
    k = min(k, snapshot.size)
    snapshot.require_room_for_ids()
    if k > _FEW_RANKS:
        _require_room_for_ranks(k)
    shards = [*map(cache.peek, snapshot.for_commit("few shards", Shards.keys_if_few, snapshot))]
    if not shards or not all(shards):
        return _distances_and_ids(snapshot, _nearest_ranks(nearest_route(snapshot, k, recall), k, code, ALL))
    ranks = filled((1, k), LAST_RANK)
    found = Found(NEAREST, k, filled(1, snapshot.manifest.n_bits), _NO_COUNTS, ranks, _NO_TOTALS)
    for shard in shards:
        kernel.search(tuple(shard), code, tuple(found), 0, shard.size)
    ranks.sort()
    return _distances_and_ids(snapshot, ranks)


def _require_room_for_ranks(k: int) -> None:
    current_budget().require({"the ranks of one query's neighbours": 3 * 8 * k}, "Ask for fewer neighbours")


def _nearest_ranks(route: Route, k: int, codes: np.ndarray, share: slice) -> np.ndarray:
    n_bits = route.snapshot.manifest.n_bits
    in_cells = CellSearch(route.snapshot, route.effort, route.allowed).nearest(codes) if route.effort else None
    if in_cells is not None and not route.scanned.size:
        return in_cells
    limits = filled(len(codes), n_bits) if in_cells is None else np.minimum(in_cells[:, -1] >> SERIAL_BITS, n_bits)

    def new_finder(queries: slice) -> Finder:
        """Each query gets a heap of its best ranks. Rows beyond its limit are known not to be among them."""
        own_limits = limits[queries].copy()
        heaps = filled((len(own_limits), k), LAST_RANK)
        return Finder(frozen(codes[queries]), Found(NEAREST, k, own_limits, _NO_COUNTS, heaps, _NO_TOTALS))

    teams = route.scan(share, len(codes), new_finder, votes=False)
    ranks = stack([_best(k, [member.found.keys for member in team]) for team in teams])
    return ranks if in_cells is None else _best(k, [in_cells, ranks])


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
            kernel.search(tuple(shard), self._codes, tuple(self._found), start, stop)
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
    pairs = [CellSearch(snapshot, route.effort, None).in_range(codes) if route.effort else np.empty((0, 2), np.int64)]
    for team in route.scan(ALL, len(codes), partial(_InRange, radius, codes), votes=False):
        pairs += [listed for member in team for listed in member.pairs]
    queries, found = np.concatenate(pairs).T
    order, starts = sorted_by(queries, len(codes))
    ranks = found[order]
    for low, high in pairwise(starts):
        ranks[low:high].sort()
    return np.diff(starts), *_distances_and_ids(snapshot, ranks)
