"""Plan which pages a batch of queries visits.

If a query is at distance D from a centre and its limit is r, only rows whose radius is from D − r to D + r can count.
A visit is a row of (page, query, D). They are sorted by page, so that a page meets all its queries while in cache.
"""

from typing import NamedTuple

import numpy as np

from streamhash.kernels.jit import inline_kernel, kernel, lowest_bit
from streamhash.kernels.pages import HIGH, LOW
from streamhash.kernels.tiles import LANES, within, within_margins

PAGE, QUERY, DISTANCE = range(3)


class CellMap(NamedTuple):
    """What is known of the cells before any page is read."""

    centres: np.ndarray  # as tiles
    reaches: np.ndarray  # the greatest radius in each cell
    starts: np.ndarray  # where each cell's pages start in `pages`
    pages: np.ndarray  # the pages' numbers, cell by cell
    table: np.ndarray  # the table of pages


@kernel
def plan_ranked(
    cells: CellMap, ranked: np.ndarray, ranks: tuple[int, int], limits: np.ndarray, first: int, room: int
) -> tuple[np.ndarray, int]:
    """Plan visits to a range of each query's ranked cells.

    This begins at query `first`, and ends once there are more than `room` visits. Returns them and the next query.
    """
    visits, count, query = np.empty((room + len(cells.table), 3), np.int32), 0, first
    while query < len(ranked) and count <= room:
        for rank in range(ranks[0], ranks[1]):
            count = _add_cell(
                cells, ranked[query, rank, 0], ranked[query, rank, 1], query, limits[query], visits, count
            )
        query += 1
    return _by_page(visits[:count], len(cells.table)), query


@kernel
def plan_rest(
    cells: CellMap, ranked: np.ndarray, queries: np.ndarray, limits: np.ndarray, first: int, room: int
) -> tuple[np.ndarray, int]:
    """Plan visits to the cells that are not among the ranked ones, likewise. A negative limit leaves a query out."""
    visits, count, query = np.empty((room + len(cells.table), 3), np.int32), 0, first
    distances = np.empty(LANES, np.uint16)
    while query < len(ranked) and count <= room:
        last_cell, last_distance = (ranked[query, -1, 0], ranked[query, -1, 1]) if ranked.shape[1] else (-1, -1)
        for tile in range(len(cells.centres) if limits[query] >= 0 else 0):
            within(cells.centres, tile, queries, query, 0, distances)
            lanes = within_margins(distances, cells.reaches, tile, limits[query])
            while lanes:
                lane = lowest_bit(lanes)
                lanes &= lanes - np.uint64(1)
                cell, distance = tile * LANES + lane, np.int64(distances[lane])
                if distance > last_distance or (distance == last_distance and cell > last_cell):
                    count = _add_cell(cells, cell, distance, query, limits[query], visits, count)
        query += 1
    return _by_page(visits[:count], len(cells.table)), query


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
