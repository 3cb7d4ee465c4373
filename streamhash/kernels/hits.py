"""Search pages, and turn the groups that were hit into rows.

A search only counts the rows at each distance, which gives each query's limit, and notes the groups within it. Most
of those fall outside the limit later on, so their rows are never looked at.
"""

from typing import NamedTuple

import numpy as np

from streamhash.kernels.collect import SERIAL_BITS, replace_largest
from streamhash.kernels.jit import inline_kernel, kernel, lean_kernel, lowest_bit
from streamhash.kernels.pages import (
    HEADER,
    HIGH,
    LOW,
    MAX_GROUP_ROWS,
    MAX_PAGE_GROUPS,
    N_GROUPS,
    Pages,
    find_group,
    sections,
)
from streamhash.kernels.tiles import LANES, within
from streamhash.kernels.visits import DISTANCE, PAGE, QUERY

# A hit has the three columns of a visit, but with the distance of the group, and then these.
GROUP, N_ROWS = 3, 4
HIT_COLUMNS = 5


class Progress(NamedTuple):
    """The state of a search, with one row for each query."""

    queries: np.ndarray
    k: int
    limits: np.ndarray  # rows farther than this no longer matter
    inside: np.ndarray  # the number of rows within the limit
    counts: np.ndarray  # the number of rows at each distance
    hidden: np.ndarray  # a bit for each stored row that does not count; empty if all do
    hidden_counts: np.ndarray  # the number of those at each distance


@kernel
def visit_pages(
    pages: Pages, table: np.ndarray, visits: np.ndarray, state: Progress, hits: np.ndarray, n_hits: int
) -> tuple[int, int]:
    """Make visits until the list of hits is full. Returns the numbers of visits made and of hits within the limits."""
    distances = np.empty(LANES, np.uint16)
    made = 0
    while True:
        made, n_hits = _visit(pages, table, visits, made, state, hits, n_hits, distances)
        n_hits = _drop_far(hits, n_hits, state.limits)
        if made == len(visits) or 2 * n_hits + MAX_PAGE_GROUPS > len(hits):
            return made, n_hits


@lean_kernel
def _visit(
    pages: Pages,
    table: np.ndarray,
    visits: np.ndarray,
    visit: int,
    state: Progress,
    hits: np.ndarray,
    n_hits: int,
    distances: np.ndarray,
) -> tuple[int, int]:
    while visit < len(visits) and n_hits + MAX_PAGE_GROUPS <= len(hits):
        page, query, to_centre = np.int64(visits[visit, PAGE]), np.int64(visits[visit, QUERY]), visits[visit, DISTANCE]
        n_groups, limit = np.int64(table[page, N_GROUPS]), state.limits[query]
        n_tiles, headers, sizes, _ = sections(pages, page, n_groups)
        for tile in range(n_tiles - 1, -1, -1):
            if pages.uint32[headers + HEADER * tile + HIGH] < to_centre - limit:
                break
            if pages.uint32[headers + HEADER * tile + LOW] > to_centre + limit:
                continue
            lanes = within(pages.tiles, pages.starts[page] + tile, state.queries, query, limit, distances)
            if not lanes:
                continue
            while lanes:
                group = tile * LANES + lowest_bit(lanes)
                lanes &= lanes - np.uint64(1)
                distance, n_rows = np.int64(distances[group % LANES]), np.int64(pages.uint8[sizes + group])
                if n_rows and len(state.hidden):
                    n_hidden = _count_hidden(pages, page, n_groups, group, state.hidden)
                    state.hidden_counts[query, distance] += n_hidden
                    n_rows -= n_hidden
                state.counts[query, distance] += n_rows
                state.inside[query] += n_rows
                hits[n_hits, PAGE], hits[n_hits, QUERY], hits[n_hits, DISTANCE] = page, query, distance
                hits[n_hits, GROUP], hits[n_hits, N_ROWS] = group, n_rows
                n_hits += int(n_rows > 0)
            limit = _tighten(state, query)
        visit += 1
    return visit, n_hits


@inline_kernel
def _tighten(state: Progress, query: int) -> int:
    limit, inside = state.limits[query], state.inside[query]
    while inside - state.counts[query, limit] >= state.k:
        inside -= state.counts[query, limit]
        limit -= 1
    state.limits[query], state.inside[query] = limit, inside
    return limit


@inline_kernel
def _is_hidden(hidden: np.ndarray, row: int) -> bool:
    return len(hidden) > 0 and (hidden[row >> 3] >> (row & 7)) & 1 == 1


@lean_kernel
def _count_hidden(pages: Pages, page: int, n_groups: int, group: int, hidden: np.ndarray) -> int:
    start, stop, _ = find_group(pages, page, n_groups, group)
    count = 0
    for row in pages.uint32[start:stop]:
        count += _is_hidden(hidden, row)
    return count


@lean_kernel
def _drop_far(hits: np.ndarray, n_hits: int, limits: np.ndarray) -> int:
    kept = 0
    for hit in range(n_hits):
        is_near = hits[hit, DISTANCE] <= limits[hits[hit, QUERY]]
        for column in range(HIT_COLUMNS):
            hits[kept, column] = hits[hit, column]
        kept += is_near
    return kept


@kernel
def keep_nearest(pages: Pages, table: np.ndarray, hits: np.ndarray, hidden: np.ndarray, heaps: np.ndarray) -> None:
    """Offer the rows of the hits to each query's max-heap. A key is a distance above a row's number."""
    for hit in range(len(hits)):
        page, heap = np.int64(hits[hit, PAGE]), heaps[hits[hit, QUERY]]
        start, stop, _ = find_group(pages, page, np.int64(table[page, N_GROUPS]), np.int64(hits[hit, GROUP]))
        for row in pages.uint32[start:stop]:
            key = (np.int64(hits[hit, DISTANCE]) << SERIAL_BITS) + row
            if key >= heap[0]:
                break  # the rest of the group was added later still
            if not _is_hidden(hidden, row):
                replace_largest(heap, key)


@kernel
def list_rows(
    pages: Pages, table: np.ndarray, hits: np.ndarray, hidden: np.ndarray, first_sums: np.ndarray, room: int
) -> tuple[np.ndarray, int]:
    """List (row, query, distance) for the rows of the hits, until there are more than `room`.

    Returns the list and the number of hits that it covers. If `first_sums` has the place of each page's label sums,
    a group that has such sums and no hidden row is listed once, with the complement of their place for a row.
    """
    listed, count, hit = np.empty((room + MAX_GROUP_ROWS, 3), np.int64), 0, 0
    while hit < len(hits) and count <= room:
        page, before = np.int64(hits[hit, PAGE]), count
        start, stop, place = find_group(pages, page, np.int64(table[page, N_GROUPS]), np.int64(hits[hit, GROUP]))
        if len(first_sums) and hits[hit, N_ROWS] == stop - start > 1:
            listed[count, 0] = ~(first_sums[page] + place)
            count += 1
        else:
            for row in pages.uint32[start:stop]:
                listed[count, 0] = row
                count += not _is_hidden(hidden, row)
        for entry in range(before, count):
            listed[entry, QUERY], listed[entry, DISTANCE] = hits[hit, QUERY], hits[hit, DISTANCE]
        hit += 1
    return listed[:count].copy(), hit
