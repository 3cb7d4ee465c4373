"""Queries that let the nearest stored rows vote.

The kernels give each query its totals: for each distance, a count of rows and the sum of their labels. Those add
up across shards, threads and workers. A head then weighs the distances, which gives one row of sums for each query.

Totals are large where there are many labels. If a store does not fit the cache, batches of them would each read
it again. Such a query takes two passes instead: one over the codes alone finds the weights, and one over the labels
adds up a single row of sums for each query.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from streamhash.arrays.offsets import filled
from streamhash.index.cells.search import CellSearch
from streamhash.index.rows import n_votes
from streamhash.index.search import Route, nearest_route
from streamhash.index.shards import Finder, Shards, plain_shard
from streamhash.kernels.jit import frozen
from streamhash.kernels.search import EVERY_ROW, VOTES, Found, Shard
from streamhash.kernels.votes import add_counts, add_to_sums, add_to_totals, add_weighted, share_places
from streamhash.runtime import cache
from streamhash.runtime.budget import batches, current_budget
from streamhash.runtime.planner import Output
from streamhash.runtime.queries import ALL, Query
from streamhash.storage.snapshot import Snapshot

_NO_RANKS = np.empty((0, 0), np.int64)
_LARGE_BATCH = 10_000  # comparing a row with this many queries takes longer than reading it, even from S3
_MIN_BATCH = 16  # with fewer queries, threads each need their own totals
_COPIES = 3  # making the table takes the table itself, the rows of the codes that occur, and the votes for the others

# Takes each query's number of rows at each distance, and k, and gives the weight of one row at each distance. The
# counts are complete up to the distance of the k-th nearest row, and weights beyond it must be 0.
Weigh = Callable[[np.ndarray, int], np.ndarray]


class _Totals(NamedTuple):
    """The partial answer for a batch."""

    totals: np.ndarray  # for each query and distance, a count of rows and then their label sums
    reach: int  # no query's k-th nearest row is farther than this

    def weights(self, weigh: Weigh, k: int) -> np.ndarray:
        return frozen(weigh(self.totals[:, : self.reach + 1, 0], k))


def require_rows(snapshot: Snapshot) -> None:
    """Refuse to predict from a store whose rows have all been deleted."""
    if not snapshot.size:
        raise ValueError(f"Every row of {snapshot.files.location} has been deleted. Add rows before predicting.")


def votes_query(snapshot: Snapshot, weigh: Weigh, k: int, n_queries: float, recall: float = 1.0) -> Query:
    """Return the query for the weighted sums of the votes for each code. There are `n_queries`, or NaN if unknown."""
    require_rows(snapshot)
    query, k, width = totals_query(snapshot, k, recall), min(k, snapshot.size), n_votes(snapshot.manifest) + 1
    outputs, row_bytes = [Output(width - 1, np.float64)], query.row_bytes + 8 * 3 * width
    batch_rows = current_budget().search_state // row_bytes
    rereads = query.reads_store and batch_rows < _LARGE_BATCH and not n_queries <= batch_rows
    if rereads or batch_rows < _MIN_BATCH:
        chunk = partial(_sums_in_two_passes, nearest_route(snapshot, k, recall), weigh, k)
        totals_bytes = 8 * (snapshot.manifest.n_bits + 1) * width
        return Query(outputs, chunk, row_bytes=row_bytes - totals_bytes, reads_store=query.reads_store)
    return query._replace(outputs=outputs, finalise=partial(_weighted_sums, weigh, k), row_bytes=row_bytes)


def totals_query(snapshot: Snapshot, k: int, recall: float = 1.0) -> Query:
    """Return the query for the totals of each code, which are 0 beyond the distance of its k-th nearest row.

    They have one axis too many for a result, so it takes `of_codes` to run it.
    """
    k, width = min(k, snapshot.size), n_votes(snapshot.manifest)
    route, row_bytes = nearest_route(snapshot, k, recall), 8 * (snapshot.manifest.n_bits + 1) * (width + 5)
    chunk, finalise = partial(_totals, route, k, width), partial(_up_to_kth, k)
    return route.query(True, row_bytes, outputs=[], chunk=chunk, combine=_add_totals, finalise=finalise)


def _up_to_kth(k: int, whole: _Totals) -> list[np.ndarray]:
    whole.totals[share_places(frozen(whole.totals[:, :, 0]), k) == 0] = 0
    return [whole.totals]


def _tally(k: int, codes: np.ndarray, limits: np.ndarray, totals: np.ndarray) -> Finder:
    """Return a finder that adds to these totals."""
    return Finder(frozen(codes), Found(VOTES, k, limits.copy(), np.zeros(len(limits), np.int64), _NO_RANKS, totals))


def _totals(route: Route, k: int, width: int, codes: np.ndarray, share: slice) -> _Totals:
    """Add up the totals of a batch. Votes have `width` numbers. At 0 they are just counts, and no label is read."""
    n_bits = route.snapshot.manifest.n_bits
    totals, limits, reach = np.zeros((len(codes), n_bits + 1, 1 + width)), filled(len(codes), n_bits), n_bits
    if route.effort:
        add = partial(add_to_totals, totals) if width else None
        counts, limits = CellSearch(route.snapshot, route.effort, None).votes(codes, add)
    taken: set[int] = set()

    def new_finder(queries: slice) -> Finder:
        """The first of a team adds straight into the batch's array."""
        own = np.zeros_like(totals[queries]) if queries.start in taken else totals[queries]
        taken.add(queries.start)
        return _tally(k, codes[queries], limits[queries], own)

    if route.scanned.size:
        reach = 0
        for first, *others in route.scan(share, len(codes), new_finder, votes=width > 0):
            reach = max(reach, int(first.found.limits.max(initial=0)))
            for other in others:
                np.add(first.found.totals, other.found.totals, out=first.found.totals)
    if route.effort:  # only now, as the scan keeps its limits by its own counts
        reach = min(reach, add_counts(totals, counts, limits))
    return _Totals(totals, reach)


def _add_totals(partials: list[_Totals]) -> _Totals:
    """A partial count beyond its own limit is too low, but the true k-th distance is never beyond a limit."""
    return partials[0]._replace(totals=reduce(np.add, (one.totals for one in partials)))


def _weighted_sums(weigh: Weigh, k: int, whole: _Totals) -> list[np.ndarray]:
    sums = np.zeros((len(whole.totals), whole.totals.shape[2]))
    add_weighted(whole.weights(weigh, k), whole.totals, sums)
    return [sums[:, 1:]]


class _WeightedSums:
    """Adds up label sums by weights that are known already. Totals exist only for a few queries and one shard."""

    def __init__(self, snapshot: Snapshot, codes: np.ndarray, weights: np.ndarray, queries: slice) -> None:
        self._codes, self._weights = codes[queries], weights[queries]
        self._limits = ((self._weights != 0) * np.arange(weights.shape[1])).max(axis=1, initial=0)
        self.sums = np.zeros((len(self._codes), 1 + n_votes(snapshot.manifest)))

    def collect(self, shard: Shard, start: int, stop: int) -> None:
        n_distances, width = int(self._limits.max()) + 1, self.sums.shape[1]
        for batch in batches(len(self._codes), n_distances * width):
            limits = self._limits[batch]
            totals = np.zeros((len(limits), n_distances, width))
            _tally(EVERY_ROW, self._codes[batch], limits, totals).collect(shard, start, stop)
            add_weighted(frozen(self._weights[batch]), totals, self.sums[batch])


def _sums_in_two_passes(route: Route, weigh: Weigh, k: int, codes: np.ndarray, share: slice) -> np.ndarray:
    weights = _totals(route, k, 0, codes, share).weights(weigh, k)
    teams = route.scan(share, len(weights), partial(_WeightedSums, route.scanned, codes, weights), votes=True)
    sums = np.concatenate([sum(member.sums for member in team) for team in teams])
    if route.effort:
        CellSearch(route.snapshot, route.effort, None).votes(codes, partial(add_to_sums, sums, weights))
    return sums[:, 1:]


def mean_labels_among(codes: np.ndarray, labels: np.ndarray, queries: np.ndarray, ks: Sequence[int]) -> np.ndarray:
    """For a few rows in memory, return the mean labels of each query's nearest rows, for each of the rising `ks`."""
    shard, n_distances, width = plain_shard(codes, labels), 64 * codes.shape[1] + 1, labels.shape[1] + 1
    means = np.empty((len(ks), len(queries), labels.shape[1]))
    for batch in batches(len(queries), n_distances * width):
        limits = np.full(len(queries[batch]), n_distances - 1)
        totals = np.zeros((len(limits), n_distances, width))
        _tally(ks[-1], queries[batch], limits, totals).collect(shard, 0, shard.size)
        counts = frozen(totals[:, :, 0])
        for number, k in enumerate(ks):
            sums = np.zeros((len(limits), width))
            add_weighted(frozen(share_places(counts, k)), totals, sums)
            means[number, batch] = sums[:, 1:]
    return means


def label_table(snapshot: Snapshot) -> np.ndarray | None:
    """Return the table whose row i is the mean labels of the rows nearest to code i, or None if it would not fit."""
    require_rows(snapshot)
    key, manifest = (snapshot.owner.name, snapshot.manifest.uuid, "table"), snapshot.manifest
    n_bytes = _COPIES * 8 * (manifest.schema.n_labels + 1) * 2**manifest.n_bits
    if (table := cache.peek(key)) is None and n_bytes <= current_budget().search_state:
        return cache.fetch(key, lambda: _make_table(snapshot))
    return table


def _make_table(snapshot: Snapshot) -> np.ndarray:
    n_codes, n_labels = 2**snapshot.manifest.n_bits, snapshot.manifest.schema.n_labels
    totals = np.zeros((n_codes, 1 + n_labels))  # a count of rows, and then their label sums
    for wave in Shards.of(snapshot, True, current_budget()).waves(snapshot, ALL):
        for shard in wave:
            low, high = (shard.tiles[:, byte].reshape(-1)[: shard.size].astype(np.intp) for byte in (0, 1))
            codes = low + 256 * high
            totals[:, 0] += np.bincount(codes, np.diff(shard.starts) if len(shard.starts) else None, n_codes)
            for label in range(n_labels):
                totals[:, 1 + label] += np.bincount(codes, shard.label_sums[:, label], n_codes)

    # A code that no row has takes a vote among those that rows do have, with each one's count as one more label.
    occurs, every_code = totals[:, 0] > 0, np.arange(n_codes, dtype=np.uint64)[:, None]
    (totals[~occurs],) = mean_labels_among(every_code[occurs], totals[occurs], every_code[~occurs], [1])
    return totals[:, 1:] / totals[:, :1]
