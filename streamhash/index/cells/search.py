"""Take a batch of queries through the cells.

A search has three rounds, and each starts from the limits that the one before has left: a query's nearest cell, its
next nearest ones, and then every other cell that could still hold a row within its limit. An approximate search leaves
out the last round. What it finds depends on the query alone, and not on the batch, the threads or the budget.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from streamhash.arrays.offsets import ceil_div, filled
from streamhash.index.cells.directory import Directory
from streamhash.index.codes import MAX_BITS
from streamhash.index.snapshot import Snapshot
from streamhash.kernels.centres import rank_centres
from streamhash.kernels.hits import HIT_COLUMNS, MIN_HITS, Progress, visit_pages
from streamhash.kernels.jit import frozen
from streamhash.kernels.pages import Pages
from streamhash.kernels.visits import PAGE, plan_ranked, plan_rest
from streamhash.runtime.threads import in_threads, thread_count

NONE_HIDDEN = frozen(np.empty(0, np.uint8))

_EXACT_PROBES = 16  # with one more for every 8 neighbours, these cells leave the limits nearly final
_VISITS = 1024  # the room for each query in an exact search. If they need more, fewer queries go at a time.
_HITS = 256  # the same for its hits
_FINISHED = -MAX_BITS - 1  # no page comes within this limit
_MIN_THREAD_QUERIES = 8  # fewer take less time than waking a thread


class Effort(NamedTuple):
    """How far a search goes.

    Attributes
    ----------
    k
        How many rows a query wants.
    limit
        The greatest distance that counts.
    n_probes
        How many of the nearest cells are visited before the others.
    usual_limit
        A query stops after those if it has found k rows within this distance, as the queries of calibration did,
        and if it has not met more than k hidden rows. It is -1 for an exact search.
    """

    k: int
    limit: int
    n_probes: int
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


class Search:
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

    def rounds(self) -> list[Callable[[int], tuple[np.ndarray, int]]]:
        """Return a planner for each round. It takes the next query, and gives some visits and the query after those."""
        cells, state, effort = self.directory.map, self.state, self._effort
        n_probes, room = min(effort.n_probes, self.directory.n_cells), effort.visits * len(state.queries)
        ranked = rank_centres(cells.centres, state.queries, n_probes)
        nearest = min(1, n_probes)
        return [
            lambda first: plan_ranked(cells, ranked, (0, nearest), state.limits, first, room),
            lambda first: plan_ranked(cells, ranked, (nearest, n_probes), self._unsettled_limits(), first, room),
            lambda first: plan_rest(cells, ranked, state.queries, self._open_limits(), first, room),
        ]

    def _unsettled_limits(self) -> np.ndarray:
        """Return the limits, less those of the queries that want only their own code and have found it.

        All rows with one code lie in one cell, so no other cell has anything for such a query.
        """
        limits = self.state.limits
        return np.where((limits == 0) & (self.state.counts[:, 0] > 0), _FINISHED, limits)

    def _open_limits(self) -> np.ndarray:
        """Return those limits, less the ones of the queries that may stop after their nearest cells."""
        state, limits = self.state, self._unsettled_limits()
        if self._effort.usual_limit < 0:
            return limits
        goes_on = state.limits > self._effort.usual_limit
        if len(state.hidden):
            within = np.arange(state.hidden_counts.shape[1]) <= state.limits[:, None]
            goes_on |= (state.hidden_counts * within).sum(axis=1) > state.k
        return np.where(goes_on, limits, _FINISHED)

    def visit(self, pages: Pages, visits: np.ndarray) -> None:
        """Make visits to pages that are in memory."""
        while len(visits):
            made, self._n_hits = visit_pages(
                pages, self.directory.map.table, visits, self.state, self._hits, self._n_hits
            )
            visits = visits[made:]
            if len(visits):
                self.release(pages)

    def release(self, pages: Pages) -> None:
        """Hand the hits on, as their list is full or their pages are about to go."""
        if self._n_hits:
            self.take(pages, self._hits[: self._n_hits])
        self._n_hits = 0


S = TypeVar("S", bound=Search)


def run(snapshot: Snapshot, directory: Directory, n_queries: int, new_search: Callable[[slice], S]) -> list[S]:
    """Run a search for each of some consecutive slices of the queries, and return those."""
    n_slices = min(thread_count(), n_queries // _MIN_THREAD_QUERIES) if n_queries >= 2 * _MIN_THREAD_QUERIES else 1
    step = max(1, ceil_div(n_queries, n_slices))
    searches = [new_search(slice(start, start + step)) for start in range(0, max(1, n_queries), step)]
    if pages := directory.loaded(snapshot):
        in_threads(partial(_run_in_memory, pages), searches)
    else:
        _run_in_waves(snapshot, directory, searches)
    return searches


def _run_in_memory(pages: Pages, search: Search) -> None:
    for plan in search.rounds():
        first = 0
        while first < len(search.state.queries):
            visits, first = plan(first)
            search.visit(pages, visits)
    search.release(pages)
    search.finish()


def _run_in_waves(snapshot: Snapshot, directory: Directory, searches: Sequence[Search]) -> None:
    """The searches keep in step, so that each page that is read serves all of them."""
    for planners in zip(*in_threads(Search.rounds, searches), strict=True):
        firsts = [0] * len(searches)
        while any(first < len(search.state.queries) for first, search in zip(firsts, searches, strict=True)):
            planned = in_threads(lambda call: call(), list(map(partial, planners, firsts)))
            firsts = [first for _, first in planned]
            _visit_in_waves(snapshot, directory, searches, [visits for visits, _ in planned])
    in_threads(lambda search: search.finish(), searches)


def _visit_in_waves(
    snapshot: Snapshot, directory: Directory, searches: Sequence[Search], waiting: list[np.ndarray]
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
