"""Take a batch of queries through the cells, to their nearest rows, all rows within a radius, or their votes.

A search has three rounds (see `kernels.rounds`), and an approximate one leaves out the last. What it finds depends on
the query alone, and not on the batch, the threads or the budget.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from operator import call
from typing import NamedTuple, TypeVar

import numpy as np

from streamhash.arrays.blocks import stack
from streamhash.arrays.offsets import ceil_div, filled
from streamhash.index.cells.pages import Coverage, Directory, JoinedVotes
from streamhash.index.rows import n_votes, read_votes
from streamhash.kernels.centres import rank_centres
from streamhash.kernels.hits import (
    HIT_COLUMNS,
    MIN_HITS,
    ROW,
    Candidates,
    Progress,
    by_holder,
    keep_nearest,
    list_rows,
    visit_pages,
)
from streamhash.kernels.jit import frozen
from streamhash.kernels.pages import Pages
from streamhash.kernels.rounds import N_ROUNDS, Rounds, plan_round, run_rounds
from streamhash.kernels.search import LAST_RANK, SERIAL_BITS, SERIAL_MASK
from streamhash.kernels.visits import DISTANCE, PAGE, QUERY
from streamhash.runtime.budget import batch_rows
from streamhash.runtime.threads import in_threads, thread_count
from streamhash.storage.ids import IdSet
from streamhash.storage.snapshot import Snapshot

_NO_VISITS = np.empty((0, 3), np.int32)
_EXACT_PROBES = 16  # with one more for every 8 neighbours, these cells leave the limits nearly final
_VISITS = 1024  # the room for each query in an exact search. If they need more, fewer queries go at a time.
_HITS = 256  # the same for its hits
_MIN_THREAD_QUERIES = 8  # fewer take less time than waking a thread


class Effort(NamedTuple):
    """How far a search goes."""

    k: int  # how many rows a query wants
    limit: int  # the greatest distance that counts
    n_probes: int  # how many of the nearest cells are visited before the others
    # A query stops after those if it has found k rows within this distance, as the queries of calibration did, and if
    # it has not met more than k hidden rows. It is -1 for an exact search.
    usual_limit: int = -1

    @classmethod
    def exact(cls, k: int, n_bits: int) -> "Effort":
        """Return the effort of an exact search for k rows."""
        return cls(k, n_bits, _EXACT_PROBES + k // 8)

    @property
    def visits(self) -> int:
        """The room for one query's visits."""
        return max(2 * self.n_probes, _VISITS if self.usual_limit < 0 else 0)

    def row_bytes(self, n_bits: int) -> int:
        """Return the memory that one query takes: its ranked cells, visits in two orders, hits and counts."""
        return 8 * self.n_probes + 2 * 12 * self.visits + 4 * HIT_COLUMNS * _HITS + 2 * 4 * (n_bits + 1)


class Walk:
    """One thread's share of a batch. A subclass says in `take` what becomes of the hits."""

    def __init__(self, directory: Directory, effort: Effort, hidden: np.ndarray, codes: np.ndarray) -> None:
        self.directory, self._effort, n = directory, effort, len(codes)
        shape = (n, effort.limit + 1)
        self.state = Progress(
            queries=frozen(codes),
            k=effort.k,
            limits=filled(n, effort.limit),
            inside=np.zeros(n, np.int64),
            counts=np.zeros(shape, np.uint32),
            hidden=hidden,
            hidden_counts=np.zeros(shape if len(hidden) else (0, 0), np.uint32),
        )
        self._hits, self._n_hits = np.empty((_HITS * n + MIN_HITS, HIT_COLUMNS), np.int32), 0

    def take(self, pages: Pages, hits: np.ndarray) -> None:
        """Take in some hits while their pages are in memory. They are within the limits so far."""

    def finish(self) -> None:
        """Complete the answer, now that the limits are final."""

    def rounds(self, at_once: bool = False) -> Rounds:
        """Rank the cells for each query, and return what the rounds are planned from. They may be read `at_once`."""
        queries, effort = self.state.queries, self._effort
        ranked = rank_centres(self.directory.map.centres, queries, min(effort.n_probes, self.directory.n_cells))
        return Rounds(ranked, effort.n_probes if at_once else 1, effort.usual_limit, effort.visits * len(queries))

    def run_in_memory(self, pages: Pages) -> None:
        """Run the whole search, given all the pages."""
        fields = tuple(pages), tuple(self.directory.map), tuple(self.rounds()), tuple(self.state)
        place, waiting = (0, 0), _NO_VISITS
        while True:
            place, waiting, self._n_hits = run_rounds(fields, place, waiting, self._hits)
            self.release(pages)
            if not len(waiting):
                break
        self.finish()

    def visit(self, pages: Pages, visits: np.ndarray) -> None:
        """Make visits to pages that are in memory."""
        while len(visits):
            table = self.directory.map.table
            made, self._n_hits = visit_pages(pages, table, visits, self.state, self._hits, self._n_hits)
            visits = visits[made:]
            if len(visits):
                self.release(pages)

    def release(self, pages: Pages) -> None:
        """Hand the hits on, as their list is full or their pages are about to go."""
        if self._n_hits:
            self.take(pages, self._hits[: self._n_hits])
        self._n_hits = 0


S = TypeVar("S", bound=Walk)


def run(snapshot: Snapshot, directory: Directory, n_queries: int, new_search: Callable[[slice], S]) -> list[S]:
    """Run a search for each of some consecutive slices of the queries, and return those."""
    if n_queries < 2 * _MIN_THREAD_QUERIES:
        searches = [new_search(slice(0, n_queries))]
    else:
        step = ceil_div(n_queries, min(thread_count(), n_queries // _MIN_THREAD_QUERIES))
        searches = [new_search(slice(start, start + step)) for start in range(0, n_queries, step)]
    if pages := directory.loaded(snapshot):
        in_threads(lambda search: search.run_in_memory(pages), searches)
    else:
        _run_in_waves(snapshot, directory, searches)
    return searches


def _run_in_waves(snapshot: Snapshot, directory: Directory, searches: Sequence[Walk]) -> None:
    """The searches keep in step, so that each page that is read serves all of them."""
    rounds = in_threads(lambda search: search.rounds(at_once=snapshot.files.remote), searches)
    planners = [partial(plan_round, directory.map, own, one.state) for own, one in zip(rounds, searches, strict=True)]
    for number in range(N_ROUNDS):
        firsts = [0] * len(searches)
        while any(first < len(search.state.queries) for first, search in zip(firsts, searches, strict=True)):
            calls = [partial(plan, number, first) for plan, first in zip(planners, firsts, strict=True)]
            planned = in_threads(call, calls)
            firsts = [first for _, first in planned]
            _visit_in_waves(snapshot, directory, searches, [visits for visits, _ in planned])
    in_threads(lambda search: search.finish(), searches)


def _visit_in_waves(
    snapshot: Snapshot, directory: Directory, searches: Sequence[Walk], waiting: list[np.ndarray]
) -> None:
    wanted = np.zeros(len(directory.map.table), bool)
    for visits in waiting:
        wanted[visits[:, PAGE]] = True

    def visit(pages: Pages, next_page: int, number: int) -> None:
        count = bisect_left(waiting[number][:, PAGE], next_page)
        searches[number].visit(pages, waiting[number][:count])
        searches[number].release(pages)
        waiting[number] = waiting[number][count:]

    for pages, next_page in directory.waves(snapshot, np.flatnonzero(wanted)):
        in_threads(partial(visit, pages, next_page), range(len(searches)))


_NO_SUMS = np.empty(0, np.int64)
_TIES = 32  # a query has room for twice its k nearest rows, and for this many more
_LISTED = 256  # the room for each query's listed rows. When it is full, their labels are fetched.

AddVotes = Callable[[np.ndarray, np.ndarray], None]  # takes a list of (row, query, distance), and the rows of votes


class _Opened(NamedTuple):
    """What the threads of one search share."""

    snapshot: Snapshot
    directory: Directory
    coverage: Coverage
    effort: Effort
    hidden: np.ndarray


class _NearestInCells(Walk):
    """Keeps the best ranks for each query. Ties at its limit mostly fit beside them, so one sort picks the best."""

    def __init__(self, opened: _Opened, codes: np.ndarray, queries: slice) -> None:
        super().__init__(opened.directory, opened.effort, opened.hidden, codes[queries])
        self._opened, n = opened, len(self.state.queries)
        keys = filled((n, 2 * opened.effort.k + _TIES), LAST_RANK)
        self._kept = Candidates(keys, np.zeros(n, np.int64), filled(n, LAST_RANK))

    def take(self, pages: Pages, hits: np.ndarray) -> None:
        keep_nearest(pages, self.directory.map.table, hits, self.state, self._kept)

    def finish(self) -> None:
        self._kept.keys.sort()
        self.ranks = self._kept.keys[:, : self.state.k]
        found = self.ranks != LAST_RANK
        self.ranks[found] = _with_serials(self._opened, self.ranks[found])


def _with_serials(opened: _Opened, ranks: np.ndarray) -> np.ndarray:
    """Put serial numbers in the place of the cells' own numbers. Both rise in the order of addition."""
    rows = ranks & SERIAL_MASK
    return ranks - rows + opened.coverage.serials(opened.snapshot, rows)


class _Listing(Walk):
    """Lists (row, query, distance) for the rows that are hit."""

    def __init__(self, opened: _Opened, codes: np.ndarray, queries: slice) -> None:
        super().__init__(opened.directory, opened.effort, opened.hidden, codes[queries])
        self._opened, self._first_query, self._room = opened, queries.start, _LISTED * len(self.state.queries)
        self._first_sums = _NO_SUMS
        self._lists: list[np.ndarray] = []

    def take(self, pages: Pages, hits: np.ndarray) -> None:
        table, hidden = self.directory.map.table, self.state.hidden
        while len(hits):
            listed, done = list_rows(pages, table, hits, hidden, self._first_sums, self._room)
            self._add(listed)
            hits = hits[done:]

    def _add(self, listed: np.ndarray) -> None:
        self._lists.append(listed)

    def pairs(self) -> np.ndarray:
        """Return the number in the batch of the query, and the rank, of each listed row."""
        rows, queries, distances = np.concatenate([np.empty((0, 3), np.int64), *self._lists]).T
        ranks = _with_serials(self._opened, (distances << SERIAL_BITS) + rows)
        return np.column_stack([self._first_query + queries, ranks])


class _CellVoters(_Listing):
    """Fetches the labels of the listed rows as late as it can, since many are outside the limits by then."""

    def __init__(
        self, opened: _Opened, codes: np.ndarray, add: AddVotes, joined: np.ndarray | None, queries: slice
    ) -> None:
        super().__init__(opened, codes, queries)
        self._first_sums, self._add_votes, self._joined, self._n_listed = opened.directory.first_sums, add, joined, 0

    def _add(self, listed: np.ndarray) -> None:
        self._lists.append(listed)
        self._n_listed += len(listed)
        if self._n_listed > self._room:
            listed = np.concatenate(self._lists)
            self._lists = [listed.compress(listed[:, DISTANCE] <= self.state.limits[listed[:, QUERY]], axis=0)]
            self._n_listed = len(self._lists[0])
            if 2 * self._n_listed > self._room:
                self.finish()

    def finish(self) -> None:
        if not self._lists:
            return
        listed, self._lists, self._n_listed = stack(self._lists), [], 0
        offsets = self.directory.offsets
        holders = offsets.searchsorted(listed[:, ROW], "right")  # inside the kernel, this is slow to compile
        near, starts = by_holder(listed, self.state.limits, holders, len(offsets) - 1, self._first_query)
        if self._joined is None:
            self._read_and_add(near, starts.tolist())
        else:
            self._add_votes(near, self._joined)

    def _read_and_add(self, near: np.ndarray, starts: list[int]) -> None:
        """Read the votes of a list that is sorted by holder, a batch at a time."""
        coverage, positions = self._opened.coverage, near[:, ROW] - self.directory.offsets[:-1].repeat(np.diff(starts))
        spans = [(coverage.holders[number], *span) for number, span in enumerate(pairwise(starts)) if span[0] < span[1]]
        snapshot = self._opened.snapshot
        n_rows, step = starts[len(coverage.segments)], batch_rows(n_votes(snapshot.manifest))
        for low, high, are_sums in ((0, n_rows, False), (n_rows, len(near), True)):
            for start in range(low, high, step):
                stop = min(start + step, high)
                wanted = [(holder, positions[max(first, start) : min(last, stop)]) for holder, first, last in spans]
                read = partial(snapshot.values_in, wanted=[one for one in wanted if len(one[1])])
                near[start:stop, ROW] = np.arange(stop - start)
                votes = read("label_sums") if are_sums else read_votes(snapshot.manifest, read)
                self._add_votes(near[start:stop], frozen(votes))


class CellSearch(NamedTuple):
    """A question for the cells of a snapshot. It is small, so it can travel with a task."""

    snapshot: Snapshot
    effort: Effort
    allowed: IdSet | None

    @property
    def row_bytes(self) -> int:
        """The memory that one query takes."""
        return self.effort.row_bytes(self.snapshot.manifest.n_bits) + 2 * 24 * _LISTED

    def _open(self) -> _Opened:
        snapshot, cells = self.snapshot, self.snapshot.manifest.cells
        assert cells
        coverage = Coverage.of(snapshot, cells)
        hidden = coverage.hidden(snapshot, self.allowed)
        return _Opened(snapshot, Directory.of(snapshot, cells), coverage, self.effort, hidden)

    def nearest(self, codes: np.ndarray) -> np.ndarray:
        """Return the rising ranks of each code's k nearest rows, with LAST_RANK for those that the cells lack."""
        opened = self._open()
        searches = run(self.snapshot, opened.directory, len(codes), partial(_NearestInCells, opened, codes))
        return stack([search.ranks for search in searches])

    def in_range(self, codes: np.ndarray) -> np.ndarray:
        """Return pairs of a query and a rank, for the rows within the limit."""
        opened = self._open()
        searches = run(self.snapshot, opened.directory, len(codes), partial(_Listing, opened, codes))
        return np.concatenate([search.pairs() for search in searches])

    def votes(self, codes: np.ndarray, add: AddVotes | None) -> tuple[np.ndarray, np.ndarray]:
        """Return each query's number of rows at each distance, and its limit. The counts are complete up to that.

        `add` is given the votes of those rows, and of some beyond the limits. Threads call it for different queries.
        """
        opened = self._open()
        snapshot, directory, coverage, effort, hidden = opened
        if add is None:
            searches = run(snapshot, directory, len(codes), lambda own: Walk(directory, effort, hidden, codes[own]))
        else:
            joined = JoinedVotes.of(snapshot, directory, coverage).if_worth_loading(snapshot, len(codes) * effort.k)
            searches = run(snapshot, directory, len(codes), partial(_CellVoters, opened, codes, add, joined))
        states = [search.state for search in searches]
        return stack([state.counts for state in states]), stack([state.limits for state in states])
