"""Search pages, and turn the groups that were hit into rows.

A search only counts the rows at each distance, which gives each query's limit, and notes the groups within it. Most
of those fall outside the limit later on, so their rows are never looked at.
"""

from typing import NamedTuple

import numpy as np

from streamhash.kernels import pages as layout
from streamhash.kernels.jit import inline_kernel, kernel, lean_kernel
from streamhash.kernels.llvm import lowest_bit, prefetch
from streamhash.kernels.pages import DISTANCE, N_GROUPS, PAGE, QUERY, Pages, find_group, prefetch_group, sections
from streamhash.kernels.search import LAST_RANK, SERIAL_BITS, replace_largest
from streamhash.kernels.tiles import LANES, SATURATED, TOGETHER, listed_within, within

# A hit has the three columns of a visit, but with the distance of the group, and then these.
GROUP, N_ROWS = 3, 4
HIT_COLUMNS = 5
ROW = 0  # in a list of rows, the row takes the place of the page
MIN_HITS = 4 * layout.MAX_PAGE_GROUPS  # the least room that a list of hits must have

_MAX_AT_ONCE = 128  # visits to one page
_AHEAD = 4  # a page is fetched into the processor's cache this many visits before it is needed
_FOUND_AT_ONCE = 256  # what is prefetched for this many hits stays in that cache until it is used


class Progress(NamedTuple):
    """The state of a search, with one row for each query."""

    queries: np.ndarray
    k: int
    limits: np.ndarray  # rows farther than this no longer matter
    inside: np.ndarray  # the number of rows within the limit
    counts: np.ndarray  # the number of rows at each distance
    hidden: np.ndarray  # a bit for each stored row that does not count; empty if all do
    hidden_counts: np.ndarray  # the number of those at each distance


class _Scratch(NamedTuple):
    hits: np.ndarray
    distances: np.ndarray  # of one tile's codes from one query
    staying: np.ndarray  # the query and its distance from the centre, for each visit that may need further tiles
    active: np.ndarray  # the queries that need the current tile


@kernel
def visit_pages(
    pages: Pages, table: np.ndarray, visits: np.ndarray, state: Progress, hits: np.ndarray, n_hits: int
) -> tuple[int, int]:
    """Make visits until the list of hits is full. Returns the numbers of visits made and of hits within the limits."""
    staying, active = np.empty((_MAX_AT_ONCE, 2), np.int64), np.empty(_MAX_AT_ONCE + 1, np.int64)
    scratch = _Scratch(hits, np.empty(LANES, np.uint16), staying, active)
    first, n_near = 0, n_hits
    while first < len(visits) and 2 * n_near + layout.MAX_PAGE_GROUPS <= len(hits):
        page, stop = np.int64(visits[first, PAGE]), first
        n_groups = np.int64(table[page, N_GROUPS])
        last = min(len(visits), first + min(_MAX_AT_ONCE, int((len(hits) - n_hits) // n_groups)))
        while stop < last and visits[stop, PAGE] == page:
            staying[stop - first, 0], staying[stop - first, 1] = visits[stop, QUERY], visits[stop, DISTANCE]
            stop += 1
        if stop + _AHEAD < len(visits):
            _prefetch_page(pages, table, np.int64(visits[stop + _AHEAD, PAGE]))
        n_hits = _visit(pages, page, n_groups, stop - first, state, n_hits, scratch)
        first = stop
        if 4 * (n_hits + layout.MAX_PAGE_GROUPS) > 3 * len(hits):
            n_hits = n_near = _drop_far(hits, n_hits, state.limits)
    return first, _drop_far(hits, n_hits, state.limits)


@inline_kernel
def _prefetch_page(pages: Pages, table: np.ndarray, page: int) -> None:
    """Ask for what a visit looks at first: the headers, and the start of the outermost tile."""
    _, headers, _, _ = sections(pages, page, np.int64(table[page, N_GROUPS]))
    prefetch(pages.uint32, headers)
    for plane in range(8):
        prefetch(pages.uint8, (pages.starts[page] * pages.tiles.shape[1] + plane) * LANES)


@inline_kernel
def _visit(
    pages: Pages, page: int, n_groups: int, n_staying: int, state: Progress, n_hits: int, scratch: _Scratch
) -> int:
    """Show each tile of a page, from the outside in, to the queries whose range of radii it overlaps."""
    n_tiles, headers, _, _ = sections(pages, page, n_groups)
    staying, active, limits = scratch.staying, scratch.active, state.limits
    for tile in range(n_tiles):
        header = headers + layout.HEADER * tile
        low, high = pages.uint32[header + layout.LOW], pages.uint32[header + layout.HIGH]
        n_before, n_staying, n_active, farthest = n_staying, 0, 0, 0
        for visit in range(n_before):
            query, to_centre = staying[visit, 0], staying[visit, 1]
            stays, farthest = to_centre - limits[query] <= high, max(farthest, limits[query])
            staying[n_staying, 0], staying[n_staying, 1], active[n_active] = query, to_centre, query
            n_staying += stays
            n_active += stays & (to_centre + limits[query] >= low)
        if not n_staying:
            break
        for first in range(0, n_active, TOGETHER):
            if first + TOGETHER <= n_active and farthest <= SATURATED:
                near = listed_within(pages.tiles, pages.starts[page] + tile, state.queries, active, first, limits)
            else:
                near = (1 << min(TOGETHER, n_active - first)) - 1
            while near:
                query = active[first + lowest_bit(near)]
                near &= near - 1
                n_hits = _compare(pages, page, n_groups, tile, query, state, n_hits, scratch)
    return n_hits


@inline_kernel
def _compare(
    pages: Pages, page: int, n_groups: int, tile: int, query: int, state: Progress, n_hits: int, scratch: _Scratch
) -> int:
    """Note the groups of a tile that are within a query's limit, and tighten that."""
    hits, distances = scratch.hits, scratch.distances
    lanes = within(pages.tiles, pages.starts[page] + tile, state.queries, query, state.limits[query], distances)
    if not lanes:
        return n_hits
    _, _, sizes, _ = sections(pages, page, n_groups)
    while lanes:
        lane = lowest_bit(lanes)
        lanes &= lanes - np.uint64(1)
        group, distance = tile * LANES + lane, distances[lane]
        n_rows = np.int64(pages.uint8[sizes + group])
        if n_rows and len(state.hidden):
            n_hidden = _count_hidden(pages, page, n_groups, group, state.hidden)
            state.hidden_counts[query, distance] += n_hidden
            n_rows -= n_hidden
        state.counts[query, distance] += n_rows
        state.inside[query] += n_rows
        hits[n_hits, PAGE], hits[n_hits, QUERY], hits[n_hits, DISTANCE] = page, query, distance
        hits[n_hits, GROUP], hits[n_hits, N_ROWS] = group, n_rows
        n_hits += int(n_rows > 0)
    _tighten(state, query)
    return n_hits


@inline_kernel
def _tighten(state: Progress, query: int) -> None:
    limit, inside = state.limits[query], state.inside[query]
    while inside - state.counts[query, limit] >= state.k:
        inside -= state.counts[query, limit]
        limit -= 1
    state.limits[query], state.inside[query] = limit, inside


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


class Candidates(NamedTuple):
    """Rows that may be among each query's k nearest. A key is a distance above a row's number."""

    keys: np.ndarray  # more than k places for each query, in no order
    counts: np.ndarray  # how many of those are taken
    bounds: np.ndarray  # keys from this on are known not to be among the best


@kernel
def _find_groups(pages: Pages, table: np.ndarray, hits: np.ndarray) -> np.ndarray:
    """Return for each hit where its rows start and stop, and the place of its sums or −1. The rows are prefetched."""
    found = np.empty((len(hits), 3), np.int64)
    for hit in range(len(hits)):
        page = np.int64(hits[hit, PAGE])
        prefetch_group(pages, page, np.int64(table[page, N_GROUPS]), np.int64(hits[hit, GROUP]))
    for hit in range(len(hits)):
        page = np.int64(hits[hit, PAGE])
        start, stop, place = find_group(pages, page, np.int64(table[page, N_GROUPS]), np.int64(hits[hit, GROUP]))
        prefetch(pages.uint32, start)
        if table[page, layout.N_SUMS] == table[page, N_GROUPS]:
            place = hits[hit, GROUP]
        elif stop - start == 1:
            place = -1
        found[hit, 0], found[hit, 1], found[hit, 2] = start, stop, place
    return found


@kernel
def keep_nearest(pages: Pages, table: np.ndarray, hits: np.ndarray, state: Progress, kept: Candidates) -> None:
    """Add the rows of the hits to the candidates. A query whose places are all taken keeps its best k."""
    heap = np.empty(state.k, np.int64)
    for first in range(0, len(hits), _FOUND_AT_ONCE):
        some = hits[first : first + _FOUND_AT_ONCE]
        _keep(pages.uint32, _find_groups(pages, table, some), some, state.hidden, kept, heap)


@lean_kernel
def _keep(
    rows: np.ndarray, found: np.ndarray, hits: np.ndarray, hidden: np.ndarray, kept: Candidates, heap: np.ndarray
) -> None:
    """A group's rows rise, so only its first k can be among the best, and no key beyond the last of those."""
    for hit in range(len(hits)):
        query, n_taken = hits[hit, QUERY], 0
        for place in range(found[hit, 0], found[hit, 1]):
            key = (np.int64(hits[hit, DISTANCE]) << SERIAL_BITS) + rows[place]
            if key >= kept.bounds[query]:
                break  # the rest of the group was added later still
            if _is_hidden(hidden, rows[place]):
                continue
            kept.keys[query, kept.counts[query]] = key
            kept.counts[query] += 1
            if kept.counts[query] == kept.keys.shape[1]:
                kept.counts[query], kept.bounds[query] = len(heap), _thin_out(kept.keys[query], heap)
            n_taken += 1
            if n_taken == len(heap):
                kept.bounds[query] = min(kept.bounds[query], key)


@inline_kernel
def _thin_out(keys: np.ndarray, heap: np.ndarray) -> int:
    """Leave just as many of the best keys as the heap has places, and return the largest of them."""
    heap[:] = LAST_RANK
    for key in keys:
        if key < heap[0]:
            replace_largest(heap, key)
    keys[:] = LAST_RANK
    for place in range(len(heap)):
        keys[place] = heap[place]
    return heap[0]


@kernel
def list_rows(
    pages: Pages, table: np.ndarray, hits: np.ndarray, hidden: np.ndarray, first_sums: np.ndarray, room: int
) -> tuple[np.ndarray, int]:
    """List (row, query, distance) for the rows of the hits, until there are more than `room`.

    Returns the list and the number of hits that it covers. If `first_sums` numbers each page's label sums, a
    group that has such sums and no hidden row is listed once, with their number in the place of a row.
    """
    listed, count, hit = np.empty((room + layout.MAX_GROUP_ROWS, 3), np.int64), 0, 0
    found = _find_groups(pages, table, hits[: room + 1])  # each hit lists at least one row
    while hit < len(found) and count <= room:
        start, stop, place, before = found[hit, 0], found[hit, 1], found[hit, 2], count
        if len(first_sums) and place >= 0 and hits[hit, N_ROWS] == stop - start:
            listed[count, ROW] = first_sums[hits[hit, PAGE]] + place
            count += 1
        else:
            for row in pages.uint32[start:stop]:
                listed[count, ROW] = row
                count += not _is_hidden(hidden, row)
        for entry in range(before, count):
            listed[entry, QUERY], listed[entry, DISTANCE] = hits[hit, QUERY], hits[hit, DISTANCE]
        hit += 1
    return listed[:count].copy(), hit


@kernel
def by_holder(
    listed: np.ndarray, limits: np.ndarray, holders: np.ndarray, n_holders: int, first_query: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sort the listed rows that are within the limits by their `holders`, which count from 1.

    Returns that list, with the queries counted on from `first_query`, and where each holder starts in it.
    """
    starts = np.zeros(n_holders + 2, np.int64)
    for entry in range(len(listed)):
        if listed[entry, DISTANCE] <= limits[listed[entry, QUERY]]:
            starts[holders[entry] + 1] += 1
    for holder in range(n_holders + 1):
        starts[holder + 1] += starts[holder]
    near = np.empty((starts[-1], 3), np.int64)
    for entry in range(len(listed)):
        if listed[entry, DISTANCE] <= limits[listed[entry, QUERY]]:
            place = starts[holders[entry]]
            starts[holders[entry]] += 1
            near[place, ROW], near[place, DISTANCE] = listed[entry, ROW], listed[entry, DISTANCE]
            near[place, QUERY] = first_query + listed[entry, QUERY]
    return near, starts[:-1]
