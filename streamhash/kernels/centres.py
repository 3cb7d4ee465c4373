"""Centres of codes: the two steps of k-majority clustering, and the ranking of centres by their distance.

Centres always come in whole tiles, so no lane is padding.
"""

import numpy as np

from streamhash.kernels.jit import inline_kernel, kernel, lean_kernel
from streamhash.kernels.llvm import lowest_bit
from streamhash.kernels.tiles import LANES, SATURATED, TOGETHER, any_within, at_most, transpose, within


@kernel
def nearest_centres(codes: np.ndarray, starts: np.ndarray, shortlists: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return each code's nearest centre. The codes from `starts[i]` to `starts[i + 1]` choose from shortlist i."""
    n_words = codes.shape[1]
    nearest, limits = np.zeros(len(codes), np.int64), np.full(len(codes), 64 * n_words, np.int64)
    listed = np.empty((shortlists.shape[1], n_words), np.uint64)
    tiles, distances = np.empty((len(listed) // LANES, 8 * n_words, LANES), np.uint8), np.empty(LANES, np.uint16)
    for number in range(len(shortlists)):
        start, stop = starts[number], starts[number + 1]
        if start == stop:
            continue
        for place in range(len(listed)):
            for word in range(n_words):
                listed[place, word] = centres[shortlists[number, place], word]
        transpose(listed, tiles)
        for first in range(start, stop, TOGETHER):
            _find_nearest(tiles, codes, first, min(first + TOGETHER, stop), nearest, limits, distances)
        for code in range(start, stop):
            nearest[code] = shortlists[number, nearest[code]]
    return nearest


@lean_kernel
def _find_nearest(
    tiles: np.ndarray,
    codes: np.ndarray,
    first: int,
    last: int,
    nearest: np.ndarray,
    limits: np.ndarray,
    distances: np.ndarray,
) -> None:
    """Find the first of the nearest centres for a few codes. A code's limit is 1 less than its best distance so far."""
    together = False
    for tile in range(len(tiles)):
        hits = any_within(tiles, tile, codes, first, limits) if together else (1 << (last - first)) - 1
        if not hits:
            continue
        while hits:
            code = first + lowest_bit(hits)
            hits &= hits - 1
            if limits[code] >= 0 and within(tiles, tile, codes, code, limits[code], distances):
                least = _least(distances)
                nearest[code], limits[code] = tile * LANES + least % LANES, least // LANES - 1
        together = last - first == TOGETHER
        for code in range(first, last):
            together &= limits[code] <= SATURATED


@inline_kernel
def _least(distances: np.ndarray) -> int:
    """Return the least of a tile's distances times LANES, plus its lane."""
    least = np.int32(1 << 30)
    for lane in range(LANES):
        least = min(least, np.int32(distances[lane] * LANES + lane))
    return int(least)


@kernel
def take_majorities(codes: np.ndarray, owners: np.ndarray, starts: np.ndarray, centres: np.ndarray) -> None:
    """Give each bit of each centre the value that most of its codes have. A tie leaves the bit as it is.

    The codes of centre i are those numbered `owners[starts[i]:starts[i + 1]]`.
    """
    ones = np.empty(64, np.int64)
    for centre in range(len(centres)):
        size = starts[centre + 1] - starts[centre]
        for word in range(codes.shape[1]):
            ones[:] = 0
            for code in owners[starts[centre] : starts[centre + 1]]:
                for bit in range(64):
                    ones[bit] += np.int64((codes[code, word] >> np.uint64(bit)) & np.uint64(1))
            for bit in range(64):
                if 2 * ones[bit] > size:
                    centres[centre, word] |= np.uint64(1) << np.uint64(bit)
                elif 2 * ones[bit] < size:
                    centres[centre, word] &= ~(np.uint64(1) << np.uint64(bit))


@kernel
def rank_centres(tiles: np.ndarray, queries: np.ndarray, count: int) -> np.ndarray:
    """Return the (centre, distance) of each query's `count` nearest centres, by distance and then by number."""
    ranked, n_bits = np.empty((len(queries), count, 2), np.int32), 64 * queries.shape[1]
    met, at_distance = np.empty((len(tiles) * LANES, 2), np.int32), np.empty(n_bits + 1, np.int64)
    distances, least = np.empty((len(tiles), LANES), np.uint16), np.empty(LANES, np.uint16)
    for query in range(len(queries) if count else 0):
        least[:] = n_bits
        _measure(tiles, queries, query, distances, least)
        _rank(distances, _first_limit(least, count, at_distance), ranked[query], met, at_distance)
    return ranked


@lean_kernel
def _measure(tiles: np.ndarray, queries: np.ndarray, query: int, distances: np.ndarray, least: np.ndarray) -> None:
    """Write a query's distances from all centres, and lower `least` to the least of them in each lane."""
    for tile in range(len(tiles)):
        within(tiles, tile, queries, query, 0, distances[tile])
        for lane in range(LANES):
            least[lane] = min(least[lane], distances[tile, lane])


@lean_kernel
def _first_limit(least: np.ndarray, count: int, at_distance: np.ndarray) -> int:
    """Return a distance that has `count` centres within it, judging by the nearest one of each lane alone."""
    at_distance[:] = 0
    for distance in least:
        at_distance[distance] += 1
    limit, inside = 0, at_distance[0]
    while inside < count and limit < len(at_distance) - 1:
        limit += 1
        inside += at_distance[limit]
    return limit


@lean_kernel
def _rank(distances: np.ndarray, limit: int, ranked: np.ndarray, met: np.ndarray, at_distance: np.ndarray) -> None:
    """List the centres within a limit that shrinks as they are met, and then sort those by counting."""
    at_distance[:] = 0
    inside, n_met = 0, 0
    for tile in range(len(distances)):
        lanes = at_most(distances[tile], limit)
        while lanes:
            lane = lowest_bit(lanes)
            lanes &= lanes - np.uint64(1)
            met[n_met, 0], met[n_met, 1] = tile * LANES + lane, distances[tile, lane]
            at_distance[distances[tile, lane]] += 1
            n_met, inside = n_met + 1, inside + 1
        while inside - at_distance[limit] >= len(ranked):
            inside -= at_distance[limit]
            limit -= 1
    place = 0
    for distance in range(limit + 1):
        at_distance[distance], place = place, place + at_distance[distance]
    for one in range(n_met):
        if met[one, 1] <= limit:
            place = at_distance[met[one, 1]]
            at_distance[met[one, 1]] += 1
            if place < len(ranked):
                ranked[place, 0], ranked[place, 1] = met[one, 0], met[one, 1]
