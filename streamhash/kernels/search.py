"""Find the codes of a shard that lie within each query's limit, by its tree or by a scan."""

import numpy as np

from streamhash.kernels.collect import Found, Shard, collect
from streamhash.kernels.jit import inline_kernel, kernel, lean_kernel, lowest_bit, popcount
from streamhash.kernels.tiles import LANES, SATURATED, TOGETHER, any_within, within
from streamhash.kernels.tree import LEFT, MAX_DEPTH, START, STOP

_BLOCK_BYTES = 16384  # codes that stay in the fastest cache while every query meets them
# What a walk pays for a tile and for a node, where a scan pays 1 for a tile.
_TILE_COST, _NODE_COST = 2, 2
_TRIAL_QUERIES = 4
_LONG_RUN = 8192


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
                collect(shard, found, query, group, np.int64(distances[lane]))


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
