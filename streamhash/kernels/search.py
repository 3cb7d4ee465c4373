"""Find the codes of a shard that lie within each query's limit, by its tree or by a scan.

With each code that it finds, a search does one of three things: keep the nearest, count its vote, or list it.
"""

from typing import NamedTuple

import numpy as np

from streamhash.kernels.jit import inline_kernel, kernel, lean_kernel
from streamhash.kernels.llvm import lowest_bit, popcount
from streamhash.kernels.tiles import LANES, SATURATED, TOGETHER, any_within, within
from streamhash.kernels.tree import LEFT, MAX_DEPTH, START, STOP

NEAREST, VOTES, RANGE = range(3)
# A row's key is its distance above its serial number, so keys sort by distance and then order of addition.
SERIAL_BITS = 48
SERIAL_MASK = (1 << SERIAL_BITS) - 1
LAST_RANK = np.iinfo(np.int64).max  # the key of a place that no row has taken yet
EVERY_ROW = 1 << 62  # as k, it keeps a query's limit from shrinking

_BLOCK_BYTES = 16384  # codes that stay in the fastest cache while every query meets them
# What a walk pays for a tile and for a node, where a scan pays 1 for a tile.
_TILE_COST, _NODE_COST = 2, 2
_TRIAL_QUERIES = 4
_LONG_RUN = 8192


class Shard(NamedTuple):
    """Rows laid out for search. Rows with equal codes may form a group, whose code is held once."""

    tiles: np.ndarray  # the groups' codes
    size: int  # the number of groups
    nodes: np.ndarray  # the tree over the groups (see `tree`); empty if there is none
    shared: np.ndarray
    starts: np.ndarray  # where each group starts in `members`; empty if each row is a group
    members: np.ndarray  # the rows' serial numbers less `first`, rising in each group; empty for 0, 1, 2…
    first: int
    label_sums: np.ndarray  # one row for each group; needed for VOTES only


class Found(NamedTuple):
    """The state of a search, with one row for each query. It carries over from shard to shard."""

    mode: int
    k: int
    limits: np.ndarray  # codes farther than this no longer matter
    counts: np.ndarray  # VOTES: the rows within the limit. RANGE: the rows met, listed or not
    keys: np.ndarray  # NEAREST: a max-heap of k keys. RANGE: (query, key) pairs while there is room
    totals: np.ndarray  # VOTES: for each distance, a count of rows and then their label sums


@inline_kernel
def _collect(shard: Shard, found: Found, query: int, group: int, distance: int) -> None:
    start, stop = group, group + 1
    if len(shard.starts):
        start, stop = shard.starts[group], shard.starts[group + 1]
    if found.mode == VOTES:
        _vote(found, query, distance, stop - start, shard.label_sums[group])
        return
    for row in range(start, stop):
        key = (distance << SERIAL_BITS) + shard.first + (shard.members[row] if len(shard.members) else row)
        if found.mode == RANGE:
            slot = found.counts[0]
            found.counts[0] += 1
            if slot < len(found.keys):
                found.keys[slot, 0], found.keys[slot, 1] = query, key
        elif key < found.keys[query, 0]:
            replace_largest(found.keys[query], key)
            found.limits[query] = min(found.limits[query], found.keys[query, 0] >> SERIAL_BITS)
        else:
            return  # the rest of the group was added later still


@inline_kernel
def replace_largest(heap: np.ndarray, key: int) -> None:
    """Put a key into a max-heap, in the place of its largest."""
    parent, child = 0, 1
    while child < len(heap):
        if child + 1 < len(heap):
            child += heap[child + 1] > heap[child]
        if heap[child] <= key:
            break
        heap[parent] = heap[child]
        parent, child = child, 2 * child + 1
    heap[parent] = key


@inline_kernel
def _vote(found: Found, query: int, distance: int, count: int, label_sums: np.ndarray) -> None:
    totals = found.totals[query]
    totals[distance, 0] += count
    for label in range(len(label_sums)):
        totals[distance, 1 + label] += label_sums[label]
    limit, inside = found.limits[query], found.counts[query] + count
    while inside - totals[limit, 0] >= found.k:
        inside -= int(totals[limit, 0])
        limit -= 1
    found.limits[query], found.counts[query] = limit, inside


@kernel
def search(shard_fields: tuple, queries: np.ndarray, found_fields: tuple, start: int, stop: int) -> int:
    """Collect from groups `start` to `stop`. Returns how many queries used the tree.

    Queries walk the tree for as long as that has been cheaper than scanning. The rest scan together. The `Shard` and
    the `Found` come as plain tuples, which Numba recognises sooner than named ones.
    """
    shard, found = Shard(*shard_fields), Found(*found_fields)
    distances = np.empty(LANES, np.uint16)
    stack = np.empty((MAX_DEPTH + 2, 2), np.int64)
    walked, spent = np.int64(0), 0
    if len(shard.nodes):
        scan_cost = (stop - start) // LANES
        while walked < len(queries) and spent <= (walked + _TRIAL_QUERIES) * scan_cost:
            spent += _walk(shard, queries, walked, found, start, stop, distances, stack)
            walked += 1
    if walked < len(queries):
        _scan(shard, queries, walked, found, start, stop, distances)
    return int(walked)


@lean_kernel
def _visit(
    shard: Shard, queries: np.ndarray, query: int, found: Found, start: int, stop: int, distances: np.ndarray
) -> None:
    """Compare one query with a run of groups."""
    for tile in range(start // LANES, (stop + LANES - 1) // LANES):
        lanes = within(shard.tiles, tile, queries, query, found.limits[query], distances)
        while lanes:
            lane = lowest_bit(lanes)
            lanes &= lanes - np.uint64(1)
            group = tile * LANES + lane
            if start <= group < stop and distances[lane] <= found.limits[query]:
                _collect(shard, found, query, group, np.int64(distances[lane]))


@lean_kernel
def _scan(
    shard: Shard, queries: np.ndarray, first: int, found: Found, start: int, stop: int, distances: np.ndarray
) -> None:
    """Compare the queries from `first` on with every group, a block of groups at a time."""
    block = max(1, _BLOCK_BYTES // (shard.tiles.shape[1] * LANES)) * LANES
    for edge in range(start - start % LANES, stop, block):
        low, high = max(edge, start), min(edge + block, stop)
        for query in range(first, len(queries), TOGETHER):
            last = min(query + TOGETHER, len(queries))
            together = last - query == TOGETHER
            for one in range(query, last):
                together &= found.limits[one] <= SATURATED
            if not together:
                for one in range(query, last):
                    _visit(shard, queries, one, found, low, high, distances)
                continue
            for tile in range(low // LANES, (high + LANES - 1) // LANES):
                hits = any_within(shard.tiles, tile, queries, query, found.limits)
                while hits:
                    one = query + lowest_bit(hits)
                    hits &= hits - 1
                    begin, end = max(low, tile * LANES), min(high, (tile + 1) * LANES)
                    _visit(shard, queries, one, found, begin, end, distances)


@inline_kernel
def _bound(shared: np.ndarray, node: int, queries: np.ndarray, query: int) -> int:
    """No code under the node is nearer than this: the mismatches on the bits that they all share."""
    mismatches = 0
    for word in range(queries.shape[1]):
        mismatches += popcount((queries[query, word] ^ shared[node, 2 * word]) & shared[node, 2 * word + 1])
    return mismatches


@lean_kernel
def _walk(
    shard: Shard,
    queries: np.ndarray,
    query: int,
    found: Found,
    start: int,
    stop: int,
    distances: np.ndarray,
    stack: np.ndarray,
) -> int:
    """Visit the leaves that could hold a code within the limit, nearer branch first. Returns the cost."""
    # Too few queries for the scan to take over: if the walk prunes badly, it reads longer runs of memory instead.
    patience = (stop - start) // (8 * LANES) if len(queries) <= _TRIAL_QUERIES else stop
    cost, depth = 0, 1
    stack[0, 0], stack[0, 1] = 0, 0
    while depth:
        depth -= 1
        node = stack[depth, 0]
        if stack[depth, 1] > found.limits[query]:
            continue
        low, high = max(start, shard.nodes[node, START]), min(stop, shard.nodes[node, STOP])
        if low >= high:
            continue
        left = np.int64(shard.nodes[node, LEFT])
        if left == 0 or (high - low <= _LONG_RUN and cost > patience):
            _visit(shard, queries, query, found, low, high, distances)
            cost += _TILE_COST * ((high - low) // LANES + 1)
            continue
        left_bound = _bound(shard.shared, left, queries, query)
        right_bound = _bound(shard.shared, left + 1, queries, query)
        near = np.int64(right_bound < left_bound)
        stack[depth, 0], stack[depth, 1] = left + 1 - near, max(left_bound, right_bound)
        stack[depth + 1, 0], stack[depth + 1, 1] = left + near, min(left_bound, right_bound)
        depth += 2
        cost += _NODE_COST
    return cost
