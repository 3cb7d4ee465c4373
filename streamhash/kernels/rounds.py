"""The three rounds of a search of the cells, and how many true neighbours it finds if it stops early.

Each round starts from the limits that the one before has left. A query visits its nearest cell, then its next nearest
ones, and then every other cell that could still hold a row within its limit. Where a round takes longer to wait for
than to search, as in an object store, the first takes in the second.

If a query is at distance D from a centre and its limit is r, only rows whose radius is from D − r to D + r can count.
Visits are sorted by page, so that a page meets all its queries while in cache.
"""

from typing import NamedTuple

import numpy as np

from streamhash.kernels.centres import rank_centres
from streamhash.kernels.hits import N_ROWS, Progress, visit_pages
from streamhash.kernels.jit import inline_kernel, kernel
from streamhash.kernels.llvm import lowest_bit
from streamhash.kernels.pages import CELL, DISTANCE, HIGH, LOW, PAGE, QUERY, Pages
from streamhash.kernels.tiles import LANES, within, within_margins

NEAREST_CELL, NEXT_CELLS, OTHER_CELLS = range(3)
N_ROUNDS = 3


class CellMap(NamedTuple):
    """What is known of the cells before any page is read."""

    centres: np.ndarray  # as tiles
    reaches: np.ndarray  # the greatest radius in each cell
    starts: np.ndarray  # where each cell's pages start in `pages`
    pages: np.ndarray  # the pages' numbers, cell by cell
    table: np.ndarray  # the table of pages


class Rounds(NamedTuple):
    """What the rounds of a batch are planned from."""

    ranked: np.ndarray  # each query's nearest cells, with their distances
    n_first: int  # how many of those the first round visits
    usual_limit: int  # a query may skip the last round if its limit is no greater. It is -1 for an exact search.
    room: int  # how many visits are planned at a time


@kernel
def plan_round(cells: CellMap, rounds: Rounds, state: Progress, number: int, first: int) -> tuple[np.ndarray, int]:
    """Plan visits of a round from query `first` on, until their room is full. Returns them and the next query."""
    visits, count, query = np.empty((rounds.room + len(cells.table), 3), np.int32), 0, first
    distances, n_first = np.empty(LANES, np.uint16), min(rounds.n_first, rounds.ranked.shape[1])
    while query < len(state.queries) and count <= rounds.room:
        ranked, goes_on = rounds.ranked[query], not _has_own_code(state, query)
        if goes_on and number != OTHER_CELLS:
            for rank in range(n_first) if number == NEAREST_CELL else range(n_first, len(ranked)):
                count = _add_cell(cells, ranked[rank, 0], ranked[rank, 1], query, state.limits[query], visits, count)
        elif goes_on and not _may_stop(state, query, rounds.usual_limit):
            count = _add_other_cells(cells, ranked, state, query, distances, visits, count)
        query += 1
    return _by_page(visits[:count], len(cells.table)), query


@inline_kernel
def _has_own_code(state: Progress, query: int) -> bool:
    """Say whether a query wants only its own code and has found it. All rows with one code lie in one cell."""
    return state.limits[query] == 0 and state.counts[query, 0] > 0


@inline_kernel
def _may_stop(state: Progress, query: int, usual_limit: int) -> bool:
    """Say whether a query has found k rows within the usual limit, and has passed over no more than k hidden ones."""
    if state.limits[query] > usual_limit:
        return False
    n_hidden = 0
    for distance in range(state.limits[query] + 1 if len(state.hidden) else 0):
        n_hidden += state.hidden_counts[query, distance]
    return n_hidden <= state.k


@kernel
def run_rounds(
    fields: tuple[tuple, tuple, tuple, tuple], place: tuple[int, int], waiting: np.ndarray, hits: np.ndarray
) -> tuple[tuple[int, int], np.ndarray, int]:
    """Plan and make visits, with all pages in memory, until the search is over or the list of hits is full.

    `fields` has the `Pages`, `CellMap`, `Rounds` and `Progress` as plain tuples, since Numba takes a quarter as long
    to recognise the named ones as to search for one query. `place` has the round and the query to plan next, and
    `waiting` the visits that are planned but not yet made. Returns the new values of those two, and the number of
    hits. The search is over once no visit is waiting.
    """
    pages, cells, rounds, state = Pages(*fields[0]), CellMap(*fields[1]), Rounds(*fields[2]), Progress(*fields[3])
    number, first = place
    n_hits = np.int64(0)
    while True:
        made, n_hits = visit_pages(pages, cells.table, waiting, state, hits, n_hits)
        if made < len(waiting) or number == N_ROUNDS:
            return (number, first), waiting[made:], n_hits
        waiting, first = plan_round(cells, rounds, state, number, first)
        if first == len(state.queries):
            number, first = number + 1, 0


@kernel
def count_found(
    cells: CellMap,
    query: np.ndarray,
    hits: np.ndarray,
    steps: np.ndarray,
    cuts: np.ndarray,
    n_own: int,
    ks: np.ndarray,
    sums: np.ndarray,
) -> np.ndarray:
    """Add one query's counts to `sums[0]` and their squares to `sums[1]`, and return its limit for each cut and k.

    The hits are those of an exact search. Each cut but the first leaves out those within that share of the farthest
    one's distance, and the `n_own` nearest cells. A search that stops at step s has visited the cells whose rank has
    `steps[rank] <= s`. Its count is the number of rows that it has found within the true limit, up to k. If fewer
    than k rows are left, the limit is −1.
    """
    ranked, rank_of = rank_centres(cells.centres, query, len(steps)), np.empty(len(steps), np.int64)
    for rank in range(len(steps)):
        rank_of[ranked[0, rank, 0]] = rank
    farthest = 0
    for hit in range(len(hits)):
        farthest = max(farthest, hits[hit, DISTANCE])
    counts = np.zeros((2, farthest + 1, sums.shape[3]), np.int64)
    for hit in range(len(hits)):
        rank = rank_of[cells.table[hits[hit, PAGE], CELL]]
        counts[0, hits[hit, DISTANCE], steps[rank]] += hits[hit, N_ROWS]
        if rank >= n_own:
            counts[1, hits[hit, DISTANCE], steps[rank - n_own]] += hits[hit, N_ROWS]

    limits, by_step = np.empty((len(cuts), len(ks)), np.int64), np.empty(sums.shape[3], np.int64)
    for cut in range(len(cuts)):
        by_step[:], limit, inside = 0, int(cuts[cut] * farthest) if cuts[cut] >= 0 else -1, 0
        for place in range(len(ks)):
            while inside < ks[place] and limit < farthest:
                limit += 1
                for step in range(len(by_step)):
                    by_step[step] += counts[min(cut, 1), limit, step]
                    inside += counts[min(cut, 1), limit, step]
            limits[cut, place], found = limit if inside >= ks[place] else -1, 0
            for step in range(len(by_step) if inside >= ks[place] else 0):
                found = min(ks[place], found + by_step[step])
                sums[0, cut, place, step] += found
                sums[1, cut, place, step] += found * found
    return limits


@inline_kernel
def _add_other_cells(
    cells: CellMap, ranked: np.ndarray, state: Progress, query: int, distances: np.ndarray, visits: np.ndarray, end: int
) -> int:
    """Plan a query's visits to the cells that are not among its ranked ones. Returns the new `end` of the visits."""
    last_cell, last_distance = (ranked[-1, 0], ranked[-1, 1]) if len(ranked) else (-1, -1)
    for tile in range(len(cells.centres)):
        within(cells.centres, tile, state.queries, query, 0, distances)
        lanes = within_margins(distances, cells.reaches, tile, state.limits[query])
        while lanes:
            lane = lowest_bit(lanes)
            lanes &= lanes - np.uint64(1)
            cell, distance = tile * LANES + lane, np.int64(distances[lane])
            if distance > last_distance or (distance == last_distance and cell > last_cell):
                end = _add_cell(cells, cell, distance, query, state.limits[query], visits, end)
    return end


@inline_kernel
def _add_cell(cells: CellMap, cell: int, distance: int, query: int, limit: int, visits: np.ndarray, count: int) -> int:
    for place in range(cells.starts[cell], cells.starts[cell + 1]):
        page = cells.pages[place]
        visits[count, PAGE], visits[count, QUERY], visits[count, DISTANCE] = page, query, distance
        count += (cells.table[page, HIGH] >= distance - limit) & (cells.table[page, LOW] <= distance + limit)
    return count


@kernel
def _by_page(visits: np.ndarray, n_pages: int) -> np.ndarray:
    if len(visits) ** 2 < 4 * n_pages:
        return _by_insertion(visits.copy())
    ends, ordered = np.zeros(n_pages + 1, np.int32), np.empty_like(visits)
    for visit in range(len(visits)):
        ends[visits[visit, PAGE] + 1] += 1
    for page in range(n_pages):
        ends[page + 1] += ends[page]
    for visit in range(len(visits)):
        place = ends[visits[visit, PAGE]]
        ends[visits[visit, PAGE]] += 1
        for column in range(3):
            ordered[place, column] = visits[visit, column]
    return ordered


@kernel
def _by_insertion(visits: np.ndarray) -> np.ndarray:
    """Sort a few visits in less time than it takes to count through all pages."""
    for visit in range(1, len(visits)):
        place = visit
        while place and visits[place - 1, PAGE] > visits[place, PAGE]:
            for column in range(3):
                visits[place - 1, column], visits[place, column] = visits[place, column], visits[place - 1, column]
            place -= 1
    return visits
