"""Take a batch of queries through the cells, to their nearest rows, all rows within a radius, or their votes.

A search has three rounds (see `kernels.rounds`), and an approximate one leaves out the last. What it finds depends on
the query alone, and not on the batch, the threads or the budget.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from operator import call, methodcaller
from typing import Any, NamedTuple, TypeVar

import numpy as np

from streamhash.arrays.blocks import stack
from streamhash.arrays.offsets import ceil_div, filled
from streamhash.index.cells.pages import NONE_HIDDEN, Coverage, Directory, JoinedVotes
from streamhash.index.rows import n_votes, read_votes
from streamhash.kernels import hits as kernel
from streamhash.kernels.centres import rank_centres
from streamhash.kernels.hits import HIT_COLUMNS, MIN_HITS, ROW, Candidates, Progress
from streamhash.kernels.jit import frozen
from streamhash.kernels.pages import DISTANCE, PAGE, QUERY, Pages
from streamhash.kernels.rounds import N_ROUNDS, Rounds, plan_round, run_rounds
from streamhash.kernels.search import LAST_RANK, SERIAL_BITS
from streamhash.runtime import cache
from streamhash.runtime.budget import batch_rows
from streamhash.runtime.threads import in_threads, thread_count
from streamhash.storage.ids import IdSet
from streamhash.storage.snapshot import Snapshot

_NO_VISITS, _NO_SUMS = np.empty((0, 3), np.int32), np.empty(0, np.int64)
_EXACT_PROBES = 16  # with one more for every 8 neighbours, these cells leave the limits nearly final
_VISITS = 1024  # the room for each query in an exact search. If they need more, fewer queries go at a time.
_HITS = 256  # the same for its hits
_LISTED = 256  # the room for each query's listed rows. When it is full, their labels are fetched.
_TIES = 32  # a query has room for twice its k nearest rows, and for this many more
_MIN_THREAD_QUERIES = 8  # fewer take less time than waking a thread

AddVotes = Callable[[np.ndarray, np.ndarray], None]  # takes a list of (row, query, distance), and the rows of votes
W = TypeVar("W", bound="Walk")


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
        return cls(k, n_bits, _EXACT_PROBES + k // 8)

    @property
    def visits(self) -> int:
        """The room for one query's visits."""
        return max(2 * self.n_probes, _VISITS if self.usual_limit < 0 else 0)

    def row_bytes(self, n_bits: int, listed: bool = True) -> int:
        """Return the memory of one query: its ranked cells, visits in two orders, hits, counts and `listed` rows."""
        walk_bytes = 8 * self.n_probes + 2 * 12 * self.visits + 4 * HIT_COLUMNS * _HITS + 2 * 4 * (n_bits + 1)
        return walk_bytes + 2 * 24 * _LISTED * listed


class CellSearch:
    """A question for the cells of a snapshot. With `every_row`, even the rows that the snapshot lacks count."""

    def __init__(self, snapshot: Snapshot, effort: Effort, allowed: IdSet | None, every_row: bool = False) -> None:
        cells = snapshot.manifest.cells
        assert cells
        self.snapshot, self.effort, self.coverage = snapshot, effort, Coverage.of(snapshot, cells)
        self.hidden = NONE_HIDDEN if every_row else self.coverage.hidden(snapshot, allowed)
        self.directory = Directory.of(snapshot, cells)

    def nearest(self, codes: np.ndarray) -> np.ndarray:
        """Return the rising ranks of each code's k nearest rows, with LAST_RANK for those that the cells lack."""
        return stack([walk.ranks for walk in self.run(_NearestInCells, codes)])

    def in_range(self, codes: np.ndarray) -> np.ndarray:
        """Return pairs of a query and a rank, for the rows within the limit."""
        return np.concatenate([walk.pairs() for walk in self.run(_Listing, codes)])

    def votes(self, codes: np.ndarray, add: AddVotes | None) -> tuple[np.ndarray, np.ndarray]:
        """Return each query's number of rows at each distance, and its limit. The counts are complete up to that.

        `add` is given the votes of those rows, and of some beyond the limits. Threads call it for different queries.
        """
        if add is None:
            walks = self.run(Walk, codes)
        else:
            joined = self.snapshot.for_commit("joined votes", JoinedVotes, self.snapshot, self.directory, self.coverage)
            votes = joined.if_worth_loading(self.snapshot, len(codes) * self.effort.k)
            walks = self.run(_CellVoters, codes, add, votes)
        return stack([walk.state.counts for walk in walks]), stack([walk.state.limits for walk in walks])

    def run(self, kind: Callable[..., W], codes: np.ndarray, *args: Any) -> list[W]:
        """Run a kind of walk, with its further arguments, for each of some consecutive slices of the queries."""
        if len(codes) < 2 * _MIN_THREAD_QUERIES:
            walks = [kind(self, codes, 0, *args)]
        else:
            step = ceil_div(len(codes), min(thread_count(), len(codes) // _MIN_THREAD_QUERIES))
            walks = [kind(self, codes[first : first + step], first, *args) for first in range(0, len(codes), step)]
        if pages := cache.peek(self.directory.pages_key):
            in_threads(lambda walk: walk.run_in_memory(pages), walks)
        else:
            self._run_in_waves(walks)
        return walks

    def _run_in_waves(self, walks: Sequence["Walk"]) -> None:
        """The walks keep in step, so that each page that is read serves all of them."""
        cell_map = self.directory.map
        rounds = in_threads(lambda walk: walk.rounds(at_once=self.snapshot.files.remote), walks)
        plans = [partial(plan_round, cell_map, own, walk.state) for own, walk in zip(rounds, walks, strict=True)]
        for number in range(N_ROUNDS):
            firsts = [0] * len(walks)
            while any(first < len(walk.state.queries) for first, walk in zip(firsts, walks, strict=True)):
                calls = [partial(plan, number, first) for plan, first in zip(plans, firsts, strict=True)]
                planned = in_threads(call, calls)
                firsts = [first for _, first in planned]
                self._visit_in_waves(walks, [visits for visits, _ in planned])
        in_threads(lambda walk: walk.finish(), walks)

    def _visit_in_waves(self, walks: Sequence["Walk"], planned: list[np.ndarray]) -> None:
        wanted = np.zeros(len(self.directory.map.table), bool)
        for walk, visits in zip(walks, planned, strict=True):
            walk.waiting = visits
            wanted[visits[:, PAGE]] = True
        for pages, next_page in self.directory.waves(self.snapshot, np.flatnonzero(wanted)):
            in_threads(methodcaller("visit", pages, next_page), walks)


class Walk:
    """One thread's share of a batch. A subclass says in `take` what becomes of the hits."""

    def __init__(self, search: CellSearch, codes: np.ndarray, first_query: int) -> None:
        self.search, self.directory, self._first_query = search, search.directory, first_query
        effort, hidden, n = search.effort, search.hidden, len(codes)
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
        self._hits, self.waiting = np.empty((_HITS * n + MIN_HITS, HIT_COLUMNS), np.int32), _NO_VISITS

    def take(self, pages: Pages, hits: np.ndarray) -> None:
        """Take in some hits while their pages are in memory. They are within the limits so far."""

    def finish(self) -> None:
        """Complete the answer, now that the limits are final."""

    def rounds(self, at_once: bool = False) -> Rounds:
        """Rank the cells for each query, and return what the rounds are planned from. They may be read `at_once`."""
        queries, effort = self.state.queries, self.search.effort
        ranked = rank_centres(self.directory.map.centres, queries, min(effort.n_probes, self.directory.n_cells))
        return Rounds(ranked, effort.n_probes if at_once else 1, effort.usual_limit, effort.visits * len(queries))

    def run_in_memory(self, pages: Pages) -> None:
        """Run the whole search, given all the pages."""
        fields = tuple(pages), tuple(self.directory.map), tuple(self.rounds()), tuple(self.state)
        place, waiting = (0, 0), _NO_VISITS
        while True:
            place, waiting, n_hits = run_rounds(fields, place, waiting, self._hits)
            if n_hits:
                self.take(pages, self._hits[:n_hits])
            if not len(waiting):
                break
        self.finish()

    def visit(self, pages: Pages, next_page: int) -> None:
        """Make the waiting visits to a wave of pages, which ends before `next_page`."""
        count = bisect_left(self.waiting[:, PAGE], next_page)
        visits, self.waiting = self.waiting[:count], self.waiting[count:]
        while len(visits):
            made, n_hits = kernel.visit_pages(pages, self.directory.map.table, visits, self.state, self._hits, 0)
            if n_hits:
                self.take(pages, self._hits[:n_hits])
            visits = visits[made:]


class _NearestInCells(Walk):
    """Keeps the best ranks for each query. Ties at its limit mostly fit beside them, so one sort picks the best."""

    def __init__(self, search: CellSearch, codes: np.ndarray, first_query: int) -> None:
        super().__init__(search, codes, first_query)
        keys = filled((len(codes), 2 * search.effort.k + _TIES), LAST_RANK)
        self._kept = Candidates(keys, np.zeros(len(codes), np.int64), filled(len(codes), LAST_RANK))

    def take(self, pages: Pages, hits: np.ndarray) -> None:
        kernel.keep_nearest(pages, self.directory.map.table, hits, self.state, self._kept)

    def finish(self) -> None:
        self._kept.keys.sort()
        self.ranks = self._kept.keys[:, : self.state.k]
        found = self.ranks != LAST_RANK
        self.ranks[found] = self.search.coverage.with_serials(self.search.snapshot, self.ranks[found])


class _Listing(Walk):
    """Lists (row, query, distance) for the rows that are hit."""

    def __init__(self, search: CellSearch, codes: np.ndarray, first_query: int) -> None:
        super().__init__(search, codes, first_query)
        self._first_sums, self._room = _NO_SUMS, _LISTED * len(codes)
        self._lists: list[np.ndarray] = []

    def take(self, pages: Pages, hits: np.ndarray) -> None:
        table, hidden = self.directory.map.table, self.state.hidden
        while len(hits):
            listed, done = kernel.list_rows(pages, table, hits, hidden, self._first_sums, self._room)
            self._add(listed)
            hits = hits[done:]

    def _add(self, listed: np.ndarray) -> None:
        self._lists.append(listed)

    def pairs(self) -> np.ndarray:
        """Return the number in the batch of the query, and the rank, of each listed row."""
        rows, queries, distances = np.concatenate([np.empty((0, 3), np.int64), *self._lists]).T
        ranks = self.search.coverage.with_serials(self.search.snapshot, (distances << SERIAL_BITS) + rows)
        return np.column_stack([self._first_query + queries, ranks])


class _CellVoters(_Listing):
    """Fetches the labels of the listed rows as late as it can, since many are outside the limits by then."""

    def __init__(
        self, search: CellSearch, codes: np.ndarray, first: int, add: AddVotes, joined: np.ndarray | None
    ) -> None:
        super().__init__(search, codes, first)
        self._first_sums, self._add_votes, self._joined, self._n_listed = search.directory.first_sums, add, joined, 0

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
        near, starts = kernel.by_holder(listed, self.state.limits, holders, len(offsets) - 1, self._first_query)
        if self._joined is None:
            self._read_and_add(near, starts.tolist())
        else:
            self._add_votes(near, self._joined)

    def _read_and_add(self, near: np.ndarray, starts: list[int]) -> None:
        """Read the votes of a list that is sorted by holder, a batch at a time."""
        coverage, positions = self.search.coverage, near[:, ROW] - self.directory.offsets[:-1].repeat(np.diff(starts))
        spans = [(coverage.holders[number], *span) for number, span in enumerate(pairwise(starts)) if span[0] < span[1]]
        snapshot = self.search.snapshot
        n_rows, step = starts[len(coverage.segments)], batch_rows(n_votes(snapshot.manifest))
        for low, high, are_sums in ((0, n_rows, False), (n_rows, len(near), True)):
            for start in range(low, high, step):
                stop = min(start + step, high)
                wanted = [(holder, positions[max(first, start) : min(last, stop)]) for holder, first, last in spans]
                read = partial(snapshot.values_in, wanted=[one for one in wanted if len(one[1])])
                near[start:stop, ROW] = np.arange(stop - start)
                votes = read("label_sums") if are_sums else read_votes(snapshot.manifest, read)
                self._add_votes(near[start:stop], frozen(votes))
