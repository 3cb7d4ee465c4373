"""Take a batch of queries through the cells.

A search has three rounds (see `kernels.rounds`), and an approximate one leaves out the last. What it finds depends on
the query alone, and not on the batch, the threads or the budget.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from streamhash.arrays.offsets import ceil_div, filled
from streamhash.index.cells.directory import Directory
from streamhash.index.snapshot import Snapshot
from streamhash.kernels.centres import rank_centres
from streamhash.kernels.hits import HIT_COLUMNS, MIN_HITS, Progress, visit_pages
from streamhash.kernels.jit import frozen
from streamhash.kernels.pages import Pages
from streamhash.kernels.rounds import N_ROUNDS, Rounds, plan_round, run_rounds
from streamhash.kernels.visits import PAGE
from streamhash.runtime.threads import in_threads, thread_count

NONE_HIDDEN = frozen(np.empty(0, np.uint8))

_NO_VISITS = np.empty((0, 3), np.int32)
_EXACT_PROBES = 16  # with one more for every 8 neighbours, these cells leave the limits nearly final
_VISITS = 1024  # the room for each query in an exact search. If they need more, fewer queries go at a time.
_HITS = 256  # the same for its hits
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

    def rounds(self) -> Rounds:
        """Rank the cells for each query, and return what the rounds are planned from."""
        queries, effort = self.state.queries, self._effort
        ranked = rank_centres(self.directory.map.centres, queries, min(effort.n_probes, self.directory.n_cells))
        return Rounds(ranked, effort.usual_limit, effort.visits * len(queries))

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


def _run_in_waves(snapshot: Snapshot, directory: Directory, searches: Sequence[Search]) -> None:
    """The searches keep in step, so that each page that is read serves all of them."""
    planners = in_threads(lambda search: partial(plan_round, directory.map, search.rounds(), search.state), searches)
    for number in range(N_ROUNDS):
        firsts = [0] * len(searches)
        while any(first < len(search.state.queries) for first, search in zip(firsts, searches, strict=True)):
            calls = [partial(plan, number, first) for plan, first in zip(planners, firsts, strict=True)]
            planned = in_threads(lambda call: call(), calls)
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
