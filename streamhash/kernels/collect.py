"""What a search does with each code that it finds: keep the nearest, count its vote, or list it."""

from typing import NamedTuple

import numpy as np

from streamhash.kernels.jit import inline_kernel

NEAREST, VOTES, RANGE = range(3)
# A row's key is its distance above its serial number, so keys sort by distance and then order of addition.
SERIAL_BITS = 48
SERIAL_MASK = (1 << SERIAL_BITS) - 1
LAST_RANK = np.iinfo(np.int64).max  # the key of a place that no row has taken yet
EVERY_ROW = 1 << 62  # as k, it keeps a query's limit from shrinking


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
def collect(shard: Shard, found: Found, query: int, group: int, distance: int) -> None:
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
